"""Decides which nodes get memory of their own, and which are computed inside their readers' kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import fx

from remat import ops
from remat._torch import triton
from remat.graph import nodes
from remat.graph.exposed import Guard
from remat.graph.joint import JointGraph
from remat.ops import Trait
from remat.plan.min_cut import min_cut
from remat.plan.problem import Ban
from remat.policy.answers import RECOMPUTES

_MAX_BODY = 48  # nodes inlined into one
_CHEAP_BODY = 4
_LEAN = 1.25  # inlining may keep this many times a node's own bytes alive
_LEAN_FOR_ONE_READER = 2.25


class Kind(Enum):
    EXTERN = auto()  # a library kernel, whose inputs and outputs are in memory
    REDUCTION = auto()  # generated code that can inline its inputs, such as a reduction
    POINTWISE = auto()  # generated code that can also be inlined


@dataclass
class Fusion:
    """The prediction of which nodes a compiler computes inside the kernels that read them."""

    kind: Callable[[fx.Node], Kind] = lambda node: Kind.EXTERN
    fuses: bool = False  # whether the compiler generates code, and writes results in place
    inlined: set[fx.Node] = field(default_factory=set)  # into readers in their own pass
    rederived: set[fx.Node] = field(default_factory=set)  # of forward, into readers in backward

    def is_inlined(self, node: fx.Node, joint: JointGraph, *, backward: bool) -> bool:
        if nodes.is_view(node) or nodes.is_arithmetic(node) or node.op == "get_attr":
            return True
        return node in (self.rederived if backward and node in joint.forward else self.inlined)

    def in_place_bytes(
        self, node: fx.Node, body: Sequence[fx.Node], leaves: Iterable[fx.Node]
    ) -> int:
        """Returns what a kernel can write over: an input like its output that it reads in order."""
        if self.fuses and triton.is_kernel_call(node):
            return sum(map(nodes.nbytes, triton.written_operands(node)))
        if self.kind(node) is not Kind.POINTWISE:
            return 0
        shuffled: set[fx.Node] = set()
        for inner in reversed((*body, node)):
            if inner in shuffled or not _keeps_order(inner):
                shuffled.update(inner.all_input_nodes)
        twins = (leaf for leaf in leaves if _footprint(leaf) == _footprint(node))
        usable = any(leaf.op == "call_function" and leaf not in shuffled for leaf in twins)
        return nodes.nbytes(node) if usable else 0


def _keeps_order(node: fx.Node) -> bool:
    return ops.has(node.target, Trait.RESHAPE | Trait.COPY) or ops.is_pointwise(node.target)


def _footprint(node: fx.Node) -> tuple[int, list[torch.dtype]]:
    return nodes.nbytes(node), [tensor.dtype for tensor in nodes.tensors(node)]


def fuse(joint: JointGraph, kind: Callable[[fx.Node], Kind]) -> Fusion:
    """Predicts what a fusing compiler does, and chooses what backward rederives for free.

    Cheap ops of backward move to forward, in `joint`, where that makes the saved tensor smaller.
    """
    kinds = {node: kind(node) for node in joint.graph.nodes}
    fusion = Fusion(kinds.__getitem__, fuses=True)
    lean = _choose_inlined(joint, fusion, saved=set())
    early, late = _split_by_min_cut(joint, fusion, lean)
    fusion.rederived = late & joint.forward
    _hoist(joint, early - joint.forward)
    crossing = {
        nodes.base_of(arg)
        for node in joint.graph.nodes
        if (node not in joint.forward or node in late) and not nodes.is_view(node)
        for arg in node.all_input_nodes
    }
    _choose_inlined(joint, fusion, saved=(crossing & joint.forward) - late)
    return fusion


def _choose_inlined(joint: JointGraph, fusion: Fusion, saved: set[fx.Node]) -> set[fx.Node]:
    """Fills `fusion.inlined`, and returns the nodes that are no smaller than what they are made from."""
    windows = _fusion_windows(joint, fusion)
    fusion.inlined, lean = set(), set()
    bodies: dict[tuple[fx.Node, bool], tuple[set[fx.Node], set[fx.Node]]] = {}
    for node in joint.graph.nodes:
        if fusion.kind(node) is not Kind.POINTWISE or nodes.is_view(node):
            continue
        own_pass = node not in joint.forward
        for backward in {own_pass, own_pass or node in fusion.rederived}:
            body, leaves = bodies[node, backward] = {node}, set()
            for arg in map(nodes.base_of, node.all_input_nodes):
                if fusion.is_inlined(arg, joint, backward=backward):
                    inner_body, inner_leaves = bodies.get((arg, backward), ((), ()))
                    body.update(inner_body)
                    leaves.update(inner_leaves)
                elif arg.op != "placeholder":
                    leaves.add(arg)

        body, leaves = bodies[node, own_pass]
        growth = sum(map(nodes.nbytes, leaves)) / max(nodes.nbytes(node), 1)
        draws = any(map(_draws, body))
        if len(body) > _CHEAP_BODY and _is_broadcast(node):
            continue  # inlined, it would be computed again for each element that it is spread over
        if growth <= _LEAN and not draws and len(body) <= _MAX_BODY:
            lean.add(node)
        readers = [r for r in nodes.readers(node) if r.op == "output" or windows[r][0] == own_pass]
        if node in saved or len(body) > _MAX_BODY or not _may_inline(joint, fusion, node, readers):
            continue
        near = all(windows[reader] == windows[node] for reader in readers)
        passes_on = len(readers) == 1 and growth <= _LEAN_FOR_ONE_READER and not draws
        if near or passes_on or node in lean:
            fusion.inlined.add(node)
    return lean


def _is_broadcast(node: fx.Node) -> bool:
    return any(nodes.numel(reader) >= 2 * nodes.numel(node) > 2 for reader in _kernels(node))


def _draws(node: fx.Node) -> bool:
    return ops.has(node.target, Trait.SEEDED) and nodes.numel(node) > 1


def _may_inline(joint: JointGraph, fusion: Fusion, node: fx.Node, readers: list[fx.Node]) -> bool:
    """Returns whether a node can be inlined, and so be recomputed whenever its readers are."""
    if any(fusion.kind(reader) is Kind.EXTERN for reader in readers) or nodes.why_once(node):
        return False
    ban = joint.recompute_ban(node)
    return ban is Ban.NONE or all(joint.recompute_ban(reader) >= ban for reader in readers)


def _fusion_windows(joint: JointGraph, fusion: Fusion) -> dict[fx.Node, tuple[bool, int]]:
    """Numbers the fusion windows, which lie between library kernels. Ops fuse only within one."""
    counts, windows = [0, 0], {}
    for node in joint.graph.nodes:
        backward = node not in joint.forward
        windows[node] = backward, counts[backward]
        counts[backward] += ends_fusion_window(node, fusion.kind(node))
    return windows


def ends_fusion_window(node: fx.Node, kind: Kind) -> bool:
    free = node.op != "call_function" or nodes.is_view(node) or nodes.is_part(node)
    return kind is Kind.EXTERN and not free and bool(nodes.tensors(node))


def _split_by_min_cut(
    joint: JointGraph, fusion: Fusion, lean: set[fx.Node]
) -> tuple[set[fx.Node], set[fx.Node]]:
    """Divides the pointwise nodes that either pass could compute, so as to move the fewest bytes.

    Saving a tensor costs a read, and a write too if forward would not have stored it. An input is free,
    unless it would have to be checked, which reads it twice.
    """
    movable = _movable(joint, fusion, lean)
    with_caller = set(map(nodes.base_of, joint.outputs))
    weights, inputs, needed = {}, {}, set()
    for node in joint.graph.nodes:
        if nodes.is_view(node) or node.op == "output":
            continue
        args = [nodes.base_of(arg) for arg in node.all_input_nodes]
        if node in movable:
            inputs[node] = args
        elif node not in joint.forward:
            needed.update(args)
        free = node.op != "call_function" or node in with_caller
        stored = node in joint.forward and node not in fusion.inlined
        weights[node] = 0 if free else nodes.nbytes(node) * (1 if stored else 2)
        if joint.guards.get(node) is Guard.CHECK:
            weights[node] = 2 * nodes.nbytes(node)
    late = min_cut(inputs, weights, needed)
    return movable - late, late


def _movable(joint: JointGraph, fusion: Fusion, lean: set[fx.Node]) -> set[fx.Node]:
    depths: dict[fx.Node, int] = {}
    for node in joint.graph.nodes:
        if fusion.kind(node) is not Kind.POINTWISE or nodes.is_view(node):
            continue
        if node in joint.needs_tangent or _draws(node) or joint.recompute_ban(node):
            continue
        args = [nodes.base_of(arg) for arg in node.all_input_nodes]
        tensors = [arg for arg in args if nodes.tensors(arg) and arg.op != "get_attr"]
        if not all(arg in joint.forward or arg in depths for arg in tensors):
            continue
        if any(r not in joint.forward and fusion.kind(r) is Kind.EXTERN for r in _kernels(node)):
            continue
        if node in joint.forward and node not in fusion.inlined and node not in lean:
            continue
        # Moving this node would undo, or needlessly extend, what a policy asked of its input.
        asked = any(joint.annotations[arg].answer in RECOMPUTES for arg in tensors)
        if asked and joint.annotations[node].answer not in RECOMPUTES:
            continue
        if node not in joint.forward and not joint.forward.issuperset(set(args) - set(tensors)):
            continue
        depth = 1 + max((depths.get(arg, 0) for arg in args), default=0)
        if depth <= _MAX_BODY // 2:
            depths[node] = depth
    return set(depths)


def _kernels(node: fx.Node) -> list[fx.Node]:
    return [reader for reader in nodes.readers(node) if reader.op != "output"]


def _hoist(joint: JointGraph, moved: set[fx.Node]) -> None:
    """Makes these nodes part of forward, each right after its last input."""
    order = list(joint.graph.nodes)
    for node in reversed(order):
        if node in moved:
            moved.update(arg for arg in node.all_input_nodes if arg not in joint.forward)
    position = {node: index for index, node in enumerate(order)}
    last_input = joint.graph.find_nodes(op="placeholder")[-1]
    tails: defaultdict[int, list[fx.Node]] = defaultdict(list)
    for node in order:
        if node in moved:
            position[node] = max(position[arg] for arg in (last_input, *node.all_input_nodes))
            tail = tails[position[node]]
            (tail[-1] if tail else order[position[node]]).append(node)
            tail.append(node)
    joint.forward |= moved
