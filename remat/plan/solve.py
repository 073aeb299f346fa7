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
from remat.plan.transfers import Traffic, offloading, overlap

Search: TypeAlias = Callable[[Problem], Schedule]

_POINTS = 10
_SAME_PEAK = 1.03
_SMALL_BESIDE_THE_FLOOR = 12


@dataclass(frozen=True)
class Choice:
    form: int
    problem: Problem  # with each loop cut, and the ops that are offloaded switched to that
    schedule: Schedule
    limit: int | None = 0  # up to which tensors in flight may raise the peak

    @cached_property
    def _overlapped(self) -> tuple[Simulation, Traffic]:
        return overlap(self.problem, self.schedule, check(self.problem, self.schedule), self.limit)

    @property
    def simulation(self) -> Simulation:
        return self._overlapped[0]

    @property
    def traffic(self) -> Traffic:
        return self._overlapped[1]

    @property
    def peak(self) -> int:
        return self.simulation.peak

    @property
    def added_cost(self) -> float:
        return self.simulation.added_cost + self.problem.surcharge + self.traffic.seconds

    @cached_property
    def price(self) -> float:
        """The added cost, and a penalty for each preference that it overrules."""
        problem, runs = self.problem, Counter(self.schedule)
        overruled = sum(
            runs[i] - 1 for i, op in enumerate(problem.ops) if op.repeat_ban is Ban.SOFT
        )
        return self.added_cost + (overruled + problem.overrules) * penalty(problem)


def plain(whole: Problem) -> Choice:
    """Every op runs once, whatever the bans."""
    values = tuple(replace(value, save_ban=Ban.NONE) for value in whole.values)
    return Choice(0, replace(whole, values=values), tuple(range(len(whole.ops))))


def unbudgeted(forms: Iterable[Problem]) -> Choice:
    whole = next(iter(forms))
    return Choice(0, whole, fastest(whole), limit=None)


def under(forms: Iterable[Problem], budget: int, room: int) -> Choice:
    """The fastest choice that fits, or else the `least`."""
    if found := cheapest(forms, budget, room):
        return found

    def last_resort(problem: Problem) -> Schedule:
        has_failed = problem is next(iter(forms))  # the others were tried only briefly
        return (nearest if has_failed else fastest)(problem, budget, room)

    choice = _leanest(forms, _brief_smallest, last_resort)
    return _coarsened(choice, max(budget, choice.peak))


def cheapest(
    forms: Iterable[Problem], budget: int, room: int, *, rough: bool = False
) -> Choice | None:
    """Forms are tried briefly, for as long as each improves on the one before."""
    whole = next(iter(forms))
    best, free = None, unbudgeted(forms).price
    for index, form in enumerate(forms):
        found = _cheapest_grain(index, form, budget, room, rough, brief=index > 0)
        if not (found and found.price <= free):
            others = (
                _cheapest_grain(index, p, budget, room, rough, brief=True) for p in offloading(form)
            )
            found = min(filter(None, (found, *others)), key=lambda each: each.price, default=None)
        if best and not (found and found.price < best.price):
            break
        best = found
        if best and best.price <= free + form.least_surcharge:
            break
    if best is None:
        return None
    if not (rough or best.problem is whole) and (polished := fitting(best.problem, budget, room)):
        best = min(replace(best, schedule=polished), best, key=lambda choice: choice.price)
    return _coarsened(best, budget)


def least(forms: Iterable[Problem], search: Search | None = None) -> Choice:
    """By a given `search`, or else by a brief one for each form and a full one for the best."""
    choice = _leanest(forms, search or _brief_smallest, search or smallest)
    return _coarsened(choice, choice.peak)


def curve(forms: Iterable[Problem], known: Choice) -> list[Choice]:
    """Plans from the least peak to the fastest, by brief searches, of which none beats another."""
    low, high = least(forms, _brief_smallest), unbudgeted(forms)
    budgets = (low.peak * (high.peak / low.peak) ** (i / _POINTS) for i in range(1, _POINTS))
    between = (cheapest(forms, int(budget), 0, rough=True) for budget in budgets)
    frontier: list[Choice] = []
    for choice in sorted(
        filter(None, (low, high, known, *between)), key=lambda c: (c.peak, c.price)
    ):
        if not frontier or choice.price < frontier[-1].price:
            frontier.append(choice)
    return frontier


def _brief_smallest(problem: Problem) -> Schedule:
    return smallest(problem, rough=True)


def _leanest(forms: Iterable[Problem], compare: Search, finish: Search) -> Choice:
    """The least sliced of those that peak lowest when `compare`d, as `finish` schedules it."""
    problems = [
        (index, _cut(problem, floor(_cut(problem, 0)) // _SMALL_BESIDE_THE_FLOOR))
        for index, form in enumerate(forms)
        for problem in (form, *islice(offloading(form), 1))
    ]
    if len(problems) == 1:
        index, problem = problems[0]
        return Choice(index, problem, finish(problem))
    choices = [Choice(index, problem, compare(problem)) for index, problem in problems]
    lowest = min(choice.peak for choice in choices)
    best = next(choice for choice in choices if choice.peak <= _SAME_PEAK * lowest)
    return best if finish is compare else replace(best, schedule=finish(best.problem))


def _cheapest_grain(
    index: int, form: Problem, budget: int, room: int, rough: bool, brief: bool
) -> Choice | None:
    best = None
    for problem in _finer_and_finer(form, budget // 8 if rough else budget // 2):
        schedule = fitting(problem, budget, room, rough=rough or brief)
        found = Choice(index, problem, schedule, budget) if schedule else None
        if best and not (found and found.price < best.price):
            break
        best = found
        if best and rough:
            break
    return best


def _finer_and_finer(form: Problem, grain: int) -> Iterator[Problem]:
    finest, last = _cut(form, 0), None
    while last != finest:
        if (problem := _cut(form, grain)) != last:
            yield (last := problem)
        grain //= 2


def _cut(problem: Problem, grain: int) -> Problem:
    if not problem.whole_cost:
        return problem
    return replace(problem, ops=tuple(_cut_op(op, grain) for op in problem.ops))


def _cut_op(op: Op, scratch: int) -> Op:
    """In the fewest slices that take no more than `scratch`, or nearly as little as any do."""
    if not op.cuts:
        return op
    enough = max(scratch, _SAME_PEAK * min(cut.scratch for cut in op.cuts))
    return op.with_cut(next(cut for cut in op.cuts if cut.scratch <= enough))


def _coarsened(choice: Choice, budget: int) -> Choice:
    """Loops, and then transfers, take up the room that the schedule leaves."""
    problem, choice = choice.problem, replace(choice, limit=budget)
    if not problem.whole_cost:
        return choice
    spare = [budget] * len(problem.ops)
    for index, held in zip(choice.schedule, simulate(problem, choice.schedule).memory, strict=True):
        spare[index] = min(spare[index], budget - held)
    ops = (
        _cut_op(op, op.scratch + more) if more > 0 else op
        for op, more in zip(problem.ops, spare, strict=True)
    )
    return replace(choice, problem=replace(problem, ops=tuple(ops)))
