"""A model's inputs, and the same ones for another batch size or length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from remat._torch import dynamo, tree_leaves, tree_map_only

_LARGEST = 2**24  # at which a search ends, for a step whose peak hardly grows


@dataclass(frozen=True)
class Inputs:
    """The arguments of a call, and which of their dimensions grow together."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    dims: dict[torch.Tensor, list[int]] = field(default_factory=dict)
    most: int = _LARGEST

    @property
    def tensors(self) -> list[torch.Tensor]:
        leaves = tree_leaves((self.args, self.kwargs))
        return list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)))

    @property
    def size(self) -> int:
        tensor, dims = next(iter(self.dims.items()))
        return tensor.shape[dims[0]]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def growing_in(self, dimension: str) -> Inputs:
        """Finds what "batch" or "seq" is: the dimensions marked as dynamic, or else the usual ones."""
        if marked := {t: found for t in self.tensors if (found := dynamo.marked_dims(t))}:
            limits = [limit for dims in marked.values() for limit in dims.values() if limit]
            dims = {tensor: list(each) for tensor, each in marked.items()}
            return Inputs(self.args, self.kwargs, dims, min([_LARGEST, *limits]))
        dim = 0 if dimension == "batch" else 1
        tensors = [tensor for tensor in self.tensors if tensor.dim() > dim]
        if not tensors:
            raise ValueError(f"largest={dimension!r} needs an input that has a dimension {dim}.")
        size = min(tensors, key=torch.is_floating_point).shape[dim]  # of tokens, if there are any
        return Inputs(self.args, self.kwargs, {t: [dim] for t in tensors if t.shape[dim] == size})

    def at(self, size: int) -> Inputs:
        resized = {}
        for tensor, dims in self.dims.items():
            shape = [size if dim in dims else length for dim, length in enumerate(tensor.shape)]
            resized[tensor] = torch.empty(shape, dtype=tensor.dtype, device="meta")
            resized[tensor].requires_grad_(tensor.requires_grad)
        args, kwargs = tree_map_only(
            torch.Tensor, lambda tensor: resized.get(tensor, tensor), (self.args, self.kwargs)
        )
        return Inputs(args, kwargs, {resized[t]: dims for t, dims in self.dims.items()}, self.most)
