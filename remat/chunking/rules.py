"""Says along which axes each op is independent, and which it sums over.

A rule labels the dimensions of an op's operands and then of its results, as einsum does. The op can be
sliced along any label. An operand without that label is read whole by every slice, and a result without
it is the sum of the slices' results, or their log-sum-exp for that op. A dimension labelled None cannot
be sliced. The table in `remat/ops.py` says which rule each op follows.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import fx

from remat import ops
from remat._torch import OpOverload, aot
from remat.chunking.axis import (
    FIRST,
    Axis,
    Shape,
    difference,
    operands_of,
    quotient,
    shape_of,
    values_of,
)
from remat.graph import nodes
from remat.ops import Trait

Labels: TypeAlias = Sequence[Hashable | None]
Rule: TypeAlias = Callable[[fx.Node, list[Shape]], Sequence[Labels]]

# Ops that take a window of a dimension, and the place of the window among their tensors.
_WINDOWS = {"slice": 1, "slice_scatter": 1, "slice_backward": 0}
_BY_HEAD = "sample", "head", None, None


@dataclass(frozen=True)
class AxisMapping:
    """The axis in each of an op's tensors. With none, an operand is read whole and a result summed."""

    operands: tuple[Axis | None, ...]
    results: tuple[Axis | None, ...]


def name_of(op: fx.Node) -> str:
    known = isinstance(op.target, OpOverload) and op.target.namespace in ("aten", "prims", "remat")
    return nodes.packet(op).__name__ if known else ""


def map_axis(op: fx.Node, place: int, axis: Axis) -> AxisMapping | None:
    """Returns how to slice `op`, given the axis of its tensor at `place` (operands, then results)."""
    name, operands = name_of(op), operands_of(op)
    if not name or nodes.is_random(op) or nodes.has_effect(op):
        return None
    shapes = [*map(shape_of, operands), *map(shape_of, values_of(op))]
    if ops.has(op.target, Trait.RESHAPE):
        axes = _reshaped(op, shapes, place, axis)
    elif (
        name in _WINDOWS
        and not axis.folded
        and axis.dim == aot.argument(op, "dim") % len(shapes[0])
    ):
        axes = _windowed(op, shapes, place, axis)
    else:
        axes = _labelled(op, shapes, place, axis)
    return axes and AxisMapping(tuple(axes[: len(operands)]), tuple(axes[len(operands) :]))  # type: ignore[return-value]


def sliced_arguments(op: fx.Node, mapping: AxisMapping) -> dict[str, Any]:
    """Returns the arguments that differ for one slice, by name. Every reshape takes a `size`."""
    name, axis = name_of(op), mapping.results[0]
    changed: dict[str, Any] = {}
    if name in _WINDOWS and axis and axis.dim == aot.argument(op, "dim") % len(shape_of(op)):
        axes: list[Any] = [*mapping.operands, axis]
        part = axes.pop(_WINDOWS[name])
        start = (part.skip - axes[0].skip) * FIRST
        changed = {"start": start, "end": start + part.extent}
    if name.startswith("native_group_norm") and mapping.operands[0]:
        changed["N"] = mapping.operands[0].sliced(shape_of(operands_of(op)[0]))[0]
    for argument in ("size", "input_sizes"):
        if axis and (ops.has(op.target, Trait.RESHAPE) or aot.argument(op, argument) is not None):
            return changed | {argument: list(axis.sliced(shape_of(op)))}
    return changed


def _labelled(op: fx.Node, shapes: list[Shape], place: int, axis: Axis) -> list[Axis | None] | None:
    rule = _RULES.get(ops.info(op.target).rule, _pointwise if ops.is_pointwise(op.target) else None)
    labels = rule(op, shapes) if rule else ()
    if not labels or any(labels[place][dim] is None for dim in axis.dims):
        return None
    if axis.folded:
        first, second = (_labelled(op, shapes, place, Axis(dim)) for dim in axis.dims)
        return first and second and _folded(first, second)
    label = labels[place][axis.dim]
    dims = [list(each).index(label) if label in each else None for each in labels]

    def is_as_long(at: int, dim: int) -> bool:
        """Two inputs' products of sizes stay unlike in form, even where a guard makes them equal."""
        if difference(shapes[at][dim], shapes[place][axis.dim]) == 0:
            return True
        tensors = [*(operand.meta["val"] for operand in operands_of(op)), *values_of(op)]
        sizes = tensors[at].shape[dim], tensors[place].shape[axis.dim]
        return axis.is_plain and aot.are_surely_equal(*sizes)  # they need not share a factor

    if not all(is_as_long(at, dim) for at, dim in enumerate(dims) if dim is not None):
        return _by_group(shapes, dims, place, axis) if label == "head" else None
    return [None if dim is None else replace(axis, dim=dim) for dim in dims]


