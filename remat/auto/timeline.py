"""Works out from a recorded step what each call of a block would take under any plan.

The step ran on lean plans. So whatever another plan saves is held on top of what was recorded.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Collection, Iterable
from itertools import accumulate

from remat.auto.kernels import Cost, Costs
from remat.auto.recorder import BlockCall, Part, Recorder, Storage
from remat.eager import samples
from remat.plan.allocate import Moment, Span, Trace
from remat.plan.objective import UNLIMITED, Usage

# No op is seen to make a generator's state as it is read, nor the tensor that a number is wrapped in.
_TO_READ_STATE, _BYTES_PER_OP = 16 * 1024, 16


def held_at(storages: Iterable[Storage], ticks: range, kept: Collection[Storage] = ()) -> list[int]:
    """Returns the bytes of some storages at each of some ticks. Those that are `kept` do not die."""
    changes = [0] * (len(ticks) + 1)
    for storage in storages:
        born = max(storage.born, ticks.start)
        died = ticks.stop if storage in kept else min(storage.died, ticks.stop)
        if born < died:
            changes[born - ticks.start] += storage.size
            changes[died - ticks.start] -= storage.size
    return list(accumulate(changes))[:-1]


class Timeline:
    """A recorded step, with the time and the scratch space of each of its ops."""

    def __init__(self, recording: Recorder, costs: Costs) -> None:
        self.recording, self.ticks, self.started = recording, recording.ticks, time.perf_counter()
        self.costs = [costs[tick.kernel] if tick.kernel else Cost() for tick in self.ticks]
        whole = range(len(self.ticks))
        self.held = held_at(recording.storages, whole)
        self.not_replayed = held_at((s for s in recording.storages if not s.is_replayed), whole)
        self.gradients = held_at((s for s in recording.storages if s.is_gradient), whole)
        starts = [stretch.start for stretch in recording.stretches]
        self.stretches = list(map(range, starts, [*starts[1:], len(self.ticks)]))
        self.calls = [CallTimeline(self, call) for call in recording.calls]

    def trace(self) -> Trace:
        """Returns what is held whatever the plans: as each pass of a block begins, and between them."""
        moments = []
        for stretch, ticks in zip(self.recording.stretches, self.stretches, strict=True):
            at = ticks.start if stretch.call else max(ticks, key=self._with_temporaries)
            guessed = 0 if stretch.call else self._with_temporaries(at) - self.held[at]
            guessed += self.recording.model.allocator.scalars
            moments.append(Moment(self.held[at] - self.gradients[at], self.gradients[at], guessed))
        return Trace(tuple(moments), tuple(call.span for call in self.calls))

    def seconds_in(self, ticks: range) -> float:
        """Returns the time that some ticks would take with nothing replayed."""
        return sum(self.costs[at].seconds for at in ticks if not self.ticks[at].is_replayed)

    def peak_in(self, ticks: range) -> int:
        """Returns the most that some ticks held, above what was held at the first."""
        return max(map(self._with_temporaries, ticks)) - self.held[ticks.start]

    def _with_temporaries(self, at: int) -> int:
        return self.held[at] + self.costs[at].scratch + self.ticks[at].guessed


class CallTimeline:
    """The part of a recorded step that one call of a block takes up."""

    def __init__(self, step: Timeline, call: BlockCall) -> None:
        self.step, self.call = step, call
        stretches = step.recording.stretches
        first, *later = (at for at, stretch in enumerate(stretches) if stretch.call is call)
        self.forward, self._backwards = step.stretches[first], [step.stretches[at] for at in later]
        self.span = Span(first, later[-1] if later else len(stretches), bool(later), (*later[:-1],))
        self.replayed = range(self.forward.start, max(call.last_save, self.forward.start + 1))
        self._made = [storage for at in self.forward for storage in step.ticks[at].makes]
        self.wanted = {
            storage: call.saves[storage] for storage in self._made if storage in call.saves
        }
        self._turn = next((each.start for each in stretches[first:] if each.is_backward), UNLIMITED)
        # Lean plans may have offloaded the inputs, which other plans hold.
        end = self._backwards[0].start if later else self._turn
        self._offloaded = sum(storage.size for storage in call.inputs if storage.died <= end)
        # A region holds copies of small buffers and, on an accelerator, a sample of each saved tensor.
        model = step.recording.model
        sample = model.allocator.bound(8 * samples.COUNT) * model.is_gpu
        self._per_region = call.copied + sample * len(call.saved_at)

    def as_recorded(self) -> Usage:
        backward = max(map(self.step.peak_in, self._backwards), default=0)
        forward, backward = self.step.peak_in(self.forward), backward + 2 * self._offloaded
        usage = Usage(forward, 0, backward + _TO_READ_STATE)
        return self._with_unseen(usage, regions=2)

    def plain(self) -> Usage:
        """Returns the figures with no checkpoint."""
        return self._with_unseen(self._usage(self.wanted, self._plain_backward), regions=0)

    def saving(self, kept: Collection[Storage]) -> Usage:
        """Returns the figures for a region that keeps these storages for its replay."""
        replays = (self._in_replay(each, kept) + _TO_READ_STATE for each in self._backwards)
        usage = self._usage(kept, max([self._plain_backward, *replays]))
        return self._with_unseen(usage, regions=1)

    def with_regions(self, parts: Collection[Part]) -> Usage:
        """Returns the figures with a checkpoint on each of these parts, and none on the block."""
        saved = (s for at, s in self.call.saved_at if not any(at in part.ticks for part in parts))
        kept = {*saved, *(storage for part in parts for storage in part.inputs)}
        replay = max(self.step.peak_in(part.ticks) for part in parts) + _TO_READ_STATE
        usage = self._usage(kept.intersection(self._made), self.plain().backward + replay)
        return self._with_unseen(usage, regions=1)

    def is_held_anyway(self, storage: Storage) -> bool:
        return storage.died > self._turn

    def seconds_of(self, ticks: Iterable[int]) -> float:
        return sum(self.step.costs[at].seconds for at in ticks)

    @functools.cached_property
    def _plain_backward(self) -> int:
        return max(map(self._after_replay, self._backwards), default=0)

    def _usage(self, kept: Collection[Storage], backward: int) -> Usage:
        held = held_at(self._made, self.forward, kept)
        forward = max(map(sum, zip(held, self._scratch(self.forward), strict=True)))
        saved = sum(storage.size for storage in kept if not self.is_held_anyway(storage))
        return Usage(forward, saved + self._offloaded, backward + 2 * self._offloaded)

    def _with_unseen(self, usage: Usage, regions: int) -> Usage:
        """Adds what no record shows, for regions that cover the block so many times."""
        held = regions * self._per_region + _BYTES_PER_OP * len(self.forward)
        forward = usage.forward + held + regions * (_TO_READ_STATE + self.call.copied_inputs)
        backward = usage.backward + held + 2 * regions * self._per_region  # with a replay's own
        return Usage(forward, usage.saved + held, backward)

    def _after_replay(self, ticks: range) -> int:
        """Returns the peak of backward's own ops, beside the saved tensors that are still needed."""
        step, peak = self.step, 0
        for at in (at for at in ticks if not step.ticks[at].is_replayed):
            saved = sum(s.size for s, last in self.wanted.items() if last <= step.ticks[at].node)
            peak = max(peak, step.not_replayed[at] + step.costs[at].scratch + saved)
        return max(peak - step.not_replayed[ticks.start], 0)

    def _in_replay(self, ticks: range, kept: Collection[Storage]) -> int:
        """Returns the peak of a replay, which takes each kept storage as it gets to that op."""
        step = self.step
        if (start := next((at for at in ticks if step.ticks[at].is_replayed), None)) is None:
            return sum(storage.size for storage in kept)
        waiting = [Storage(each.size, 0, each.born) for each in kept]
        held = held_at([*self._made, *waiting], self.replayed, self.wanted)
        peak = max(map(sum, zip(held, self._scratch(self.replayed), strict=True)))
        return step.not_replayed[start] - step.not_replayed[ticks.start] + peak

    def _scratch(self, ticks: range) -> list[int]:
        return [self.step.costs[at].scratch for at in ticks]
