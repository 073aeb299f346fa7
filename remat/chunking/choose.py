"""Chooses the chunk regions of a joint graph, widest first, and the axis to slice each along."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

import torch
from torch import fx

from remat._torch import OpOverload, aot
from remat.chunking.axis import Axis, operands_of, shape_of
from remat.chunking.classes import tiled
from remat.chunking.decompose import decompose
from remat.chunking.linear import take_gradients_early
from remat.chunking.regions import ChunkRegion, LoopGroup, is_free, op_of, results_of
from remat.chunking.rewrite import rewrite
from remat.chunking.rewriter import GraphRewriter
from remat.graph import nodes
from remat.graph.joint import JointGraph

_MAX_CANDIDATES, _MAX_WIDTHS = 4, 8
_NEIGHBOURS = 64  # wide tensors around a seed whose shapes suggest axes
_FINE_ENOUGH = 64  # slices


def chunked_graphs(
    joint: JointGraph, loop_op: OpOverload, least_bytes: int
) -> Iterator[GraphRewriter]:
    """Yields the joint graph with its widest tensors sliced, then the next widest too, and so on."""
    rewriter = GraphRewriter(joint)
    yield from islice(_narrower(rewriter, _widths(joint, least_bytes), loop_op), _MAX_CANDIDATES)


def tiled_graphs(
    joint: JointGraph, loop_op: OpOverload, least_bytes: int
) -> Iterator[GraphRewriter]:
    """Does the same, but begins by slicing a loss head across its classes, if it has few tokens."""
    if found := tiled(joint, loop_op):
        rewriter, logits = found
        widths = [width for width in _widths(joint, least_bytes) if width < logits]
        yield from islice(chain([rewriter], _narrower(rewriter, widths, loop_op)), _MAX_CANDIDATES)


def _widths(joint: JointGraph, least_bytes: int) -> list[int]:
    widths = {nodes.numel(seed) for seed in _seeds(joint) if nodes.nbytes(seed) >= least_bytes}
    return sorted(widths, reverse=True)[:_MAX_WIDTHS]


def _narrower(
    rewriter: GraphRewriter, widths: list[int], loop_op: OpOverload
) -> Iterator[GraphRewriter]:
    for width in widths:
        found = False
        for region in _regions(rewriter, width):
            rewrite(region, loop_op, early=take_gradients_early(region))
            found = True
        if found:
            yield rewriter


def can_slice(joint: JointGraph, width: int) -> bool:
    """Returns whether some tensor of this many elements could be kept from existing whole."""
    return next(_regions(GraphRewriter(joint), width), None) is not None


def _seeds(joint: JointGraph) -> list[fx.Node]:
    returned = set(map(nodes.base_of, joint.graph.output_node().all_input_nodes))
    return [
        node
        for node in joint.graph.nodes
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor)
        if node not in returned and not is_free(op_of(node)) and not nodes.is_loop(op_of(node))
    ]


def _regions(rewriter: GraphRewriter, width: int) -> Iterator[ChunkRegion]:
    """Yields the best chunk region around each tensor of this width. The caller may rewrite each."""
    if not any(nodes.numel(seed) == width for seed in _seeds(rewriter.joint)):
        return
    decompose(rewriter, width // 2)
    tried: set[fx.Node] = set()
    for seed in [seed for seed in _seeds(rewriter.joint) if nodes.numel(seed) == width]:
        if not seed.users or op_of(seed) in tried:
            continue
        options = []
        for region, length in _regions_around(rewriter, seed):
            if region.is_too_long:
                return  # so many tensors of this width stay whole that slicing a few gains nothing
            options.append(_Option(region, region.groups()[0], length))
        useful = [option for option in options if option.hides(width)]
        best = min(useful, key=lambda option: option.rank(nodes.nbytes(seed)), default=None)
        for option in [best] if best else options:
            tried.update(option.region.mappings)
        if best:
            yield best.region


@dataclass(frozen=True)
class _Option:
    region: ChunkRegion
    groups: list[LoopGroup]
    length: int

    def hides(self, width: int) -> bool:
        """Returns whether it keeps a widest tensor from existing whole, and obeys the policy."""
        whole = {tensor for group in self.groups for tensor in group.results}
        made = {t for op in self.region.mappings if not is_free(op) for t in results_of(op)}
        spares = any(nodes.numel(tensor) >= width for tensor in made - whole)
        return spares and self.region.allows(self.groups)

    def rank(self, seed_bytes: int) -> tuple[int, ...]:
        """Returns a sort key: rough memory, loops, bytes that each slice moves again, and fineness."""
        taken = {nodes.base_of(tensor) for group in self.groups for tensor, _ in group.operands}
        results = {tensor for group in self.groups for tensor in group.results}
        whole = sum(nodes.nbytes(node) for node in taken | results if node.op != "placeholder")
        inside = max(sum(nodes.nbytes(op) for op in s.ops if not is_free(op)) for s in self.groups)
        memory = whole + inside // 2 // min(self.length, _FINE_ENOUGH)
        again = [t for group in self.groups for t, axis in group.operands if axis is None]
        again += [tensor for tensor in results if self.region.axis_of(tensor) is None]
        return (
            8 * memory // seed_bytes,
            len(self.groups),
            sum(map(nodes.nbytes, again)),
            -self.length,
        )


def _regions_around(rewriter: GraphRewriter, seed: fx.Node) -> Iterator[tuple[ChunkRegion, int]]:
    """Yields each region around `seed` and its length, with and without half-size tensors."""
    half = nodes.numel(seed) // 2
    around = _wide_around(seed, half)
    has_halves = any(nodes.numel(tensor) == half for tensor in around)
    for width in (half + 1, half) if has_halves else (half + 1,):
        regions: list[ChunkRegion] = []
        by_shape = {shape_of(t): t for t in reversed(around) if nodes.numel(t) >= width}
        for tensor in by_shape.values():
            for dim, size in enumerate(tensor.meta["val"].shape):
                length, axis = aot.size_hint(size), Axis(dim)
                if length < 2 or any(region.axis_of(tensor) == axis for region in regions):
                    continue
                regions.append(region := ChunkRegion(rewriter, tensor, axis, width))
                if op_of(seed) in region.mappings and 4 * (region.margin + 1) <= max(length, 4):
                    yield region, length


def _wide_around(seed: fx.Node, width: int) -> list[fx.Node]:
    found = [seed]
    for tensor in found:
        made = (t for user in tensor.users if user.op != "output" for t in results_of(user))
        for other in (*operands_of(op_of(tensor)), *made):
            value = other.meta.get("val")
            is_made = other.op == "call_function" and isinstance(value, torch.Tensor)
            is_new = other not in found and len(found) < _NEIGHBOURS
            if is_made and is_new and nodes.numel(other) >= width:
                found.append(other)
    return found
