"""Chooses how one of Dynamo's graphs runs: whole, a block at a time, or in groups of blocks.

A split compiles each kind of block once, and lets gradients leave early. It has to keep each piece's
inputs, which a group of blocks or the whole graph can drop. So the finest layout that fits is taken.
"""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from torch import fx

from remat._torch import aot, dynamo, is_plain_fake, signature, storage_id, tree_leaves
from remat.budget import Bytes, Least, Share
from remat.capture.remap import FqnRemap
from remat.compile.driver import Source
from remat.graph import nodes
from remat.graph.annotations import Annotation, Site
from remat.plan.objective import (
    UNLIMITED,
    Fastest,
    InMicroBatches,
    MinPeak,
    MinSaved,
    Objective,
    PeakLimit,
    Usage,
)
from remat.plan.units import CallSite, assign_plans
from remat.runtime.captured import CapturedGraph, Extent
from remat.runtime.shapes import Sizes
from remat.runtime.split import Gradients, PieceCall, Split
from remat.splitting.blocks import Blocks, between_weights, in_groups, nearest_legal
from remat.splitting.cuts import Cuts, calls_of, can_be_split
from remat.splitting.pieces import Piece, pieces_between, structure

Layout: TypeAlias = Split | None
"""None for the graph whole."""

_HEAVY_BYTES = 4 * 2**20  # of weights, below which a graph is split only once gradients do leave
_HEAVY_SHARE = 1 / 4  # of all its activations, that the gradients which could leave early come to
_WORTH_A_TRY = 0.03  # of the peak
_LARGE = 1000  # calls, from which a graph is planned whole only if nothing else fits
_LONGEST_IN_A_LOOP = 3000  # calls
_WORTH_MICRO_BATCHES = 0.05  # of a step's time
_LOSS = 4  # times the outputs, for a loss that has not been seen yet


