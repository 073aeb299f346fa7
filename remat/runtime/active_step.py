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
from remat.runtime.menu import Variant
from remat.runtime.plan_cache import Call, StepPlan, StepPlanCache
from remat.runtime.profiler import StepProfiler
from remat.runtime.shapes import Sizes


class ActiveStep:
    """With a `step_plan` it follows that. Without, it runs lean plans that hold as far as `headroom`."""

    def __init__(
        self,
        plan_cache: StepPlanCache,
        plan: StepPlan | float,
        profiler: StepProfiler | None,
        on_end: Callable[[ActiveStep], None],
    ) -> None:
        self.plan_cache, self.profiler, self._on_end = plan_cache, profiler, on_end
        self.step_plan = plan if isinstance(plan, StepPlan) else None
        self._headroom = None if isinstance(plan, StepPlan) else plan
        self.calls: list[Call] = []
        self.remaps: list[FqnRemap] = []
        self.has_left_plan = self.has_begun_backward = self.has_ended = False
        self.reached_first_call = False  # in backward
        self._counts: Counter[CapturedGraph] = Counter()
        self._nodes: list[weakref.ref[Any]] = []

    @property
    def is_over(self) -> bool:
        """It is also if its backward raised, or its results were dropped with no backward."""
        if self.has_begun_backward or not self._nodes:
            return True
        if self._nodes[0]() is not None:
            return False
        return 2 * sum(node() is None for node in self._nodes) > len(self._nodes)

    def lean(self, graph: CapturedGraph, sizes: Sizes) -> Variant:
        """What the next call would run, if the course has nothing for it."""
        return self.plan_cache.lean((graph, self._counts[graph]), sizes, self._headroom)

    def run(self, graph: CapturedGraph, remap: FqnRemap, sizes: Sizes, args: Sequence[Any]) -> Any:
        call = self._next_call(graph, sizes)
        for caveat in call.variant.outcome.report.caveats:
            warnings.warn(f"remat: {caveat}", stacklevel=1)
        if self.profiler:
            self.profiler.before_forward(args)
        self.calls.append(call)
        self.remaps.append(remap)
        first = autograd.next_node_number()
        outputs = (graph.steady if call.is_steady else call.variant).run(*args)
        results = tree_leaves(outputs)
        made = eager_estimate.ancestors(
            eager_estimate.makers(results), lambda n: autograd.node_number(n) >= first
        )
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
        planned = self.step_plan and self.step_plan.variant_for(key, sizes)
        self.has_left_plan |= self.step_plan is not None and not planned
        variant = planned or self.plan_cache.lean(key, sizes, self._headroom)
        return Call(key, sizes, variant, is_steady=autograd.active_hooks() is not None)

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
