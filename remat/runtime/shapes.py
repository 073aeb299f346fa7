"""The sizes that vary between calls of a graph, and the bounds that plans are made for."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from remat._torch import aot, dynamo

Sizes: TypeAlias = dict[str, int]
"""By the name of their symbol."""


def covers(bounds: Sizes, sizes: Sizes) -> bool:
    return all(size <= bounds[name] for name, size in sizes.items())


def volume(sizes: Sizes) -> int:
    return math.prod(max(size, 1) for size in sizes.values())


class Shapes:
    """Knows which of a graph's sizes are dynamic, where to read them, and how they have varied."""

    def __init__(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> None:
        counts: list[Any] = [tensor.numel() for tensor in dynamo.example_tensors(gm)]
        self._counts = {c.node.expr: c for c in counts if isinstance(c, torch.SymInt)}.values()
        in_sizes = {symbol.name for count in self._counts for symbol in aot.bounds(count)}

        self._places: dict[str, tuple[int, int | None]] = {}  # an argument, and its dimension
        self._limits: Sizes = {}
        self._declared: set[str] = set()  # whose limit the user gave to `mark_dynamic`
        self._varied: set[str] = set()
        self.labels: dict[str, str] = {}
        self.traced: Sizes = {}
        for position, node in enumerate(gm.graph.find_nodes(op="placeholder")):
            value = node.meta.get("example_value")
            is_tensor = isinstance(value, torch.Tensor) and not value.is_nested
            for dim, size in enumerate(value.shape) if is_tensor else [(None, value)]:
                symbol = dynamo.input_symbol(size)
                if symbol is None or symbol.name not in in_sizes:
                    continue
                self._places.setdefault(symbol.name, (position, dim))
                self.traced[symbol.name], self.labels[symbol.name] = symbol.hint, symbol.label
                self._limits[symbol.name] = symbol.limit
                if dim is not None and dynamo.has_declared_limit(inputs[position], dim):
                    self._declared.add(symbol.name)

    @property
    def are_declared(self) -> bool:
        return bool(self._declared) and self._varied <= self._declared

    def read(self, args: Sequence[Any]) -> Sizes:
        sizes = {
            name: int(args[position] if dim is None else args[position].shape[dim])
            for name, (position, dim) in self._places.items()
        }
        self._varied.update(name for name, size in sizes.items() if size != self.traced[name])
        return sizes

    def widen(self, sizes: Sizes, headroom: float) -> Sizes:
        """Returns bounds to plan for: at most the declared limits, and twice the volume of the rest."""
        free = self._varied - self._declared
        far = {name: sizes[name] * 2 ** (1 / len(free)) for name in free}
        far |= {name: self._limits[name] for name in self._declared}
        bounds = dict(sizes)
        for name, end in far.items():
            size = max(sizes[name], 1)
            bounds[name] = min(round(size * (end / size) ** headroom), self._limits[name])
        return bounds

    def growth(self, sizes: Sizes, bounds: Sizes) -> float:
        """Returns the largest factor by which any tensor grows from `sizes` to `bounds`."""
        ratios = (_at(count, bounds) / max(_at(count, sizes), 1) for count in self._counts)
        return max(1.0, max(ratios, default=1.0))


def _at(count: torch.SymInt, sizes: Sizes) -> int:
    with aot.planning_for(sizes):
        return aot.size_hint(count)
