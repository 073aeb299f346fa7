"""The one entry to the search: `solve(candidates, objective)`.

`search.py` schedules one problem. This module chooses that problem: which candidate (the graph whole, or
more and more of it sliced), how many slices each loop has, and which ops are offloaded.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import TypeAlias

from remat.plan import objective as goals
from remat.plan.objective import Objective, Usage
from remat.plan.problem import Ban, Op, Problem, Schedule
from remat.plan.search import fastest, fitting, floor, nearest, smallest
from remat.plan.simulate import Simulation, check, simulate
from remat.plan.timeline import penalty
from remat.plan.transfers import TransferSchedule, offloading, overlap

Search: TypeAlias = Callable[[Problem], Schedule]

_POINTS = 10
_SAME_PEAK = 1.03
_SMALL_BESIDE_THE_FLOOR = 12


@dataclass(frozen=True)
class Solution:
    """A schedule, and the problem that it is for."""

    candidate: int
    problem: Problem  # with the slices of each loop chosen, and the ops that are offloaded
    schedule: Schedule
    limit: int | None = 0  # up to which tensors in flight may raise the peak

    @cached_property
    def _overlapped(self) -> tuple[Simulation, TransferSchedule]:
        return overlap(self.problem, self.schedule, check(self.problem, self.schedule), self.limit)

    @property
    def simulation(self) -> Simulation:
        return self._overlapped[0]

    @property
    def transfers(self) -> TransferSchedule:
        return self._overlapped[1]

    @property
    def peak(self) -> int:
        return self.simulation.peak

    @property
    def added_cost(self) -> float:
        return self.simulation.added_cost + self.problem.surcharge + self.transfers.seconds

    @cached_property
    def price(self) -> float:
        """Returns the added cost, and a penalty for each preference that it overrules."""
        problem, runs = self.problem, Counter(self.schedule)
        banned = (index for index, op in enumerate(problem.ops) if op.recompute_ban is Ban.SOFT)
        overruled = sum(runs[index] - 1 for index in banned)
        return self.added_cost + (overruled + problem.overrules) * penalty(problem)

    @property
    def usage(self) -> Usage:
        outputs, tangents = _at_boundary(self.problem)
        memory, boundary = self.simulation.memory, self.simulation.boundary
        saved, backward = memory[boundary] - outputs - tangents, max(memory[boundary:]) - outputs
        return Usage(max(memory[:boundary]), saved, backward, self.price, outputs)


def solve(candidates: Iterable[Problem], objective: Objective) -> Solution | None:
    """Returns the best solution found. Only a `PeakAndSavedLimit` may have none."""
    whole = next(iter(candidates))
    match objective:
        case goals.RunOnce():
            return run_once(whole)
        case goals.Fastest():
            return _unbudgeted(whole)
        case goals.MinPeak():
            return _least(candidates, _brief_smallest, smallest)
        case goals.MinSaved(unless_under):
            if (quickest := _unbudgeted(whole)).peak <= unless_under:
                return quickest
            return _least(candidates, _saving_nothing, _saving_nothing)
        case goals.PeakLimit(peak):
            return _cheapest(candidates, peak, whole.loss_room) or _nearest(candidates, peak)
        case goals.PeakAndSavedLimit(peak, saved, rough):
            room = max(peak - saved - sum(_at_boundary(whole)), 0)
            return _cheapest(candidates, peak, room, rough=rough)


def run_once(whole: Problem) -> Solution:
    """Returns the solution in which every op runs once, whatever the bans."""
    values = tuple(replace(value, save_ban=Ban.NONE) for value in whole.values)
    return Solution(0, replace(whole, values=values), tuple(range(len(whole.ops))))


def _unbudgeted(whole: Problem) -> Solution:
    return Solution(0, whole, fastest(whole), limit=None)


def _nearest(candidates: Iterable[Problem], budget: int) -> Solution:
    """Returns what comes closest to a budget, for when nothing fits it with room for the loss."""
    whole = next(iter(candidates))

    def last_resort(problem: Problem) -> Schedule:
        # The whole has failed a full search, and the others were tried only briefly.
        return (nearest if problem is whole else fastest)(problem, budget, whole.loss_room)

    solution = _leanest(candidates, _brief_smallest, last_resort)
    return _coarsened(solution, max(budget, solution.peak))


def _cheapest(
    candidates: Iterable[Problem], budget: int, room: int, *, rough: bool = False
) -> Solution | None:
    """Returns the fastest that fits. Candidates are tried for as long as each improves on the last."""
    whole = next(iter(candidates))
    best, free = None, _unbudgeted(whole).price
    for index, candidate in enumerate(candidates):
        found = _cheapest_grain(index, candidate, budget, room, rough, brief=index > 0)
        if not (found and found.price <= free):
            offloaded = offloading(candidate)
            others = (_cheapest_grain(index, p, budget, room, rough, True) for p in offloaded)
            found = min(filter(None, (found, *others)), key=lambda each: each.price, default=None)
        if best and not (found and found.price < best.price):
            break
        best = found
        if best and best.price <= free + candidate.least_surcharge:
            break
    if best is None:
        return None
    if not (rough or best.problem is whole) and (polished := fitting(best.problem, budget, room)):
        best = min(replace(best, schedule=polished), best, key=lambda solution: solution.price)
    return _coarsened(best, budget)


def _least(candidates: Iterable[Problem], compare: Search, finish: Search) -> Solution:
    solution = _leanest(candidates, compare, finish)
    return _coarsened(solution, solution.peak)


def curve(candidates: Iterable[Problem]) -> list[Solution]:
    """Returns solutions from the least peak to the fastest plan, by brief searches."""
    low = _least(candidates, _brief_smallest, _brief_smallest)
    high = _unbudgeted(next(iter(candidates)))
    between = (
        _cheapest(candidates, b, 0, rough=True) for b in budgets_between(low.peak, high.peak)
    )
    return [low, *filter(None, between), high]


def budgets_between(low: int, high: int) -> list[int]:
    return [int(low * (high / low) ** (i / _POINTS)) for i in range(1, _POINTS)]


def _brief_smallest(problem: Problem) -> Schedule:
    return smallest(problem, rough=True)


def _saving_nothing(problem: Problem) -> Schedule:
    values = list(problem.values)
    for op in problem.ops[: problem.boundary]:
        for index in op.outputs if op.recompute_ban is not Ban.HARD else ():
            if not values[index].returned and problem.sizes[index]:
                values[index] = replace(values[index], save_ban=Ban.HARD)
    return _brief_smallest(replace(problem, values=tuple(values)))


def _at_boundary(problem: Problem) -> tuple[int, int]:
    """Returns the bytes of forward's outputs, and of their tangents."""
    made = (value for op in problem.ops[: problem.boundary] for value in op.outputs)
    outputs = sum(problem.sizes[value] for value in made if problem.values[value].returned)
    return outputs, sum(problem.sizes[value] for value in problem.ops[problem.boundary].outputs)


