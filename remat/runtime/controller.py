"""Chooses the plan for each call of each graph that shares a budget, and checks each step."""

import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from remat._torch import autograd, backwards_in_pipeline_step, cuda, ddp_has_rebuilt_buckets
from remat.budget import Least
from remat.capture.remap import FqnRemap
from remat.compile.driver import CompiledPlan
from remat.device.model import model_of
from remat.errors import BudgetError, BudgetWarning
from remat.passes import grad_ops
from remat.plan.objective import UNLIMITED
from remat.report.records import StepReport
from remat.runtime import summary
from remat.runtime.active_step import ActiveStep
from remat.runtime.coverage import Coverage
from remat.runtime.footprint import gradient_bytes, weights_among
from remat.runtime.layouts import Layouts
from remat.runtime.meter import AllocatorMeter, HeapMeter
from remat.runtime.plan_cache import History, StepPlanCache
from remat.runtime.profiler import StepProfiler
from remat.runtime.ranks import RankConsensus
from remat.runtime.resolver import BudgetResolver
from remat.runtime.split import Gradients
from remat.runtime.split_report import joined
from remat.runtime.step import DECLARED, State, Step
from remat.runtime.step_plan import StepPlan

_FRUITLESS_PROFILES = 3  # in a row, after which a loop is taken to have no backward


