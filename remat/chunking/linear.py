"""Computes a chunk region's gradients in forward, if they are linear in one scalar tangent."""

from typing import Any, NamedTuple

import torch
from torch import fx

from remat._torch import aot
from remat.chunking.axis import shape_of
from remat.chunking.regions import ChunkRegion
from remat.chunking.rewriter import GraphRewriter
from remat.chunking.rules import name_of
from remat.cost.flops import is_heavy
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.ops import Trait, has, info

aten = torch.ops.aten


class EarlyGradients(NamedTuple):
    """The part of backward that has moved to forward, and what stands in for its tangents there."""

    tangent: fx.Node  # of the loss
    one: fx.Node
    zeros: dict[fx.Node, fx.Node]  # the tangent of another output, by its stand-in
    moved: set[fx.Node]
    scaled: set[fx.Node]  # those of them that depend on a tangent


def take_gradients_early(region: ChunkRegion, *, may_guess: bool = False) -> EarlyGradients | None:
    """Moves the region's backward to the end of forward, with a tangent of one, if that is exact.

    Backward then only scales the results. If it `may_guess`, other tangents than the loss's are taken
    to be zero, and the caller has to see to the scaling.
    """
    rewriter, joint = region.rewriter, region.rewriter.joint
    moved = _ancestors_in_backward(region)
    # The output that forward computes last is the first whose tangent backward reads.
    tangents = sorted((n for n in moved if n.op == "placeholder"), key=lambda n: (min(n.users), n))
    tangent = next((node for node in tangents if aot.is_tangent(node) and not shape_of(node)), None)
    others, ops = [n for n in tangents if n is not tangent], sorted(moved.difference(tangents))
    if tangent is None or not all(may_guess and _has_plain_zeros(n, rewriter) for n in others):
        return None
    scaled = moved & joint.needs_tangent
    if any(map(rewriter.keeps_its_turn, ops)) or not all(is_linear(n, scaled) for n in scaled):
        return None

    with rewriter.graph.inserting_before(boundary := rewriter.start_of_backward()):
        one = _stand_in(rewriter, tangent, 1, moved)
        zeros = {_stand_in(rewriter, other, 0, moved): other for other in others}
    last = boundary.prev
    for node in ops:
        if node in scaled and not (zeros or moved.issuperset(node.users)):
            _scale(region, node, tangent, moved)
        if last.next is not node:
            last.append(node)
        last = node
    joint.forward.update(ops)
    joint.needs_tangent.difference_update(ops)
    return EarlyGradients(tangent, one, zeros, moved, scaled)


def _has_plain_zeros(node: fx.Node, rewriter: GraphRewriter) -> bool:
    is_plain = aot.is_tangent(node) and rewriter.has_known_sizes(node)
    return is_plain and aot.is_surely_contiguous(node.meta["val"])


def _stand_in(rewriter: GraphRewriter, tangent: fx.Node, fill: int, moved: set[fx.Node]) -> fx.Node:
    value, size = tangent.meta["val"], [rewriter.size(n, backward=False) for n in shape_of(tangent)]
    like = {"dtype": value.dtype, "device": value.device}
    full = rewriter.call(
        aten.full.default, size, fill, annotation=Annotation(), backward=False, **like
    )
    tangent.replace_all_uses_with(full, lambda user: user in moved)
    return full


def _ancestors_in_backward(region: ChunkRegion) -> set[fx.Node]:
    """Returns the backward nodes that the region's results need.

    The set is empty if they include heavy work outside the region, as for any region but the last.
    """
    forward = region.rewriter.joint.forward
    found: set[fx.Node] = set()
    pending = list(region.escaping())
    while pending:
        node = pending.pop()
        if node in found or node in forward:
            continue
        if node not in region.mappings and (is_heavy(node) or nodes.is_loop(node)):
            return set()
        found.add(node)
        pending += [*node.all_input_nodes, *nodes.parts(node)]
    return found


def _scale(region: ChunkRegion, node: fx.Node, tangent: fx.Node, moved: set[fx.Node]) -> None:
    rewriter = region.rewriter
    mul, annotation = aten.mul.Tensor, rewriter.joint.annotations[node]
    with rewriter.graph.inserting_after(node):
        product = rewriter.call(mul, node, tangent, annotation=annotation, backward=True)
    node.replace_all_uses_with(product, lambda user: user not in moved and user is not product)


def is_linear(node: fx.Node, scaled: set[fx.Node]) -> bool:
    """Returns whether a node is linear in the tangent. float16 is not, as it may underflow unscaled."""
    dtypes = {tensor.dtype for tensor in nodes.tensors(node)}
    if not dtypes <= {torch.bfloat16, torch.float32, torch.float64}:
        return False
    name = name_of(node)
    if node.op == "placeholder" or nodes.is_part(node) or _is_zero(node):
        return True
    if node.target is aten.view.dtype or {"rounding_mode", "reduce"} & node.kwargs.keys():
        return False
    if name == "cat":
        return all(arg in scaled or _is_zero(arg) for arg in node.args[0])  # type: ignore[union-attr]
    is_derivative = name.endswith(("_backward", "_backward_data"))
    terms = ((0,),) if is_derivative or nodes.is_view(node) else info(node.target).terms
    varying = {i for i, arg in enumerate(node.args) if isinstance(arg, fx.Node) and arg in scaled}
    for term in terms:
        given = [node.args[i] for i in term if i < len(node.args)]
        if len(varying.intersection(term)) != 1 and not all(map(_is_zero, given)):
            return False
    accounted = {node.args[i] for term in terms for i in varying.intersection(term)}
    extra = varying.difference(*terms)
    return bool(terms) and not extra and accounted == scaled.intersection(node.all_input_nodes)


def _is_zero(value: Any) -> bool:
    while isinstance(value, fx.Node) and (nodes.is_view(value) or has(value.target, Trait.COPY)):
        value = nodes.first_input(value)
    if not isinstance(value, fx.Node):
        return value == 0
    if name_of(value) == "scalar_tensor":
        return _is_zero(value.args[0])
    if has(value.target, Trait.CONSTANT):
        return aot.argument(value, "fill_value") == 0
    return has(value.target, Trait.ZEROS)