def _leanest(candidates: Iterable[Problem], compare: Search, finish: Search) -> Solution:
    """Returns the least sliced of those that peak lowest when `compare`d, as `finish` schedules it."""
    problems = [
        (index, _chunked(problem, floor(_chunked(problem, 0)) // _SMALL_BESIDE_THE_FLOOR))
        for index, candidate in enumerate(candidates)
        for problem in (candidate, *islice(offloading(candidate), 1))
    ]
    if len(problems) == 1:
        index, problem = problems[0]
        return Solution(index, problem, finish(problem))
    solutions = [Solution(index, problem, compare(problem)) for index, problem in problems]
    lowest = min(solution.peak for solution in solutions)
    best = next(solution for solution in solutions if solution.peak <= _SAME_PEAK * lowest)
    return best if finish is compare else replace(best, schedule=finish(best.problem))


def _cheapest_grain(
    index: int, candidate: Problem, budget: int, room: int, rough: bool, brief: bool
) -> Solution | None:
    best = None
    for problem in _finer_and_finer(candidate, budget // 8 if rough else budget // 2):
        schedule = fitting(problem, budget, room, rough=rough or brief)
        found = Solution(index, problem, schedule, budget) if schedule else None
        if best and not (found and found.price < best.price):
            break
        best = found
        if best and rough:
            break
    return best


def _finer_and_finer(candidate: Problem, grain: int) -> Iterator[Problem]:
    finest, last = _chunked(candidate, 0), None
    while last != finest:
        if (problem := _chunked(candidate, grain)) != last:
            yield (last := problem)
        grain //= 2


def _chunked(problem: Problem, grain: int) -> Problem:
    if not problem.whole_cost:
        return problem
    return replace(problem, ops=tuple(_chunked_op(op, grain) for op in problem.ops))


def _chunked_op(op: Op, scratch: int) -> Op:
    """Returns a loop in the fewest slices that fit in `scratch`, or come as close as any do."""
    if not op.configs:
        return op
    enough = max(scratch, _SAME_PEAK * min(config.scratch for config in op.configs))
    return op.with_config(next(config for config in op.configs if config.scratch <= enough))


def _coarsened(solution: Solution, budget: int) -> Solution:
    """Lets loops, and then transfers, take up the room that the schedule leaves."""
    problem, solution = solution.problem, replace(solution, limit=budget)
    if not problem.whole_cost:
        return solution
    spare = [budget] * len(problem.ops)
    memory = simulate(problem, solution.schedule).memory
    for index, held in zip(solution.schedule, memory, strict=True):
        spare[index] = min(spare[index], budget - held)
    pairs = zip(problem.ops, spare, strict=True)
    ops = (_chunked_op(op, op.scratch + more) if more > 0 else op for op, more in pairs)
    return replace(solution, problem=replace(problem, ops=tuple(ops)))
