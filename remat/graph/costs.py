"""How long a kernel takes, from its arithmetic and the bytes that it moves.

Only ratios steer a plan, so one set of rates serves each type of device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from remat._torch import OpOverload, aot, is_builtin
from remat.graph import nodes

aten = torch.ops.aten


@dataclass(frozen=True)
class Rates:
    flops: float  # per second, in a large float32 matmul
    half_speedup: float  # of a 16-bit matmul
    bandwidth: float  # bytes per second
    elements: float  # simple operations per second, in a pointwise kernel
    draws: float  # random numbers per second
    launch: float  # seconds per kernel


_CPU = Rates(flops=1.5e11, half_speedup=1, bandwidth=3e10, elements=3e10, draws=4e8, launch=5e-6)
_GPU = Rates(flops=5e13, half_speedup=8, bandwidth=2e12, elements=2e13, draws=4e11, launch=5e-6)

_MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._scaled_mm, aten._int_mm}
# In simple operations per element.
_WORK = {
    name: work
    for work, names in {
        4: "div sqrt rsqrt reciprocal sum amax mean",
        10: "exp exp2 expm1 log log1p log2 sigmoid silu sin cos softplus elu var_mean",
        16: "tanh erf gelu gelu_backward silu_backward mish _softmax _log_softmax",
        8: "native_layer_norm native_group_norm _native_batch_norm_legit_functional",
    }.items()
    for name in names.split()
}


def seconds(body: Sequence[fx.Node], reads: Sequence[fx.Node], device: torch.device) -> float:
    """The time of a kernel that computes `body`, which ends in its root, from `reads`."""
    rates = _CPU if device.type == "cpu" else _GPU
    root = body[-1]
    ops = [node for node in body if node.op == "call_function" and not nodes.is_view(node)]
    extent = max((_extent(node) for node in ops), default=0)
    read = sum(min(nodes.nbytes(node), extent * _itemsize(node)) for node in reads)
    compute = sum(_compute_seconds(node, rates, device) for node in ops)
    return rates.launch + (read + nodes.nbytes(root)) / rates.bandwidth + compute


def _compute_seconds(node: fx.Node, rates: Rates, device: torch.device) -> float:
    if bodies := nodes.subgraphs(node):
        inner = (n for body in bodies for n in body.nodes if isinstance(n.target, OpOverload))
        return sum(seconds([n], n.all_input_nodes, device) for n in inner if not nodes.is_view(n))
    if count := flops(node):
        return count / rates.flops / (rates.half_speedup if _itemsize(node) <= 2 else 1)
    if nodes.is_random(node) or nodes.op_name(node) in nodes.SEEDED:
        return nodes.numel(node) / rates.draws
    if isinstance(node.target, OpOverload) and not is_builtin(node.target):
        # Nothing is known of it, but people write their own ops for heavy work.
        return 100 * _extent(node) / rates.elements
    return (
        _WORK.get(getattr(nodes.packet(node), "__name__", ""), 1) * _extent(node) / rates.elements
    )


def flops(node: fx.Node) -> int:
    """Of matmuls, convolutions and attention. Other ops count as none."""
    op, name = nodes.packet(node), nodes.op_name(node)
    if op in _MATMULS:
        left = node.args[1 if op in (aten.addmm, aten.baddbmm) else 0]
        return 2 * nodes.numel(node) * _shape(left)[-1]
    if op in (aten.convolution, aten.convolution_backward):
        backward = op is aten.convolution_backward
        result = node.args[0] if backward else node
        sliding = aot.argument(node, "input") if aot.argument(node, "transposed") else result
        passes = sum(aot.argument(node, "output_mask")[:2]) if backward else 1
        weight = _shape(aot.argument(node, "weight"))
        return passes * 2 * math.prod(_shape(sliding)) * math.prod(weight[1:])
    if name.startswith("aten::_scaled_dot_product"):
        query, key = (_shape(aot.argument(node, argument)) for argument in ("query", "key"))
        matmuls = 5 if "backward" in name else 2
        return 2 * matmuls * math.prod(query) * key[-2]
    return 0


def _shape(node: object) -> list[int]:
    assert isinstance(node, fx.Node)
    return [aot.concrete(size) for size in nodes.tensors(node)[0].shape]


def _extent(node: fx.Node) -> int:
    """The elements that an op goes over. One that picks from a table does not read all of it."""
    if nodes.packet(node) in (aten.embedding, aten.gather, aten.index, aten.index_select):
        return nodes.numel(node)
    return max(map(nodes.numel, (node, *node.all_input_nodes)))


def _itemsize(node: fx.Node) -> int:
    return next((tensor.element_size() for tensor in nodes.tensors(node)), 0)
