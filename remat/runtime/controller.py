"""Chooses the plan for each call of each graph that shares a budget, and checks each step."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from remat._torch import autograd, backwards_in_pipeline_step, cuda, ddp_has_rebuilt_buckets
from remat.capture.remap import FqnRemap
from remat.compile.driver import CompiledPlan
from remat.device.model import model_of
from remat.errors import BudgetError, BudgetWarning
from remat.report.records import StepReport
from remat.runtime import summary
from remat.runtime.active_step import ActiveStep
from remat.runtime.captured import CapturedGraph
from remat.runtime.coverage import Coverage
from remat.runtime.footprint import gradient_bytes, weights_among
from remat.runtime.meter import AllocatorMeter, HeapMeter
from remat.runtime.plan_cache import History, StepPlanCache
from remat.runtime.profiler import StepProfiler
from remat.runtime.ranks import RankConsensus
from remat.runtime.resolver import BudgetResolver
from remat.runtime.step import DECLARED, State, Step
from remat.runtime.step_plan import StepPlan

_FRUITLESS_PROFILES = 3  # in a row, after which a loop is taken to have no backward


class StepController:
    """Begins and ends each step. One with no plan is profiled, and any other is verified."""

    def __init__(self, budget: BudgetResolver, device: torch.device, coverage: Coverage) -> None:
        self.budget, self._coverage, self._ranks = budget, coverage, RankConsensus(device)
        self._model, self._history = model_of(device), History()
        self._plan_caches: dict[CapturedGraph, StepPlanCache] = {}
        self._step: ActiveStep | None = None
        self._is_declared = False
        self._without_backward = 0  # steps in a row
        self._left_a_call_unused = False  # the step before did
        self._ddp_has_rebuilt: bool | None = None

    def plan_cache_for(self, graph: CapturedGraph) -> StepPlanCache:
        """Returns the plans of the step that is under way or, if none is, of one that begins here."""
        if self._step is not None and self._step.takes_a_call:
            return self._step.plan_cache
        if graph not in self._plan_caches:
            self._plan_caches[graph] = StepPlanCache(graph, self.budget, self._history)
        return self._plan_caches[graph]

    def carried_by(self, args: Sequence[Any]) -> int:
        """Returns the bytes of the gradients that the weights among a graph's inputs have now."""
        return gradient_bytes(weights_among(args), self._model)

    def call(self, graph: CapturedGraph, remap: FqnRemap, args: Sequence[Any]) -> Any:
        if autograd.backward_id() != -1:
            if self._step is None:
                self._coverage.runs_only_in_backward()
            return graph.replay_safe_plan.run(*args)
        sizes = graph.shapes.read(args)
        if self._step is None or not self._step.takes_a_call:
            if (backwards := backwards_in_pipeline_step()) == 0:
                return graph.replay_safe_plan.run(*args)
            self._end()
            self._begin(graph, args, DECLARED if self._is_declared else backwards or 1)
        assert self._step is not None
        return self._step.run(graph, remap, sizes, args)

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
            self._step.machine.end()
            self._step.profiler = None
        self._end()

    def plans(self) -> tuple[list[tuple[CompiledPlan, FqnRemap]], StepReport | None]:
        """Returns the plan for each call of a step like the latest, from now on."""
        if (step := self._step) is None:
            return [], None
        is_over = step.machine.state is State.OVER
        upcoming = step.step_plan or (step.plan_cache.preview() if is_over else None)
        if upcoming is None or step.has_left_plan:
            return list(zip((call.plan for call in step.calls), step.remaps, strict=True)), None
        plans = (upcoming.plans.get(call.key, call.plan) for call in step.calls)
        return list(zip(plans, step.remaps, strict=True)), upcoming.report

    def backward_began(self, step: ActiveStep) -> None:
        if step.profiler and not step.machine.backwards:
            self._ranks.announce()

    def backward_ended(self, step: ActiveStep) -> None:
        """Raises on every rank if one finds, after a first backward, that its step cannot fit."""
        error: BudgetError | None = None
        try:
            if step.profiler and step.machine.backwards == 1 and 0 in step.machine.reached:
                error = step.plan_cache.refusal(step.observed(), step.profiler)
                error = error and self._coverage.explained(error)
        finally:
            error = self._ranks.conclude(error)
        if error is not None:
            step.machine.end()
            step.profiler = None
            raise error
        if step.machine.state is State.OVER:
            self._review(step)

    def _begin(self, graph: CapturedGraph, args: Sequence[Any], least_backwards: int) -> None:
        is_first, plan_cache = self._step is None, self.plan_cache_for(graph)
        gradients = functools.partial(gradient_bytes, plan_cache.weights_with(args), self._model)
        plan: StepPlan | None = None
        carried = gradients()
        # DDP allocates its buckets a second time, as the step after its first backward begins.
        had_rebuilt, self._ddp_has_rebuilt = self._ddp_has_rebuilt, ddp_has_rebuilt_buckets()
        if is_rebuilding := had_rebuilt is False and self._ddp_has_rebuilt:
            plan_cache.begin_lean()
        else:
            plan = plan_cache.begin(graph.shapes.read(args), carried)
        machine, meter = Step(least_backwards), self._meter(carried, is_first)
        step = ActiveStep(machine, plan_cache, plan, meter, self._model, gradients, carried, self)
        if plan is None and not is_rebuilding and self._without_backward < _FRUITLESS_PROFILES:
            step.profiler = StepProfiler(graph.device)
        self._step = step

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
        if is_complete:
            self._review(step)
        else:
            step.profiler, self._without_backward = None, self._without_backward + 1

    def _review(self, step: ActiveStep) -> None:
        """Learns from a step that is over, and warns if it may have exceeded the budget."""
        # A first call that backward passed by was left over from an earlier step, unless it always is.
        is_unused = 0 not in step.machine.reached
        is_typical = not is_unused or self._left_a_call_unused
        self._left_a_call_unused, self._without_backward = is_unused, 0
        observed, profiler, step.profiler = step.observed(), step.profiler, None
        if profiler is not None:
            profiled = step.plan_cache.learn(observed, profiler, is_typical=is_typical)
            excess = summary.too_large(profiled) if self._history.news(profiled) else None
            if found := list(filter(None, (self._coverage.why_mostly_eager(profiled), excess))):
                warnings.warn("\n".join(found), BudgetWarning, stacklevel=1)
        elif step.step_plan is not None:
            overrun = step.step_plan.verify(observed)
            if is_typical and (overrun or step.has_left_plan):
                step.plan_cache.forget(step.step_plan, observed, overrun)
            if overrun:
                warnings.warn(summary.overran(overrun), BudgetWarning, stacklevel=1)
