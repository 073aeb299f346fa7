"""Chooses the plan for each call of each graph that shares a budget."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from remat._torch import autograd, ddp_has_rebuilt_buckets
from remat.capture.remap import FqnRemap
from remat.compile.driver import CompiledPlan
from remat.errors import BudgetError
from remat.report.records import StepReport
from remat.runtime.active_step import ActiveStep
from remat.runtime.captured import CapturedGraph
from remat.runtime.plan_cache import StepPlan, StepPlanCache
from remat.runtime.profiler import StepProfiler
from remat.runtime.ranks import RankConsensus
from remat.runtime.resolver import BudgetResolver
from remat.runtime.shapes import Sizes

_FRUITLESS_PROFILES = 3  # in a row, after which a loop is taken to have no backward

_SURPRISE = (
    "remat: this step ran more graphs, or larger ones, than the steps before it, and so may have "
    "exceeded the budget. Later steps will allow for them."
)


class StepController:
    """Tells where each step begins and ends, and has it profiled if it has no plan yet."""

    def __init__(self, budget: BudgetResolver, device: torch.device) -> None:
        self._budget, self._ranks = budget, RankConsensus(device)
        self._plan_caches: dict[CapturedGraph, StepPlanCache] = {}
        self._step: ActiveStep | None = None
        self._without_backward = 0  # steps in a row
        self._first_call_was_unused = False
        self._ddp_has_rebuilt: bool | None = None

    def plan_cache_for(self, graph: CapturedGraph) -> StepPlanCache:
        """Returns the plans of the step that is under way or, if none is, of one that begins here."""
        if self._step is not None and not self._step.is_over:
            return self._step.plan_cache
        if graph not in self._plan_caches:
            self._plan_caches[graph] = StepPlanCache(graph, self._budget)
        return self._plan_caches[graph]

    def call(self, graph: CapturedGraph, remap: FqnRemap, args: Sequence[Any]) -> Any:
        if autograd.backward_id() != -1:
            return graph.replay_safe_plan.run(*args)
        sizes = graph.shapes.read(args)
        if self._step is None or self._step.is_over:
            self._begin(graph, sizes)
        assert self._step is not None
        return self._step.run(graph, remap, sizes, args)

    def plans(self) -> tuple[list[tuple[CompiledPlan, FqnRemap]], StepReport | None]:
        """Returns the plan for each call of a step like the latest, from now on."""
        if (step := self._step) is None:
            return [], None
        upcoming = step.step_plan or (step.plan_cache.preview() if step.has_ended else None)
        step_plan = StepPlan({}) if upcoming is None or step.has_left_plan else upcoming
        plans = (step_plan.plans.get(call.key, call.plan) for call in step.calls)
        return list(zip(plans, step.remaps, strict=True)), step_plan.report

    def _begin(self, graph: CapturedGraph, sizes: Sizes) -> None:
        if (last := self._step) is not None:
            last.profiler, last.has_ended = None, True
            self._without_backward += not last.has_begun_backward
        self._ranks.withdraw()
        plan_cache = self.plan_cache_for(graph)
        # DDP allocates its buckets a second time, as the step after its first backward begins.
        had_rebuilt, self._ddp_has_rebuilt = self._ddp_has_rebuilt, ddp_has_rebuilt_buckets()
        if had_rebuilt is False and self._ddp_has_rebuilt:
            plan_cache.begin_lean()
            self._step = ActiveStep(plan_cache, None, None, self._end)
            return
        plan, profiler = plan_cache.begin(sizes), None
        if plan is None and self._without_backward < _FRUITLESS_PROFILES:
            self._ranks.announce()
            profiler = StepProfiler(graph.device)
        self._step = ActiveStep(plan_cache, plan, profiler, self._end)

    def _end(self, step: ActiveStep) -> None:
        # A first call that backward passed by was left over from an earlier step, unless it always is.
        is_typical = step.reached_first_call or self._first_call_was_unused
        self._first_call_was_unused, self._without_backward = not step.reached_first_call, 0
        profiler, step.profiler = step.profiler, None
        error: BudgetError | None = None
        try:
            if is_typical and profiler is not None:
                trace = profiler.finish()
                error = step.plan_cache.learn(step.calls, trace, profiler.weight_bytes)
            elif is_typical and step.step_plan is not None and step.has_left_plan:
                step.plan_cache.forget(step.step_plan, step.calls)
                warnings.warn(_SURPRISE, stacklevel=2)
        finally:
            error = self._ranks.conclude(error)
        if error is not None:
            raise error
