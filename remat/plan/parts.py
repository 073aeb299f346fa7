"""Plans for a graph that is only part of a step, where what it saves counts as well as its peak."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from remat.plan.allocate import Usage
from remat.plan.problem import Ban, Problem, Schedule
from remat.plan.search import smallest
from remat.plan.solve import Solution, cheapest, least, unbudgeted

_RUNGS = 6


@dataclass(frozen=True)
class MinSaved:
    """Save as little as possible, and then have the least peak."""

    unless_under: int = 0  # a graph whose fastest plan peaks no higher than this takes that


@dataclass(frozen=True)
class Within:
    """The fastest plan under a peak, as a simulation counts it, and a number of saved bytes."""

    peak: int
    saved: int
    rough: bool = False  # search briefly


def lean(candidates: Iterable[Problem], target: MinSaved) -> Solution:
    quickest = unbudgeted(candidates)
    return quickest if quickest.peak <= target.unless_under else least(candidates, _saving_nothing)


def _saving_nothing(problem: Problem) -> Schedule:
    values = list(problem.values)
    for op in problem.ops[: problem.boundary]:
        for index in op.outputs if op.recompute_ban is not Ban.HARD else ():
            if not values[index].returned and problem.sizes[index]:
                values[index] = replace(values[index], save_ban=Ban.HARD)
    return smallest(replace(problem, values=tuple(values)), rough=True)


def within(candidates: Iterable[Problem], target: Within) -> Solution | None:
    whole = next(iter(candidates))
    room = max(target.peak - target.saved - outputs_bytes(whole) - _tangent_bytes(whole), 0)
    return cheapest(candidates, target.peak, room, rough=target.rough)


def usage_of(solution: Solution) -> Usage:
    problem = solution.problem
    simulation, outputs = solution.simulation, outputs_bytes(problem)
    memory, boundary = simulation.memory, simulation.boundary
    return Usage(
        forward=max(memory[:boundary]),
        saved=memory[boundary] - outputs - _tangent_bytes(problem),
        backward=max(memory[boundary:]) - outputs,
        price=solution.price,
    )


def ladder(candidates: Sequence[Problem], top: Usage, leanest: Usage) -> dict[Within | None, Usage]:
    """Plans from `top` (None) down towards `leanest`: with a free peak, and with one to match."""
    rungs: dict[Usage, Within | None] = {top: None}
    low, high = (max(u.forward, u.backward + outputs_bytes(candidates[0])) for u in (leanest, top))
    for rung in range(_RUNGS):
        saved = leanest.saved + max(top.saved - leanest.saved, 0) * rung // _RUNGS
        for peak in (2 * high, low + max(high - low, 0) * (rung + 1) // (_RUNGS + 1)):
            target = Within(peak, saved, rough=True)
            if (solution := within(candidates, target)) is not None:
                rungs.setdefault(usage_of(solution), target)
    return {target: usage for usage, target in rungs.items()}


def outputs_bytes(problem: Problem) -> int:
    made = (value for op in problem.ops[: problem.boundary] for value in op.outputs)
    return sum(problem.sizes[value] for value in made if problem.values[value].returned)


def _tangent_bytes(problem: Problem) -> int:
    return sum(problem.sizes[value] for value in problem.ops[problem.boundary].outputs)
