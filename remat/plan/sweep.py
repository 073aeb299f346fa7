"""Brings a timeline under a budget, from the end of backward to the start of forward.

Saved values nest like a stack, so an eviction that relieves a late moment also relieves the earlier
ones. Going backwards, each overrun is therefore met with the cheapest bytes that can serve it, and
the recomputation lands in a part of the timeline that is already known to fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from heapq import heappop, heappush

from remat.plan.evict import Eviction, Style, evict, is_idle
from remat.plan.timeline import Timeline

Bias = Callable[[int, Eviction, int], float]
"""Ranks the eviction of a value, given the bytes over budget. It is never below `Eviction.rate`."""

# After each style has failed to fit, these may overrun a later moment, which is then swept again.
_ATTEMPTS = [(style, False) for style in Style] + [(Style.THRIFTY, True), (Style.REPEAT, True)]


def by_rate(value: int, eviction: Eviction, excess: int) -> float:
    return eviction.rate


def sweep(
    timeline: Timeline, budget: int, *, max_cost: float, max_steps: int, bias: Bias = by_rate
) -> bool:
    """Evicts values until the peak is within `budget`. Returns whether it is."""
    queue = _Queue(timeline)
    deadline = timeline.steps + max_steps
    while overrun := timeline.last_overrun(budget):
        queue.move_to(overrun[0])
        if not _relieve(timeline, queue, budget, *overrun, bias):
            return False
        if timeline.added_cost > max_cost or timeline.steps > deadline:
            return False
    return True


def _relieve(
    timeline: Timeline, queue: _Queue, budget: int, time: int, excess: int, bias: Bias
) -> bool:
    """Makes the best eviction that lowers the memory at `time`. Returns whether there was one."""
    while entry := queue.pop():
        value, attempt, rank = entry
        if not is_idle(timeline, value, time):
            continue
        style, may_overrun = _ATTEMPTS[attempt]
        rival = max(rank, queue.best_rank(may_overrun))
        eviction = evict(timeline, value, time, style, 2 * rival)
        rank = bias(value, eviction, excess) if isinstance(eviction, Eviction) else eviction
        if rival < rank < math.inf:
            queue.push(value, attempt, rank)
            continue
        if isinstance(eviction, Eviction) and rank < math.inf:
            mark = timeline.mark()
            timeline.edit(eviction.add, eviction.remove)
            overrun = timeline.last_overrun(budget)
            if may_overrun or overrun is None or overrun < (time, excess):
                queue.reconsider(eviction)
                return True
            timeline.undo(mark)
        if attempt + 1 < len(_ATTEMPTS):
            queue.push(value, attempt + 1, rank if rank < math.inf else 0.0)
    return False


class _Queue:
    """A heap of the values that may be idle at the cursor, by the rank they had when last seen."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._cursor = timeline.width**2
        self._heap: list[tuple[bool, float, int, int, int]] = []
        self._stamps: dict[int, int] = {}  # an entry counts only with its value's latest stamp
        self._popped: list[tuple[int, int]] = []  # the cursor at the time, and the value

    def move_to(self, time: int) -> None:
        timeline = self._timeline
        revived = set()
        while time > self._cursor and self._popped and self._popped[-1][0] <= time:
            revived.add(self._popped.pop()[1])
        for stage in range(time // timeline.width, self._cursor // timeline.width + 1):
            for passed in timeline.stage(stage) if stage < timeline.width else ():
                if time < passed <= self._cursor:
                    revived.update(timeline.inputs_at(passed))
        self._cursor = time
        for value in revived:
            self.push(value)

    def push(self, value: int, attempt: int = 0, rank: float = 0.0) -> None:
        self._stamps[value] = stamp = self._stamps.get(value, 0) + 1
        # Of equal ranks the earliest value wins: it is idle for longest.
        heappush(self._heap, (_ATTEMPTS[attempt][1], rank, value, attempt, stamp))

    def pop(self) -> tuple[int, int, float] | None:
        while self._heap:
            _, rank, value, attempt, stamp = heappop(self._heap)
            if stamp == self._stamps[value]:
                self._timeline.steps += 1
                self._popped.append((self._cursor, value))
                return value, attempt, rank
        return None

    def best_rank(self, may_overrun: bool) -> float:
        return self._heap[0][1] if self._heap and self._heap[0][0] <= may_overrun else math.inf

    def reconsider(self, eviction: Eviction) -> None:
        """Queues again the values whose eviction this one may have made cheaper."""
        timeline = self._timeline
        values = {value for time in eviction.add for value in timeline.inputs_at(time)}
        for kept in eviction.kept:
            for reader in timeline.reads[kept][:8]:
                values.update(timeline.problem.ops[reader % timeline.width].outputs)
        for value in values:
            self.push(value)