class StepController:
    """Begins and ends each step. One with no plan is profiled, and any other is verified."""

    def __init__(self, budget: BudgetResolver, device: torch.device, coverage: Coverage) -> None:
        self.budget, self._coverage, self._ranks = budget, coverage, RankConsensus(device)
        self._model, self._history = model_of(device), History()
        self._plan_caches: dict[tuple[Layouts, bool], StepPlanCache] = {}
        self._step: ActiveStep | None = None
        self._is_declared = False
        self._without_backward = 0  # steps in a row
        self._left_a_call_unused = False  # the step before did
        self._ddp_has_rebuilt: bool | None = None
        self._has_seen_tracing = False  # of a backward, by compiled autograd
        self._is_short_of_room = False  # for gradients beside those of an earlier pass
        self._may_add_in_place = True  # until a backward has had to return gradients after all

    def next_call(self, graph: Layouts, inputs: Sequence[Any]) -> tuple[StepPlanCache, Layouts]:
        """Returns the plans of the step that a call would be in, and the graph as it would run there."""
        if self._step is not None and self._step.takes_a_call:
            plan_cache = self._step.plan_cache
        else:
            plan_cache = self._plan_cache_for(graph, inputs)
        return plan_cache, _form_of(graph, inputs, plan_cache)

    def call(self, graph: Layouts, remap: FqnRemap, args: Sequence[Any]) -> Any:
        if autograd.backward_id() != -1 or (self._step and self._step.is_in_call):
            if self._step is None:
                self._coverage.runs_only_in_backward()
            return graph.whole.replay_safe_plan.run(*args)
        sizes = graph.whole.shapes.read(args)
        if self._step is None or not self._step.takes_a_call:
            if (backwards := backwards_in_pipeline_step()) == 0:
                return graph.whole.replay_safe_plan.run(*args)
            self._end()
            self._begin(graph, args, DECLARED if self._is_declared else backwards or 1)
        assert self._step is not None
        return self._step.run(_form_of(graph, args, self._step.plan_cache), remap, sizes, args)

    @property
    def held(self) -> int:
        """Returns the bytes that are known to count against the budget now."""
        return self._step.held if self._step else 0

    @property
    def highest_call(self) -> int:
        """Returns the highest peak of any call in the latest step."""
        return max((c.plan.usage.peak for c in self._step.calls), default=0) if self._step else 0

    def note_unplanned(self, peak: int) -> None:
        """Counts a graph with no backward, which runs now, in the step that is under way."""
        if self._step is not None and self._step.takes_a_call and self._step.machine.in_flight:
            self._step.note_unplanned(peak)

    def begin_declared_step(self) -> None:
        self._end()
        self._is_declared = self._history.has_seen_more = True

    def end_declared_step(self, *, has_failed: bool) -> None:
        self._is_declared = False
        if has_failed and self._step is not None:
            self._step.abandon()
        self._end()

    def plans(self) -> tuple[list[tuple[CompiledPlan, FqnRemap]], StepReport | None]:
        """Returns the plan for each call of a step like the latest, from now on."""
        if (step := self._step) is None:
            return [], None
        is_over = step.machine.state is State.OVER
        upcoming = step.step_plan or (step.plan_cache.preview() if is_over else None)
        if step.has_left_plan:
            upcoming = None
        plans = [upcoming.plans.get(c.key, c.plan) if upcoming else c.plan for c in step.calls]
        limit = upcoming.limit if upcoming and not upcoming.profiled else UNLIMITED
        join, found = functools.cache(joined), []
        for split, remap, first in step.visits:
            count = len(split.pieces) if split else 1
            if len(own := tuple(plans[first : first + count])) == count:
                found.append((join(split, own, step.gradients, limit) if split else own[0], remap))
        return found, upcoming.report if upcoming else None

    def backward_began(self, step: ActiveStep) -> None:
        if step.profiler and not step.machine.backwards:
            self._ranks.announce()

    def backward_ended(self, step: ActiveStep) -> None:
        """Raises on every rank if one finds, after a first backward, that its step cannot fit."""
        error: BudgetError | None = None
        try:
            is_first = step.machine.backwards == 1 and 0 in step.machine.reached
            if step.profiler and is_first and not self._coverage.has_missed_a_block:
                error = step.plan_cache.refusal(step.observed(), step.profiler)
                error = error and self._coverage.explained(error)
        finally:
            error = self._ranks.conclude(error)
        if error is not None:
            step.abandon()
            raise error
        if step.machine.state is State.OVER:
            self._review(step)

    def _begin(self, graph: Layouts, args: Sequence[Any], least_backwards: int) -> None:
        is_first, plan_cache = self._step is None, self._plan_cache_for(graph, args)
        gradients = Gradients.of(weights := self._weights_of_step(graph, args), self._model)
        plan: StepPlan | None = None
        # DDP allocates its buckets a second time, as the step after its first backward begins.
        had_rebuilt, self._ddp_has_rebuilt = self._ddp_has_rebuilt, ddp_has_rebuilt_buckets()
        if is_rebuilding := had_rebuilt is False and self._ddp_has_rebuilt:
            plan_cache.begin_lean()
        else:
            plan = plan_cache.begin(graph.whole.shapes.read(args), gradients)
        machine, meter = Step(least_backwards), self._meter(gradients.carried, is_first)
        step = ActiveStep(machine, plan_cache, plan, meter, self._model, weights, gradients, self)
        if plan is None and not is_rebuilding and self._without_backward < _FRUITLESS_PROFILES:
            step.profiler = StepProfiler(graph.whole.device)
        self._step = step

    def _plan_cache_for(self, graph: Layouts, args: Sequence[Any]) -> StepPlanCache:
        """Returns the plans for a step that begins with this call."""
        in_place = self._adds_in_place(self._weights_of_step(graph, args))
        if (graph, in_place) not in self._plan_caches:
            first = graph.adding_in_place if in_place else graph
            made = StepPlanCache(first, self.budget, self._history, adds_in_place=in_place)
            self._plan_caches[graph, in_place] = made
        return self._plan_caches[graph, in_place]

    def _weights_of_step(self, graph: Layouts, args: Sequence[Any]) -> list[torch.Tensor]:
        """Returns the weights that a step is known to train, if it begins with this call."""
        caches = (self._plan_caches.get((graph, in_place)) for in_place in (False, True))
        profiled = max((cache.weights for cache in caches if cache), key=len, default=None)
        return profiled or weights_among(args)

    def _adds_in_place(self, weights: Sequence[torch.Tensor]) -> bool:
        """Returns whether a step is to add to `.grad` in place, which takes plans of its own."""
        large = list(filter(grad_ops.is_large, weights))
        if not (self._may_add_in_place and large and _are_open(large)):
            return False
        if not self._is_short_of_room:
            last = self._step and (self._step.step_plan or self._step.plan_cache.preview())
            carried = gradient_bytes(weights, self._model)
            is_least = isinstance(self.budget.resolve(0), Least)
            self._is_short_of_room = is_least or not (last and last.has_room_for(carried))
        return self._is_short_of_room

    def _meter(self, carried: int, is_first: bool) -> AllocatorMeter | HeapMeter:
        device = self._model.device
        if device.type in ("cpu", "meta"):
            return HeapMeter()
        lasting = cuda.lasting_workspace_bytes(device) if is_first and device.type == "cuda" else 0
        return AllocatorMeter(device, carried - lasting)

    def _end(self) -> None:
        """Ends a step that no backward has ended."""
        self._ranks.withdraw()
        if (step := self._step) is None or step.machine.state is State.OVER:
            return
        is_complete = step.machine.state is State.WAITING
        step.machine.end()
        if step.backward_was_traced and self.budget.binds and not self._has_seen_tracing:
            self._has_seen_tracing, self._may_add_in_place = True, False
            warnings.warn(summary.NOT_CHECKED, BudgetWarning, stacklevel=1)
        if is_complete:
            self._review(step)
        else:
            step.abandon()
            self._without_backward += 1

    def _review(self, step: ActiveStep) -> None:
        """Learns from a step that is over, and warns if it may have exceeded the budget."""
        # A first call that backward passed by was left over from an earlier step, unless it always is.
        is_unused = 0 not in step.machine.reached
        has_missed, self._coverage.has_missed_a_block = self._coverage.has_missed_a_block, False
        is_typical = (not is_unused or self._left_a_call_unused) and not has_missed
        self._left_a_call_unused, self._without_backward = is_unused, 0
        observed, profiler, step.profiler = step.observed(), step.profiler, None
        self._may_add_in_place &= not observed.footprint.returned
        if profiler is not None:
            profiled = step.plan_cache.learn(observed, profiler, is_typical=is_typical)
            excess = summary.too_large(profiled) if self._history.news(profiled) else None
            why = None if has_missed else self._coverage.why_mostly_eager(profiled)
            if found := list(filter(None, (why, excess))):
                warnings.warn("\n".join(found), BudgetWarning, stacklevel=1)
        elif step.step_plan is not None:
            overrun = step.step_plan.verify(observed)
            if is_typical and (overrun or step.has_left_plan):
                step.plan_cache.forget(step.step_plan, observed, overrun)
            if overrun:
                warnings.warn(summary.overran(overrun), BudgetWarning, stacklevel=1)


def _form_of(graph: Layouts, args: Sequence[Any], plan_cache: StepPlanCache) -> Layouts:
    """Returns the graph as this call runs it: adding to `.grad` in place, or returning gradients."""
    in_place = plan_cache.adds_in_place and _are_open(args[at] for at in graph.whole.large_weights)
    return graph.adding_in_place if in_place else graph


def _are_open(weights: Iterable[torch.Tensor]) -> bool:
    # Under saved-tensor hooks, a checkpoint may replay the call, with the plan that returns gradients.
    return autograd.active_hooks() is None and all(map(grad_ops.is_open, weights))
