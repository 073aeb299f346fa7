"""Chooses the plan for each call of each graph that shares a budget."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remat._torch import autograd, ddp_has_rebuilt_buckets
from remat.budget import Bytes
from remat.capture.remap import Placement
from remat.compile.advice import out_of_reach
from remat.device.allocator import allocator_of
from remat.errors import BudgetError
from remat.report.records import StepReport
from remat.runtime.active_step import Progress
from remat.runtime.captured import Graph
from remat.runtime.menu import Variant
from remat.runtime.plan_cache import Course, Routine
from remat.runtime.profiler import Observer
from remat.runtime.ranks import Ranks
from remat.runtime.resolver import Limit
from remat.runtime.shapes import Sizes

_FRUITLESS_OBSERVATIONS = 3  # in a row, after which a loop is taken to have no backward
_LOSS_TERMS = 4  # allowed for in a loss that has not been seen yet

_SURPRISE = (
    "remat: this step ran more graphs, or larger ones, than the steps before it, and so may have "
    "exceeded the budget. Later steps will allow for them."
)


class Conductor:
    def __init__(self, limit: Limit, device: torch.device) -> None:
        self._limit, self._ranks = limit, Ranks(device)
        self._routines: dict[Graph, Routine] = {}
        self._step: Progress | None = None
        self._without_backward = 0  # steps in a row
        self._first_call_was_unused = False
        self._ddp_has_rebuilt: bool | None = None

    def open(self, graph: Graph, *, is_sole: Callable[[], bool]) -> None:
        """Make a new graph's first plan: the one that its first call is likely to need.

        If nothing hints at other graphs, and this one `is_sole`, it need not run to be refused.
        """
        sizes, step = graph.shapes.traced, self._step
        if step is not None and not step.is_over:
            graph.may_be_alone = False
            step.lean(graph, sizes)
            return
        routine = self._routine(graph)
        try:
            reach = routine.begin(sizes)
        except BudgetError:
            if not sizes:
                raise
            reach = 0.0  # smaller sizes may fit, so the error is left to the call
        if isinstance(reach, Course):
            return
        variant = routine.lean((graph, 0), sizes, reach)
        report, target = variant.outcome.report, self._limit.target(graph.weight_bytes)
        fails = isinstance(target, Bytes) and report.peak_bytes > target.count
        if fails and graph.may_be_alone and not sizes and is_sole():
            assert isinstance(target, Bytes)
            least = report.peak_bytes + _LOSS_TERMS * allocator_of(graph.device).scalars
            raise out_of_reach(target.count, least, report.at_peak, [report])

    def call(self, graph: Graph, placement: Placement, args: Sequence[Any]) -> Any:
        if autograd.backward_id() != -1:
            return graph.steady.run(*args)
        sizes = graph.shapes.read(args)
        if self._step is None or self._step.is_over:
            self._begin(graph, sizes)
        assert self._step is not None
        return self._step.run(graph, placement, sizes, args)

    def plans(self) -> tuple[list[tuple[Variant, Placement]], StepReport | None]:
        """For each call of a step like the latest, from now on."""
        step = self._step
        if step is None:
            return [], None
        if step.has_ended and step.course is None:
            step.course = step.routine.settle()
        course = Course({}) if step.course is None or step.has_left_course else step.course
        variants = (course.variants.get(call.key, call.variant) for call in step.calls)
        return list(zip(variants, step.placements, strict=True)), course.report

    def _routine(self, graph: Graph) -> Routine:
        if graph not in self._routines:
            self._routines[graph] = Routine(graph, self._limit)
        return self._routines[graph]

    def _begin(self, graph: Graph, sizes: Sizes) -> None:
        if (last := self._step) is not None:
            last.observer, last.has_ended = None, True
            self._without_backward += not last.has_begun_backward
        self._ranks.withdraw()
        routine = self._routine(graph)
        # DDP allocates its buckets a second time, as the step after its first backward begins.
        had_rebuilt, self._ddp_has_rebuilt = self._ddp_has_rebuilt, ddp_has_rebuilt_buckets()
        if had_rebuilt is False and self._ddp_has_rebuilt:
            self._step = Progress(routine, routine.reach, None, self._end)
            return
        plan, observer = routine.begin(sizes), None
        if not isinstance(plan, Course) and self._without_backward < _FRUITLESS_OBSERVATIONS:
            self._ranks.announce()
            observer = Observer(graph.device)
        self._step = Progress(routine, plan, observer, self._end)

    def _end(self, step: Progress) -> None:
        # A first call that backward passed by was left over from an earlier step, unless it always is.
        is_typical = step.reached_first_call or self._first_call_was_unused
        self._first_call_was_unused, self._without_backward = not step.reached_first_call, 0
        observer, step.observer = step.observer, None
        error: BudgetError | None = None
        try:
            if is_typical and observer is not None:
                trace = observer.finish()
                error = step.routine.learn(step.calls, trace, observer.weight_bytes)
            elif is_typical and step.course is not None and step.has_left_course:
                step.routine.forget(step.course, step.calls)
                warnings.warn(_SURPRISE, stacklevel=2)
        finally:
            error = self._ranks.conclude(error)
        if error is not None:
            raise error
