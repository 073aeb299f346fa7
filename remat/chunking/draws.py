"""Rewrites dropout so that a loop can run across it, and yet draws the numbers of the unsliced step."""

import math
import operator
from typing import Any

import torch
from torch import fx

from remat import ops
from remat._torch import aot
from remat.chunking.axis import shape_of
from remat.chunking.rewriter import GraphRewriter
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.passes.library import define

aten, prims = torch.ops.aten, torch.ops.prims


def _random_at(seed: torch.Tensor, offsets: list[torch.Tensor], mode: str) -> torch.Tensor:
    """Like Inductor's own random op, it heeds its seed only in generated code."""
    shape = torch.broadcast_shapes(*(offset.shape for offset in offsets))
    return getattr(torch, mode)(shape, dtype=torch.float32, device=seed.device)


RANDOM_AT = define(_random_at, "(Tensor seed, Tensor[] offsets, str mode) -> Tensor", _random_at)
"""Draws the numbers at these places in a seed's stream. The offsets are broadcast and summed."""


def free_the_draws(rewriter: GraphRewriter) -> None:
    """Turns each draw into ops that either have a rule for slicing or depend on no activation."""
    offsets: dict[tuple[Any, ...], fx.Node] = {}
    for node in list(rewriter.graph.nodes):
        if not rewriter.has_known_sizes(node):
            continue
        with rewriter.graph.inserting_before(node):
            if ops.name_of(node.target) == "prims::inductor_random":
                _draw_by_position(rewriter, node, offsets)
            elif node.target is aten.native_dropout.default:
                _draw_the_mask_first(rewriter, node)


def _draw_by_position(
    rewriter: GraphRewriter, node: fx.Node, known: dict[tuple[Any, ...], fx.Node]
) -> None:
    """Inductor's numbers follow from a seed and a position, so a slice can draw its own."""
    seed, shape, backward = node.args[1], shape_of(node), node not in rewriter.joint.forward
    if not shape or shape_of(seed) or backward:
        return
    place: dict[str, Any] = {"annotation": Annotation(), "backward": False}
    like: dict[str, Any] = {"start": 0, "step": 1, "dtype": torch.int64, "requires_grad": False}
    for tail in (shape[dim:] for dim in range(len(shape)) if shape[dim:] not in known):
        length, stride = (
            rewriter.size(each, backward=False) for each in (tail[0], math.prod(tail[1:]))
        )
        counts = rewriter.call(
            prims.iota.default, length, **like, device=node.meta["val"].device, **place
        )
        steps = rewriter.call(aten.mul.Tensor, counts, stride, **place)
        known[tail] = rewriter.call(
            aten.view.default, steps, [length, *[1] * len(tail[1:])], **place
        )
    offsets = [known[shape[dim:]] for dim in range(len(shape))]
    place["annotation"] = rewriter.joint.annotations[node]
    node.replace_all_uses_with(rewriter.call(RANDOM_AT, seed, offsets, node.args[2], **place))
    rewriter.erase_unused([node])


def _draw_the_mask_first(rewriter: GraphRewriter, node: fx.Node) -> None:
    """ATen's numbers come in order, so a mask is drawn whole, by the same op on a blank tensor."""
    source, p, parts = nodes.first_input(node), aot.argument(node, "p"), list(nodes.parts(node))
    value, is_active = source.meta["val"], aot.argument(node, "train") is not False
    if not (is_active and isinstance(p, float) and 0 < p < 1 and node in rewriter.joint.forward):
        return
    place: dict[str, Any] = {"annotation": rewriter.joint.annotations[node], "backward": False}
    shape, strides = (
        [rewriter.size(aot.expression(size), backward=False) for size in sizes]
        for sizes in (value.shape, value.stride())
    )
    like = {"dtype": value.dtype, "device": value.device}
    blank = rewriter.call(aten.empty_strided.default, shape, strides, **like, **place)
    drawn = rewriter.call(node.target, blank, p, True, **place)
    mask = rewriter.call(operator.getitem, drawn, 1, **place)
    kept = rewriter.call(aten.native_dropout_backward.default, source, mask, 1 / (1 - p), **place)
    if kept.meta["val"].stride() != node.meta["val"][0].stride():
        rewriter.erase_unused([blank, drawn, kept])
        return
    for part in parts:
        part.replace_all_uses_with(mask if part.args[1] else kept)
    rewriter.erase_unused([node])
