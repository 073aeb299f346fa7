"""Plans for a graph that is only part of a step, where what it saves counts as well as its peak."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from remat.plan.allocate import Usage
from remat.plan.problem import Ban, Problem, Schedule
from remat.plan.search import smallest
from remat.plan.solve import Choice, cheapest, least, unbudgeted

_RUNGS = 6


@dataclass(frozen=True)
class Lean:
    """Save as little as possible, and then have the least peak."""

    unless_under: int = 0  # a graph whose fastest plan peaks no higher than this takes that


@dataclass(frozen=True)
class Within:
    """The fastest plan under a peak, as a simulation counts it, and a number of saved bytes."""

    peak: int
    saved: int
    rough: bool = False  # search briefly


def lean(forms: Iterable[Problem], target: Lean) -> Choice:
    quickest = unbudgeted(forms)
    return quickest if quickest.peak <= target.unless_under else least(forms, _saving_nothing)


def _saving_nothing(problem: Problem) -> Schedule:
    values = list(problem.values)
    for op in problem.ops[: problem.boundary]:
        for index in op.outputs if op.repeat_ban is not Ban.HARD else ():
            if not values[index].returned and problem.sizes[index]:
                values[index] = replace(values[index], save_ban=Ban.HARD)
    return smallest(replace(problem, values=tuple(values)), rough=True)


def within(forms: Iterable[Problem], target: Within) -> Choice | None:
    whole = next(iter(forms))
    room = max(target.peak - target.saved - outputs_bytes(whole) - _tangent_bytes(whole), 0)
    return cheapest(forms, target.peak, room, rough=target.rough)


def usage_of(choice: Choice) -> Usage:
    problem = choice.problem
    simulation, outputs = choice.simulation, outputs_bytes(problem)
    memory, boundary = simulation.memory, simulation.boundary
    return Usage(
        forward=max(memory[:boundary]),
        saved=memory[boundary] - outputs - _tangent_bytes(problem),
        backward=max(memory[boundary:]) - outputs,
        price=choice.price,
    )


def ladder(forms: Sequence[Problem], top: Usage, leanest: Usage) -> dict[Within | None, Usage]:
    """Plans from `top` (None) down towards `leanest`: with a free peak, and with one to match."""
    rungs: dict[Usage, Within | None] = {top: None}
    low, high = (max(u.forward, u.backward + outputs_bytes(forms[0])) for u in (leanest, top))
    for rung in range(_RUNGS):
        saved = leanest.saved + max(top.saved - leanest.saved, 0) * rung // _RUNGS
        for peak in (2 * high, low + max(high - low, 0) * (rung + 1) // (_RUNGS + 1)):
            target = Within(peak, saved, rough=True)
            if (choice := within(forms, target)) is not None:
                rungs.setdefault(usage_of(choice), target)
    return {target: usage for usage, target in rungs.items()}


def outputs_bytes(problem: Problem) -> int:
    made = (value for op in problem.ops[: problem.boundary] for value in op.outputs)
    return sum(problem.sizes[value] for value in made if problem.values[value].returned)


def _tangent_bytes(problem: Problem) -> int:
    return sum(problem.sizes[value] for value in problem.ops[problem.boundary].outputs)
