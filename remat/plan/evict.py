"""Evicts a value, which is the search's one move: free it, and recompute it when it is next read."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from enum import IntEnum
from heapq import heappop, heappush

from remat.plan.problem import Ban
from remat.plan.timeline import Timeline

# An input this much smaller than the evicted value is kept, not recomputed.
_NEGLIGIBLE = 16


class Style(IntEnum):
    """Ways to recompute, from the fastest to the one that needs the least memory afterwards."""

    SHARE = 0  # bring later repeats of the same ops forward, so that they run no more often
    REPEAT = 1  # leave later repeats where they are
    EARLY = 2  # and run right after the overrun, not right before the reader
    THRIFTY = 3  # or do not count on holding an input any longer than it is held now


@dataclass(frozen=True)
class Eviction:
    """An edit to a timeline that frees one value: the times of the repeats to add and to remove."""

    add: list[int]
    remove: list[int]
    price: float
    gain: int  # bytes freed, less those of inputs that now stay alive
    kept: list[int]  # those inputs

    @property
    def rate(self) -> float:
        return self.price / self.gain if self.gain > 0 else math.inf


def is_idle(timeline: Timeline, value: int, time: int) -> bool:
    """Returns whether `value` is held at `time` only for a later reader, and could be recomputed."""
    op = timeline.producer[value]
    if timeline.runs[op][0] >= time or timeline.problem.ops[op].recompute_ban is Ban.HARD:
        return False
    born, last_read = timeline.lifetime(value, time)
    if not born < time < last_read or timeline.is_with_caller(value, born):
        return False
    reader = timeline.next_read(value, time)
    return reader - reader % timeline.width + op > time


def evict(
    timeline: Timeline, value: int, time: int, style: Style, max_rate: float = math.inf
) -> Eviction | float:
    """Returns the eviction of an idle value that has the best price per byte freed at `time`.

    The chain of recomputed ops grows back from the value's producer, and the best length wins. If the
    walk passes `max_rate` before it frees anything, a lower bound on the rate is returned instead.
    """
    chain = _Chain(timeline, value, time, style)
    size = timeline.problem.sizes[value]
    best = None
    while True:
        if not chain.banned and chain.gain > 0:
            rate = chain.price / chain.gain
            if best is None or rate < best[0]:
                best = rate, len(chain.ops)
        bound = chain.price / max(chain.freed, size, 1)
        if not chain.frontier or (best and bound >= best[0]):
            break
        if best is None and bound > max_rate:
            return bound
        chain.grow()
    if best is None:
        return math.inf
    if best[1] < len(chain.ops):
        chain = _Chain(timeline, value, time, style)
        while len(chain.ops) < best[1]:
            chain.grow()
    return chain.eviction()


def evict_banned(timeline: Timeline, value: int) -> Eviction:
    """Returns the shortest eviction that stops `value` being saved, and saves no other banned value."""
    chain = _Chain(timeline, value, timeline.boundary, Style.SHARE, only_banned=True)
    while chain.frontier:
        chain.grow()
    return chain.eviction()


class _Chain:
    """The ops to recompute in one stage before a value's next reader, latest first."""

    def __init__(
        self, timeline: Timeline, value: int, time: int, style: Style, only_banned: bool = False
    ) -> None:
        self.timeline, self.time, self.style = timeline, time, style
        reader = timeline.next_read(value, time)
        when = min(reader, time + timeline.width) if style is Style.EARLY else reader
        self.start = when - when % timeline.width
        self.negligible = math.inf if only_banned else timeline.problem.sizes[value] / _NEGLIGIBLE
        self.ops: list[int] = []
        self.shared: list[int] = []
        self.price = 0.0
        self.freed = self.gain = 0
        self.kept: dict[int, int] = {}  # inputs that would have to stay alive, with their sizes
        self.banned: set[int] = set()  # ops that make inputs which may not be saved
        self.frontier = [-timeline.producer[value]]  # a heap of ops that could join
        self._seen = {timeline.producer[value]}
        self.grow()

    def grow(self) -> None:
        timeline, op = self.timeline, -heappop(self.frontier)
        timeline.steps += 1
        self.ops.append(op)
        self.banned.discard(op)
        again = self.start + op
        moves = timeline.is_repeat(timeline.lifetime(timeline.problem.ops[op].outputs[0], again)[0])
        for value in timeline.problem.ops[op].outputs:
            self.gain += self.kept.pop(value, 0)
            born, last_read = timeline.lifetime(value, again)
            first_read = timeline.next_read(value, born) if last_read > born else math.inf
            moves = moves and first_read > again
            if is_idle(timeline, value, self.time) and timeline.next_read(value, self.time) > again:
                self.freed += timeline.problem.sizes[value]
                self.gain += timeline.problem.sizes[value]

        runs = timeline.runs[op]
        later = bisect_right(runs, again)
        same_pass = later < len(runs) and not again < timeline.boundary < runs[later]
        if self.style is Style.SHARE and same_pass:
            self.shared.append(runs[later])
        elif not moves:
            self.price += timeline.price[op]
        for value in timeline.replay_reads[op]:
            self._need(value, again)

    def _need(self, value: int, reader: int) -> None:
        timeline = self.timeline
        op, size = timeline.producer[value], timeline.problem.sizes[value]
        born, last_read = timeline.lifetime(value, reader)
        if timeline.problem.values[value].save_ban and born < timeline.boundary < reader:
            self.banned.add(op)
        else:
            alive_until = self.start if self.style is Style.THRIFTY else self.time
            if last_read >= alive_until or timeline.is_with_caller(value, born):
                return
            if value not in self.kept:
                self.kept[value] = size
                self.gain -= size
            once = timeline.problem.ops[op].recompute_ban is Ban.HARD
            if once or size < self.negligible or self.start + op <= self.time:
                return
        if op not in self._seen:
            self._seen.add(op)
            heappush(self.frontier, -op)

    def eviction(self) -> Eviction:
        add = [self.start + op for op in self.ops]
        return Eviction(add, self.shared, self.price, self.gain, list(self.kept))