def _folded(firsts: list[Axis | None], seconds: list[Axis | None]) -> list[Axis | None] | None:
    """Maps two dimensions as one, if every tensor has them side by side or has neither."""
    if [axis and Axis(axis.dim + 1) for axis in firsts] != seconds:
        return None
    is_plain = all(axis.is_plain for axis in firsts if axis)
    return [axis and Axis(axis.dim, folded=True) for axis in firsts] if is_plain else None


def _by_group(
    shapes: list[Shape], dims: list[int | None], place: int, axis: Axis
) -> list[Axis | None] | None:
    """Maps heads where several of the queries' share a key's. A slice takes whole groups of them."""
    heads = shapes[place][axis.dim]
    inners = [
        dim and quotient(axis.inner * shape[dim], heads)
        for shape, dim in zip(shapes, dims, strict=True)
    ]
    if axis.skip or axis.trim or inners.count(None) > dims.count(None):
        return None
    pairs = zip(dims, inners, strict=True)
    return [None if dim is None else replace(axis, dim=dim, inner=inner) for dim, inner in pairs]


def _reshaped(op: fx.Node, shapes: list[Shape], place: int, axis: Axis) -> list[Axis | None] | None:
    """Maps the axis through a reshape, which works if it comes to lie within a dimension, or be two."""
    if op.target is torch.ops.aten.view.dtype:
        return None
    known, other = shapes[place], shapes[1 - place]
    before = math.prod(known[: axis.dim]) * axis.outer
    after = axis.inner * math.prod(known[axis.dims.stop :])
    options = [(dim, False) for dim in range(len(other))] + [
        (dim, True) for dim in range(len(other) - 1)
    ]
    for dim, folded in options:
        outer = quotient(before, math.prod(other[:dim]))
        inner = quotient(after, math.prod(other[dim + 1 + folded :]))
        found = replace(axis, dim=dim, outer=outer, inner=inner, folded=folded)
        if outer is not None and inner is not None and (found.is_plain or not folded):
            return [axis, found] if place == 0 else [found, axis]
    return None


def _windowed(op: fx.Node, shapes: list[Shape], place: int, axis: Axis) -> list[Axis | None] | None:
    """Maps an op that takes or fills all of the axis but a few positions, as `logits[:, :-1]` does."""
    window = _WINDOWS[name_of(op)]
    start = aot.argument(op, "start") or 0
    margin = difference(shapes[1 - window][axis.dim], shapes[window][axis.dim])
    plain = (axis.outer, axis.inner, aot.argument(op, "step")) == (1, 1, 1)
    if not plain or margin is None or not isinstance(start, int) or not 0 <= start <= margin:
        return None
    sign = -1 if place == window else 1
    other = replace(axis, skip=axis.skip + sign * start, trim=axis.trim + sign * (margin - start))
    return [axis if (at == window) == (place == window) else other for at in range(len(shapes))]


def _broadcast(shape: Shape, labels: Labels) -> Labels:
    aligned = labels[len(labels) - len(shape) :]
    return [None if size == 1 else label for size, label in zip(shape, aligned, strict=True)]


def reduced_dims(op: fx.Node, rank: int) -> set[int]:
    """Returns the dimensions that an op works along, which is all of them if it names none."""
    named = next((d for d in (aot.argument(op, n) for n in ("dim", "dims")) if d is not None), ())
    named = [named] if isinstance(named, int) else named
    return {dim % max(rank, 1) for dim in named} or set(range(rank))


