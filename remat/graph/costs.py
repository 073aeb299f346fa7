"""How long a kernel takes, from its arithmetic and the bytes that it moves.

Only ratios steer a plan, so one set of rates serves each type of device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import fx

from remat._torch import OpOverload, aot, is_builtin
from remat.graph import nodes

aten = torch.ops.aten


@dataclass(frozen=True)
class Rates:
    """Per second, but for `half_speedup` and `launch`."""

    matmul: float  # FLOPs, in float32
    convolution: float
    depthwise: float  # a convolution with one channel to a group, which reuses little
    half_speedup: float  # of all three, in 16 bits
    bandwidth: float  # bytes
    elements: float  # simple operations in a pointwise kernel
    draws: float  # random numbers
    fused_draws: float  # uniform ones, in generated code
    launch: float  # seconds per kernel


# Two x86 cores with AVX2, from timings of single kernels.
_CPU = Rates(
    9e10,
    1.7e11,
    5e10,
    1,
    bandwidth=2.5e10,
    elements=3e10,
    draws=1.7e8,
    fused_draws=6e8,
    launch=5e-6,
)
# A data-centre GPU, from data sheets.
_GPU = Rates(
    5e13, 5e13, 5e12, 8, bandwidth=2e12, elements=2e13, draws=4e11, fused_draws=4e11, launch=5e-6
)

_MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._scaled_mm, aten._int_mm}
# In simple operations per element.
_WORK = {
    name: work
    for work, names in {
        4: "div sqrt rsqrt reciprocal sum amax mean",
        10: "exp exp2 expm1 log log1p log2 sigmoid silu sin cos softplus elu var_mean",
        16: "erf gelu gelu_backward silu_backward _softmax _log_softmax",
        40: "tanh mish",
        8: "native_layer_norm native_group_norm _native_batch_norm_legit_functional",
    }.items()
    for name in names.split()
}


def rates_of(device: torch.device) -> Rates:
    return _CPU if device.type == "cpu" else _GPU


class Costs(Protocol):
    def seconds(
        self, body: Sequence[fx.Node], reads: Sequence[fx.Node], device: torch.device, opaque: bool
    ) -> float:
        """Of a kernel. A library's is `opaque`."""


@dataclass(frozen=True)
class Estimates:
    on: torch.device | None = None  # if not the step's own device

    def seconds(
        self, body: Sequence[fx.Node], reads: Sequence[fx.Node], device: torch.device, opaque: bool
    ) -> float:
        return seconds(body, reads, self.on or device)


def seconds(body: Sequence[fx.Node], reads: Sequence[fx.Node], device: torch.device) -> float:
    """The time of a kernel that computes `body`, which ends in its root, from `reads`."""
    rates = rates_of(device)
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
        return count / _flop_rate(node, rates) / (rates.half_speedup if _itemsize(node) <= 2 else 1)
    if nodes.is_random(node) or nodes.op_name(node) in nodes.SEEDED:
        return nodes.numel(node) / (rates.fused_draws if "rand" in node.args else rates.draws)
    if isinstance(node.target, OpOverload) and not is_builtin(node.target):
        # Nothing is known of it, but people write their own ops for heavy work.
        return 100 * _extent(node) / rates.elements
    return (
        _WORK.get(getattr(nodes.packet(node), "__name__", ""), 1) * _extent(node) / rates.elements
    )


def _flop_rate(node: fx.Node, rates: Rates) -> float:
    if nodes.packet(node) not in (aten.convolution, aten.convolution_backward):
        return rates.matmul
    depthwise = _shape(aot.argument(node, "weight"))[1] == 1
    return rates.depthwise if depthwise else rates.convolution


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
        per_score = 1 if aot.argument(node, "is_causal") else 2  # half of them are skipped
        return per_score * matmuls * math.prod(query) * key[-2]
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
