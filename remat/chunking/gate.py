"""Proves that a loop can skip some positions, such as the tokens that a loss ignores.

A position can be skipped if each of the loop's results is either zero there, being linear in a gradient
that is zero there, or is masked out before anything reads it. Which positions those are is known only at
run time, so the loop is given a tensor that tells it: its gate.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import fx

from remat import ops
from remat._torch import aot
from remat.chunking.axis import Axis, operands_of, shape_of
from remat.chunking.linear import is_linear
from remat.chunking.loop import Loop
from remat.chunking.regions import ChunkRegion, LoopGroup, op_of, results_of
from remat.chunking.rewriter import GraphRewriter
from remat.chunking.rules import name_of
from remat.cost.probe import TensorMeta
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.ops import Trait

aten = torch.ops.aten

_LONGEST_CHAIN = 8  # ops from a result to its mask
_NARROWER = 4  # times than the loop's widest tensor, that its operands must be, as they are copied


class Mask(NamedTuple):
    """A tensor with an element for each position. A position matters where it is nonzero."""

    node: fx.Node
    is_inverted: bool = False  # so that it matters where that is zero


class Gate(NamedTuple):
    """A position has to be computed if it matters by any of these."""

    gradients: list[int]  # among the loop's operands
    masks: list[Mask]


def gate_of(region: ChunkRegion, group: LoopGroup, scaled: set[fx.Node]) -> Gate | None:
    """Returns how to tell which positions matter, if not all do. `scaled` depend on a tangent."""
    sliced = [*group.operands, *((tensor, region.axis_of(tensor)) for tensor in group.results)]
    if region.margin or not all(_can_be_gathered(*each) for each in sliced):
        return None
    widest = max(map(nodes.numel, group.ops))
    if any(axis and _NARROWER * nodes.numel(tensor) > widest for tensor, axis in group.operands):
        return None
    given = {at: t for at, (t, axis) in enumerate(group.operands) if _is_vector(t, axis)}
    gradients = {at: tensor for at, tensor in given.items() if tensor in scaled}
    inside = {node for op in group.ops for node in (op, *results_of(op))}
    linear = nodes.descendants(gradients.values(), within=inside)
    others = (tensor for at, (tensor, _) in enumerate(group.operands) if at not in gradients)
    if not (linear.isdisjoint(others) and all(is_linear(node, linear) for node in linear & inside)):
        return None
    masks: list[Mask | None] = []
    for tensor in (tensor for tensor in group.results if tensor not in linear):
        masks += _masks_over(tensor, 0) if _is_vector(tensor, region.axis_of(tensor)) else [None]
    outside = [mask for mask in masks if mask and op_of(mask.node) not in region.mappings]
    return Gate(list(gradients), outside) if len(outside) == len(masks) else None


def add_gate(rewriter: GraphRewriter, loop: fx.Node, described: Loop, gate: Gate) -> None:
    """Gives a loop its gate as a last operand, if that can be computed before it."""
    operands = aot.argument(loop, "operands")
    before = set(takewhile(lambda node: node is not loop, rewriter.graph.nodes))
    needed = sorted(nodes.ancestors((mask.node for mask in gate.masks), without=before) - before)
    backward = loop not in rewriter.joint.forward
    is_stuck = any(
        node is loop
        or rewriter.keeps_its_turn(node)
        or (node in rewriter.joint.forward) == backward
        for node in needed
    )
    if is_stuck:
        return
    for node in needed:
        loop.prepend(node)

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return rewriter.call(op, *args, annotation=Annotation(), backward=backward, **kwargs)

    with rewriter.graph.inserting_before(loop):
        length, matters = rewriter.size(described.length, backward=backward), None
        masks = [*(Mask(operands[at]) for at in gate.gradients), *gate.masks]
        for node, is_inverted in dict.fromkeys(masks):
            own = call(aten.eq.Scalar if is_inverted else aten.ne.Scalar, node, 0)
            own = call(aten.clone.default, own, memory_format=torch.contiguous_format)
            own = call(aten.view.default, own, [length])
            matters = call(aten.logical_or.default, matters, own) if matters else own
    loop.update_arg(0, [*operands, matters])
    loop.update_arg(2, str(replace(described, is_gated=True)))
    aot.fix_operand_strides(loop)


def _can_be_gathered(tensor: fx.Node, axis: Axis | None) -> bool:
    """Returns whether any positions can be copied into the layout of a slice. A broadcast cannot."""
    overlaps = TensorMeta.of(tensor.meta["val"]).elements < nodes.numel(tensor)
    return axis is None or (axis.is_plain and not overlaps)


def _is_vector(tensor: fx.Node, axis: Axis | None) -> bool:
    """Returns whether a tensor has one element for each position."""
    lengths = enumerate(shape_of(tensor))
    return axis is not None and all(n == 1 for dim, n in lengths if dim not in axis.dims)


def _masks_over(tensor: fx.Node, depth: int) -> Iterator[Mask | None]:
    """Yields the mask on each way from a tensor to its readers, or None for a way that has none."""
    for user in tensor.users:
        is_elementwise = ops.is_pointwise(user.target) and shape_of(user) == shape_of(tensor)
        mask = _mask_of(user, tensor) if is_elementwise or name_of(user) == "masked_fill" else None
        if mask and shape_of(mask.node) == shape_of(tensor):
            yield mask
        elif depth < _LONGEST_CHAIN and (is_elementwise or ops.has(user.target, Trait.RESHAPE)):
            yield from _masks_over(user, depth + 1)
        else:
            yield None


def _mask_of(op: fx.Node, tensor: fx.Node) -> Mask | None:
    name, operands = name_of(op), operands_of(op)
    if operands.count(tensor) != 1:
        return None
    if name == "where" and tensor is not op.args[0]:
        return Mask(operands[0], is_inverted=tensor is op.args[2])
    if name == "masked_fill" and tensor is op.args[0]:
        return Mask(operands[1], is_inverted=True)
    return None
