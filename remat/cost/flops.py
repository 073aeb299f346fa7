"""Counts an op's arithmetic, with PyTorch's formulas and those that users have registered."""

import math
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from remat import ops
from remat._torch import aot, tree_map, triton
from remat.graph import nodes
from remat.ops import Trait

aten = torch.ops.aten


def is_heavy(node: fx.Node) -> bool:
    """Returns whether the op is a matmul, a convolution or attention, or has a FLOP formula."""
    return ops.has(node.target, Trait.HEAVY) or _registered(node) in flop_registry


def flops(node: fx.Node) -> int:
    """Returns the FLOPs of a heavy op. Other ops count as none."""
    if not is_heavy(node):
        return 0
    traced = fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
    (args, kwargs), result = tree_map(_on_meta, (traced, node.meta.get("val")))
    if ops.has(node.target, Trait.ATTENTION):
        return _attention(node, args)
    if triton.is_kernel_call(node):
        kwargs = {name: value for name, value in kwargs.items() if name != "tensors_to_clone"}
    if node.target is aten.convolution_backward.default:
        return _convolution_backward(*args)
    if formula := flop_registry.get(_registered(node)):
        return int(formula(*args, **kwargs, out_val=result))
    return _product(*args[:2])


def _registered(node: fx.Node) -> Any:
    """Returns the key under which a node's formula would be."""
    if triton.is_kernel_call(node):
        return triton.kernel_of(node)
    return nodes.packet(node) or node.target


def _on_meta(value: Any) -> Any:
    """Replaces a traced value by one with plain sizes, so that a FLOP formula adds no guard."""
    if not isinstance(value, torch.Tensor):
        return aot.size_hint(value)
    with aot.outside_tracing():
        return torch.empty([*map(aot.size_hint, value.shape)], dtype=value.dtype, device="meta")


def _product(left: torch.Tensor, right: torch.Tensor) -> int:
    """Counts a grouped matmul, which PyTorch does not. Each row or column meets only one group."""
    columns_are_grouped = left.dim() == 3 and right.dim() == 2
    return 2 * math.prod(left.shape[columns_are_grouped:]) * right.shape[-1]


def _convolution_backward(gradient: Any, image: Any, weight: Any, *rest: Any) -> int:
    """Counts each of the two gradients as one forward. PyTorch's formula forgets the groups."""
    forward = flop_registry[aten.convolution](image, weight, None, *rest[1:-1], out_val=gradient)
    return sum(rest[-1][:2]) * forward


def _attention(node: fx.Node, args: Any) -> int:
    """Counts any fused attention as the flash kernel, which has a formula in every release."""
    name = ops.name_of(node.target)
    is_flex, is_backward = name.startswith("higher_order"), name.endswith("backward")
    query, key, value = args[1:4] if is_backward and not is_flex else args[:3]
    key, value = ((*query.shape[:-2], *each.shape[-2:]) for each in (key, value))
    shapes = query.shape, key, value
    if is_backward:
        formula = flop_registry[aten._scaled_dot_product_flash_attention_backward]
        count = formula((*query.shape[:-1], value[-1]), *shapes)
    else:
        count = flop_registry[aten._scaled_dot_product_flash_attention](*shapes)
    return count // 2 if not is_flex and aot.argument(node, "is_causal") else count
