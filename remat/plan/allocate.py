"""Divides one budget among the calls of a step that runs several graphs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush
from itertools import accumulate
from typing import TypeVar

from remat.plan.objective import UNLIMITED, Usage

K = TypeVar("K", bound=Hashable)

# Saved bytes that do not raise the peak still take room that another call might use.
_OFF_PEAK = 0.05


@dataclass(frozen=True)
class Moment:
    """What is held, whatever the plans, while one pass of a graph or a stretch of eager code runs."""

    seen: int
    gradients: int = 0  # of weights, and so the same for any batch
    guessed: int = 0  # for temporaries of eager code
    carried: int = 0  # gradients of an earlier step that this one has yet to add to
    in_hooks: bool = False  # whether the guess is for weights' hooks, which run now


@dataclass(frozen=True)
class Span:
    """The moments from a call's forward to its backward."""

    start: int  # its forward
    end: int  # its backward, or the first at which it holds nothing
    has_backward: bool = True
    retaining: tuple[int, ...] = ()  # earlier backwards, which free nothing that it saved


@dataclass(frozen=True)
class Trace:
    """A step as a series of moments, and the part of them that each call spans."""

    moments: tuple[Moment, ...]
    spans: tuple[Span, ...]

    def load(self, usages: Sequence[Usage], *, guesses: bool = True) -> list[int]:
        """Returns the bytes held at each moment."""
        changes = [0] * (len(self.moments) + 1)
        load = [m.seen + m.gradients + m.carried + m.guessed * guesses for m in self.moments]
        for span, usage in zip(self.spans, usages, strict=True):
            load[span.start] += usage.forward
            changes[span.start + 1] += usage.saved
            changes[span.end] -= usage.saved
            if span.has_backward:
                load[span.end] += usage.backward
            for moment in span.retaining:
                load[moment] += usage.backward
        return [own + saved for own, saved in zip(load, accumulate(changes), strict=False)]

    def certain_peak(self, usages: Sequence[Usage]) -> int:
        """Returns the peak without what is only guessed of eager code."""
        return max(self.load(usages, guesses=False))

    def held_at_first_backward(self, usages: Sequence[Usage]) -> int:
        """Returns what is held as the first backward of any call begins, without its tangents."""
        starts = (
            (min((*span.retaining, span.end)), call)
            for call, span in enumerate(self.spans)
            if span.has_backward or span.retaining
        )
        moment, call = min(starts)
        saved = 0 if self.spans[call].retaining else usages[call].saved
        return self.load(usages)[moment] - usages[call].backward + saved

    def scaled(self, growth: float) -> Trace:
        return self._with(
            lambda m: replace(m, seen=int(m.seen * growth), guessed=int(m.guessed * growth))
        )

    def reserving(self, nbytes: int) -> Trace:
        """Returns the trace with room at every moment for what it did not show."""
        return self._with(lambda moment: replace(moment, guessed=moment.guessed + nbytes))

    def without_carried(self) -> Trace:
        return self._with(lambda moment: replace(moment, carried=0))

    def _with(self, change: Callable[[Moment], Moment]) -> Trace:
        return Trace(tuple(map(change, self.moments)), self.spans)


class Allocation:
    """A usage for each call. No change takes a moment over the limit, or further over it."""

    def __init__(self, trace: Trace, usages: Sequence[Usage], limit: int) -> None:
        self.usages, self._spans = list(usages), trace.spans
        self._slack = [max(limit - held, 0) for held in trace.load(usages)]

    def room(self, *calls: int) -> Usage:
        """Returns the most that each of some calls with one usage could take, beside the others."""
        forward, saved, backward = map(min, zip(*map(self._slacks, calls), strict=True))
        usage, saved = self.usages[calls[0]], saved // len(calls)
        return Usage(usage.forward + forward, usage.saved + saved, usage.backward + backward)

    def take(self, call: int, usage: Usage) -> bool:
        """Gives the call this usage, if it is cheaper and fits."""
        if self._worth(call, usage, min(self._slack)) is None:
            return False
        span, old, slack = self._spans[call], self.usages[call], self._slack
        slack[span.start] -= usage.forward - old.forward
        between = slice(span.start + 1, span.end)
        slack[between] = [free - usage.saved + old.saved for free in slack[between]]
        for moment in (*span.retaining, span.end) if span.has_backward else span.retaining:
            slack[moment] -= usage.backward - old.backward
        self.usages[call] = usage
        return True

    def spend(self, options: Sequence[Mapping[K, Usage]]) -> dict[int, K]:
        """Keeps taking the option that saves most per byte. Returns the last taken, by call."""
        taken: dict[int, K] = {}
        heap = [(-float("inf"), -call) for call in range(len(options))]
        heapify(heap)
        while heap:
            call, least = -heappop(heap)[1], min(self._slack)
            worths = {key: self._worth(call, usage, least) for key, usage in options[call].items()}
            fitting = {key: worth for key, worth in worths.items() if worth is not None}
            if not fitting:
                continue
            best = max(fitting, key=fitting.__getitem__)
            if not heap or -fitting[best] <= heap[0][0]:
                self.take(call, options[call][best])
                taken[call] = best
                heappush(heap, (-float("inf"), -call))
            else:
                heappush(heap, (-fitting[best], -call))
        return taken

    def _slacks(self, call: int) -> tuple[int, int, int]:
        span, slack = self._spans[call], self._slack
        backward = slack[span.end] if span.has_backward else UNLIMITED
        saved = min(slack[span.start + 1 : span.end], default=UNLIMITED)
        shared = min((slack[moment] // 2 for moment in span.retaining), default=UNLIMITED)
        return slack[span.start], min(saved, shared), min(backward, shared)

    def _worth(self, call: int, usage: Usage, least_slack: int) -> float | None:
        """Returns the price saved per byte added to the peak, or None if it has no gain or room."""
        old = self.usages[call]
        if usage.price >= old.price:
            return None
        more = usage.forward - old.forward, usage.saved - old.saved, usage.backward - old.backward
        left = min(free - added for free, added in zip(self._slacks(call), more, strict=True))
        if left < 0:
            return None
        rise = max(least_slack - left, 0) + _OFF_PEAK * max(more[1], 0) + 1
        return (old.price - usage.price) / rise
