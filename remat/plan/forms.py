"""Chooses among the forms of a step: as it is, or with more and more of it sliced, and how finely."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from remat.plan.problem import Op, Problem, Schedule
from remat.plan.search import fastest, fitting, floor, smallest
from remat.plan.simulate import simulate
from remat.plan.timeline import penalty, prices

_SAME_PEAK = 1.02
_SMALL_BESIDE_THE_FLOOR = 24


@dataclass(frozen=True)
class Choice:
    form: int
    problem: Problem  # with each loop cut
    schedule: Schedule

    @cached_property
    def peak(self) -> int:
        return simulate(self.problem, self.schedule).peak

    @cached_property
    def price(self) -> float:
        problem, price = self.problem, prices(self.problem)
        repeats = sum(price[op] * (runs - 1) for op, runs in Counter(self.schedule).items())
        return repeats + problem.surcharge + problem.overrules * penalty(problem)


def plain(whole: Problem) -> Choice:
    """Every op runs once, whatever the bans."""
    return Choice(0, whole, tuple(range(len(whole.ops))))


def unbudgeted(forms: Iterable[Problem]) -> Choice:
    whole = next(iter(forms))
    return Choice(0, whole, fastest(whole))


def under(forms: Iterable[Problem], budget: int, room: int) -> Choice:
    """The fastest choice that fits, or else the `least`."""
    if found := cheapest(forms, budget, room):
        return found
    last_resort = _leanest(forms, lambda problem: smallest(problem, rough=True))
    choice = replace(last_resort, schedule=fastest(last_resort.problem, budget, room))
    return _coarsened(choice, max(budget, choice.peak))


def cheapest(
    forms: Iterable[Problem], budget: int, room: int, *, rough: bool = False
) -> Choice | None:
    """Forms are tried briefly, for as long as each improves on the one before."""
    best, free = None, unbudgeted(forms).price
    for index, form in enumerate(forms):
        found = _cheapest_grain(index, form, budget, room, rough=rough)
        if best and not (found and found.price < best.price):
            break
        best = found
        if best and best.price <= free + form.least_surcharge:
            break
    if best is None or best.form == 0:
        return best
    if not rough and (polished := fitting(best.problem, budget, room)):
        best = min(replace(best, schedule=polished), best, key=lambda choice: choice.price)
    return _coarsened(best, budget)


def least(forms: Iterable[Problem], search: Callable[[Problem], Schedule] | None = None) -> Choice:
    """By a given `search`, or else by a brief one for each form and a full one for the best."""
    choice = _leanest(forms, search or (lambda problem: smallest(problem, rough=True)))
    if search is None or not choice.schedule:
        choice = replace(choice, schedule=(search or smallest)(choice.problem))
    return _coarsened(choice, choice.peak)


def _leanest(forms: Iterable[Problem], search: Callable[[Problem], Schedule]) -> Choice:
    """The least sliced of those that peak lowest. A form with no rival gets no schedule."""
    problems = [_cut(form, floor(_cut(form, 0)) // _SMALL_BESIDE_THE_FLOOR) for form in forms]
    if len(problems) == 1:
        return Choice(0, problems[0], ())
    choices = [Choice(index, problem, search(problem)) for index, problem in enumerate(problems)]
    lowest = min(choice.peak for choice in choices)
    return next(choice for choice in choices if choice.peak <= _SAME_PEAK * lowest)


def _cheapest_grain(
    index: int, form: Problem, budget: int, room: int, *, rough: bool
) -> Choice | None:
    best = None
    for problem in _finer_and_finer(form, budget // 8 if rough else budget // 2):
        schedule = fitting(problem, budget, room, rough=rough or index > 0)
        found = Choice(index, problem, schedule) if schedule else None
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
    """Each loop takes up the room that the schedule leaves while it runs."""
    problem = choice.problem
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
