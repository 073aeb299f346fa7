"""Keeps the plans for the steps that begin with one graph, by the bounds on their sizes.

A step first runs on lean plans while it is profiled, and gets its own plans as the next one begins. Only
a graph that shows itself to be the whole step is planned at once, until a step is seen to be more. A new
plan has headroom: it is made for somewhat larger sizes, so that a batch which grows needs no new one.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from remat.budget import Bytes, Least, Share
from remat.compile.advice import out_of_reach
from remat.compile.driver import CompiledPlan
from remat.device.allocator import allocator_of
from remat.device.model import model_of
from remat.errors import BudgetError
from remat.plan.allocate import Trace
from remat.plan.objective import UNLIMITED, Fastest, MinSaved
from remat.plan.units import CallSite, assign_plans
from remat.runtime import summary
from remat.runtime.captured import Extent
from remat.runtime.footprint import weights_among
from remat.runtime.layouts import Layout, Layouts
from remat.runtime.profiler import StepProfiler
from remat.runtime.resolver import BudgetResolver
from remat.runtime.shapes import FULL_HEADROOM, Sizes, volume
from remat.runtime.sole_graph import LOSS_TERMS, plan_with_headroom
from remat.runtime.split import Gradients
from remat.runtime.split_report import joined
from remat.runtime.step_plan import (
    AIM_IF_SIZES_VARY,
    Call,
    Key,
    ObservedStep,
    Overrun,
    ProfiledStep,
    StepPlan,
)

# Sizes that keep coming get a plan of their own, if theirs was made for larger ones. The first few such
# plans are exact. If more are needed the sizes evidently drift, and the plans get a little headroom.
_EXACT_REFINEMENTS, _MAX_REFINEMENTS, _REFINED_HEADROOM = 6, 12, 0.2
# Unless the same sizes come twice in a row, that waits until it could have saved the time of a compile.
_COMPILE_SECONDS = 20.0
_PATIENCE = 8  # steps to wait for one that is as large as a surprise was
_WORTH_A_PLAN = 0.03  # of the peak


@dataclass
class History:
    """What a backend's steps have shown, whichever graph they began with."""

    has_seen_more: bool = False  # than one call of one graph, in a step
    has_been_surprised: bool = False  # by eager code, after which a step is no longer refused
    is_tight: bool = False  # a split graph did not fit, so each takes its leanest layout
    highest_peak: int = 0  # above its budget, that the user has been warned of

    def news(self, step: ProfiledStep) -> bool:
        """Returns whether a step may exceed its budget by more than any has, and remembers it."""
        is_news = step.peak > max(step.limit, self.highest_peak)
        self.highest_peak = step.peak if is_news else self.highest_peak
        return is_news


