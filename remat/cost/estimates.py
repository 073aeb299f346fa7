"""Estimates how long a kernel takes, from its arithmetic and the bytes that it moves."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import fx

from remat import ops
from remat._torch import OpOverload, aot, is_builtin, triton
from remat.cost.flops import flops
from remat.device.model import DeviceModel
from remat.device.rates import Flops, Rates
from remat.graph import nodes
from remat.ops import Trait

# Nothing is known of a user's op with no FLOP formula, but people write their own for heavy work.
_WORK_OF_A_CUSTOM_OP = 100


class Costs(Protocol):
    def seconds(
        self, body: Sequence[fx.Node], reads: Sequence[fx.Node], model: DeviceModel, is_extern: bool
    ) -> float:
        """Returns the time of one kernel. An extern kernel is a library's, not generated code."""


class Estimates:
    """A cost model that runs nothing, so that the same graph always gets the same plan."""

    def seconds(
        self, body: Sequence[fx.Node], reads: Sequence[fx.Node], model: DeviceModel, is_extern: bool
    ) -> float:
        return seconds(body, reads, model.rates)


def seconds(body: Sequence[fx.Node], reads: Sequence[fx.Node], rates: Rates) -> float:
    """Returns the time of a kernel that reads `reads` and computes `body`, whose last node it stores."""
    computed = [node for node in body if node.op == "call_function" and not nodes.is_view(node)]
    extent = max((_extent(node) for node in computed), default=0)
    read = sum(min(nodes.nbytes(node), extent * _itemsize(node)) for node in reads)
    computing = sum(_compute_seconds(node, rates) for node in computed)
    return rates.seconds(computing, read + nodes.nbytes(body[-1]))


def _compute_seconds(node: fx.Node, rates: Rates) -> float:
    op = node.target
    if count := flops(node):
        operands = (t for each in (*node.all_input_nodes, node) for t in nodes.tensors(each))
        rate = _flop_rates(node, rates).of(max(operands, key=_rank_as_operand).dtype)
        return count / rate / _busy_share(node, rates)
    if bodies := nodes.subgraphs(node):
        inner = (n for body in bodies for n in body.nodes if isinstance(n.target, OpOverload))
        return sum(seconds([n], n.all_input_nodes, rates) for n in inner if not nodes.is_view(n))
    if nodes.is_random(node) or ops.has(op, Trait.SEEDED):
        return nodes.numel(node) / (rates.fused_draws if "rand" in node.args else rates.draws)
    is_custom = triton.is_kernel_call(node) or (isinstance(op, OpOverload) and not is_builtin(op))
    is_unknown = is_custom and ops.name_of(op) not in ops.TABLE
    work = _WORK_OF_A_CUSTOM_OP if is_unknown else ops.info(op).work
    return work * _extent(node) / rates.elements


def _busy_share(node: fx.Node, rates: Rates) -> float:
    """Returns the share of the cores that work. A CPU's attention backward gives each whole heads."""
    if not ops.name_of(node.target).endswith("attention_for_cpu_backward"):
        return 1.0
    heads = math.prod(map(aot.size_hint, nodes.tensors(node)[0].shape[:2]))
    return heads / rates.cores / math.ceil(heads / rates.cores)


def _rank_as_operand(tensor: torch.Tensor) -> int:
    """Ranks a matmul's factors, whose dtype sets its speed, above a bias, a scale or an offset."""
    return min(tensor.dim(), 2)


def _flop_rates(node: fx.Node, rates: Rates) -> Flops:
    if not ops.has(node.target, Trait.CONVOLUTION):
        return rates.matmul
    channels_per_group = nodes.tensors(aot.argument(node, "weight"))[0].shape[1]
    return rates.depthwise if aot.size_hint(channels_per_group) == 1 else rates.convolution


def _extent(node: fx.Node) -> int:
    """Returns how many elements an op goes over. A lookup does not read all of its table."""
    if ops.has(node.target, Trait.LOOKUP):
        return nodes.numel(node)
    return max(map(nodes.numel, (node, *node.all_input_nodes)))


def _itemsize(node: fx.Node) -> int:
    return next((tensor.element_size() for tensor in nodes.tensors(node)), 0)