class Layouts:
    """The ways to run one graph. Each is made when it is first needed."""

    def __init__(
        self,
        whole: CapturedGraph,
        gm: fx.GraphModule | None,
        sources: dict[Hashable, Source] | None = None,
    ) -> None:
        """`gm` is a copy that no compiler changes, or None if the graph is to stay whole."""
        self.whole, self._copy = whole, gm
        self._sources = {} if sources is None else sources
        self._graphs: dict[Hashable, CapturedGraph] = {}
        self._split = functools.cache(self._split_at)

    def with_annotations(self, sites: list[Site]) -> "Layouts":
        """Returns the same graph under other answers. Nothing is traced again."""
        return Layouts(self.whole.with_annotations(sites), self._copy, self._sources)

    @functools.cached_property
    def adding_in_place(self) -> "Layouts":
        """Returns the same graph with a backward that adds to the large weights' `.grad` itself."""
        if not self.whole.large_weights:
            return self
        return Layouts(replace(self.whole, adds_in_place=True), self._copy, self._sources)

    def first(self, gradients: Gradients) -> Layout:
        """Returns the layout that is best if the budget allows it."""
        return next(self._preferred(gradients))

    def first_may_fit(self, bounds: Sizes, limit: int, gradients: Gradients) -> bool:
        """Returns whether the first layout has a plan within a limit, by its estimates."""
        if (first := self.first(gradients)) is not None:
            return self._peak(first, bounds, gradients, MinSaved()) <= limit
        room = max(limit - gradients.carried, 1)
        usage = self.whole.at(bounds).estimate(PeakLimit(room))
        return usage is not None and usage.peak <= room

    def by_block(self) -> Layout:
        """Returns the split at every block, however few they are."""
        return self._split(tuple(self._at_blocks)) if self._may_split else None

    def fitting(
        self,
        bounds: Sizes,
        budget: Bytes | Share | Least,
        gradients: Gradients,
        *,
        is_tight: bool = False,
    ) -> Iterator[tuple[Layout, bool]]:
        """Yields each layout that fits by its estimates with True, and then the leanest with False.

        If the step `is_tight`, having been found not to fit, only the leanest will do.
        """
        if (first := self.first(gradients)) is None:
            yield None, False
            return
        limit = budget.count if isinstance(budget, Bytes) else 0
        if isinstance(budget, Share):
            limit = budget.of(self._peak(first, bounds, gradients, Fastest()))
        best: Layout = first
        lowest, overhead = UNLIMITED, UNLIMITED
        for layout in self._preferred(gradients):
            own = self._overhead(layout, bounds, gradients)
            hope = lowest - (overhead - own)
            is_dear = layout is None and len(self._cuts.calls) > _LARGE and hope > limit
            if lowest < UNLIMITED and (is_dear or hope > (1 - _WORTH_A_TRY) * lowest > limit):
                continue
            peak = self._peak(layout, bounds, gradients, MinSaved()) + self.loss_room(bounds)
            if peak <= limit and not is_tight:
                yield layout, True
            if peak < (1 - _WORTH_A_TRY) * lowest or peak <= limit < lowest:
                best, lowest, overhead = layout, peak, own
        yield best, False

    def limit_for_micro_batches(
        self, bounds: Sizes, budget: Bytes | Share | Least, gradients: Gradients
    ) -> int | None:
        """Returns the budget in bytes, if a graph that would be split is faster whole, in micro-batches.

        They take in all of a step, so their compile grows with depth, and has to gain enough.
        """
        is_allowed = self.whole.source.target.info.slicing and not gradients.are_hooked
        if not is_allowed or (split := self.first(gradients)) is None:
            return None
        if len(self._cuts.calls) > _LONGEST_IN_A_LOOP or not self._has_samples(split):
            return None
        if isinstance(budget, Least):
            return self._least_in_micro_batches(bounds, gradients)
        fastest = self._peak(split, bounds, gradients, Fastest())
        limit = budget.count if isinstance(budget, Bytes) else budget.of(fastest)
        if not self.whole.weight_bytes < (room := limit - gradients.carried) or fastest <= limit:
            return None
        price, seconds = _price_within(split, bounds, limit, gradients)
        worth_it = _WORTH_MICRO_BATCHES * seconds
        if price < worth_it:
            return None
        fits = price < math.inf or next(self.fitting(bounds, Bytes(limit), gradients))[1]
        whole = self.whole.at(bounds).estimate(InMicroBatches(room, is_last_resort=not fits))
        return limit if whole and whole.price < price - worth_it else None

    def _least_in_micro_batches(self, bounds: Sizes, gradients: Gradients) -> int | None:
        """Returns a budget that micro-batches can just meet, if it is well below any split's."""
        leanest, _ = next(self.fitting(bounds, Least(), gradients))
        goal = (1 - _WORTH_MICRO_BATCHES) * self._peak(leanest, bounds, gradients, MinSaved())
        if leanest is None or self.whole.weight_bytes + gradients.carried > goal:
            return None
        least = self.whole.at(bounds).estimate(InMicroBatches(None, is_last_resort=True))
        limit = int((1 + _WORTH_A_TRY) * least.peak) + gradients.carried if least else UNLIMITED
        return limit if limit < goal else None

    def _has_samples(self, split: Split) -> bool:
        """Returns whether what passes between the pieces may be a batch of several samples."""
        tensors = (tensor for node in split.annotations for tensor in dynamo.tensors_of(node))
        return any(t.requires_grad and t.dim() and aot.size_hint(t.shape[0]) > 1 for t in tensors)

    def _preferred(self, gradients: Gradients) -> Iterator[Layout]:
        """Yields the layouts from the finest to the whole."""
        if self._may_split:
            # Inductor keeps images channels-last within a graph, and would transpose them at each cut.
            is_dear = self._blocks.convolve_images and self.whole.source.target.info.fix_layout
            is_deep = (self._blocks.are_many and not is_dear) or self._blocks.are_asked_for
            positions = self._at_blocks if is_deep else []
            groups = in_groups(positions) if positions else []
            if self._is_heavy(gradients):
                positions = self._between_weights
            elif self.whole.source.target.info.offload.unasked and not self._blocks.are_asked_for:
                positions = []  # an input can leave the device only from within a piece
            splits = (self._split(tuple(each)) for each in (positions, groups) if each)
            yield from filter(None, splits)
        yield None

    @functools.cached_property
    def _may_split(self) -> bool:
        return self._copy is not None and can_be_split(self._copy.graph)

    @property
    def _gm(self) -> fx.GraphModule:
        assert self._copy is not None
        return self._copy

    @functools.cached_property
    def _blocks(self) -> Blocks:
        return Blocks(calls_of(self._gm.graph))

    @functools.cached_property
    def _cuts(self) -> Cuts:
        return Cuts(self._gm.graph, self.whole.sites)

    @functools.cached_property
    def _at_blocks(self) -> list[int]:
        return nearest_legal(self._cuts, self._blocks.positions())

    @functools.cached_property
    def _between_weights(self) -> list[int]:
        return between_weights(self._cuts, self._at_blocks, self._blocks)

    def _is_heavy(self, gradients: Gradients) -> bool:
        """Returns whether the gradients that a split lets go outweigh the inputs that it keeps."""
        weights = self.whole.weight_bytes
        if not gradients.may_leave and (weights < _HEAVY_BYTES or weights < self._heavy_from):
            return False
        positions = self._between_weights
        kept = sum(self._cuts.widths[position] for position in positions)
        return weights * len(positions) / (len(positions) + 1) > kept

    @functools.cached_property
    def _heavy_from(self) -> float:
        given = {storage_id(t) for node in self._inputs for t in dynamo.tensors_of(node)}
        made = {storage_id(t): t for t in dynamo.example_tensors(self._gm) if is_plain_fake(t)}
        sizes = (nodes.storage_bytes(tensor) for key, tensor in made.items() if key not in given)
        return _HEAVY_SHARE * sum(map(aot.size_hint, sizes))

    @functools.cached_property
    def _inputs(self) -> list[fx.Node]:
        return self._gm.graph.find_nodes(op="placeholder")

    @functools.cached_property
    def _large(self) -> dict[fx.Node, int]:
        return {self._inputs[at]: size for at, size in self.whole.large_weights.items()}

    def _peak(self, layout: Layout, bounds: Sizes, gradients: Gradients, goal: Objective) -> int:
        if layout is None:
            usage = self.whole.at(bounds).estimate(MinPeak())
            assert usage is not None
            return usage.peak + gradients.carried
        return max(layout.trace(bounds, gradients).load(usages_of(layout, bounds, goal)))

    def _overhead(self, layout: Layout, bounds: Sizes, gradients: Gradients) -> int:
        """Returns the most that a layout holds for its own sake, whatever the plans."""
        if layout is None:
            return self.whole.gradient_bytes * gradients.may_leave
        moments = layout.trace(bounds, gradients).moments
        beyond = 0 if gradients.may_leave else self.whole.weight_bytes
        at_once = max(piece.graph.gradient_bytes for piece in layout.pieces) * gradients.may_leave
        return at_once + max(moment.seen + max(moment.gradients - beyond, 0) for moment in moments)

    def loss_room(self, bounds: Sizes) -> int:
        """Returns the bytes to leave for a loss that is computed outside the graph."""
        if self.whole.extent is Extent.STEP:
            return 0
        outputs = self._gm.graph.output_node().all_input_nodes
        tensors = (t for node in outputs for t in dynamo.tensors_of(node) if t.requires_grad)
        with aot.planning_for(bounds):
            return _LOSS * max((aot.size_hint(t.numel()) * t.itemsize for t in tensors), default=0)

    def _split_at(self, positions: tuple[int, ...]) -> Layout:
        """Returns the split at these positions, or None if it would change which gradients there are."""
        pieces = pieces_between(self._cuts, positions)
        if len(pieces) == 1:
            return None
        sites = dict(zip(self._gm.graph.nodes, self.whole.sites, strict=True))
        with self.whole.source.snapshot.restored():
            calls = [self._call_of(piece, sites) for piece in pieces]
        read = {node for piece in pieces for node in piece.reads}
        passed = {n: _maker(sites[n]) for piece in pieces for n in piece.makes if n in read}
        outputs = tree_leaves(self._gm.graph.output_node().args)
        split = Split(calls, self._inputs, outputs, passed)
        return split if _has_the_same_gradients(split) else None

    def _call_of(self, piece: Piece, sites: dict[fx.Node, Site]) -> PieceCall:
        source, own = self._source_of(piece), _sites_of(piece, sites)
        large = {at: self._large[n] for at, n in enumerate(piece.reads) if n in self._large}
        if (key := (source, tuple(large), tuple(_answers(own)))) not in self._graphs:
            weights = (self._cuts.weights[n] for n in piece.reads if n in self._cuts.weights)
            size = sum(weight.nbytes for weight in dynamo.plain_parts(weights))
            part = replace(self.whole, source=source, sites=own, extent=Extent.PART)
            self._graphs[key] = replace(part, weight_bytes=size, large_weights=large)
        graph = self._graphs[key]
        paths = (
            (a.annotation.module, b.annotation.module)
            for a, b in zip(graph.sites, own, strict=True)
        )
        return PieceCall(graph, FqnRemap.between(paths), piece.reads, piece.makes)

    def _source_of(self, piece: Piece) -> Source:
        whole = self.whole.source
        given = dict(zip(self._inputs, whole.snapshot.inputs, strict=True))
        inputs = [
            given[node] if node in given else whole.snapshot.fake_like(dynamo.example_of(node))
            for node in piece.reads
        ]
        key = structure(piece.graph, self._gm), repr(signature.of_values(inputs))
        if key not in self._sources:
            self._sources[key] = whole.of_piece(piece.module(self._gm), inputs)
        return self._sources[key]


