"""Runs the step that is under way, and reports its events to the state machine and the profiler."""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch

from remat._torch import autograd, tree_leaves
from remat.capture.remap import FqnRemap
from remat.chunking.run import times_redone
from remat.device.model import DeviceModel
from remat.errors import BudgetWarning
from remat.passes import grad_ops
from remat.runtime.captured import CapturedGraph
from remat.runtime.footprint import Footprint, gradient_bytes, weights_among
from remat.runtime.layouts import Layout, Layouts
from remat.runtime.meter import AllocatorMeter, HeapMeter
from remat.runtime.plan_cache import StepPlanCache
from remat.runtime.profiler import StepProfiler
from remat.runtime.shapes import Sizes
from remat.runtime.split import Gradients
from remat.runtime.step import Habit, State, Step
from remat.runtime.step_plan import Call, ObservedStep, StepPlan


class Listener(Protocol):
    def backward_began(self, step: ActiveStep) -> None: ...

    def backward_ended(self, step: ActiveStep) -> None: ...


class Visit(NamedTuple):
    """One run of one of Dynamo's graphs, which is one call or, if it is split, one for each piece."""

    layout: Layout
    remap: FqnRemap
    first_call: int


class ActiveStep:
    """Runs each call of one step on its part of `step_plan`, or else on a lean plan."""

    def __init__(
        self,
        machine: Step,
        plan_cache: StepPlanCache,
        step_plan: StepPlan | None,
        meter: AllocatorMeter | HeapMeter,
        model: DeviceModel,
        weights: list[torch.Tensor],
        gradients: Gradients,
        listener: Listener,
    ) -> None:
        self.machine, self.plan_cache, self.step_plan = machine, plan_cache, step_plan
        self.profiler: StepProfiler | None = None
        self.calls: list[Call] = []
        self.visits: list[Visit] = []
        self._layouts: dict[Layouts, Layout] = {}
        self.has_left_plan = self.backward_was_traced = self.is_in_call = False
        self._meter, self._model, self._listener = meter, model, listener
        self._footprint = Footprint(carried=gradients.carried, has_hooks=gradients.are_hooked)
        self.gradients, self._weights, self._returned = gradients, weights, 0
        self._returned_before, self._redone_before = grad_ops.returned_bytes(), times_redone()
        self._counts: Counter[CapturedGraph] = Counter()
        self._hooks: list[weakref.ref[Any]] = []
        self._reached: set[int] = set()  # the calls that the running backward has come to
        self._dropped: deque[int] = deque()  # calls whose nodes have died, in whatever thread
        self._thread = threading.get_ident()

    @property
    def held(self) -> int:
        """Returns the bytes of the weights' gradients now, and of what calls in flight have saved."""
        self._note_dropped()
        usages = (self.calls[index].plan.usage for index in self.machine.in_flight)
        return gradient_bytes(self._weights, self._model) + sum(u.saved + u.outputs for u in usages)

    @property
    def takes_a_call(self) -> bool:
        self._note_dropped()
        return self.machine.takes_a_call and not self.backward_was_traced

    def observed(self) -> ObservedStep:
        if self.profiler:
            self.calls[:] = (replace(c, plan=c.key[0].as_profiled(c.plan)) for c in self.calls)
        events = tuple(self.machine.events)
        return ObservedStep(self.calls, self._layouts, events, self._footprint, self._meter.reading)

    def run(self, graph: Layouts, remap: FqnRemap, sizes: Sizes, args: Sequence[Any]) -> Any:
        if autograd.active_hooks() is not None:
            split = None  # a checkpoint may replay the call, and has to see it save the same again
        elif graph in self._layouts:
            split = self._layouts[graph]
        elif self.step_plan and graph in self.step_plan.layouts:
            split = self._layouts[graph] = self.step_plan.layouts[graph]
        else:
            split = self._layouts[graph] = self.plan_cache.lean_layout(graph, sizes, args)
        self.visits.append(Visit(split, remap, len(self.calls)))
        if split is None:
            return self._call(graph.whole, sizes, args)
        return split.run(args, lambda piece, operands: self._call(piece.graph, sizes, operands))

    def _call(self, graph: CapturedGraph, sizes: Sizes, args: Sequence[Any]) -> Any:
        call = self._next_call(graph, sizes)
        for caveat in call.plan.report.caveats:
            warnings.warn(f"remat: {caveat}", BudgetWarning, stacklevel=1)
        if self.profiler:
            self.profiler.before_forward(args, graph.in_place)
        self.calls.append(call)
        index, first, nodes = self.machine.forward(graph.habit), autograd.next_node_number(), []
        plan, self.is_in_call = graph.replay_safe_plan if call.may_be_replayed else call.plan, True
        try:
            outputs = graph.run(plan, args, is_profiled=self.profiler is not None)
            nodes = graph.last_nodes(outputs, first)
        finally:
            self.is_in_call = False
            if not nodes:
                self.machine.release(index)
        # Only a node of Python's can be referred to weakly, so the hook stands for the call's nodes.
        hook, dropped = functools.partial(self._before_backward, index), self._dropped
        for node in nodes:
            node.register_prehook(hook)
        if nodes:
            self._hooks.append(weakref.ref(hook, lambda _: dropped.append(index)))
        if self.profiler:
            self.profiler.after_forward(nodes, weakref.ref(hook), first, tree_leaves(outputs))
        return outputs

    def abandon(self) -> None:
        """Ends the step, with nothing learned from it."""
        self.machine.end()
        if self.profiler:
            self.profiler.close()
        self.profiler = None

    def note_unplanned(self, peak: int) -> None:
        """Takes note that a graph with no backward runs now, and peaks this high."""
        self._footprint |= Footprint(unplanned=peak)
        if self.profiler:
            self.profiler.note_unplanned(peak)

    def _next_call(self, graph: CapturedGraph, sizes: Sizes) -> Call:
        key = graph, self._counts[graph]
        planned = self.step_plan and self.step_plan.plan_for(key, sizes)
        self.has_left_plan |= self.step_plan is not None and not planned
        plan = planned or self.plan_cache.lean(key, sizes)
        self._counts[graph] += 1
        return Call(key, sizes, plan, may_be_replayed=autograd.active_hooks() is not None)

    def _note_dropped(self) -> None:
        while self._dropped:
            graph = self.calls[index := self._dropped.popleft()].key[0]
            if index not in self.machine.reached and graph.habit is Habit.UNKNOWN:
                graph.habit = Habit.DROPPED
            if self.machine.state is not State.OVER:
                self.machine.release(index)

    @autograd.hidden_from_dynamo
    def _before_backward(self, index: int, tangents: Sequence[Any]) -> None:
        if torch.compiler.is_dynamo_compiling():
            # A graph break here would make compiled autograd hold every saved tensor to the end.
            self.backward_was_traced = True
            return
        if self.machine.is_late(index):
            self.calls[index].key[0].habit = Habit.LATE
        if self.machine.state is State.OVER:
            return
        if self.machine.state is not State.BACKWARD:
            self._begin_backward(tangents)
        if index in self._reached:
            return
        self._reached.add(index)
        self.machine.backward(index, retains=(retains := autograd.keeps_graph()))
        if self.profiler:
            self.profiler.before_backward(index, tangents, retains=retains)

    def _begin_backward(self, tangents: Sequence[Any]) -> None:
        # Twice, to come after DDP's and FSDP's own callbacks, which wait for their collectives.
        autograd.after_backward(lambda: autograd.after_backward(self._end_backward))
        self._listener.backward_began(self)
        self._reached.clear()
        self._note_dropped()
        if not self.machine.backwards:
            accumulated = self._footprint.carried and gradient_bytes(self._weights, self._model)
            self._footprint = replace(self._footprint, accumulated=accumulated)
            calls = (self.calls[index] for index in self.machine.in_flight)
            saved = sum(call.plan.usage.saved for call in calls if not call.key[0].saves_in_python)
            self._meter.before_first_backward(saved + accumulated, tangents)
        roots, wanted = autograd.running_backward(self._thread)
        self._returned = sum(weight.nbytes for weight in weights_among(wanted))
        self._footprint = self._footprint.with_backward(roots, self._model)

    @autograd.hidden_from_dynamo
    def _end_backward(self) -> None:
        self._note_dropped()
        self.machine.end_backward()
        self._meter.after_backward()
        if self.profiler:
            self.profiler.after_backward()
        if len(self.calls) > 1:
            weights = self.profiler.weights if self.profiler else self._weights
            self._footprint |= Footprint(kept=gradient_bytes(weights, self._model) + self._returned)
        if self.plan_cache.adds_in_place:
            self._footprint |= Footprint(returned=grad_ops.returned_bytes() - self._returned_before)
        if times_redone() > self._redone_before:  # which takes twice the time
            self.has_left_plan = True
            self._footprint |= Footprint(redone=max(call.plan.to_redo for call in self.calls))
            for call in self.calls:
                call.key[0].may_guess = False
        self._listener.backward_ended(self)
