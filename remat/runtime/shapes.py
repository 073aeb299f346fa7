"""The sizes that vary between calls of a graph, and the bounds that plans are made for.

Most symbols are lengths, with which every tensor grows, so an upper bound is enough. One with which some
tensor shrinks, such as the offset of a slice, is bounded from below too, as a bound on its negative.
"""

import bisect
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from remat._torch import aot, dynamo

Sizes: TypeAlias = dict[str, int]
"""By the name of their symbol, or of its negative."""

_ROUNDING = 1.02  # the growth that a bound may bring with no headroom, as when a length is padded

FULL_HEADROOM = 1.0  # which a graph's first plans ask for: see `Shapes.widen`


def covers(bounds: Sizes, sizes: Sizes) -> bool:
    return all(size <= bounds[name] for name, size in sizes.items())


def volume(sizes: Sizes) -> int:
    """Returns a number that orders bounds from tight to loose."""
    positive = {name: size for name, size in sizes.items() if not name.startswith("-")}
    spans = (size + sizes.get(aot.negated(name), -1) + 1 for name, size in positive.items())
    return math.prod(max(span, 1) for span in spans)


class Shapes:
    """Knows which of a graph's sizes are dynamic, where to read them, and how they have varied."""

    def __init__(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._counts = _distinct_symbolic(tensor.numel() for tensor in dynamo.example_tensors(gm))
        in_sizes = {symbol.name for count in self._counts for symbol in aot.bounds(count)}

        self._places: dict[str, tuple[int, int | None]] = {}  # an argument, and its dimension
        self._limits: Sizes = {}
        self._least: Sizes = {}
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
                self._least[symbol.name] = max(symbol.least, min(2 * symbol.hint, 0))
                if dim is not None and dynamo.has_declared_limit(inputs[position], dim):
                    self._declared.add(symbol.name)
        tensors = (tensor for tensor in dynamo.example_tensors(gm) if not tensor.is_nested)
        lengths = _distinct_symbolic(length for tensor in tensors for length in tensor.shape)
        self._shrinking = [name for name in self._places if self._shrinks(name, lengths)]
        self.traced = self._with_negatives(self.traced)

    @property
    def are_declared(self) -> bool:
        return bool(self._declared) and self._varied <= self._declared

    def read(self, args: Sequence[Any]) -> Sizes:
        sizes = {
            name: int(args[position] if dim is None else args[position].shape[dim])
            for name, (position, dim) in self._places.items()
        }
        self._varied.update(name for name, size in sizes.items() if size != self.traced[name])
        return self._with_negatives(sizes)

    def widen(self, sizes: Sizes, headroom: float) -> Sizes:
        """Returns bounds to plan for: at most the declared limits, and twice the volume of the rest."""
        free = self._varied - self._declared
        far = {name: sizes[name] * 2 ** (1 / len(free)) for name in free}
        far |= {name: self._limits[name] for name in self._declared}
        bounds = dict(sizes)
        for name, end in far.items():
            if sizes[name] > 0:
                size = sizes[name]
                bounds[name] = min(round(size * (end / size) ** headroom), self._limits[name])
        for name in (name for name in self._shrinking if name in far):
            most = _ROUNDING * 2 ** (headroom / len(far))
            bounds[aot.negated(name)] = -self._lowest(name, bounds, most)
        return bounds

    def all_at(self, size: int) -> Sizes:
        """Returns bounds with every symbol at one size, or none if the graph does not hold for it."""
        if any(
            not self._least[name] <= max(size, 2) <= self._limits[name] for name in self._places
        ):
            return {}
        return self._with_negatives(dict.fromkeys(self._places, max(size, 2)))

    def growth(self, sizes: Sizes, bounds: Sizes) -> float:
        """Returns the largest factor by which any tensor grows from `sizes` to `bounds`."""
        ratios = (_at(count, bounds) / max(_at(count, sizes), 1) for count in self._counts)
        return max(1.0, max(ratios, default=1.0))

    def _with_negatives(self, sizes: Sizes) -> Sizes:
        return sizes | {aot.negated(name): -sizes[name] for name in self._shrinking}

    def _shrinks(self, name: str, lengths: Iterable[torch.SymInt]) -> bool:
        """Returns whether any of these lengths may be greater for a lower value of a symbol."""
        above = self.traced | {name: min(2 * abs(self.traced[name]), self._limits[name])}
        below = above | {aot.negated(name): -self._least[name]}
        return any(_at(length, below) > _at(length, above) for length in lengths)

    def _lowest(self, name: str, bounds: Sizes, most: float) -> int:
        """Returns the lowest value of a symbol at which no tensor grows by more than a factor."""
        present = -bounds[negative := aot.negated(name)]

        def will_do(value: int) -> bool:
            return self.growth(bounds, bounds | {negative: -value}) <= most

        values = range(min(self._least[name], 2 * present, present), present + 1)
        return values[bisect.bisect_left(values, True, key=will_do)]


def _distinct_symbolic(sizes: Iterable[Any]) -> list[torch.SymInt]:
    return list({size.node.expr: size for size in sizes if isinstance(size, torch.SymInt)}.values())


def _at(count: torch.SymInt, sizes: Sizes) -> int:
    with aot.planning_for(sizes):
        return aot.size_hint(count)