def usages_of(split: Split, bounds: Sizes, objective: Objective) -> list[Usage]:
    """Returns each piece's figures for an objective: exact if it is compiled, and else estimated."""

    @functools.cache
    def usage(graph: CapturedGraph) -> Usage:
        unit = graph.at(bounds)
        found = unit.prepared.get(objective) or unit.estimate(objective)
        assert found is not None
        return found

    return [usage(piece.graph) for piece in split.pieces]


def _price_within(
    split: Split, bounds: Sizes, limit: int, gradients: Gradients
) -> tuple[float, float]:
    """Estimates what a limit adds to a split step, which is infinite if it cannot fit, and its time."""
    units, trace = (
        [piece.graph.at(bounds) for piece in split.pieces],
        split.trace(bounds, gradients),
    )
    usages = usages_of(split, bounds, MinSaved())
    chosen = assign_plans(trace, list(map(CallSite, usages, units)), limit, prepares=False)
    for call, objective in chosen.items():
        usages[call] = units[call].estimate(objective) or usages[call]
    price = sum(usage.price for usage in usages) if max(trace.load(usages)) <= limit else math.inf
    return price, sum(
        count * unit.preview(Fastest()).seconds for unit, count in Counter(units).items()
    )


def _sites_of(piece: Piece, sites: dict[fx.Node, Site]) -> list[Site]:
    """Returns a site for each node of a piece. Its inputs are named, since names go by position."""
    found = [sites[node] if node else Site(Annotation(), []) for node in piece.originals]
    for index, node in enumerate(piece.reads):
        name = found[index].input_name or f"the result of {found[index].annotation.module or node}"
        found[index] = Site(Annotation(), [], input_name=name)
    return found


def _answers(sites: Sequence[Site]) -> Iterator[Hashable]:
    """Yields what pieces must agree on to share plans: all but their place in the model."""
    regions: dict[int | None, int] = {None: -1}
    for site in sites:
        for each in (site.annotation, *site.ops):
            yield replace(each, module="", region=regions.setdefault(each.region, len(regions)))


def _maker(site: Site) -> Annotation:
    return site.ops[-1] if site.ops else site.annotation


def _has_the_same_gradients(split: Split) -> bool:
    """Returns whether each piece is sure to get real gradients, and each weight its own in good time.

    Autograd makes up zeros for a result that gets none, where eager would leave gradients unset. And a
    hook may update a weight once it has its gradient, so no piece may read it after that.
    """
    if any(piece.graph.source.differentiated is None for piece in split.pieces):
        return False
    for node, readers in split.readers.items():
        if not any(tensor.requires_grad for tensor in dynamo.tensors_of(node)):
            continue
        pieces = (split.pieces[index] for index in readers)
        gives = [p.reads.index(node) in (p.graph.source.differentiated or ()) for p in pieces]
        if node in split.annotations and not any(gives) and node not in split.outputs:
            return False
        if node not in split.annotations and any(gives) and not gives[0]:
            return False
    return True
