"""Finds the fastest schedule within a budget, or the smallest one.

The search is a heuristic: a greedy sweep, then rounds that undo a few of its evictions and sweep again.
It is seeded and bounded by a count of its work, so the same problem always gives the same schedule.
"""

import math
import random
from collections.abc import Iterator

from remat.plan.evict import Eviction, evict_banned
from remat.plan.problem import Ban, Problem, Schedule
from remat.plan.segments import saving_only_at_cuts
from remat.plan.sweep import Bias, by_rate, sweep
from remat.plan.timeline import Timeline

MAX_EXTRA_FORWARDS = 3.0
_RESOLUTION = 0.01  # of the least peak
_PATIENCE, _STALL = 200, 20  # rounds without a gain
_LARGE, _LONG = 300, 2000  # ops
_DESCENT = 3 / 4  # of a long problem's peak, below which one round does not aim
_DESCENT_STEPS = 400_000  # of work, after which no round begins
_ROUGHNESS = 24  # a rough search spends this many times less on improving its plan


def fastest(problem: Problem, budget: int | None = None, room: int = 0) -> Schedule:
    """Returns the fastest schedule found that fits, or else the one with the least peak.

    Soft bans are lifted only if nothing fits with them. Up to `room` bytes are left free between the
    two passes, as far as the budget allows.
    """
    if budget is None:
        return _start(problem).schedule()
    return fitting(problem, budget, room) or nearest(problem, budget, room)


def nearest(problem: Problem, budget: int, room: int) -> Schedule:
    """Returns the closest schedule when none fits. It gives up `room` first, and then the budget."""
    timeline = _least(problem)
    budget = max(budget, timeline.peak)
    timeline.leave_room(min(room, budget - timeline.peak))
    _improve(timeline, budget, rough=False)
    return timeline.schedule()


def fitting(problem: Problem, budget: int, room: int, *, rough: bool = False) -> Schedule | None:
    """Returns the fastest schedule found that fits and leaves all of `room`, if there is one."""
    for timeline in _starts(problem):
        timeline.leave_room(room)
        if _fit(timeline, budget, tries=2 if rough else 6):
            _improve(timeline, budget, rough=rough)
            return timeline.schedule()
    return None


def smallest(problem: Problem, *, rough: bool = False) -> Schedule:
    """Returns the schedule with the least peak found within `MAX_EXTRA_FORWARDS`."""
    timeline = _least(problem)
    _improve(timeline, timeline.peak, rough=rough)
    return timeline.schedule()


def _variants(problem: Problem) -> list[Problem]:
    if any(value.save_ban is Ban.SOFT for value in problem.values):
        return [problem, problem.without_soft_save_bans()]
    return [problem]


def _starts(problem: Problem) -> Iterator[Timeline]:
    for variant in _variants(problem):
        yield _start(variant)
        if len(problem.ops) > _LONG:
            yield _in_segments(variant)


def _in_segments(problem: Problem) -> Timeline:
    timeline, repeats = _start(problem), _start(saving_only_at_cuts(problem)).repeats
    timeline.edit(repeats - timeline.repeats, timeline.repeats - repeats)
    return timeline


def _start(problem: Problem) -> Timeline:
    """Returns the timeline that recomputes only the values that may not be saved."""
    timeline = Timeline(problem)
    banned = [v for v, value in enumerate(problem.values) if value.save_ban]
    saved = [value for value in banned if timeline.is_saved(value)]
    for value in sorted(saved, key=lambda v: timeline.next_read(v, timeline.boundary)):
        if timeline.is_saved(value):
            eviction = evict_banned(timeline, value)
            timeline.edit(eviction.add, eviction.remove)
    timeline.forced_cost = timeline.added_cost
    return timeline


def _fit(timeline: Timeline, budget: int, tries: int) -> bool:
    """Sweeps the timeline under a budget, with other biases if that fails. A failure changes nothing."""
    if budget < floor(timeline.problem):
        return False
    mark, rng = timeline.mark(), random.Random(0)
    deadline = timeline.steps + _allowance(timeline)
    for attempt in range(tries):
        if _sweep(timeline, budget, _noisy(rng) if attempt else by_rate):
            _prune(timeline, budget)
            return True
        timeline.undo(mark)
        if timeline.steps > deadline:
            break
    return False


def _least(problem: Problem) -> Timeline:
    search = _descend if len(problem.ops) > _LONG else _bisect
    return min(map(search, _variants(problem)), key=lambda timeline: timeline.peak)


def _bisect(problem: Problem) -> Timeline:
    best = fresh = _start(problem)
    too_low = floor(problem) - 1
    while budget := _between(too_low, best.peak):
        if _fit(fresh, budget, tries=2):
            best, fresh = fresh, _start(problem)
        elif best is fresh or not _fit(best, budget, tries=2):
            too_low = budget
    return best


def _descend(problem: Problem) -> Timeline:
    """Lowers one timeline's peak a little at a time, since a long sweep is dear, most of all to fail."""
    best = min(_start(problem), _in_segments(problem), key=lambda timeline: timeline.peak)
    too_low = floor(problem) - 1
    while best.steps < _DESCENT_STEPS and (budget := _between(too_low, best.peak)):
        budget = max(budget, int(_DESCENT * best.peak))
        if not _fit(best, budget, tries=2):
            too_low = budget
    return best


