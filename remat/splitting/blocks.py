"""Chooses where to cut a graph: at its repeated blocks, and between its heaviest weights."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise

import torch
from torch import fx

from remat._torch import aot, dynamo
from remat.capture.regions import NESTED_KEY
from remat.splitting.cuts import Cuts

_LEAST_BLOCK = 3  # calls
_LEAST_SHARE = 1 / 20  # of the graph, that the repeats of a kind of block make up
_MANY = 4  # repeats. A module that has fewer, such as one of two towers, is opened up first.
_DEEP_REPEATS, _DEEP_CALLS = 10, 60  # from which compiling each block once is worth a split
_QUICK_CALLS = 400  # of a piece that is still quick to plan and compile
_WEIGHT_PIECES = 8
_CONVOLUTIONS = torch.conv2d, torch.conv_transpose2d, torch.convolution


class Blocks:
    """The calls of modules that run the same ops on the same shapes as some other call."""

    def __init__(self, calls: Sequence[fx.Node]) -> None:
        self._marks = [_mark(node) for node in calls]
        self.kinds = list(self._outermost(_module_calls(calls)))
        starts = (calls[span.start] for kind in self.kinds for span in kind)
        self.are_asked_for = any(NESTED_KEY in node.meta for node in starts)
        members = (calls[index] for kind in self.kinds for index in kind[0])
        self.convolve_images = any(node.target in _CONVOLUTIONS for node in members)

    @property
    def are_many(self) -> bool:
        """Returns whether most of a large graph is repeats."""
        repeats = [span for kind in self.kinds for span in kind[1:]]
        repeated = sum(map(len, repeats))
        return len(repeats) >= _DEEP_REPEATS and repeated >= max(_DEEP_CALLS, len(self._marks) / 2)

    def positions(self) -> list[int]:
        """Returns where each block starts and each run ends. Code between blocks joins the earlier."""
        spans = sorted((span for kind in self.kinds for span in kind), key=lambda span: span.start)
        starts = [span.start for span in spans]
        ends = [*starts[1:], len(self._marks)]
        gaps = [tuple(self._marks[s.stop : end]) for s, end in zip(spans, ends, strict=False)]
        usual = [gap for gap, count in Counter(gaps).items() if count > 1]
        tails = (max((len(u) for u in usual if gap[: len(u)] == u), default=0) for gap in gaps)
        return sorted({*starts, *(s.stop + tail for s, tail in zip(spans, tails, strict=True))})

    def _outermost(self, spans: list[range]) -> Iterator[list[range]]:
        alike = defaultdict(list)
        for span in spans:
            alike[tuple(self._marks[span.start : span.stop])].append(span)
        is_taken = [False] * len(self._marks)
        for kind in sorted(alike.values(), key=lambda k: (len(k) < _MANY, -len(k[0]))):
            free = [span for span in kind if not any(is_taken[span.start : span.stop])]
            if sum(map(len, free[1:])) >= _LEAST_SHARE * len(self._marks):
                for span in free:
                    is_taken[span.start : span.stop] = [True] * len(span)
                yield free


def nearest_legal(cuts: Cuts, wanted: Sequence[int]) -> list[int]:
    """Returns the first legal position from each that is wanted, or nothing if most have none."""
    spans = pairwise([*wanted, len(cuts.calls)])
    found = (next((i for i in range(*span) if cuts.is_legal[i]), 0) for span in spans)
    legal = [position for position in found if position]
    return legal if 2 * len(legal) >= len(wanted) else []


def in_groups(positions: Sequence[int]) -> list[int]:
    """Returns fewer cuts, so that a piece is several blocks and its plan may drop their inputs."""
    blocks = len(positions) - 1
    if blocks < 1:
        return list(positions)
    size = max(math.isqrt(blocks), _QUICK_CALLS * blocks // (positions[-1] - positions[0]))
    even = (each for each in range(size, size // 2, -1) if blocks % each == 0)
    size = next(even, size)
    return [*positions[:-1:size], positions[-1]] if 2 * size <= blocks else []


def between_weights(cuts: Cuts, positions: Sequence[int], blocks: Blocks) -> list[int]:
    """Adds cuts at narrow places, until no piece has more weights than a block or its fair share."""
    first_read, seen = [], set[fx.Node]()
    for node in cuts.calls:
        new = [each for each in node.all_input_nodes if each in cuts.weights and each not in seen]
        first_read.append(sum(aot.size_hint(cuts.weights[each].nbytes) for each in new))
        seen.update(new)
    before = [0, *accumulate(first_read)]
    of_blocks = (before[kind[0].stop] - before[kind[0].start] for kind in blocks.kinds)
    most = max([before[-1] // _WEIGHT_PIECES, *of_blocks])

    def halves(start: int, stop: int) -> Iterator[int]:
        total = before[stop] - before[start]
        lighter = {
            i: min(before[i] - before[start], before[stop] - before[i])
            for i in range(start + 1, stop)
            if cuts.is_legal[i] and total > 1.1 * most
        }
        if fair := [i for i, weight in lighter.items() if weight > total / 5]:
            middle = min(fair, key=lambda i: (cuts.widths[i], -lighter[i], -i))
            yield from (*halves(start, middle), middle, *halves(middle, stop))

    added = (i for span in pairwise([0, *positions, len(cuts.calls)]) for i in halves(*span))
    return sorted({*positions, *added})


def _module_calls(calls: Sequence[fx.Node]) -> list[range]:
    """Returns the span of each call of a module, and of each `nested_compile_region`."""
    stacks = [
        (node.meta[NESTED_KEY],)
        if NESTED_KEY in node.meta
        else tuple(node.meta.get("nn_module_stack") or ())
        for node in calls
    ]
    spans: dict[range, None] = {}
    for depth in range(1, max(map(len, stacks), default=0) + 1):
        for stack, members in groupby(range(len(calls)), lambda i: stacks[i][:depth]):  # noqa: B023
            positions = list(members)
            if len(stack) == depth and len(positions) >= _LEAST_BLOCK:
                spans[range(positions[0], positions[-1] + 1)] = None
    return list(spans)


def _mark(node: fx.Node) -> Hashable:
    shapes = (tuple(map(aot.expression, tensor.shape)) for tensor in dynamo.tensors_of(node))
    return node.target, *shapes
