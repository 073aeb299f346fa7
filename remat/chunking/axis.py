"""Describes where the axis that a loop runs along lies in each tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx

from remat._torch import aot
from remat.graph import nodes
from remat.plan.problem import Size

Shape: TypeAlias = tuple[Any, ...]  # of `Size`

# What varies from slice to slice: its length, and whether it is the first or the last (1) or not (0).
LENGTH, FIRST, LAST = sympy.symbols("slice_length slice_is_first slice_is_last", integer=True)


@dataclass(frozen=True)
class Axis:
    """A loop's axis in one tensor: dimension `dim` is `outer` x the axis x `inner`.

    The tokens are such a factor of a dimension of size `batch * tokens`. The tensor may lack `skip`
    positions at the start of the axis and `trim` at its end, as shifted logits do. If it is
    `folded`, dimensions `dim` and `dim + 1` are the axis together, as samples and tokens can be.
    """

    dim: int
    outer: Any = 1
    inner: Any = 1
    skip: int = 0
    trim: int = 0
    folded: bool = False

    @property
    def extent(self) -> Size:
        """The number of positions of one slice that the tensor has."""
        return LENGTH - self.skip * FIRST - self.trim * LAST

    @property
    def dims(self) -> range:
        return range(self.dim, self.dim + 1 + self.folded)

    @property
    def is_plain(self) -> bool:
        """Returns whether each index of its dimensions is one position, and none is lacking."""
        return (self.outer, self.inner, self.skip, self.trim) == (1, 1, 0, 0)

    def length_in(self, shape: Shape) -> Size | None:
        own = quotient(math.prod(shape[dim] for dim in self.dims), self.outer * self.inner)
        return None if own is None else own + self.skip + self.trim

    def sliced(self, shape: Shape) -> Shape:
        own = *[1] * self.folded, self.outer * self.extent * self.inner
        return *shape[: self.dim], *own, *shape[self.dims.stop :]

    def unfolded(self, shape: Shape) -> Shape:
        """Returns the shape of a view of one slice. A view cannot merge `outer` with the axis."""
        if self.outer == 1:
            return self.sliced(shape)
        return *shape[: self.dim], self.outer, self.extent * self.inner, *shape[self.dim + 1 :]


def quotient(size: Any, factor: Any) -> Any:
    """Returns `size / factor`, or None unless that is exact for every value of the symbols."""
    if isinstance(size, int) and isinstance(factor, int):
        return size // factor if factor and not size % factor else None
    ratio = sympy.cancel(sympy.sympify(size) / factor)
    if sympy.fraction(sympy.together(ratio))[1] != 1:
        return None
    return int(ratio) if ratio.is_number else ratio


def difference(first: Any, second: Any) -> int | None:
    """Returns `first - second`, or None unless that is a constant."""
    gap = first - second
    gap = gap if isinstance(gap, int) else sympy.expand(gap)
    return int(gap) if isinstance(gap, int) or gap.is_number else None


def shape_of(value: Any) -> Shape:
    """Returns the shape of a tensor or of its node, or `()` for a result that is absent."""
    tensor = value.meta["val"] if isinstance(value, fx.Node) else value
    return tuple(map(aot.expression, tensor.shape)) if isinstance(tensor, torch.Tensor) else ()


def operands_of(op: fx.Node) -> list[fx.Node]:
    """Returns an op's tensor arguments, in order and with duplicates."""
    found: list[fx.Node] = []
    fx.node.map_arg((op.args, op.kwargs), found.append)
    return [arg for arg in found if isinstance(arg.meta.get("val"), torch.Tensor)]


def values_of(op: fx.Node) -> list[Any]:
    return list(op.meta["val"]) if nodes.is_tuple(op) else [op.meta["val"]]
