"""Runs the eager step that is under way: on its plan, or lean while it is recorded."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from remat._torch import autograd, tree_leaves
from remat.auto.block_plans import LEAN, WHOLE, BlockPlan
from remat.auto.recorder import Recorder
from remat.auto.run import Call, Planned, leaves_of, run_block
from remat.auto.step_plan import Inputs, Key, Seen, StepPlan
from remat.device.model import DeviceModel
from remat.eager.switches import setting
from remat.policy.answers import Policy
from remat.runtime import eager_estimate
from remat.runtime.eager_estimate import Node
from remat.runtime.footprint import gradient_bytes
from remat.runtime.meter import AllocatorMeter
from remat.runtime.step import State, Step

_SCALAR = 16  # bytes


class EagerStep:
    """One step. To its state machine, each call of the model is one call."""

    def __init__(
        self,
        machine: Step,
        seen: Seen,
        plan: StepPlan | None,
        model: DeviceModel,
        weights: list[torch.Tensor],
        on_backward_end: Callable[[EagerStep], None],
    ) -> None:
        self.machine, self.seen, self.plan = machine, seen, plan
        self.excess: Counter[str] = Counter()  # by which it may have gone beyond its plan, by cause
        self.has_unplanned_calls = False  # of blocks, which then ran lean
        self.meter = AllocatorMeter(model.device, seen.carried) if model.is_gpu else None
        self.recorder = None if plan else Recorder(model)
        self._model, self._weights, self._on_backward_end = model, weights, on_backward_end
        self._counts: Counter[str] = Counter()
        self._nodes: list[range] = []  # the numbers of those that each call of the model made
        self._watched: list[weakref.ref[Any]] = []
        self._dropped: deque[int] = deque()
        self._hooks: list[Any] = []
        self._reached: set[int] = set()  # the calls that the running backward has come to
        self._thread = threading.get_ident()
        if self.recorder:
            for storage in self.recorder.note(weight.grad for weight in weights):
                storage.is_gradient = True

    @property
    def takes_a_call(self) -> bool:
        self._note_dropped()
        return self.machine.takes_a_call

    def run_model(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        index, first = self.machine.forward(), autograd.next_node_number()
        nodes: set[Node] = set()
        try:
            with self._recording():
                outputs = forward(*args, **kwargs)
            self._nodes.append(range(first, autograd.next_node_number()))
            nodes = {n for n in eager_estimate.makers(leaves_of(outputs)) if n is not None}
        finally:
            if not nodes:
                self.machine.release(index)
        # Only a node of Python's can be referred to weakly, so a hook stands for each.
        hook = functools.partial(_before_backward, self, index)
        dropped = self._dropped
        self._watched.append(weakref.ref(hook, lambda _: dropped.append(index)))
        for node in nodes:
            node.register_prehook(hook)
        return outputs

    def run_block(self, call: Call, policy: Policy | None, folder: str | None) -> Any:
        module, path, _, args, kwargs = call
        key = path, self._counts[path]
        self._counts[path] += 1
        inputs = self.seen.blocks[key] = Inputs.of(module, args, kwargs, self._model.device)
        plan = self._plan_for(key, inputs, args, kwargs)
        planned = Planned(plan, policy, path) if policy or plan.saves else None
        first = autograd.next_node_number()
        if self.recorder:
            recorded = self.recorder.begin_block(module, path, tree_leaves((args, kwargs)))
            recorded.answers = planned.answers if planned else {}
        try:
            outputs = run_block(call, plan, planned, folder, self.recorder)
        finally:
            nodes = range(first, autograd.next_node_number())
            if self.recorder:
                self.recorder.end_block(nodes)
        self._check_block(key, nodes, outputs)
        return outputs

    def close(self) -> None:
        self.machine.end()
        self._remove_hooks()
        if self.recorder:
            gradients = (weight.grad for weight in self._weights)
            self.recorder.close(gradients, has_hooks=self.seen.has_hooks)

    @contextlib.contextmanager
    def _recording(self) -> Any:
        if self.recorder is None:
            yield
            return
        with self.recorder, setting("on_save", self.recorder.note_saved):
            yield

    def _plan_for(self, key: Key, inputs: Inputs, args: Any, kwargs: Any) -> BlockPlan:
        """Returns a call's plan. Once the step has gone beyond its slack, the rest of it runs lean."""
        if (plan := self.plan) is None:
            return LEAN
        known = plan.seen.blocks.get(key)
        if known is None or not known.cover(inputs):
            self.has_unplanned_calls = True
            cause = "larger inputs to a block" if known else "more calls of blocks than before"
            made = (
                t for t in leaves_of((args, kwargs)) if isinstance(t, torch.Tensor) and t.grad_fn
            )
            self.excess[cause] += sum(tensor.nbytes for tensor in made) + 1
            return LEAN
        if autograd.active_hooks() is not None:
            return WHOLE  # a checkpoint may replay the block, and has to see it save the same again
        return LEAN if self.excess.total() > plan.slack else plan.plans[key]

    def _check_block(self, key: Key, nodes: range, outputs: Any) -> None:
        """Measures a call's graph if it is recorded, or may be another than the one that was."""
        known = self.plan and self.plan.seen.graphs.get(key)
        if self.plan and (
            not known or (known[0] == len(nodes) and key not in self.plan.reads_data)
        ):
            return
        roots = eager_estimate.makers(leaves_of(outputs))
        size = self._result_bytes(
            eager_estimate.ancestors(roots, lambda n: autograd.node_number(n) in nodes)
        )
        self.seen.graphs[key] = len(nodes), size
        if self.plan and known and size > known[1]:
            more = self.plan.usages[key].backward * (size - known[1]) // max(known[1], 1)
            self.excess["blocks whose work has grown"] += more

    def before_backward(self, index: int, tangents: Any) -> None:
        if self.machine.state is State.OVER:
            return
        if self.machine.state is not State.BACKWARD:
            self._begin_backward(tangents)
        if index not in self._reached:
            self._reached.add(index)
            self.machine.backward(index, retains=autograd.keeps_graph())

    def _begin_backward(self, tangents: Any) -> None:
        # Twice, to come after DDP's and FSDP's own callbacks, which wait for their collectives.
        autograd.after_backward(lambda: autograd.after_backward(self._end_backward))
        self._reached.clear()
        self._note_dropped()
        now = autograd.current_node()
        roots = [now, *autograd.running_backward(self._thread)[0]]
        outside = list(eager_estimate.ancestors(roots, self._is_outside))
        self.seen.outside = max(self.seen.outside, self._result_bytes(outside))
        if not self.machine.backwards:
            self.seen.accumulated = self.seen.carried and gradient_bytes(self._weights, self._model)
        if recorder := self.recorder:
            order = eager_estimate.backward_order(roots)
            ran, rest = order[: order.index(now)], order[order.index(now) + 1 :]
            recorder.begin_backward(eager_estimate.loss_peak(ran, self._model))
            for node in filter(self._is_outside, rest):
                saved = autograd.saved_by(node)
                recorder.note((t for t in saved if getattr(t, "grad_fn", None)), since=0)
            self._hooks += [n.register_prehook(self._before_node) for n in rest]
            self._before_node(tangents)

    @autograd.hidden_from_dynamo
    def _before_node(self, gradients: Any) -> None:
        assert self.recorder is not None
        self.recorder.before_node(gradients)
        # With `create_graph`, a later backward may come by way of these, and not by the outputs.
        for node in filter(None, eager_estimate.makers(gradients)):
            node.register_prehook(
                functools.partial(_before_backward, self, max(self._reached, default=0))
            )

    @autograd.hidden_from_dynamo
    def _end_backward(self) -> None:
        self._remove_hooks()
        self._note_dropped()
        self.machine.end_backward()
        if self.meter:
            self.meter.after_backward()
        if self.recorder:
            self.recorder.end_backward()
        self._on_backward_end(self)

    def _is_outside(self, node: Node) -> bool:
        number = autograd.node_number(node)
        return not autograd.is_leaf(node) and not any(number in nodes for nodes in self._nodes)

    def _result_bytes(self, nodes: Iterable[Node]) -> int:
        made = (node for node in nodes if not eager_estimate.is_view(node))
        sizes = (sum(autograd.result_bytes(node, self._model.device)) for node in made)
        return sum(size for size in sizes if size > _SCALAR)

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note_dropped(self) -> None:
        while self._dropped:
            self.machine.release(self._dropped.popleft())


@autograd.hidden_from_dynamo
def _before_backward(step: EagerStep, index: int, tangents: Any) -> None:
    step.before_backward(index, tangents)
