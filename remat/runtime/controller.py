"""Chooses the plan for each call of each graph that shares a budget."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remat._torch import autograd, ddp_has_rebuilt_buckets
from remat.budget import Bytes
from remat.capture.remap import FqnRemap
from remat.compile.advice import out_of_reach
from remat.device.allocator import allocator_of
from remat.errors import BudgetError
from remat.report.records import StepReport
from remat.runtime.active_step import ActiveStep
from remat.runtime.captured import CapturedGraph
from remat.runtime.menu import Variant
from remat.runtime.plan_cache import StepPlan, StepPlanCache
from remat.runtime.profiler import StepProfiler
from remat.runtime.ranks import RankConsensus
from remat.runtime.resolver import BudgetResolver
from remat.runtime.shapes import Sizes

_FRUITLESS_OBSERVATIONS = 3  # in a row, after which a loop is taken to have no backward
_LOSS_TERMS = 4  # allowed for in a loss that has not been seen yet

_SURPRISE = (
    "remat: this step ran more graphs, or larger ones, than the steps before it, and so may have "
    "exceeded the budget. Later steps will allow for them."
)


class StepController:
    def __init__(self, limit: BudgetResolver, device: torch.device) -> None:
        self._limit, self._ranks = limit, RankConsensus(device)
        self._plan_caches: dict[CapturedGraph, StepPlanCache] = {}
        self._step: ActiveStep | None = None
        self._without_backward = 0  # steps in a row
        self._first_call_was_unused = False
        self._ddp_has_rebuilt: bool | None = None

    def open(self, graph: CapturedGraph, *, is_sole: Callable[[], bool]) -> None:
        """Make a new graph's first plan: the one that its first call is likely to need.

        If nothing hints at other graphs, and this one `is_sole`, it need not run to be refused.
        """
        sizes, step = graph.shapes.traced, self._step
        if step is not None and not step.is_over:
            graph.may_be_alone = False
            step.lean(graph, sizes)
            return
        plan_cache = self._plan_cache(graph)
        try:
            headroom = plan_cache.begin(sizes)
        except BudgetError:
            if not sizes:
                raise
            headroom = 0.0  # smaller sizes may fit, so the error is left to the call
        if isinstance(headroom, StepPlan):
            return
        variant = plan_cache.lean((graph, 0), sizes, headroom)
        report, target = variant.outcome.report, self._limit.target(graph.weight_bytes)
        fails = isinstance(target, Bytes) and report.peak_bytes > target.count
        if fails and graph.may_be_alone and not sizes and is_sole():
            assert isinstance(target, Bytes)
            least = report.peak_bytes + _LOSS_TERMS * allocator_of(graph.device).scalars
            raise out_of_reach(target.count, least, report.at_peak, [report])

    def call(self, graph: CapturedGraph, remap: FqnRemap, args: Sequence[Any]) -> Any:
        if autograd.backward_id() != -1:
            return graph.steady.run(*args)
        sizes = graph.shapes.read(args)
        if self._step is None or self._step.is_over:
            self._begin(graph, sizes)
        assert self._step is not None
        return self._step.run(graph, remap, sizes, args)

    def plans(self) -> tuple[list[tuple[Variant, FqnRemap]], StepReport | None]:
        """For each call of a step like the latest, from now on."""
        step = self._step
        if step is None:
            return [], None
        if step.has_ended and step.step_plan is None:
            step.step_plan = step.plan_cache.settle()
        step_plan = StepPlan({}) if step.step_plan is None or step.has_left_plan else step.step_plan
        variants = (step_plan.variants.get(call.key, call.variant) for call in step.calls)
        return list(zip(variants, step.remaps, strict=True)), step_plan.report

    def _plan_cache(self, graph: CapturedGraph) -> StepPlanCache:
        if graph not in self._plan_caches:
            self._plan_caches[graph] = StepPlanCache(graph, self._limit)
        return self._plan_caches[graph]

    def _begin(self, graph: CapturedGraph, sizes: Sizes) -> None:
        if (last := self._step) is not None:
            last.profiler, last.has_ended = None, True
            self._without_backward += not last.has_begun_backward
        self._ranks.withdraw()
        plan_cache = self._plan_cache(graph)
        # DDP allocates its buckets a second time, as the step after its first backward begins.
        had_rebuilt, self._ddp_has_rebuilt = self._ddp_has_rebuilt, ddp_has_rebuilt_buckets()
        if had_rebuilt is False and self._ddp_has_rebuilt:
            self._step = ActiveStep(plan_cache, plan_cache.headroom, None, self._end)
            return
        plan, profiler = plan_cache.begin(sizes), None
        if not isinstance(plan, StepPlan) and self._without_backward < _FRUITLESS_OBSERVATIONS:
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
