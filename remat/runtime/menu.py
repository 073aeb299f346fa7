"""The plans that a graph has been compiled for, and those that it could be."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from remat.compile.plan import Target
from remat.compile.request import Outcome
from remat.plan.allocate import Usage
from remat.plan.parts import MinSaved, ladder, usage_of
from remat.plan.problem import Problem
from remat.plan.solve import plain, unbudgeted
from remat.runtime.shapes import Sizes


@dataclass(frozen=True, eq=False)
class Variant:
    """The graph compiled for one plan. It is right for every size, and is sure to fit up to `bounds`."""

    run: Callable[..., Any]
    outcome: Outcome
    bounds: Sizes
    labelled_bounds: Sizes  # by the inputs that have those sizes


class Menu:
    """A graph's plans for one set of bounds."""

    def __init__(self, bounds: Sizes, compile_for: Callable[[Target, Sizes], Variant]) -> None:
        self.bounds, self._compile = bounds, compile_for
        self.variants: dict[Target, Variant] = {}

    def get(self, target: Target) -> Variant:
        if target not in self.variants:
            self.variants[target] = variant = self._compile(target, self.bounds)
            if (
                isinstance(target, MinSaved)
                and variant.outcome.report.peak_bytes > 2 * target.unless_under
            ):
                self.variants.setdefault(MinSaved(), variant)
        return self.variants[target]

    @property
    def candidates(self) -> tuple[Problem, ...]:
        return max((variant.outcome.candidates for variant in self.variants.values()), key=len)

    @functools.cached_property
    def fastest(self) -> Usage:
        return usage_of(unbudgeted(self.candidates))

    @property
    def plain(self) -> Usage:
        """With every op run once."""
        if None in self.variants and not self.fastest.price:
            return self.variants[None].outcome.usage
        return usage_of(plain(self.candidates[0]))

    @functools.cached_property
    def ladder(self) -> dict[Target, Usage]:
        usages = (variant.outcome.usage for variant in self.variants.values())
        leanest = min(usages, key=lambda usage: usage.saved)
        return dict(ladder(self.candidates, self.fastest, leanest).items())
