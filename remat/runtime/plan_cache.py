"""Keeps the plans for the steps that begin with one graph, by the bounds on their sizes.

A graph that holds its loss, and seems to be the whole step, is planned at once. Any other step first
runs on lean plans while it is profiled, and gets its own plans as the next one begins. A new plan has
headroom: it is made for somewhat larger sizes, so that a batch which grows needs no new one.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from remat.budget import Bytes, Share
from remat.compile.advice import out_of_reach
from remat.compile.driver import CompiledPlan, GraphUnit
from remat.device.allocator import allocator_of
from remat.errors import BudgetError
from remat.plan.allocate import Trace
from remat.plan.objective import UNLIMITED, Fastest, MinSaved
from remat.plan.units import CallSite, assign_plans
from remat.report.records import StepReport
from remat.runtime.captured import CapturedGraph
from remat.runtime.resolver import BudgetResolver
from remat.runtime.shapes import Sizes, covers, volume
from remat.runtime.summary import shortfall, summarize

Key: TypeAlias = tuple[CapturedGraph, int]
"""A graph, and how often it has run before in the step."""

# Sizes that keep coming get a plan of their own, if theirs was made for larger ones. The first few such
# plans are exact. If more are needed the sizes evidently drift, and the plans get a little headroom.
_EXACT_REFINEMENTS, _MAX_REFINEMENTS, _REFINED_HEADROOM = 6, 12, 0.2
_USES_BEFORE_REFINING = 32  # unless the same sizes come twice in a row
_PATIENCE = 8  # steps to wait for one that is as large as a surprise was
_LOSS_TERMS = 4  # allowed for in a loss that has not been seen yet


@dataclass(frozen=True)
class Call:
    """One call of a graph in a step that has run."""

    key: Key
    sizes: Sizes
    plan: CompiledPlan
    may_be_replayed: bool = False  # by a checkpoint, so it runs the graph's `replay_safe_plan`

    @property
    def unit(self) -> GraphUnit | None:
        return None if self.may_be_replayed else self.key[0].at(self.plan.bounds)


@dataclass
class StepPlan:
    """A plan for each call of a step. The first one's bounds tell which steps it is for."""

    plans: dict[Key, CompiledPlan]
    report: StepReport | None = None  # None for a graph that is the whole step
    loose_uses: int = 0  # by steps that were much smaller than its bounds

    @property
    def bounds(self) -> Sizes:
        return next(iter(self.plans.values())).bounds

    def plan_for(self, key: Key, sizes: Sizes) -> CompiledPlan | None:
        plan = self.plans.get(key)
        return plan if plan and covers(plan.bounds, sizes) else None


class _ProfiledStep(NamedTuple):
    """A step that has run on lean plans, as it would be at the bounds of those plans."""

    calls: list[Call]
    trace: Trace
    least: int  # its peak on those plans
    limit: int


