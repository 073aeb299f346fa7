"""Simplifies a joint graph, and divides its nodes between forward and backward."""

from dataclasses import replace

import torch
from torch import fx

from remat._torch import OpOverload, aot, clones, triton
from remat.graph import exposed, nodes
from remat.graph.annotations import Annotations
from remat.graph.joint import PROTECTS_KEY, JointGraph
from remat.log import stage
from remat.policy.answers import RECOMPUTES, CheckpointPolicy

aten = torch.ops.aten


@stage("analyze")
def analyze(
    graph: fx.Graph, annotations: Annotations, num_fwd_outputs: int, static_inputs: list[int]
) -> JointGraph:
    """Returns the graph with its two passes told apart. It is simplified in place."""
    for node in clones.protective(graph):
        node.meta[PROTECTS_KEY] = True
    _cse(graph, annotations)
    _dce(graph)
    joint = JointGraph(graph, annotations, num_fwd_outputs, set(), set(), static_inputs)
    _classify_nodes(joint)
    guards = exposed.guards(graph, joint.forward)
    joint.guards = {n: guard for n, guard in guards.items() if n not in joint.mutated_inputs}
    _offload_region_inputs(joint)
    _release_region_outputs(joint)
    joint.lint()
    return joint


def _classify_nodes(joint: JointGraph) -> None:
    graph, forward, needs_tangent = joint.graph, joint.forward, joint.needs_tangent
    for node in graph.nodes:
        late = aot.is_backward_input(node) or aot.must_be_in_backward(node)
        if late or not needs_tangent.isdisjoint(node.all_input_nodes):
            needs_tangent.add(node)

    forward.update(joint.outputs)
    for node in reversed(graph.nodes):
        early = aot.traced_in_forward(node) or aot.must_be_in_forward(node)
        if node in forward or ((early or node.op == "placeholder") and node not in needs_tangent):
            forward.update((node, *node.all_input_nodes))
    for node in graph.nodes:
        # A size is cheaper to save than the tensor that it was read from.
        free = nodes.is_view(node) or nodes.is_part(node) or node.target is aten.sym_size.int
        if free and node not in needs_tangent and forward.issuperset(node.all_input_nodes):
            forward.add(node)


def _dce(graph: fx.Graph) -> None:
    """Drops dead code. An unread random op stays, since it moves the generator as it does eagerly."""
    for node in reversed(graph.nodes):
        removable = node.op in ("call_function", "get_attr") and not node.users
        if removable and not (nodes.has_effect(node) or nodes.is_random(node)):
            graph.erase_node(node)


def _cse(graph: fx.Graph, annotations: Annotations) -> None:
    """Merges common subexpressions, among pure ops that the policy treats alike."""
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
        if (
            not pure
            or PROTECTS_KEY in node.meta
            or (not nodes.is_part(node) and nodes.base_of(node) in unshared)
        ):
            continue
        answer, region = annotations[node].answer, annotations[node].region
        policy = None if nodes.is_view(node) or not answer else (answer, region)
        key = node.target, repr((node.args, node.kwargs)), policy
        is_copy = _is_idle_copy(node, annotations)
        twin = nodes.first_input(node) if is_copy else seen.setdefault(key, node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            graph.erase_node(node)


def _is_idle_copy(node: fx.Node, annotations: Annotations) -> bool:
    """Returns whether tracing put a clone where eager code returns its input, as idle dropout does."""
    if node.target is not aten.clone.default or annotations[node].answer is not None:
        return False
    source = nodes.first_input(node)
    tensors = (*nodes.tensors(node), *nodes.tensors(source))
    layouts = [(repr(tensor.stride()), repr(nodes.storage_bytes(tensor))) for tensor in tensors]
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
    """Allows a region's results to be saved where code outside the region needs them."""
    annotations = joint.annotations
    for node in joint.graph.nodes:
        annotation = annotations[node]
        if annotation.region is None or annotation.answer not in RECOMPUTES or nodes.is_view(node):
            continue
        outside = [r for r in nodes.readers(node) if annotations[r].region != annotation.region]
        leaves_region = any(r in joint.forward for r in outside)
        ops = (r for r in outside if r.op != "output")
        needed = (r not in joint.forward or annotations[r].answer in RECOMPUTES for r in ops)
        if leaves_region and any(needed):
            annotations[node] = replace(annotation, answer=None)
