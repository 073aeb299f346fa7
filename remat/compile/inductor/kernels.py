"""What Inductor will make of each op."""

from typing import Any

import torch
from torch import fx

from remat import ops
from remat._torch import OpOverload, aot, inductor, tree_map_only
from remat.cost.flops import is_heavy
from remat.cost.probe import TensorMeta, operands_of
from remat.cost.scratch import scratch_bytes
from remat.device.model import DeviceModel
from remat.graph import nodes
from remat.ops import Trait
from remat.passes.fusion import Kind


def kind(node: fx.Node) -> Kind:
    op = node.target
    if not isinstance(op, OpOverload) or not inductor.has_lowering(op) or is_heavy(node):
        return Kind.EXTERN
    if ops.has(op, Trait.SEEDED):
        return Kind.POINTWISE
    if inductor.calls_a_library_for(op):
        return Kind.EXTERN
    if nodes.is_random(node) or node.meta.get("unbacked_bindings") or not nodes.tensors(node):
        return Kind.EXTERN
    elementwise = ops.is_pointwise(op) or ops.has(op, Trait.ELEMENTWISE)
    pure = not (aot.is_mutable(op) or nodes.is_tuple(node))
    return Kind.POINTWISE if elementwise and pure else Kind.REDUCTION


def scratch(node: fx.Node, model: DeviceModel) -> int:
    """Returns an op's scratch space. On the CPU, Inductor hands convolutions channels-last tensors."""
    if not ops.has(node.target, Trait.CONVOLUTION) or model.is_gpu:
        return scratch_bytes(node, model)
    inputs = [arg for arg in node.all_input_nodes if nodes.base_of(arg).op == "placeholder"]
    images = [tensor for arg in inputs for tensor in nodes.tensors(arg) if tensor.dim() == 4]
    copies = sum(TensorMeta.of(image).nbytes for image in images)
    operands = tree_map_only(torch.Tensor, _channels_last, operands_of(node))
    return copies + scratch_bytes(node, model, operands)


def _channels_last(tensor: torch.Tensor) -> Any:
    spec = TensorMeta.of(tensor)
    if len(spec.size) != 4:
        return spec
    _, channels, height, width = spec.size
    stride = height * width * channels, 1, width * channels, channels
    return TensorMeta(spec.size, stride, spec.dtype, spec.device)


def fix_layout(graph: fx.Graph, node: fx.Node) -> fx.Node:
    """Pins the strides of a replayed op's operand, which Inductor does only for a direct call."""
    return inductor.with_stride_order(node, graph, TensorMeta.of(node.meta["val"]).stride)
