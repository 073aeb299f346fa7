"""The step that is under way: from a graph's first call to the end of the backward that follows."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from remat._torch import autograd, tree_leaves
from remat.capture.remap import FqnRemap
from remat.runtime import eager_estimate
from remat.runtime.captured import CapturedGraph
from remat.runtime.plan_cache import Call, StepPlan, StepPlanCache
from remat.runtime.profiler import StepProfiler
from remat.runtime.shapes import Sizes


class ActiveStep:
    """Runs each call of one step on its part of `step_plan`, or else on a lean plan."""

    def __init__(
        self,
        plan_cache: StepPlanCache,
        step_plan: StepPlan | None,
        profiler: StepProfiler | None,
        on_end: Callable[[ActiveStep], None],
    ) -> None:
        self.plan_cache, self.profiler, self._on_end = plan_cache, profiler, on_end
        self.step_plan = step_plan
        self.calls: list[Call] = []
        self.remaps: list[FqnRemap] = []
        self.has_left_plan = self.has_begun_backward = self.has_ended = False
        self.reached_first_call = False  # in backward
        self._counts: Counter[CapturedGraph] = Counter()
        self._nodes: list[weakref.ref[Any]] = []

    @property
    def is_over(self) -> bool:
        """Returns whether backward has begun, or the step's results were dropped without one."""
        if self.has_begun_backward or not self._nodes:
            return True
        if self._nodes[0]() is not None:
            return False
        return 2 * sum(node() is None for node in self._nodes) > len(self._nodes)

    def run(self, graph: CapturedGraph, remap: FqnRemap, sizes: Sizes, args: Sequence[Any]) -> Any:
        call = self._next_call(graph, sizes)
        for caveat in call.plan.report.caveats:
            warnings.warn(f"remat: {caveat}", stacklevel=1)
        if self.profiler:
            self.profiler.before_forward(args)
        self.calls.append(call)
        self.remaps.append(remap)
        first = autograd.next_node_number()
        outputs = (graph.replay_safe_plan if call.may_be_replayed else call.plan).run(*args)
        results = tree_leaves(outputs)
        roots = eager_estimate.makers(results)
        made = eager_estimate.ancestors(roots, lambda node: autograd.node_number(node) >= first)
        node = next(filter(autograd.is_compiled_node, made), None)
        if node is not None:
            self._nodes.append(weakref.ref(node))
            node.register_prehook(functools.partial(self._before_backward, len(self.calls) - 1))
        if self.profiler:
            self.profiler.after_forward(node, results)
        return outputs

    def _next_call(self, graph: CapturedGraph, sizes: Sizes) -> Call:
        key = graph, self._counts[graph]
        self._counts[graph] += 1
        planned = self.step_plan and self.step_plan.plan_for(key, sizes)
        self.has_left_plan |= self.step_plan is not None and not planned
        plan = planned or self.plan_cache.lean(key, sizes)
        return Call(key, sizes, plan, may_be_replayed=autograd.active_hooks() is not None)

    @autograd.hidden_from_dynamo
    def _before_backward(self, index: int, tangents: Sequence[Any]) -> None:
        if self.has_ended:  # a second backward through a retained graph
            return
        if not self.has_begun_backward:
            self.has_begun_backward = True
            # Twice, to come after DDP's and FSDP's own callbacks, which wait for their collectives.
            autograd.after_backward(lambda: autograd.after_backward(self._end))
        self.reached_first_call |= index == 0
        if self.profiler:
            self.profiler.before_backward(index, tangents)

    @autograd.hidden_from_dynamo
    def _end(self) -> None:
        self.has_ended = True
        self._on_end(self)
