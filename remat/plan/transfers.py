"""Chooses which ops to reload from off the device instead of recomputing, and when tensors move."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from remat.plan.problem import Ban, Link, Problem, Schedule
from remat.plan.simulate import Lifetime, Simulation, finishing_times

_MAX_OVERLAP = 64  # ops that one transfer may run beside
_DEARER = (0, 1, 4)  # a value is offloaded if recomputing it costs this many round trips


@dataclass(frozen=True)
class Move:
    """A transfer that begins after position `start`, and is waited for after position `end`."""

    value: int
    start: int
    end: int


@dataclass(frozen=True)
class TransferSchedule:
    sends: tuple[Move, ...] = ()
    fetches: tuple[Move, ...] = ()
    seconds: float = 0.0  # that they add to the step


def offloading(problem: Problem) -> Iterator[Problem]:
    """Yields variants of the problem, in each of which another set of ops is offloaded.

    How much of a transfer can hide behind compute depends on how many there are, so the sets are chosen
    at several prices. The first variant offloads every op that it may.
    """
    link, seen = problem.link, {frozenset[int]()}
    if link is None:
        return
    for share in dict.fromkeys((link.drag, max(link.drag, 0.3), 1.0)):
        for dearer in _DEARER:
            chosen = _worth_offloading(problem, link, dearer * share)
            if chosen not in seen:
                seen.add(chosen)
                ops = list(problem.ops)
                for index in chosen:
                    ops[index] = ops[index].reloading(share * _round_trip(problem, link, index))
                yield replace(problem, ops=tuple(ops))


def _round_trip(problem: Problem, link: Link, index: int) -> float:
    sizes = (problem.sizes[value] for value in problem.ops[index].outputs)
    return sum(2 * link.seconds(size) for size in sizes if size)


def _worth_offloading(problem: Problem, link: Link, factor: float) -> frozenset[int]:
    """Returns the ops that backward reads, and that follow enough compute since the last one chosen."""
    read = {value for op in problem.ops[problem.boundary :] for value in op.inputs}
    behind: dict[int, float] = {}
    chosen = set()
    for index, op in enumerate(problem.ops[: problem.boundary]):
        before = (behind[problem.producers[value]] for value in op.inputs)
        behind[index] = 0 if op.reload is not None else op.cost + max(before, default=0)
        runs_once = op.recompute_ban is Ban.HARD
        allowed = op.offload_ban is not Ban.HARD and op.reload is None
        is_dear = behind[index] >= factor * _round_trip(problem, link, index)
        if allowed and (runs_once or (is_dear and not read.isdisjoint(op.outputs))):
            chosen.add(index)
        if runs_once or index in chosen:
            behind[index] = 0
    return frozenset(chosen)


def overlap(
    problem: Problem, schedule: Schedule, simulation: Simulation, limit: int | None
) -> tuple[Simulation, TransferSchedule]:
    """Lets each transfer run beside as much compute as it needs, as far as `limit` has room for it.

    With no limit, there is room for one more tensor than the schedule holds.
    """
    lifetimes = [replace(life) for life in simulation.lifetimes]
    firsts: dict[int, Lifetime] = {}
    reloaded = []
    for life in lifetimes:
        is_repeat = firsts.setdefault(life.value, life) is not life
        is_used = life.last_read > life.born and problem.sizes[life.value]
        if is_repeat and is_used and problem.ops[schedule[life.born]].reload is not None:
            reloaded.append(life)
    if not reloaded or problem.link is None:
        return simulation, TransferSchedule()
    if limit is None:
        limit = simulation.peak + max(problem.sizes[life.value] for life in reloaded)
    channel = _Channel(problem, problem.link, schedule, simulation, max(limit, simulation.peak))
    sends = tuple(map(channel.send, (firsts[v] for v in sorted({life.value for life in reloaded}))))
    channel.turn_around()
    fetches = tuple(map(channel.fetch, reversed(reloaded)))[::-1]
    simulation = replace(simulation, lifetimes=lifetimes, memory=channel.memory)
    return simulation, TransferSchedule(sends, fetches, channel.added_seconds)


class _Channel:
    """Carries one transfer at a time. Sends are placed from the first on, and fetches from the last."""

    def __init__(
        self, problem: Problem, link: Link, schedule: Schedule, simulation: Simulation, limit: int
    ) -> None:
        self._sizes, self._link, self._limit = problem.sizes, link, limit
        self._boundary, self.memory = simulation.boundary, list(simulation.memory)
        self._ends = finishing_times(problem, schedule)
        self._free_at = self._busy = self._stalled = 0.0

    @property
    def added_seconds(self) -> float:
        return self._link.drag * self._busy + (1 - self._link.drag) * self._stalled

    def turn_around(self) -> None:
        self._free_at = self._ends[-1]

    def send(self, life: Lifetime) -> Move:
        done = max(self._ends[life.born], self._free_at) + self._take(life)
        end = life.born
        while self._ends[end] < done and end + 1 < min(self._boundary, life.born + _MAX_OVERLAP):
            if end >= life.freed_after and not self._hold(life, end + 1):
                break
            end += 1
        end = max(end, min(life.freed_after, self._boundary - 1))
        life.freed_after = max(life.freed_after, end)
        self._stalled += max(done - self._ends[end], 0)
        self._free_at = min(done, self._ends[end])
        return Move(life.value, life.born, end)

    def fetch(self, life: Lifetime) -> Move:
        start = end = life.born - 1
        begun = min(self._ends[end], self._free_at) - self._take(life)
        while self._ends[start] > begun and start > max(self._boundary, end - _MAX_OVERLAP):
            if not self._hold(life, start):
                break
            start -= 1
        life.born = start + 1
        self._stalled += max(self._ends[start] - begun, 0)
        self._free_at = max(begun, self._ends[start])
        return Move(life.value, start, end)

    def _take(self, life: Lifetime) -> float:
        seconds = self._link.seconds(self._sizes[life.value])
        self._busy += seconds
        return seconds

    def _hold(self, life: Lifetime, position: int) -> bool:
        held = self.memory[position] + self._sizes[life.value]
        if held <= self._limit:
            self.memory[position] = held
        return held <= self._limit
