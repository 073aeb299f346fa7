"""Lowers a joint graph to the planner's problem.

Each kernel becomes an op, and each storage a value. Views and fused ops become neither: an op reads
through them, and they are emitted again wherever it runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import fx

from remat._torch import aot
from remat.cost.probe import TensorMeta
from remat.device.allocator import Allocator
from remat.device.model import DeviceModel
from remat.graph import nodes
from remat.graph.exposed import Guard
from remat.graph.joint import JointGraph
from remat.passes import checksums
from remat.passes.fusion import Fusion, Kind, fuse
from remat.passes.in_place import add_gradients_in_place, is_marker
from remat.passes.offload import HANDLE_BYTES
from remat.passes.target import TargetInfo
from remat.plan.problem import Ban, Link, Op, Problem, Size, Value
from remat.plan.reorder import reorder
from remat.policy.answers import MUSTS, OFFLOADS

CPU_RNG_STATE_BYTES = 5056
CONFIGS_KEY = "remat_chunk_configs"  # on a loop
DESCRIBE_KEY = "remat_describe_loop"  # and a function from one of those to its text
UNCOUNTED_KEY = "remat_uncounted"  # on an emitted loop: scratch space that its plan has no room for

# Eager cross-entropy takes three times its input, and `square().mean()` four. One is the tangent.
_LOSS_TEMPORARIES = 3


class Role(Enum):
    KERNEL = auto()
    SNAPSHOT = auto()  # copies an input before forward or the caller can overwrite it
    CHECKSUM = auto()  # digests an input that is too large to copy
    RNG_STATE = auto()  # notes the generator's state before a random op
    CALLER = auto()  # the code around the graph


@dataclass(frozen=True)
class Task:
    """What an op of the problem stands for."""

    role: Role
    node: fx.Node | None = None
    body: tuple[fx.Node, ...] = ()  # the views and inlined nodes that it reads through, in order


@dataclass(frozen=True)
class Lowered:
    """A problem, and the way back from its ops and values to the nodes of the graph."""

    joint: JointGraph
    fusion: Fusion
    problem: Problem  # with symbolic sizes
    bounds: dict[Any, Any]  # the value that each symbol is planned for
    tasks: list[Task]  # one per op
    sources: list[fx.Node | None]  # the node that yields each value
    target: TargetInfo
    model: DeviceModel

    def expand(self, roots: Iterable[fx.Node], *, backward: bool) -> tuple[fx.Node, ...]:
        position = {node: index for index, node in enumerate(self.joint.graph.nodes)}
        return _expand(self.joint, self.fusion, roots, backward, position)[0]


def lower(joint: JointGraph, target: TargetInfo) -> Lowered:
    """Returns the problem for a graph. It first changes `joint`, as by moving ops into forward."""
    add_gradients_in_place(joint, target)
    fusion = fuse(joint, target.kind) if target.kind else Fusion()
    joint.lint()
    builder = _Builder(joint, fusion, target)
    kernels = [node for node in joint.graph.nodes if builder.is_kernel(node)]
    builder.add_start()
    for node in kernels:
        if node in joint.forward:
            builder.add_kernel(node)
    boundary = builder.add_boundary()
    for node in _just_in_time(joint, [n for n in kernels if n not in joint.forward], builder):
        builder.add_kernel(node)
    builder.add_end(boundary)

    problem = _with_link(Problem(tuple(builder.ops), tuple(builder.values), boundary), builder.link)
    order = reorder(problem.bind(builder.bounds))[1]
    ops, tasks = tuple(problem.ops[i] for i in order), [builder.tasks[i] for i in order]
    problem = replace(problem, ops=ops, loss_room=_loss_room(joint))
    bounds, sources = builder.bounds, builder.sources
    return Lowered(joint, fusion, problem, bounds, tasks, sources, target, builder.model)


def _loss_room(joint: JointGraph) -> int:
    """Returns the room for a loss in eager code, which a graph with no scalar output must have."""
    tangents = [node for node in joint.graph.nodes if aot.is_tangent(node) and nodes.numel(node)]
    if any(nodes.numel(node) == 1 for node in tangents):
        return 0
    return _LOSS_TEMPORARIES * max(map(nodes.nbytes, tangents), default=0)


def _with_link(problem: Problem, link: Link) -> Problem:
    movable = sum(len(op.outputs) for op in problem.ops if op.offload_ban is not Ban.HARD)
    if not movable:
        return problem
    scalars = replace(problem.values[0], size=problem.values[0].size + HANDLE_BYTES * movable)
    return replace(problem, values=(scalars, *problem.values[1:]), link=link)


def _just_in_time(joint: JointGraph, backward: list[fx.Node], builder: _Builder) -> list[fx.Node]:
    """Orders backward so that nothing is computed from saved tensors before a gradient needs it."""
    pending = set(backward)
    due = [n for n in backward if n in joint.needs_tangent or joint.recompute_ban(n) is Ban.HARD]
    order = []
    for root in due + backward:
        stack = [root]
        while stack:
            leaves = builder.expansion(stack[-1])[1] if stack[-1] in pending else ()
            missing = [p for p in map(nodes.producer_of, reversed(leaves)) if p in pending]
            stack += missing
            if not missing and (node := stack.pop()) in pending:
                pending.remove(node)
                order.append(node)
    return order


def _expand(
    joint: JointGraph,
    fusion: Fusion,
    roots: Iterable[fx.Node],
    backward: bool,
    position: dict[fx.Node, int],
) -> tuple[tuple[fx.Node, ...], tuple[fx.Node, ...]]:
    """Returns the inlined nodes behind `roots`, and the nodes in memory behind those."""
    body: set[fx.Node] = set()
    leaves: set[fx.Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if not fusion.is_inlined(node, joint, backward=backward):
            leaves.add(node)
        elif node not in body:
            body.add(node)
            pending += node.all_input_nodes
    order = position.__getitem__
    return tuple(sorted(body, key=order)), tuple(sorted(leaves, key=order))


class _Builder:
    """Collects the ops and values of a problem, in order."""

    def __init__(self, joint: JointGraph, fusion: Fusion, target: TargetInfo) -> None:
        self.joint, self.fusion, self.target = joint, fusion, target
        self.model = target.model_of(joint.device)
        self.allocator, self.link = self.model.allocator, target.offload.link(joint, self.model)
        self.ops: list[Op] = []
        self.tasks: list[Task] = []
        self.values: list[Value] = []
        self.sources: list[fx.Node | None] = []
        self.bounds: dict[Any, Any] = {}
        self._made: dict[fx.Node, tuple[int, ...]] = {}
        self._snapshots: dict[fx.Node, int] = {}
        self._position = {node: index for index, node in enumerate(joint.graph.nodes)}
        self._returned = set(map(nodes.base_of, filter(None, (*joint.outputs, *joint.gradients))))

    def is_kernel(self, node: fx.Node) -> bool:
        inlined = self.fusion.is_inlined(node, self.joint, backward=node not in self.joint.forward)
        return node.op == "call_function" and not inlined and not nodes.is_part(node)

    def expansion(self, node: fx.Node) -> tuple[tuple[fx.Node, ...], tuple[fx.Node, ...]]:
        backward = node not in self.joint.forward
        return _expand(self.joint, self.fusion, node.all_input_nodes, backward, self._position)

    def add_start(self) -> None:
        scalars = Value("the caller's scalars", self.allocator.scalars, returned=True)
        self._add(Task(Role.CALLER), "start", outputs=(self._new_value(scalars),))
        for node in (*self.joint.mutated_inputs, *self.joint.guards):
            if self.joint.guards.get(node) is Guard.CHECK:
                is_here = node.meta["val"].device == self.joint.device
                size = checksums.reserved_bytes(self.joint.device) if is_here else 0
                role, value = Role.CHECKSUM, self._new_value(Value(f"{node.name}_checksum", size))
            else:
                copy = Value(f"{node.name}_before", self._size(node))
                role, value = Role.SNAPSHOT, self._new_value(copy, node)
            self._snapshots[node] = value
            self._add(Task(role, node), f"guard {node.name}", outputs=(value,))

    def add_kernel(self, node: fx.Node) -> None:
        joint = self.joint
        body, leaves = self.expansion(node)
        ban = joint.recompute_ban(node)
        inputs = tuple(value for leaf in leaves for value in self._made.get(leaf, ()))
        guarded = (leaf for leaf in leaves if joint.reads_as_it_was(leaf, (*body, node)))
        replay_inputs = tuple(self._snapshots[leaf] for leaf in guarded)
        if node not in joint.forward:
            inputs, replay_inputs = inputs + replay_inputs, ()
        is_extern = self.fusion.kind(node) is Kind.EXTERN
        configs = node.meta.get(CONFIGS_KEY)
        scratch = self.target.scratch(node, self.model) if is_extern and not configs else 0
        if ban is not Ban.HARD and nodes.needs_rng_replay(node):
            size = 0 if self.model.is_gpu else CPU_RNG_STATE_BYTES
            state = self._new_value(Value(f"{node.name}_rng_state", size))
            self._add(Task(Role.RNG_STATE, node), "rng state", outputs=(state,))
            replay_inputs += (state,)
            scratch += size

        results = [part for part in nodes.parts(node) if not nodes.is_tuple(part)]
        if nodes.is_tuple(node):
            made, *used = (nodes.allocated_bytes(n, self.allocator) for n in (node, *results))
            scratch += max(made - sum(used), 0)
        results = results if nodes.is_tuple(node) else [node]
        outputs = self._add_results(results)
        self._made[node] = outputs
        in_place = self.fusion.in_place_bytes(node, body, set(leaves) - self._returned)
        op = Op(
            node.name,
            inputs,
            outputs,
            cost=self.target.costs.seconds((*body, node), leaves, self.model, is_extern),
            scratch=scratch,
            recompute_ban=ban if outputs else Ban.HARD,
            replay_inputs=replay_inputs,
            offload_ban=self.target.offload.ban(joint, node, results),
            in_place=self.allocator.bound(in_place),
            fuses=self.fusion.kind(node) is Kind.POINTWISE,
        )
        if configs:
            op = replace(op, configs=configs).with_config(configs[0])
        self.ops.append(op if op.offload_ban else self._offloaded_as_asked(op, results))
        self.tasks.append(Task(Role.KERNEL, node, body))

    def _offloaded_as_asked(self, op: Op, results: Sequence[fx.Node]) -> Op:
        """Bans saving the values that the policy offloads, and lets the op reload them instead."""
        answers = [self.joint.annotations[result].answer for result in results]
        if OFFLOADS.isdisjoint(answers):
            return op
        for index, answer in zip(op.outputs, answers, strict=True):
            value = self.values[index]
            if answer in OFFLOADS and value.size != 0 and not value.returned:
                ban = Ban.HARD if answer in MUSTS else Ban.SOFT
                self.values[index] = replace(value, save_ban=ban)
        return op.reloading(sum(2 * self.link.seconds(nodes.nbytes(result)) for result in results))

    def add_boundary(self) -> int:
        tangents = [node for node in self.joint.graph.nodes if aot.is_tangent(node)]
        self._add(Task(Role.CALLER), "boundary", outputs=self._add_results(tangents))
        return len(self.ops) - 1

    def add_end(self, boundary: int) -> None:
        if aot.HOLDS_TANGENTS:
            self._add(Task(Role.CALLER), "return", inputs=self.ops[boundary].outputs)
        self._add(Task(Role.CALLER), "end", scratch=gradient_copy_bytes(self.joint, self.allocator))

    def _add(self, task: Task, name: str, **fields: Any) -> None:
        self.ops.append(Op(name, recompute_ban=Ban.HARD, **fields))
        self.tasks.append(task)

    def _add_results(self, results: Sequence[fx.Node]) -> tuple[int, ...]:
        for node in results:
            size = 0 if aot.is_mutable(node.target) else self._size(node)
            value = Value(node.name, size, node in self._returned, self.joint.save_ban(node))
            self._made[node] = (self._new_value(value, node),)
        return tuple(self._made[node][0] for node in results)

    def _new_value(self, value: Value, source: fx.Node | None = None) -> int:
        self.values.append(value)
        self.sources.append(source)
        return len(self.values) - 1

    def _size(self, node: fx.Node) -> Size:
        tensor = node.meta.get("val")
        if not isinstance(tensor, torch.Tensor) or tensor.device != self.joint.device:
            return 0
        size = nodes.storage_bytes(tensor)
        self.bounds.update(aot.bounds(size))
        planned = aot.size_hint(size)
        exact = planned if aot.is_ranged(size) else aot.expression(size)
        return exact + self.allocator.bound(planned) - planned


def gradient_copy_bytes(joint: JointGraph, allocator: Allocator) -> int:
    """Returns the bytes that autograd adds as it copies gradients which it cannot simply take."""
    primals = [n for n in joint.graph.find_nodes(op="placeholder") if not aot.is_backward_input(n)]
    pairs = zip(reversed(primals), reversed(joint.gradients), strict=False)
    lasting, passing, taken = 0, 0, set()
    for primal, gradient in pairs:
        if gradient is None or is_marker(gradient):
            continue
        if not all(
            isinstance(t := n.meta.get("val"), torch.Tensor) and t.layout is torch.strided
            for n in (primal, gradient)
        ):
            continue
        wanted, given = TensorMeta.of(primal.meta["val"]), TensorMeta.of(gradient.meta["val"])
        size = aot.size_hint(gradient.meta["val"].numel()) * given.dtype.itemsize
        base = nodes.base_of(gradient)
        strides = zip(given.size, given.stride, wanted.stride, strict=False)
        if base in taken or (given.nbytes < size or nodes.nbytes(base) > size):
            lasting += allocator.bound(size)
        elif any(n > 1 and a != b for n, a, b in strides):
            passing = max(passing, allocator.bound(size))
        taken.add(base)
    return lasting + passing
