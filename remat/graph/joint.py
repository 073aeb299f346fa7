"""A joint graph read as one training step: which nodes are forward, and what is asked of each."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import fx

from remat._torch import OpOverload, aot, tree_leaves, triton
from remat.device.memory import main_device
from remat.graph import nodes
from remat.graph.annotations import Annotation, Annotations
from remat.plan.problem import Ban
from remat.policy.answers import MUSTS, RECOMPUTES, RUNS_ONCE, CheckpointPolicy

aten = torch.ops.aten


@dataclass
class JointGraph:
    graph: fx.Graph
    annotations: Annotations
    num_fwd_outputs: int
    forward: set[fx.Node]
    needs_tangent: set[fx.Node]

    @property
    def outputs(self) -> list[fx.Node]:
        """Of forward. A mutation that happens in backward may be named among them, and is left out."""
        results = tree_leaves(self.graph.output_node().args)[: self.num_fwd_outputs]
        return [r for r in results if isinstance(r, fx.Node) and r not in self.needs_tangent]

    @property
    def gradients(self) -> list[fx.Node | None]:
        """One per input."""
        return tree_leaves(self.graph.output_node().args)[self.num_fwd_outputs :]

    def copy(self) -> JointGraph:
        """With all of forward before all of backward."""
        graph = fx.Graph(self.graph.owning_module)
        copies: dict[fx.Node, fx.Node] = {}
        for node in sorted(
            self.graph.nodes, key=lambda n: (n.op != "placeholder", n not in self.forward)
        ):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        annotations = defaultdict(
            Annotation, {copy: self.annotations[node] for node, copy in copies.items()}
        )
        forward, late = ({copies[n] for n in each} for each in (self.forward, self.needs_tangent))
        return JointGraph(graph, annotations, self.num_fwd_outputs, forward, late)

    @cached_property
    def device(self) -> torch.device:
        return main_device([nodes.tensors(node) for node in self.graph.nodes])

    @cached_property
    def mutated_inputs(self) -> list[fx.Node]:
        """Inputs that hold something else by the time backward runs."""
        writers = [n for n in self.graph.nodes if n in self.forward and aot.is_mutable(n.target)]
        written = [nodes.base_of(nodes.first_input(node)) for node in writers]
        written += aot.inputs_mutated_afterwards(self.graph)
        return [node for node in dict.fromkeys(written) if node.op == "placeholder"]

    def recompute_ban(self, node: fx.Node) -> Ban:
        answer = self.annotations[node].answer
        if nodes.why_once(node):
            return Ban.HARD
        if nodes.makes_a_choice(node) and not (answer in RECOMPUTES and answer in MUSTS):
            return Ban.HARD
        return self._firmness(node) if answer in RUNS_ONCE else Ban.NONE

    def save_ban(self, node: fx.Node) -> Ban:
        recompute = self.annotations[node].answer in RECOMPUTES and node in self.forward
        if not recompute or self.recompute_ban(nodes.producer_of(node)) is Ban.HARD:
            return Ban.NONE
        return self._firmness(node)

    def _firmness(self, node: fx.Node) -> Ban:
        return Ban.HARD if self.annotations[node].answer in MUSTS else Ban.SOFT


def analyze(module: fx.GraphModule, annotations: Annotations, num_fwd_outputs: int) -> JointGraph:
    """Tidy the joint graph in place, and divide it into its two passes."""
    graph = module.graph
    _merge_duplicates(graph, annotations)
    _drop_dead_code(graph)
    joint = JointGraph(graph, annotations, num_fwd_outputs, set(), set())
    forward, needs_tangent = joint.forward, joint.needs_tangent
    for node in graph.nodes:
        late = aot.is_backward_input(node) or aot.must_be_in_backward(node)
        if late or not needs_tangent.isdisjoint(node.all_input_nodes):
            needs_tangent.add(node)

    forward.update(joint.outputs)
    for node in reversed(graph.nodes):
        early = (
            node.op == "placeholder" or aot.traced_in_forward(node) or aot.must_be_in_forward(node)
        )
        if node in forward or (early and node not in needs_tangent):
            forward.update((node, *node.all_input_nodes))
    for node in graph.nodes:
        # A size is cheaper to save than the tensor that it was read from.
        free = nodes.is_view(node) or nodes.is_part(node) or node.target is aten.sym_size.int
        if free and node not in needs_tangent and forward.issuperset(node.all_input_nodes):
            forward.add(node)

    _offload_region_inputs(joint)
    _release_region_outputs(joint)
    return joint


def _drop_dead_code(graph: fx.Graph) -> None:
    """A random op stays even if unread, since it moves the generator as it does eagerly."""
    for node in reversed(graph.nodes):
        removable = node.op in ("call_function", "get_attr") and not node.users
        if removable and not (nodes.has_effect(node) or nodes.is_random(node)):
            graph.erase_node(node)


def _merge_duplicates(graph: fx.Graph, annotations: Annotations) -> None:
    """Common subexpressions, among pure ops that the policy treats alike."""
    returned = {nodes.producer_of(nodes.base_of(n)) for n in graph.output_node().all_input_nodes}
    # A kernel can write in place only to a tensor that it has to itself.
    calls = filter(triton.is_kernel_call, graph.nodes)
    unshared = returned | {nodes.base_of(n) for c in calls for n in triton.written_operands(c)}
    seen: dict[object, fx.Node] = {}
    for node in list(graph.nodes):
        if aot.is_mutable(node.target):
            seen.clear()
        pure = nodes.is_part(node) or (
            isinstance(node.target, OpOverload)
            and not (nodes.needs_rng_replay(node) or nodes.why_once(node))
            and "empty" not in nodes.op_name(node)
        )
        if not pure or (not nodes.is_part(node) and nodes.base_of(node) in unshared):
            continue
        annotation = annotations[node]
        policy = (
            None
            if nodes.is_view(node) or not annotation.answer
            else (annotation.answer, annotation.region)
        )
        key = node.target, repr((node.args, node.kwargs)), policy
        twin = (
            nodes.first_input(node)
            if _is_idle_copy(node, annotations)
            else seen.setdefault(key, node)
        )
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)


def _is_idle_copy(node: fx.Node, annotations: Annotations) -> bool:
    """Tracing puts a clone where eager code returns its input, as dropout does when it is off."""
    if node.target is not aten.clone.default or annotations[node].answer is not None:
        return False
    source = nodes.first_input(node)
    layouts = [
        (repr(t.stride()), repr(nodes.storage_bytes(t)))
        for n in (node, source)
        for t in nodes.tensors(n)
    ]
    return nodes.base_of(source).op == "call_function" and layouts[0] == layouts[1]


def _offload_region_inputs(joint: JointGraph) -> None:
    annotations = joint.annotations
    for node in joint.graph.nodes:
        region = annotations[node]
        if region.folder is None or region.region is None or node not in joint.forward:
            continue
        for given in map(nodes.base_of, node.all_input_nodes):
            annotation = annotations[given]
            is_input = given.op == "call_function" and annotation.region != region.region
            if is_input and annotation.answer in (None, CheckpointPolicy.PREFER_RECOMPUTE):
                answer = CheckpointPolicy.PREFER_CPU_OFFLOAD
                annotations[given] = replace(annotation, answer=answer, input_folder=region.folder)


def _release_region_outputs(joint: JointGraph) -> None:
    """A region governs what it needs itself. What other code needs of its results may be saved."""
    annotations = joint.annotations
    for node in joint.graph.nodes:
        annotation = annotations[node]
        if annotation.region is None or annotation.answer not in RECOMPUTES or nodes.is_view(node):
            continue
        outside = [r for r in nodes.readers(node) if annotations[r].region != annotation.region]
        leaves_region = any(r in joint.forward for r in outside)
        needed = (r not in joint.forward or annotations[r].answer in RECOMPUTES for r in outside)
        if leaves_region and any(
            r.op != "output" and n for r, n in zip(outside, needed, strict=True)
        ):
            annotations[node] = replace(annotation, answer=None)
