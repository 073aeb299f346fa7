"""What is known of the steps that begin with one graph, and the plans that have been made for them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from remat.errors import BudgetError
from remat.plan.allocate import Trace
from remat.plan.parts import MinSaved
from remat.report.records import StepReport
from remat.runtime.captured import CapturedGraph
from remat.runtime.menu import Variant
from remat.runtime.resolver import BudgetResolver
from remat.runtime.settle import Slot, settle
from remat.runtime.shapes import Sizes, covers, volume
from remat.runtime.summary import shortfall, summarize

Key: TypeAlias = tuple[CapturedGraph, int]
"""A graph, and how often it has run before in the step."""

# Sizes that keep coming get a plan of their own, if theirs was made for larger ones. The first few such
# plans are exact. If more are needed the sizes evidently drift, and the plans reach a little beyond.
_EXACT_REFINEMENTS, _MAX_REFINEMENTS, _REFINED_HEADROOM = 6, 12, 0.2
_USES_BEFORE_REFINING = 32  # unless the same sizes come twice in a row
_PATIENCE = 8  # steps to wait for one that is as large as a surprise was


@dataclass(frozen=True)
class Call:
    key: Key
    sizes: Sizes
    variant: Variant
    is_steady: bool = False  # a checkpoint may replay it, so it runs `CapturedGraph.steady`


@dataclass
class StepPlan:
    """A plan for each call of a step. The first one's bounds tell which steps it is for."""

    variants: dict[Key, Variant]
    report: StepReport | None = None  # None for a graph that is the whole step
    loose_uses: int = 0

    @property
    def bounds(self) -> Sizes:
        return next(iter(self.variants.values())).bounds

    def variant_for(self, key: Key, sizes: Sizes) -> Variant | None:
        variant = self.variants.get(key)
        return variant if variant and covers(variant.bounds, sizes) else None


@dataclass(frozen=True)
class _ProfiledStep:
    """An observed step that fits, and whose plans are yet to be compiled."""

    calls: list[Call]
    trace: Trace
    least: int
    limit: int


