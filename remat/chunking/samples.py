"""Derives micro-batches: loops that run all of a graph on a few samples at a time.

The axis of an input's samples is followed as far as the rules allow, which proves that those ops treat
samples apart. If that takes in the loss, one loop runs both passes, and nothing is computed twice. If
the loss couples samples, forward runs in slices and saves only what the loss reads, the loss runs whole,
and backward runs each slice's forward again (GradCache: Gao et al., 2021).
"""

from collections.abc import Iterator

import torch
from torch import fx

from remat._torch import OpOverload, aot
from remat.chunking import regions
from remat.chunking.axis import Axis, shape_of
from remat.chunking.decompose import decompose
from remat.chunking.draws import free_the_draws
from remat.chunking.linear import take_gradients_early
from remat.chunking.redo import add_redo
from remat.chunking.regions import ChunkRegion, LoopGroup
from remat.chunking.rewrite import rewrite
from remat.chunking.rewriter import GraphRewriter
from remat.cost.flops import flops, is_heavy
from remat.graph import nodes
from remat.graph.joint import JointGraph
from remat.policy.answers import OFFLOADS

_LONGER = 5  # times as many ops as another region may have
_MAX_LOOPS = 6  # of a region. Each coupling of the samples, such as a BatchNorm, adds two.
_MAX_INPUTS = 12  # whose axes are tried
_LEAST_SHARE = 1 / 8  # of the graph's FLOPs, that a region has to take in


def in_one_pass(
    joint: JointGraph, loop_op: OpOverload, *, may_guess: bool
) -> Iterator[GraphRewriter]:
    """Yields the graph with a loop in forward that takes the gradients too, if that can be exact.

    If it `may_guess`, outputs other than the loss are taken to get no gradient, which backward checks.
    """
    tangents = [node for node in joint.graph.nodes if aot.is_tangent(node)]
    if all(map(shape_of, tangents)) or not (rewriter := _prepared(joint)):
        return
    for region in _regions(rewriter):
        if not (early := take_gradients_early(region, may_guess=may_guess)):
            continue
        groups = region.groups()[0]
        if len(groups) == 1 and region.allows(groups):
            [loop] = rewrite(region, loop_op, early=early, plans_bodies=True)
            if not early.zeros or add_redo(rewriter, loop, groups[0], early):
                yield rewriter
        return


def in_two_passes(joint: JointGraph, loop_op: OpOverload) -> Iterator[GraphRewriter]:
    """Yields the graph with loops in forward and in backward, for each input that has samples."""
    if not (rewriter := _prepared(joint)):
        return
    found = False
    while region := next(filter(_is_worth_two_passes, _regions(rewriter)), None):
        rewrite(region, loop_op, plans_bodies=True)
        found = True
    if found:
        yield rewriter


def _is_worth_two_passes(region: ChunkRegion) -> bool:
    groups: list[LoopGroup] = region.groups()[0]
    return 0 < len(groups) <= _MAX_LOOPS and region.allows(groups)


def _prepared(joint: JointGraph) -> GraphRewriter | None:
    """Returns a copy with the ops opened up that would hide the samples, unless it is of no use."""
    answers = {annotation.answer for annotation in joint.annotations.values()}
    if len(joint.graph.nodes) > _LONGER * regions.MAX_REGION_OPS or answers & OFFLOADS:
        return None
    rewriter = GraphRewriter(joint)
    decompose(rewriter, 0)
    free_the_draws(rewriter)
    return rewriter


def _regions(rewriter: GraphRewriter) -> Iterator[ChunkRegion]:
    """Yields the regions that the first dimensions of the inputs lead to, largest first."""
    work = {node: flops(node) for node in rewriter.graph.nodes if is_heavy(node)}
    heavy = [*work, *filter(nodes.is_loop, rewriter.graph.nodes)]
    is_late = nodes.descendants(heavy)
    is_early = nodes.ancestors((arg for op in heavy for arg in op.all_input_nodes), without=())
    found: list[ChunkRegion] = []
    for tensor in _inputs(rewriter.joint):
        for dim, size in enumerate(tensor.meta["val"].shape[:2]):
            if aot.size_hint(size) < 2 or any(each.reads(tensor, Axis(dim)) for each in found):
                continue
            region = ChunkRegion(rewriter, tensor, Axis(dim), 0, _LONGER * regions.MAX_REGION_OPS)
            _leave_the_loss_whole(region, is_late, is_early)
            # What the inputs alone give, such as the number of valid labels, is made before the loop.
            region.leave_out_escaping(lambda op: op not in is_late)
            found.append(region)
    share = {region: sum(work.get(op, 0) for op in region.mappings) for region in found}
    for region in sorted(found, key=share.__getitem__, reverse=True):
        if share[region] > _LEAST_SHARE * rewriter.flops and not region.margin:
            yield region


def _inputs(joint: JointGraph) -> list[fx.Node]:
    """Returns the inputs that are not known to be weights: of many, one of each shape."""
    static = set(joint.static_inputs)
    inputs = enumerate(joint.graph.find_nodes(op="placeholder"))
    given = (node for at, node in inputs if at not in static and node in joint.forward)
    tensors = [node for node in given if isinstance(node.meta.get("val"), torch.Tensor)]
    kinds = {(shape_of(node), node.meta["val"].dtype): node for node in reversed(tensors)}
    few = tensors if len(tensors) <= _MAX_INPUTS else sorted(kinds.values())
    return [node for node in few if shape_of(node) and nodes.numel(node)][:_MAX_INPUTS]


def _leave_the_loss_whole(
    region: ChunkRegion, is_late: set[fx.Node], is_early: set[fx.Node]
) -> None:
    """Drops the ops from the first that reads all samples to its derivative, if they are light.

    A node `is_late` if it comes after some matmul or the like, and `is_early` if it comes before one.
    """
    forward = region.rewriter.joint.forward
    coupled = [
        op
        for op in region.mappings
        if any(axis is None and tensor in is_late for tensor, axis in region.operands(op))
        or (op in is_early and op in is_late and not any(region.mappings[op].results))
    ]
    loss = nodes.descendants(forward.intersection(coupled), within=forward)
    readers = {user for node in loss for user in node.users if user.op != "output"}
    loss |= nodes.ancestors({*coupled, *readers} - forward, without=forward)
    if sum(map(flops, loss)) < _LEAST_SHARE * sum(map(flops, region.mappings)):
        for op in loss:
            region.mappings.pop(op, None)
