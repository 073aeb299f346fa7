"""Turns a solution into a forward and a backward graph."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from remat._torch import aot, backward, tree_leaves
from remat.cost.probe import TensorMeta
from remat.cost.scratch import SCRATCH_KEY
from remat.device.memory import main_device
from remat.graph import nodes
from remat.log import stage
from remat.passes import checksums
from remat.passes.fusion import ends_fusion_window
from remat.passes.lower import CPU_RNG_STATE_BYTES, DESCRIBE_KEY, UNCOUNTED_KEY, Lowered, Role, Task
from remat.passes.transfers import OffloadEmitter
from remat.plan.solve import Solution

aten = torch.ops.aten


@stage("emit")
def emit(lowered: Lowered, solution: Solution) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Writes the schedule out as a new joint graph, and splits that where forward ends."""
    joint, (written, saved) = lowered.joint, _write(lowered, solution)
    graphs = aot.split(written, saved, joint.num_fwd_outputs, joint.static_inputs)
    for gm in graphs:
        gm.graph.lint()
    return graphs


def emit_as_one(lowered: Lowered, solution: Solution) -> fx.GraphModule:
    """Writes the schedule out as one graph, for when no caller comes between the passes."""
    return _write(lowered, solution)[0]


def _write(lowered: Lowered, solution: Solution) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Returns the schedule as a joint graph, and what its backward reads of its forward."""
    joint, runs, writer = lowered.joint, Counter(solution.schedule), _Writer(lowered)
    num_fwd_outputs = joint.num_fwd_outputs
    results = tree_leaves(joint.graph.output_node().args)
    offloads = OffloadEmitter(lowered, solution.transfers, writer.call, writer.latest)
    for position, index in enumerate(solution.schedule):
        task, op = lowered.tasks[index], solution.problem.ops[index]
        reloads = op.reload is not None
        if index == lowered.problem.boundary:
            outputs = writer.results(results[:num_fwd_outputs])
            writer.start_backward()
        elif task.role is Role.SNAPSHOT:
            writer.snapshot(task)
        elif task.role is Role.KERNEL and not (reloads and task.node in writer.latest):
            writer.kernel(task, repeated=runs[index] > 1 and not reloads)
            if op.config and task.node:
                loop, text = writer.latest[task.node], task.node.meta[DESCRIBE_KEY](op.config)
                loop.args = *loop.args[:2], text, op.config.longest, *loop.args[4:]
                loop.meta[UNCOUNTED_KEY] = op.config.uncounted
        offloads.after(position)
    # An output that only backward computes stands for the input that backward mutates.
    late = writer.results([r for r in results[:num_fwd_outputs] if r in joint.needs_tangent])
    outputs = [late.pop(0) if output is _LATE else output for output in outputs]
    gradients = writer.results(results[num_fwd_outputs:])
    writer.check_inputs()
    writer.graph.output(outputs + gradients).meta.update(joint.graph.output_node().meta)
    return aot.module_for(writer.graph, joint.graph.owning_module or {}), writer.saved(gradients)


_LATE = object()


class _Writer:
    """Copies nodes into the new graph. Each copy reads the latest copies of its inputs."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered, self.fix_layout = lowered, lowered.target.fix_layout
        self.graph = fx.Graph()
        self._backward = False
        self._in_backward: set[fx.Node] = set()
        self._first: dict[fx.Node, fx.Node] = {}
        self.latest: dict[fx.Node, fx.Node] = {}
        self._snapshots: dict[fx.Node, fx.Node] = {}
        self._checked: dict[fx.Node, None] = {}  # the inputs that are read again, and have no copy
        self._rng_states: dict[fx.Node, fx.Node] = {}
        self._named: set[fx.Node] = set()
        # Copies of inlined nodes, by their arguments. Views last a pass, others a fusion window.
        self._views: dict[tuple[fx.Node, ...], fx.Node] = {}
        self._inlined: dict[tuple[fx.Node, ...], fx.Node] = {}
        for node in lowered.joint.graph.find_nodes(op="placeholder"):
            self._first[node] = self.latest[node] = self.graph.node_copy(node)
            if aot.is_backward_input(node):
                self._in_backward.add(self._first[node])

    def start_backward(self) -> None:
        self._backward = True
        self._views.clear()
        self._inlined.clear()

    def snapshot(self, task: Task) -> None:
        assert task.node is not None
        source, value = self._first[task.node], task.node.meta["val"]
        with value.fake_mode:
            copy = value.clone()
        name, meta = f"{task.node.name}_before", {"val": copy}
        self._snapshots[task.node] = self.call(aten.clone.default, (source,), {}, name, meta)

    def check_inputs(self) -> None:
        """Starts forward with a checksum of the large inputs that backward recomputes from.

        Backward starts by verifying it, so that it has no effect before it raises.
        """
        calls = [node for node in self.graph.nodes if node.op != "placeholder"]
        late = [node for node in calls if node in self._in_backward]
        read = {arg for node in late for arg in node.all_input_nodes}
        by_device: dict[torch.device, list[fx.Node]] = {}
        for node in (node for node in self._checked if self._first[node] in read):
            by_device.setdefault(node.meta["val"].device, []).append(node)
        for device, inputs in by_device.items():
            given, values = [self._first[n] for n in inputs], [n.meta["val"] for n in inputs]
            with aot.fake_mode_scope(values[0].fake_mode):
                digests = checksums.CHECKSUM(values)
            scratch = len(inputs) * checksums.reserved_bytes(device) - digests.nbytes
            meta = {SCRATCH_KEY: scratch if device == self.lowered.joint.device else 0}
            names = "; ".join(self.lowered.joint.annotations[n].name or n.name for n in inputs)
            self._backward = False
            with self.graph.inserting_before(calls[0]):
                before = self.call(
                    checksums.CHECKSUM, (given,), {}, "checksum", meta | {"val": digests}
                )
            self._backward = True
            with self.graph.inserting_before(late[0]):
                self.call(
                    checksums.VERIFY, (given, before, names), {}, "verify", meta | {"val": None}
                )

    def kernel(self, task: Task, *, repeated: bool) -> None:
        node, joint = task.node, self.lowered.joint
        assert node is not None
        again = node in self._first
        overwritten = self._backward or again

        def stored(leaf: fx.Node) -> fx.Node:
            target = aot.is_mutable(node.target) and leaf is nodes.first_input(node)
            if not overwritten or target or not joint.reads_as_it_was(leaf, (*task.body, node)):
                return self.latest[leaf]
            if leaf not in self._snapshots:
                self._checked[leaf] = None
            return self._snapshots.get(leaf) or self.latest[leaf]

        lookup = self._inline(task.body, stored)
        if repeated and nodes.needs_rng_replay(node):
            self._record(node, self._replayable(node, lookup))
        else:
            self._record(node, self._copy(node, lookup))
        for part in nodes.parts(node):
            self._record(part, self._copy(part, self.latest.__getitem__))
        if ends_fusion_window(node, self.lowered.fusion.kind(node)):
            self._inlined.clear()

    def results(self, results: list[Any]) -> list[Any]:
        """Returns the nodes that a pass returns. The caller gets the first occurrence of each value."""
        joint = self.lowered.joint
        wanted = [result for result in results if isinstance(result, fx.Node)]
        ready = [node for node in wanted if self._backward or node not in joint.needs_tangent]

        def stored(leaf: fx.Node) -> fx.Node:
            crosses = self._backward and leaf in joint.forward
            return self.latest[leaf] if crosses else self._first[leaf]

        lookup = self._inline(self.lowered.expand(ready, backward=self._backward), stored)
        found = {node: lookup(node) for node in ready}
        return [found.get(r, _LATE) if isinstance(r, fx.Node) else r for r in results]

    def saved(self, gradients: list[Any]) -> list[fx.Node]:
        read = {arg for node in self._in_backward for arg in node.all_input_nodes}
        read.update(gradients)
        kept = (node for node in self.graph.nodes if node in read)
        return [n for n in kept if n not in self._in_backward or backward.is_hook_state(n)]

    def _inline(
        self, body: Iterable[fx.Node], stored: Callable[[fx.Node], fx.Node]
    ) -> Callable[[fx.Node], fx.Node]:
        local: dict[fx.Node, fx.Node] = {}

        def lookup(node: fx.Node) -> fx.Node:
            return local.get(node) or stored(node)

        for node in body:
            is_free = nodes.is_view(node) or not nodes.tensors(node)
            copies = self._views if is_free else self._inlined
            key = (node, *map(lookup, node.all_input_nodes))
            if key not in copies:
                copies[key] = self._copy(node, lookup)
            local[node] = copies[key]
        return lookup

    def _replayable(self, node: fx.Node, lookup: Callable[[fx.Node], fx.Node]) -> fx.Node:
        """Writes a random op so that every occurrence starts from the same generator state."""

        def operand(arg: fx.Node) -> fx.Node:
            """Pins an operand's strides. A view, which may overlap itself, is taken anew of its base."""
            value: Any = arg.meta.get("val")
            if self.fix_layout is None or not nodes.tensors(arg) or arg.op != "call_function":
                return lookup(arg)
            if nodes.is_view(arg):
                return self._copy(arg, operand)
            if TensorMeta.of(value).elements < nodes.numel(arg):
                return lookup(arg)
            return self._place(self.fix_layout(self.graph, lookup(arg)))

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
        meta = {key: value for key, value in node.meta.items() if key != "eager_input_vals"}
        name, device = self._name(node), main_device(nodes.tensors(node))
        # Inductor's code makes a kernel's device the current one itself.
        is_guarded = device.type == "cpu" or self.fix_layout is not None
        record, rerun = aot.run_and_save_rng_state, aot.run_with_rng_state
        if not is_guarded:
            record, rerun = aot.run_and_save_rng_state_on_device, aot.run_with_rng_state_on_device
        if node in self._rng_states:
            replay = (self._rng_states[node], node.target, *args)
            return self.call(rerun, replay, kwargs, name, meta)
        with nodes.tensors(node)[0].fake_mode:  # type: ignore[attr-defined]
            size = CPU_RNG_STATE_BYTES if device.type == "cpu" else 16
            state = torch.empty(size, dtype=torch.uint8, device="cpu")
        pair_meta = {**meta, "val": (state, meta["val"]), "tensor_meta": None}
        pair = self.call(record, (node.target, *args), kwargs, f"{name}_drawn", pair_meta)
        saved = self.call(operator.getitem, (pair, 0), {}, f"{name}_rng_state", {"val": state})
        self._rng_states[node] = saved
        return self.call(operator.getitem, (pair, 1), {}, name, meta)

    def _record(self, node: fx.Node, copy: fx.Node) -> None:
        self._first.setdefault(node, copy)
        self.latest[node] = copy

    def _copy(self, node: fx.Node, lookup: Callable[[fx.Node], fx.Node]) -> fx.Node:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lookup)
        copy = self.graph.create_node(node.op, node.target, args, kwargs, self._name(node))
        copy.meta.update(node.meta)
        return self._place(copy)

    def call(self, op: Any, args: Any, kwargs: Any, name: str, meta: dict[str, Any]) -> fx.Node:
        node = self.graph.create_node("call_function", op, args, kwargs, name)
        node.meta.update(meta)
        return self._place(node)

    def _place(self, node: fx.Node) -> fx.Node:
        aot.pin_to_pass(node, backward=self._backward)
        if self._backward:
            self._in_backward.add(node)
        return node

    def _name(self, node: fx.Node) -> str:
        again, name = node in self._named, "loop" if nodes.is_loop(node) else node.name
        self._named.add(node)
        return f"{name}_again" if again else name