class StepPlanCache:
    def __init__(self, graph: CapturedGraph, limit: BudgetResolver) -> None:
        self._graph, self._limit = graph, limit
        self._step_plans: list[StepPlan] = []
        self._profiled: _ProfiledStep | None = None
        self.headroom = 1.0  # how far beyond its sizes a new plan holds: see `Shapes.widen`
        self._last_sizes: Sizes | None = None
        self._refinements = 0
        self._surprise: dict[Key, Sizes] = {}  # the calls of a step that its course did not expect
        self._waited = 0

    def begin(self, sizes: Sizes) -> StepPlan | float:
        """The course for a step, or else the reach to plan with once the step has been observed."""
        self.settle()
        repeats, self._last_sizes = sizes == self._last_sizes, sizes
        covering = [step_plan for step_plan in self._step_plans if covers(step_plan.bounds, sizes)]
        step_plan = min(covering, key=lambda step_plan: volume(step_plan.bounds), default=None)
        headroom = self.headroom if step_plan is None else self._refine(step_plan, sizes, repeats)
        if headroom is None:
            assert step_plan is not None
            return step_plan
        if not (self._graph.may_be_alone and self._graph.has_loss):
            return headroom
        self._step_plans.append(StepPlan({(self._graph, 0): self._alone(sizes, headroom)}))
        return self._step_plans[-1]

    def lean(self, key: Key, sizes: Sizes, headroom: float | None) -> Variant:
        """For a call that no course has a plan for."""
        graph, expected = key[0], self._surprise.get(key, sizes)
        largest = {name: max(size, expected[name]) for name, size in sizes.items()}
        bounds = graph.shapes.widen(largest, self.headroom if headroom is None else headroom)
        if headroom is None:
            return graph.lean_covering(sizes) or graph.at(bounds).get(MinSaved())
        opens = key == (self._graph, 0) and graph.may_be_alone
        return graph.at(bounds).get(MinSaved(self._limit.negligible if opens else 0))

    def forget(self, step_plan: StepPlan, calls: Sequence[Call]) -> None:
        """A step on this course made more calls than it was planned for, or larger ones."""
        self._step_plans = [other for other in self._step_plans if other is not step_plan]
        self._surprise, self._waited = {call.key: call.sizes for call in calls}, 0
        self._graph.may_be_alone = False

    def learn(self, calls: list[Call], trace: Trace, weight_bytes: int) -> BudgetError | None:
        """Take in an observed step. Returns the error if it cannot fit."""
        if len(calls) > 1:
            self._graph.may_be_alone = False
        profiled = self._profiled_at_bounds(calls, trace, weight_bytes)
        if profiled.least > profiled.limit and any(c.variant.bounds != c.sizes for c in calls):
            self.headroom /= 2
            exact = [replace(c, variant=c.key[0].at(c.sizes).get(MinSaved())) for c in calls]
            profiled = self._profiled_at_bounds(exact, trace, weight_bytes)
        if profiled.least > profiled.limit:
            return shortfall(
                profiled.trace, [call.variant for call in profiled.calls], profiled.limit
            )
        self._waited += 1
        if self._waited > _PATIENCE or self._surprise.keys() <= {call.key for call in calls}:
            self._profiled, self._surprise = profiled, {}
        return None

    def settle(self) -> StepPlan | None:
        """Compile the plans for the step that was observed last, unless that has been done."""
        profiled, self._profiled = self._profiled, None
        if profiled is None:
            return None
        slots = _slots(profiled.calls)
        variants = settle(profiled.trace, slots, profiled.limit)
        report = summarize(profiled.trace, slots, variants, profiled.limit)
        for caveat in report.caveats if self._limit.is_given else ():
            warnings.warn(f"remat: {caveat}", stacklevel=2)
        keys = (call.key for call in profiled.calls)
        self._step_plans.append(StepPlan(dict(zip(keys, variants, strict=True)), report))
        return self._step_plans[-1]

    def _refine(self, step_plan: StepPlan, sizes: Sizes, repeats: bool) -> float | None:
        """The reach of a tighter course, if one is due."""
        costs_time = any(v.outcome.report.added_compute for v in step_plan.variants.values())
        headroom = 0.0 if repeats and self._refinements < _EXACT_REFINEMENTS else _REFINED_HEADROOM
        loose = volume(sizes) * 2**headroom < 0.92 * volume(step_plan.bounds)
        if not (costs_time and loose) or self._graph.shapes.are_declared:
            return None
        step_plan.loose_uses += 1
        due = repeats or step_plan.loose_uses >= _USES_BEFORE_REFINING
        if not due or self._refinements == _MAX_REFINEMENTS:
            return None
        step_plan.loose_uses, self._refinements = 0, self._refinements + 1
        return min(self.headroom, headroom)

    def _alone(self, sizes: Sizes, headroom: float) -> Variant:
        graph = self._graph
        target = self._limit.target(graph.weight_bytes)
        if (bounds := graph.shapes.widen(sizes, headroom)) != sizes:
            try:
                return graph.at(bounds).get(target)
            except BudgetError:
                pass
        variant = graph.at(sizes).get(target)
        self.headroom /= 1 if bounds == sizes else 2
        return variant

    def _profiled_at_bounds(
        self, calls: list[Call], trace: Trace, weight_bytes: int
    ) -> _ProfiledStep:
        growth = max(c.key[0].shapes.growth(c.sizes, c.variant.bounds) for c in calls)
        trace, slots = trace.scaled(growth), _slots(calls)

        def baseline() -> int:
            fastest = (slot.menu.get(None) if slot.menu else slot.lean for slot in slots)
            return max(trace.load([v.outcome.usage for v in fastest], guesses=False))

        least = max(trace.load([call.variant.outcome.usage for call in calls], guesses=False))
        return _ProfiledStep(
            calls, trace, least, self._limit.resolve(least, baseline, weight_bytes)
        )


def _slots(calls: Sequence[Call]) -> list[Slot]:
    return [
        Slot(call.variant, None if call.is_steady else call.key[0].at(call.variant.bounds))
        for call in calls
    ]