class StepPlanCache:
    """Chooses the plans for each step that begins with one graph, and makes those that it lacks."""

    def __init__(self, graph: CapturedGraph, budget: BudgetResolver) -> None:
        self._graph, self._budget = graph, budget
        self._step_plans: list[StepPlan] = []
        self._profiled: _ProfiledStep | None = None  # whose plans are yet to be compiled
        self._headroom = 1.0  # of new plans: see `Shapes.widen`
        self._lean_headroom: float | None = None  # in the present step, or None if it has a plan
        self._last_sizes: Sizes | None = None
        self._refinements = self._waited = 0
        self._surprise: dict[Key, Sizes] = {}  # the calls of a step that its plan did not expect

    def compile_first_plan(self, graph: CapturedGraph, is_sole: Callable[[], bool]) -> None:
        """Compiles the plan that a new graph's first call is likely to need, while Dynamo watches.

        If the graph seems to be the whole step, and `is_sole` agrees, it is refused before it runs.
        """
        sizes = graph.shapes.traced
        graph.may_be_alone &= graph is self._graph
        try:
            if graph is self._graph and self.begin(sizes):
                return
        except BudgetError:
            if not sizes:
                raise
            self._lean_headroom = 0.0  # smaller sizes may fit, so the error is left to the call
        report = self.lean((graph, 0), sizes).report
        budget = self._budget.resolve(graph.weight_bytes)
        is_over = isinstance(budget, Bytes) and report.peak_bytes > budget.count
        if is_over and graph.may_be_alone and not sizes and is_sole():
            assert isinstance(budget, Bytes)
            least = report.peak_bytes + _LOSS_TERMS * allocator_of(graph.device).scalars
            raise out_of_reach(budget.count, least, report.at_peak, [report])

    def begin(self, sizes: Sizes) -> StepPlan | None:
        """Returns the plan for a step with these sizes, or None if it has to be profiled first."""
        profiled, self._profiled = self._profiled, None
        if profiled is not None:
            self._step_plans.append(step_plan := _plan_step(profiled, compiles=True))
            caveats = step_plan.report.caveats if step_plan.report else ()
            for caveat in caveats if self._budget.is_given else ():
                warnings.warn(f"remat: {caveat}", stacklevel=2)
        repeats, self._last_sizes = sizes == self._last_sizes, sizes
        covering = [each for each in self._step_plans if covers(each.bounds, sizes)]
        known = min(covering, key=lambda each: volume(each.bounds), default=None)
        headroom = self._headroom if known is None else self._refine(known, sizes, repeats)
        if headroom is not None and self._graph.may_be_alone and self._graph.has_loss:
            known, headroom = StepPlan({(self._graph, 0): self._alone(sizes, headroom)}), None
            self._step_plans.append(known)
        self._lean_headroom = headroom
        return known if headroom is None else None

    def begin_lean(self) -> None:
        """Begins a step that runs on lean plans, whatever plans there are for it."""
        self._lean_headroom = self._headroom

    def preview(self) -> StepPlan | None:
        """Returns the plan that the next step will compile, by estimates, if there is one."""
        return self._profiled and _plan_step(self._profiled, compiles=False)

    def lean(self, key: Key, sizes: Sizes) -> CompiledPlan:
        """Returns the plan for a call that the present step has no plan for."""
        graph, expected, headroom = key[0], self._surprise.get(key, sizes), self._lean_headroom
        largest = {name: max(size, expected[name]) for name, size in sizes.items()}
        bounds = graph.shapes.widen(largest, self._headroom if headroom is None else headroom)
        if headroom is None:
            return graph.lean_covering(sizes) or graph.at(bounds).compile(MinSaved())
        opens = key == (self._graph, 0) and graph.may_be_alone
        return graph.at(bounds).compile(MinSaved(self._budget.negligible if opens else 0))

    def forget(self, step_plan: StepPlan, calls: Sequence[Call]) -> None:
        """Drops a plan whose step made more calls than it was made for, or larger ones."""
        self._step_plans = [other for other in self._step_plans if other is not step_plan]
        self._surprise, self._waited = {call.key: call.sizes for call in calls}, 0
        self._graph.may_be_alone = False

    def learn(self, calls: list[Call], trace: Trace, weight_bytes: int) -> BudgetError | None:
        """Takes in a profiled step. Returns the error to raise if it cannot fit."""
        self._graph.may_be_alone &= len(calls) <= 1
        profiled = self._at_bounds(calls, trace, weight_bytes)
        if profiled.least > profiled.limit and any(c.plan.bounds != c.sizes for c in calls):
            self._headroom /= 2
            exact = [replace(c, plan=c.key[0].at(c.sizes).compile(MinSaved())) for c in calls]
            profiled = self._at_bounds(exact, trace, weight_bytes)
        if profiled.least > profiled.limit:
            return shortfall(profiled.trace, [call.plan for call in profiled.calls], profiled.limit)
        self._waited += 1
        if self._waited > _PATIENCE or self._surprise.keys() <= {call.key for call in calls}:
            self._profiled, self._surprise = profiled, {}
        return None

    def _refine(self, step_plan: StepPlan, sizes: Sizes, repeats: bool) -> float | None:
        """Returns the headroom of a plan that suits these sizes better, if one is due."""
        costs_time = any(plan.report.added_compute for plan in step_plan.plans.values())
        headroom = 0.0 if repeats and self._refinements < _EXACT_REFINEMENTS else _REFINED_HEADROOM
        loose = volume(sizes) * 2**headroom < 0.92 * volume(step_plan.bounds)
        if not (costs_time and loose) or self._graph.shapes.are_declared:
            return None
        step_plan.loose_uses += 1
        due = repeats or step_plan.loose_uses >= _USES_BEFORE_REFINING
        if not due or self._refinements == _MAX_REFINEMENTS:
            return None
        step_plan.loose_uses, self._refinements = 0, self._refinements + 1
        return min(self._headroom, headroom)

    def _alone(self, sizes: Sizes, headroom: float) -> CompiledPlan:
        graph, budget = self._graph, self._budget.resolve(self._graph.weight_bytes)
        tries = [(graph.shapes.widen(sizes, headroom), budget), (sizes, budget)]
        if (
            self._budget.granted
        ):  # a small batch is mostly gradients, so a fraction may be too little
            tries.append((sizes, Bytes(self._budget.granted)))
        for bounds, limit in tries:
            try:
                plan = graph.at(bounds).compile_whole_step(limit)
                break
            except BudgetError:
                if (bounds, limit) == tries[-1]:
                    raise
        self._headroom /= 1 if bounds == tries[0][0] else 2
        if isinstance(budget, Share):
            self._budget.granted = max(self._budget.granted, plan.report.budget_bytes or 0)
        return plan

    def _at_bounds(self, calls: list[Call], trace: Trace, weight_bytes: int) -> _ProfiledStep:
        trace = trace.scaled(max(c.key[0].shapes.growth(c.sizes, c.plan.bounds) for c in calls))
        limit = least = trace.certain_peak([call.plan.usage for call in calls])
        if isinstance(budget := self._budget.resolve(weight_bytes), Bytes):
            limit = budget.count
        elif budget == Share(1):
            limit = UNLIMITED  # all of the peak with no budget, whatever eager code adds to it
        elif isinstance(budget, Share):
            fastest = (call.unit.audit(Fastest()) if call.unit else call.plan for call in calls)
            limit = budget.of(trace.certain_peak([plan.usage for plan in fastest]))
            self._budget.granted = max(self._budget.granted, limit if least <= limit else 0)
            limit = limit if least <= limit else max(limit, self._budget.granted)
        return _ProfiledStep(calls, trace, least, limit)


def _plan_step(profiled: _ProfiledStep, *, compiles: bool) -> StepPlan:
    calls, trace, _, limit = profiled
    sites = [CallSite(call.plan.usage, call.unit) for call in calls]
    chosen = assign_plans(trace, sites, limit, prepares=compiles)
    plans, preview = [call.plan for call in calls], functools.cache(GraphUnit.preview)
    for index, objective in chosen.items():
        plans[index] = preview(calls[index].unit, objective)
    report = summarize(trace, plans, [call.unit for call in calls], limit)
    return StepPlan({call.key: plan for call, plan in zip(calls, plans, strict=True)}, report)