def _pointwise(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    return [_broadcast(shape, range(len(shapes[-1]))) for shape in shapes]


def _new(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    return [[None] * len(shapes[0]), range(len(shapes[1]))]


def _permute(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    rank = len(shapes[0])
    order = list(range(rank))
    if name_of(op) == "permute":
        order = [dim % rank for dim in aot.argument(op, "dims")]
    elif rank > 1:
        first, second = (0, 1) if name_of(op) == "t" else op.args[1:]
        order[first], order[second] = order[second], order[first]  # type: ignore[index]
    return [range(rank), order]


def _along_dim(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    rank = len(shapes[-1])
    labels = [None if dim in reduced_dims(op, rank) else dim for dim in range(rank)]
    return [labels] * len(shapes) if all(len(shape) == rank for shape in shapes) else ()


def _gather(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    rank = len(shapes[-1])
    table = [None if dim in reduced_dims(op, rank) else dim for dim in range(len(shapes[0]))]
    return [table, range(rank), range(rank)]


def _pad(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    rank, pad = len(shapes[0]), aot.argument(op, "pad")
    padded = {rank - 1 - index // 2 for index, amount in enumerate(pad) if amount != 0}
    return [[None if dim in padded else dim for dim in range(rank)]] * 2


def _reduce(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    if ops.is_pointwise(op.target):
        return _pointwise(op, shapes)
    rank = max(map(len, shapes))
    reduced = reduced_dims(op, rank)
    kept = [None if dim in reduced else dim for dim in range(rank)]
    dropped = [dim for dim in kept if dim is not None]
    labels = [kept if len(shape) == rank else dropped for shape in shapes]
    is_log_sum = name_of(op) == "logsumexp" and op.meta["val"].is_floating_point()
    return [range(rank), labels[1]] if name_of(op) == "sum" or is_log_sum else labels


def _product(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    return {"mm": "ik kj ij", "bmm": "bik bkj bij", "mv": "ik k i"}[name_of(op)].split()


def _product_and_bias(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    """Labels a matmul with a bias. Its inner dimension stays whole, or each slice would add the bias."""
    batch = "b" * (len(shapes[-1]) - 2)
    result = f"{batch}ij"
    return [_broadcast(shapes[0], result), [*batch, "i", None], [*batch, None, "j"], result]


def _embedding(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    positions = range(len(shapes[1]))
    return [[None, "width"], positions, [*positions, "width"]]


def _index(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    """Labels the dimensions before those that are indexed, if they stay in front."""
    indices = aot.argument(op, "indices")
    given = [dim for dim, index in enumerate(indices) if index is not None]
    places = shapes[1 : 1 + len(given)]
    is_mask = any(indices[dim].meta["val"].dtype in (torch.bool, torch.uint8) for dim in given)
    if is_mask or not given or given != list(range(given[0], given[0] + len(given))):
        return ()
    ranks = len(shapes[0]), len(shapes[0]) - len(given) + max(map(len, places))
    whole, picked = ([dim if dim < given[0] else None for dim in range(rank)] for rank in ranks)
    front: list[Labels] = [whole, *([None] * len(shape) for shape in places)]
    if not name_of(op).endswith("put"):
        return [*front, picked]
    return [*front, _broadcast(shapes[-2], picked), whole] if len(shapes[-2]) <= len(picked) else ()


def _layer_norm(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    rank = len(shapes[0])
    rows = rank - len(aot.argument(op, "normalized_shape"))
    labels = [dim if dim < rows else None for dim in range(rank)]
    return [labels if len(shape) == rank else [None] * len(shape) for shape in shapes]


def _group_norm(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    return [_by_sample(shape, len(shape) > 1) for shape in shapes]


def _convolution(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    images = (0, 1, 3) if name_of(op) == "convolution_backward" else (0, len(shapes) - 1)
    return [_by_sample(shape, place in images) for place, shape in enumerate(shapes)]


def _pool(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    return [[*range(len(shape) - 2), None, None] for shape in shapes]


def _attention(op: fx.Node, shapes: list[Shape]) -> Sequence[Labels]:
    """Labels attention by sample and by head. Only the mask may be broadcast."""
    labels: list[Labels] = [_BY_HEAD[: len(s)] if len(s) > 2 else [None] * len(s) for s in shapes]
    if mask := aot.argument(op, "attn_mask") or aot.argument(op, "attn_bias"):
        place = operands_of(op).index(mask)
        labels[place] = _broadcast(shapes[place], _BY_HEAD)
    return labels


def _by_sample(shape: Shape, has_samples: bool) -> Labels:
    return ["sample" if has_samples and dim == 0 else None for dim in range(len(shape))]


_RULES: dict[str, Rule] = {
    "pointwise": _pointwise,
    "new": _new,
    "permute": _permute,
    "along_dim": _along_dim,
    "gather": _gather,
    "pad": _pad,
    "reduce": _reduce,
    "product": _product,
    "product_and_bias": _product_and_bias,
    "embedding": _embedding,
    "index": _index,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "convolution": _convolution,
    "pool": _pool,
    "by_sample": lambda op, shapes: [_by_sample(shape, True) for shape in shapes],
    "attention": _attention,
}
