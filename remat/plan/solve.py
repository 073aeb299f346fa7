"""Chooses a step's form (whole, or more and more of it sliced), its slices, and what it offloads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import TypeAlias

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
    candidate: int
    problem: Problem  # with each loop cut, and the ops that are offloaded switched to that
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
        """The added cost, and a penalty for each preference that it overrules."""
        problem, runs = self.problem, Counter(self.schedule)
        overruled = sum(
            runs[i] - 1 for i, op in enumerate(problem.ops) if op.recompute_ban is Ban.SOFT
        )
        return self.added_cost + (overruled + problem.overrules) * penalty(problem)


def plain(whole: Problem) -> Solution:
    """Every op runs once, whatever the bans."""
    values = tuple(replace(value, save_ban=Ban.NONE) for value in whole.values)
    return Solution(0, replace(whole, values=values), tuple(range(len(whole.ops))))


def unbudgeted(candidates: Iterable[Problem]) -> Solution:
    whole = next(iter(candidates))
    return Solution(0, whole, fastest(whole), limit=None)


def under(candidates: Iterable[Problem], budget: int, room: int) -> Solution:
    """The fastest choice that fits, or else the `least`."""
    if found := cheapest(candidates, budget, room):
        return found

    def last_resort(problem: Problem) -> Schedule:
        has_failed = problem is next(iter(candidates))  # the others were tried only briefly
        return (nearest if has_failed else fastest)(problem, budget, room)

    solution = _leanest(candidates, _brief_smallest, last_resort)
    return _coarsened(solution, max(budget, solution.peak))


def cheapest(
    candidates: Iterable[Problem], budget: int, room: int, *, rough: bool = False
) -> Solution | None:
    """Forms are tried briefly, for as long as each improves on the one before."""
    whole = next(iter(candidates))
    best, free = None, unbudgeted(candidates).price
    for index, candidate in enumerate(candidates):
        found = _cheapest_grain(index, candidate, budget, room, rough, brief=index > 0)
        if not (found and found.price <= free):
            others = (
                _cheapest_grain(index, p, budget, room, rough, brief=True)
                for p in offloading(candidate)
            )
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


def least(candidates: Iterable[Problem], search: Search | None = None) -> Solution:
    """By a given `search`, or else by a brief one for each form and a full one for the best."""
    solution = _leanest(candidates, search or _brief_smallest, search or smallest)
    return _coarsened(solution, solution.peak)


def curve(candidates: Iterable[Problem], known: Solution) -> list[Solution]:
    """Plans from the least peak to the fastest, by brief searches, of which none beats another."""
    low, high = least(candidates, _brief_smallest), unbudgeted(candidates)
    budgets = (low.peak * (high.peak / low.peak) ** (i / _POINTS) for i in range(1, _POINTS))
    between = (cheapest(candidates, int(budget), 0, rough=True) for budget in budgets)
    frontier: list[Solution] = []
    for solution in sorted(
        filter(None, (low, high, known, *between)), key=lambda c: (c.peak, c.price)
    ):
        if not frontier or solution.price < frontier[-1].price:
            frontier.append(solution)
    return frontier


def _brief_smallest(problem: Problem) -> Schedule:
    return smallest(problem, rough=True)


def _leanest(candidates: Iterable[Problem], compare: Search, finish: Search) -> Solution:
    """The least sliced of those that peak lowest when `compare`d, as `finish` schedules it."""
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
    """In the fewest slices that take no more than `scratch`, or nearly as little as any do."""
    if not op.configs:
        return op
    enough = max(scratch, _SAME_PEAK * min(config.scratch for config in op.configs))
    return op.with_config(next(config for config in op.configs if config.scratch <= enough))


def _coarsened(solution: Solution, budget: int) -> Solution:
    """Loops, and then transfers, take up the room that the schedule leaves."""
    problem, solution = solution.problem, replace(solution, limit=budget)
    if not problem.whole_cost:
        return solution
    spare = [budget] * len(problem.ops)
    for index, held in zip(
        solution.schedule, simulate(problem, solution.schedule).memory, strict=True
    ):
        spare[index] = min(spare[index], budget - held)
    ops = (
        _chunked_op(op, op.scratch + more) if more > 0 else op
        for op, more in zip(problem.ops, spare, strict=True)
    )
    return replace(solution, problem=replace(problem, ops=tuple(ops)))
