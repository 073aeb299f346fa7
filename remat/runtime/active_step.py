"""The step that is under way: from a graph's first call to the end of the backward that follows."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from remat._torch import autograd, tree_leaves
from remat.capture.remap import Placement
from remat.runtime import eager_estimate
from remat.runtime.captured import Graph
from remat.runtime.menu import Variant
from remat.runtime.plan_cache import Call, Course, Routine
from remat.runtime.profiler import Observer
from remat.runtime.shapes import Sizes


class Progress:
    """With a `course` it follows that. Without, it runs lean plans that hold as far as `reach`."""

    def __init__(
        self,
        routine: Routine,
        plan: Course | float,
        observer: Observer | None,
        on_end: Callable[[Progress], None],
    ) -> None:
        self.routine, self.observer, self._on_end = routine, observer, on_end
        self.course = plan if isinstance(plan, Course) else None
        self._reach = None if isinstance(plan, Course) else plan
        self.calls: list[Call] = []
        self.placements: list[Placement] = []
        self.has_left_course = self.has_begun_backward = self.has_ended = False
        self.reached_first_call = False  # in backward
        self._counts: Counter[Graph] = Counter()
        self._nodes: list[weakref.ref[Any]] = []

    @property
    def is_over(self) -> bool:
        """It is also if its backward raised, or its results were dropped with no backward."""
        if self.has_begun_backward or not self._nodes:
            return True
        if self._nodes[0]() is not None:
            return False
        return 2 * sum(node() is None for node in self._nodes) > len(self._nodes)

    def lean(self, graph: Graph, sizes: Sizes) -> Variant:
        """What the next call would run, if the course has nothing for it."""
        return self.routine.lean((graph, self._counts[graph]), sizes, self._reach)

    def run(self, graph: Graph, placement: Placement, sizes: Sizes, args: Sequence[Any]) -> Any:
        call = self._next_call(graph, sizes)
        for caveat in call.variant.outcome.report.caveats:
            warnings.warn(f"remat: {caveat}", stacklevel=1)
        if self.observer:
            self.observer.before_forward(args)
        self.calls.append(call)
        self.placements.append(placement)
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
        if self.observer:
            self.observer.after_forward(node, results)
        return outputs

    def _next_call(self, graph: Graph, sizes: Sizes) -> Call:
        key = graph, self._counts[graph]
        self._counts[graph] += 1
        planned = self.course and self.course.variant_for(key, sizes)
        self.has_left_course |= self.course is not None and not planned
        variant = planned or self.routine.lean(key, sizes, self._reach)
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
        if self.observer:
            self.observer.before_backward(index, tangents)

    @autograd.hidden_from_dynamo
    def _end(self) -> None:
        self.has_ended = True
        self._on_end(self)