def _between(too_low: int, peak: int) -> int | None:
    """Returns the next budget to try, or None if the two are close enough."""
    if peak - too_low <= max(1, _RESOLUTION * peak):
        return None
    return max(too_low + 1, math.isqrt(max(too_low, 1) * peak))


def floor(problem: Problem) -> int:
    """Returns a lower bound on the peak: an op's inputs and outputs, plus what the caller holds."""
    highest = returned = 0
    for op in problem.ops:
        returned += sum(problem.sizes[v] for v in op.outputs if problem.values[v].returned)
        own = {v for v in op.inputs + op.outputs if not problem.values[v].returned}
        held = returned + op.scratch - op.in_place + sum(problem.sizes[v] for v in own)
        highest = max(highest, held)
    return highest


def _sweep(timeline: Timeline, budget: int, bias: Bias) -> bool:
    forward = timeline.problem.forward_cost
    allowed = MAX_EXTRA_FORWARDS * forward - timeline.problem.surcharge
    max_cost = max(allowed, timeline.forced_cost + forward)
    max_steps = 2000 + 40 * timeline.width
    return sweep(timeline, budget, max_cost=max_cost, max_steps=max_steps, bias=bias)


def _allowance(timeline: Timeline) -> int:
    """Returns the work to spend on retries. In a large problem one eviction matters little."""
    return min(1000 * timeline.width, 60_000 if timeline.width <= _LARGE else 25_000)


def _prune(timeline: Timeline, budget: int, rng: random.Random | None = None) -> None:
    """Removes the repeats that the budget does not need, dearest first."""
    problem = timeline.problem
    by_byte = rng is None or rng.random() < 0.5

    def dearness(time: int) -> tuple[float, int]:
        op = time % timeline.width
        size = sum(problem.sizes[value] for value in problem.ops[op].outputs)
        return timeline.price[op] / (max(size, 1) if by_byte else 1), time

    for time in sorted(timeline.repeats, key=dearness, reverse=True):
        mark = timeline.mark()
        if _remove(timeline, time) and timeline.peak > budget:
            timeline.undo(mark)


def _remove(timeline: Timeline, time: int) -> bool:
    """Removes a repeat, unless it is gone already or a ban needs it. Returns whether it did."""
    if time not in timeline.repeats:
        return False
    mark = timeline.mark()
    timeline.edit(remove=[time])
    for value in timeline.problem.ops[time % timeline.width].outputs:
        if timeline.problem.values[value].save_ban and timeline.is_saved(value):
            timeline.undo(mark)
            return False
    return True


def _improve(timeline: Timeline, budget: int, *, rough: bool) -> None:
    """Disturbs the plan and repairs it, for as long as that pays."""
    _prune(timeline, budget)
    rng = random.Random(0)
    deadline = timeline.steps + _allowance(timeline) // (_ROUGHNESS if rough else 1)
    best, best_repeats = _score(timeline), set(timeline.repeats)
    idle_rounds = 0
    while timeline.repeats and timeline.steps < deadline and idle_rounds < _PATIENCE:
        mark, before = timeline.mark(), _score(timeline)
        fits = _disturb(timeline, budget, rng)
        if fits:
            _prune(timeline, budget, rng)
        idle_rounds += 1
        if fits and _score(timeline) < best:
            best, best_repeats, idle_rounds = _score(timeline), set(timeline.repeats), 0
        # After a long stall, a worse plan may lead somewhere new.
        if not fits or (_score(timeline) > before and (idle_rounds + 1) % _STALL):
            timeline.undo(mark)
    timeline.edit(best_repeats - timeline.repeats, timeline.repeats - best_repeats)


def _disturb(timeline: Timeline, budget: int, rng: random.Random) -> bool:
    """Undoes some evictions, and sweeps again with other preferences. Returns whether that fits."""
    repeats = sorted(timeline.repeats)
    weights = [timeline.price[time % timeline.width] + 1e-12 for time in repeats]
    undone = rng.choices(repeats, weights, k=rng.choice((1, 1, 2, 4, 16)))
    for time in undone:
        _remove(timeline, time)
    shunned = timeline.problem.ops[undone[0] % timeline.width].outputs
    bias = _noisy(rng, shunned if rng.random() < 0.5 else ())
    # Overshooting finds evictions that pay only together. Pruning takes back the rest.
    if rng.random() < 0.3:
        mark = timeline.mark()
        if _sweep(timeline, int(budget * rng.uniform(0.85, 1)), bias):
            return True
        timeline.undo(mark)
    return _sweep(timeline, budget, bias)


def _score(timeline: Timeline) -> tuple[float, int]:
    """Returns the price and the peak. The price is summed afresh, so that equal plans tie exactly."""
    return math.fsum(timeline.price[t % timeline.width] for t in timeline.repeats), timeline.peak


def _noisy(rng: random.Random, shunned: tuple[int, ...] = ()) -> Bias:
    spread = rng.choice((0.1, 0.5, 2.0, 8.0))
    exact = rng.random() < 0.5  # bytes beyond the excess count for nothing
    factors: dict[int, float] = dict.fromkeys(shunned, 1000.0)

    def bias(value: int, eviction: Eviction, excess: int) -> float:
        if value not in factors:
            factors[value] = 1 + spread * rng.random()
        gain = min(eviction.gain, excess) if exact else eviction.gain
        return factors[value] * eviction.price / gain

    return bias