class StepPlanCache:
    """Chooses the plans for each step that begins with one graph, and makes those that it lacks."""

    def __init__(
        self, graph: Layouts, budget: BudgetResolver, history: History, *, adds_in_place: bool
    ) -> None:
        self._layouts, self._graph, self.adds_in_place = graph, graph.whole, adds_in_place
        self._budget, self._history = budget, history
        self._tries_again = False  # with leaner layouts than those of the step that is profiled
        self._step_plans: list[StepPlan] = []
        self._profiled: ProfiledStep | None = None  # whose plans are yet to be compiled
        self._headroom = FULL_HEADROOM  # of new plans
        self._lean_headroom: float | None = None  # in the present step, or None if it has a plan
        self._last_sizes: Sizes | None = None
        self._refinements = self._waited = self._most_carried = 0
        self._surprise: ObservedStep | None = None  # a step that its plan did not expect
        self._reserve = 0  # for what the allocator has counted, and no profile explains
        self._weights: list[weakref.ref[torch.Tensor]] = []  # that the last profiled step trained

    @property
    def weights(self) -> list[torch.Tensor]:
        return [weight for ref in self._weights if (weight := ref()) is not None]

    def is_whole_step(self, layouts: Layouts, gradients: Gradients) -> bool:
        """Returns whether a graph shows itself to be all of its step, which then needs no profile."""
        self._history.has_seen_more |= gradients.are_hooked  # only a profile shows what hooks do
        return layouts.whole is self._graph and self._extent is Extent.STEP

    def keep(self, step_plan: StepPlan, sizes: Sizes, headroom: float = FULL_HEADROOM) -> None:
        """Keeps the plan for a whole step. If it had to do without headroom, later ones ask for less."""
        self._step_plans.append(step_plan)
        self._headroom /= 1 if step_plan.bounds == self._graph.shapes.widen(sizes, headroom) else 2

    def compile_lean(
        self, layouts: Layouts, inputs: Sequence[Any], is_sole: Callable[[], bool]
    ) -> None:
        """Compiles the lean plans that a new graph's first call will need.

        If the graph seems to be the only one, and `is_sole` agrees, it is refused before it runs.
        """
        graph, sizes = layouts.whole, layouts.whole.shapes.traced
        gradients = Gradients.of(weights_among(inputs), model_of(graph.device))
        if graph is self._graph:
            self.begin_lean()
        if split := self.lean_layout(layouts, sizes, inputs):
            plans = [self.lean(key, sizes) for key in split.keys]
            report = joined(split, plans, gradients._replace(carried=0)).report
        else:
            report = self.lean((graph, 0), sizes).report
        budget = self._budget.resolve(graph.weight_bytes)
        is_over = isinstance(budget, Bytes) and report.peak_bytes > budget.count
        is_only = graph is self._graph and self._extent is Extent.MODEL
        if is_over and is_only and not sizes and is_sole():
            assert isinstance(budget, Bytes)
            least = report.peak_bytes + LOSS_TERMS * allocator_of(graph.device).scalars
            raise out_of_reach(budget.count, least, report.at_peak, [report])

    def begin(self, sizes: Sizes, gradients: Gradients) -> StepPlan | None:
        """Returns the plan for a step with these sizes and gradients, or None if it needs a profile."""
        profiled, self._profiled, carried = self._profiled, None, gradients.carried
        if profiled is not None:
            self._step_plans.append(self._plan_step(profiled, compiles=True))
        repeats, self._last_sizes = sizes == self._last_sizes, sizes
        self._most_carried = max(self._most_carried, carried)
        suited = [each for each in self._step_plans if each.suits(sizes, carried)]
        suited = [each for each in suited if each.footprint.has_hooks >= gradients.are_hooked]
        if isinstance(self._budget.resolve(0), Least):  # which leaves no room to spare
            suited = [each for each in suited if carried <= each.footprint.carried]
        known = min(suited, key=lambda p: (volume(p.bounds), p.footprint.carried), default=None)
        if known is not None and not carried:
            known = self._for_fresh_gradients(known)
        headroom = self._headroom if known is None else self._refine(known, sizes, repeats)
        if headroom is not None and self.is_whole_step(self._layouts, gradients):
            most = carried and self._most_carried
            if whole := plan_with_headroom(self._layouts, sizes, headroom, self._budget, most):
                self.keep(whole, sizes, headroom)
                known, headroom = whole, None
        self._lean_headroom = headroom
        return known if headroom is None else None

    def begin_lean(self) -> None:
        """Begins a step that runs on lean plans, whatever plans there are for it."""
        self._lean_headroom = self._headroom

    def preview(self) -> StepPlan | None:
        """Returns the plan that the next step will compile, by estimates, if there is one."""
        return self._plan_step(self._profiled, compiles=False) if self._profiled else None

    def lean_layout(self, layouts: Layouts, sizes: Sizes, args: Sequence[Any]) -> Layout:
        """Returns the layout for a graph that the present step has no plan for."""
        graph, history = layouts.whole, self._history
        gradients = Gradients.of(weights_among(args), model_of(graph.device))
        budget = self._budget.resolve(graph.weight_bytes)
        layout, fits = next(layouts.fitting(sizes, budget, gradients, is_tight=history.is_tight))
        history.is_tight |= layout is not None and not fits and isinstance(budget, Bytes)
        return layout

    def lean(self, key: Key, sizes: Sizes) -> CompiledPlan:
        """Returns the plan for a call that the present step has no plan for."""
        graph, headroom = key[0], self._lean_headroom
        surprising = self._surprise.calls if self._surprise else ()
        expected = next((call.sizes for call in surprising if call.key == key), sizes)
        largest = {name: max(size, expected[name]) for name, size in sizes.items()}
        bounds = graph.shapes.widen(largest, self._headroom if headroom is None else headroom)
        if headroom is None:
            return graph.lean_covering(sizes) or graph.at(bounds).compile(MinSaved())
        opens = key == (self._graph, 0) and self._extent is not Extent.PART
        return graph.at(bounds).compile(MinSaved(self._budget.negligible if opens else 0))

    def forget(self, step_plan: StepPlan, step: ObservedStep, overrun: Overrun | None) -> None:
        """Drops a plan that a step did not keep to, or all plans if that step may have overrun."""
        kept = () if overrun else self._step_plans
        self._step_plans = [other for other in kept if other is not step_plan]
        self._surprise, self._waited, self._history.has_seen_more = step, 0, True
        self._history.has_been_surprised |= all(c.key in step_plan.plans for c in step.calls)

    def refusal(self, step: ObservedStep, profiler: StepProfiler) -> BudgetError | None:
        """Returns the error to raise if a step, as far as it has been profiled, is sure not to fit."""
        if self._history.has_been_surprised or step.retains or self._extent is Extent.STEP:
            return None
        profiled = self._fitted(step, profiler.trace(), profiler.weight_bytes)
        if profiled.least <= profiled.limit:
            return None
        self._tries_again = any(step.layouts.values()) and not self._history.is_tight
        self._history.is_tight = True
        return None if self._tries_again else summary.shortfall(profiled)

    def learn(
        self, step: ObservedStep, profiler: StepProfiler, *, is_typical: bool
    ) -> ProfiledStep:
        """Takes in a profiled step, to plan for it unless a larger one is expected. Returns it."""
        trace = profiler.trace().reserving(step.footprint.returned)
        profiled = self._fitted(step, trace, profiler.weight_bytes)
        tries_again, self._tries_again = self._tries_again, False
        if tries_again or not is_typical:
            return profiled
        self._history.has_seen_more |= len(step.calls) > 1
        self._weights = list(map(weakref.ref, profiler.weights))
        pairs = zip(step.calls, profiled.calls, strict=True)
        self._headroom /= 2 if any(a.plan.bounds != b.plan.bounds for a, b in pairs) else 1
        surprise, footprint, lacking = self._surprise, profiled.footprint, 0
        if surprise is not None:
            self._waited += 1
            seen = replace(surprise.footprint, carried=0, accumulated=0)
            footprint, lacking = footprint | seen, sum(seen.beyond(footprint).values())
            has_calls = {call.key for call in surprise.calls} <= {call.key for call in step.calls}
            is_alike = has_calls and step.retains >= surprise.retains and not lacking
            if not is_alike and self._waited <= _PATIENCE:
                return profiled
            if [call.key for call in surprise.calls] == [call.key for call in step.calls]:
                explained = max(trace.load([call.plan.usage for call in surprise.calls])) + lacking
                self._reserve = max(self._reserve, surprise.reading.peak - explained)
        trace = profiled.trace.reserving(self._reserve + lacking)
        self._profiled, self._surprise = replace(profiled, trace=trace, footprint=footprint), None
        return replace(profiled, trace=profiled.trace.reserving(self._reserve))

    @property
    def _extent(self) -> Extent:
        return Extent.PART if self._history.has_seen_more else self._graph.extent

    def _for_fresh_gradients(self, step_plan: StepPlan) -> StepPlan:
        """Returns a plan like this one that leaves no room for earlier gradients, if that gains."""
        if step_plan.footprint.carried < _WORTH_A_PLAN * step_plan.peak or not step_plan.costs_time:
            return step_plan
        if (profiled := step_plan.profiled) is None:
            fresh = plan_with_headroom(self._layouts, step_plan.bounds, 0.0, self._budget, 0)
        else:
            footprint = replace(profiled.footprint, carried=0, accumulated=0)
            profiled = replace(
                profiled, footprint=footprint, trace=profiled.trace.without_carried()
            )
            fresh = self._plan_step(self._with_share(profiled), compiles=True)
        assert fresh is not None
        self._step_plans.append(fresh)
        return fresh

    def _refine(self, step_plan: StepPlan, sizes: Sizes, repeats: bool) -> float | None:
        """Returns the headroom of a plan that suits these sizes better, if one is due."""
        headroom = 0.0 if repeats and self._refinements < _EXACT_REFINEMENTS else _REFINED_HEADROOM
        loose = volume(sizes) * 2**headroom < 0.92 * volume(step_plan.bounds)
        if not (step_plan.costs_time and loose) or self._graph.shapes.are_declared:
            return None
        step_plan.seconds_lost += step_plan.added_seconds * volume(sizes) / volume(step_plan.bounds)
        due = repeats or step_plan.seconds_lost >= _COMPILE_SECONDS
        if not due or self._refinements == _MAX_REFINEMENTS:
            return None
        step_plan.seconds_lost, self._refinements = 0.0, self._refinements + 1
        return min(self._headroom, headroom)

    def _fitted(self, step: ObservedStep, trace: Trace, weight_bytes: int) -> ProfiledStep:
        """Returns a step at its plans' bounds or, if it fits better there, at its own sizes."""
        wide = self._at_bounds(step, step.calls, trace, weight_bytes)
        if wide.peak <= wide.limit or all(call.plan.bounds == call.sizes for call in step.calls):
            return wide
        calls = [replace(c, plan=c.key[0].at(c.sizes).compile(MinSaved())) for c in step.calls]
        exact = self._at_bounds(step, calls, trace, weight_bytes)
        return exact if exact.peak <= exact.limit or wide.least > wide.limit else wide

    def _at_bounds(
        self, step: ObservedStep, calls: list[Call], trace: Trace, weight_bytes: int
    ) -> ProfiledStep:
        growth = max(c.key[0].shapes.growth(c.sizes, c.plan.bounds) for c in calls)
        trace, footprint = trace.scaled(growth), step.footprint.scaled(growth)
        budget = self._budget.resolve(weight_bytes)
        limit = budget.count if isinstance(budget, Bytes) else UNLIMITED
        return self._with_share(
            ProfiledStep(calls, step.layouts, step.events, footprint, trace, limit)
        )

    def _with_share(self, profiled: ProfiledStep) -> ProfiledStep:
        """Returns the step with the limit that the budget comes to, if that is a fraction."""
        if not isinstance(budget := self._budget.resolve(0), Share) or budget.fraction == 1:
            return profiled
        fastest = (c.unit.audit(Fastest()) if c.unit else c.plan for c in profiled.calls)
        limit = budget.of(profiled.trace.certain_peak([plan.usage for plan in fastest]))
        if profiled.least <= limit:
            self._budget.granted = max(self._budget.granted, limit)
            return replace(profiled, limit=limit)
        return replace(profiled, limit=max(limit, self._budget.granted))

    def _plan_step(self, profiled: ProfiledStep, *, compiles: bool) -> StepPlan:
        calls, trace, limit = profiled.calls, profiled.trace, profiled.limit
        if isinstance(self._budget.resolve(0), Least):
            limit = trace.certain_peak(profiled.usages)
        sites = [CallSite(call.plan.usage, call.unit) for call in calls]
        varies = any(call.key[0].has_sizes_from_data for call in calls)
        aim = int(AIM_IF_SIZES_VARY * limit) if varies else limit
        chosen = assign_plans(trace, sites, aim, prepares=compiles)
        plans = [call.plan for call in calls]
        preview = functools.cache(lambda unit, objective: unit.preview(objective))
        for index, objective in chosen.items():
            plans[index] = preview(calls[index].unit, objective)
        report = summary.summarize(trace, plans, [call.unit for call in calls], limit)
        return StepPlan(
            {call.key: plan for call, plan in zip(calls, plans, strict=True)},
            profiled.layouts,
            profiled.events,
            profiled.footprint,
            peak=report.peak_bytes,
            held=trace.held_at_first_backward([plan.usage for plan in plans]),
            limit=profiled.limit,
            report=report,
            profiled=profiled,
        )
