"""What Inductor will make of each op."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
from torch import fx

from remat._torch import OpOverload, aot, tree_map_only
from remat._torch.inductor import inductor_prims, lowering
from remat.graph import costs, nodes
from remat.graph.fusion import Kind
from remat.graph.partition import Plan
from remat.graph.scratch import Spec, scratch_bytes

aten, prims = torch.ops.aten, torch.ops.prims

# Elementwise in Inductor, though they lack the tag.
_ELEMENTWISE = {
    *(prims.convert_element_type, prims.iota, prims.fma, prims.rev),
    *(aten.full, aten.scalar_tensor, aten.arange, aten.clone, aten.copy, aten.repeat),
    *(aten.constant_pad_nd, aten.slice_scatter, aten.select_scatter, aten.lift_fresh_copy),
    *(aten.embedding, aten.gather, aten.index, aten._unsafe_index),
    prims._low_memory_max_pool_offsets_to_indices,
}
_CONVOLUTIONS = (aten.convolution, aten.convolution_backward)


def kind(node: fx.Node) -> Kind:
    op = node.target
    if not isinstance(op, OpOverload) or op not in lowering.lowerings or costs.flops(node):
        return Kind.OPAQUE
    if nodes.op_name(node) in nodes.SEEDED:
        return Kind.POINTWISE
    if op in lowering.fallbacks or op in lowering.needs_realized_inputs:
        return Kind.OPAQUE
    if nodes.is_random(node) or node.meta.get("unbacked_bindings") or not nodes.tensors(node):
        return Kind.OPAQUE
    elementwise = torch.Tag.pointwise in op.tags or nodes.packet(node) in _ELEMENTWISE
    pure = not (aot.is_mutable(op) or nodes.is_tuple(node))
    return Kind.POINTWISE if elementwise and pure else Kind.ABSORBING


def scratch(node: fx.Node, device: torch.device) -> int:
    """On the CPU, Inductor hands convolutions their tensors with the channels last."""
    if nodes.packet(node) not in _CONVOLUTIONS or device.type != "cpu":
        return scratch_bytes(node, device)
    operands = fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
    inputs = [arg for arg in node.all_input_nodes if nodes.base_of(arg).op == "placeholder"]
    images = [tensor for arg in inputs for tensor in nodes.tensors(arg) if tensor.dim() == 4]
    copies = sum(Spec.of(image).nbytes for image in images)
    return copies + scratch_bytes(
        node, device, tree_map_only(torch.Tensor, _channels_last, operands)
    )


def _channels_last(tensor: torch.Tensor) -> Any:
    spec = Spec.of(tensor)
    if len(spec.size) != 4:
        return spec
    _, channels, height, width = spec.size
    stride = height * width * channels, 1, width * channels, channels
    return Spec(spec.size, stride, spec.dtype, spec.device)


def fix_layout(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """Inductor knows which strides an op needs only when it is called directly."""
    value = node.meta["val"]
    fixed = graph.call_function(inductor_prims.force_stride_order, (node, Spec.of(value).stride))
    fixed.meta["val"] = value
    return fixed


def certain_peak(plan: Plan) -> int:
    """A bound under the real peak, from the tensors of backward that no fusion can do away with.

    Those are what forward saves, what the caller gets, and a library kernel's results and largest input.
    """
    problem, simulation = plan.problem, plan.simulation
    changes, counted = [0] * (len(plan.schedule) + 1), set()
    for life in simulation.lifetimes:
        if life.born <= simulation.boundary or problem.values[life.value].returned:
            changes[life.born] += problem.sizes[life.value]
            changes[life.freed_after + 1] -= problem.sizes[life.value]
            counted.add(life.value)
    held = list(accumulate(changes))
    peak = held[simulation.boundary]
    for step in range(simulation.boundary, len(plan.schedule)):
        op, node = problem.ops[plan.schedule[step]], plan.lowered.tasks[plan.schedule[step]].node
        if node is not None and costs.flops(node):
            read, made = (
                [problem.sizes[value] for value in values if value not in counted]
                for values in (op.inputs, op.outputs)
            )
            peak = max(peak, held[step] + max(read, default=0) + sum(made))
    return peak
