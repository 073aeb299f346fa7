"""The contents that make a kernel take the most scratch space, where that depends on them.

A probe's masks and indices are zeros, which are always valid but may leave a kernel nothing to do. So
the ops here are also tried with full masks, distinct indices and bags that are not empty. An index
that is out of range would end the process on a GPU, so each is kept under a size from the same call.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from remat import ops

_MASKED = {
    *("index", "index_put", "index_put_", "masked_select", "nonzero"),
    *("masked_scatter", "masked_scatter_backward"),
}
_EMBEDDINGS = {
    *("_embedding_bag", "_embedding_bag_forward_only", "embedding_dense_backward"),
    *("_embedding_bag_backward", "_embedding_bag_dense_backward"),
}
_SCATTERS = {"scatter_add", "scatter_reduce", "index_add", "index_reduce"}
_SETS = {"isin", "_unique", "_unique2", "unique_dim", "unique_consecutive"}


class Ramp(NamedTuple):
    """Contents that start at `first`, rise by `step`, and wrap round to stay under `limit`."""

    limit: int
    step: int = 1
    first: int = 0

    def make(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        positions = torch.arange(count, device=device)
        return positions.mul_(self.step).add_(self.first).remainder_(self.limit).to(dtype)


class Mask(NamedTuple):
    """Contents of which the first `true` elements are set."""

    true: int

    def make(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        mask = torch.zeros(count, dtype=dtype, device=device)
        mask[: self.true] = True
        return mask


Contents = Mapping[int, Ramp | Mask]
"""What to fill some operands with, by the `id` of their metadata."""


def depends_on_contents(op: object) -> bool:
    return any(ops.name_of(op) in names for names in (_MASKED, _EMBEDDINGS, _SCATTERS, _SETS))


def demanding(op: object, named: Mapping[str, Any]) -> Iterator[Contents]:
    """Yields the contents to try for a call, whose tensors are given as `TensorMeta`."""
    name = ops.name_of(op)
    if name in _MASKED:
        yield from _masks(named)
    elif name in _EMBEDDINGS:
        yield from _lookups(named)
    elif name in _SCATTERS and named["self"].size and (rows := named["self"].size[named["dim"]]):
        yield {id(named["index"]): Ramp(rows)}
    elif name in _SETS:
        sets = [value for value in named.values() if hasattr(value, "elements")]
        starts = (sum(each.elements for each in sets[:i]) for i in range(len(sets)))
        yield {id(s): Ramp(2**62, first=start) for s, start in zip(sets, starts, strict=True)}


def _masks(named: Mapping[str, Any]) -> Iterator[Contents]:
    given = named.get("indices") or [named.get("mask") or named["self"]]
    masks = [each for each in given if each and each.elements]
    if "indices" in named:
        masks = [each for each in masks if each.dtype in (torch.bool, torch.uint8)]
    if masks and "source" in named:  # which must have an element for each that the mask picks
        (mask,), whole = masks, math.prod(torch.broadcast_shapes(named["self"].size, masks[0].size))
        repeats = max(whole // _distinct(mask), 1)
        yield {id(mask): Mask(math.prod(named["source"].size) // repeats)}
    elif masks:
        yield {id(mask): Mask(mask.elements) for mask in masks}
        # Values that are not broadcast fit only a mask that picks as many.
        for count in set(named["values"].size) - {1} if "values" in named else ():
            yield {id(mask): Mask(count) for mask in masks}


def _distinct(spec: Any) -> int:
    """Returns how many elements a tensor has, without those that only repeat others."""
    return math.prod(size for size, stride in zip(spec.size, spec.stride, strict=True) if stride)


def _lookups(named: Mapping[str, Any]) -> Iterator[Contents]:
    rows = named["weight"].size[0] if "weight" in named else named["num_weights"]
    count = math.prod(named["indices"].size)
    if not rows or not count:
        return
    contents: dict[int, Ramp | Mask] = {id(named["indices"]): Ramp(rows)}
    if (bags := named.get("offsets")) and bags.elements:
        contents[id(bags)] = Ramp(count, step=count // bags.elements)
    if sizes := named.get("bag_size"):
        contents[id(sizes)] = Mask(sizes.elements)
    yield contents
