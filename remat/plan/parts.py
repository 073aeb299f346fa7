"""Plans for a graph that is only part of a step, where what it saves counts as well as its peak."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from remat.plan.allot import Usage
from remat.plan.problem import Ban, Problem, Schedule
from remat.plan.search import fastest, fitting, smallest
from remat.plan.simulate import simulate
from remat.plan.timeline import prices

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


def lean(problem: Problem, target: Lean) -> Schedule:
    quickest = fastest(problem)
    if simulate(problem, quickest).peak <= target.unless_under:
        return quickest
    values = list(problem.values)
    for op in problem.ops[: problem.boundary]:
        for index in op.outputs if op.repeat_ban is not Ban.HARD else ():
            if not values[index].returned and problem.sizes[index]:
                values[index] = replace(values[index], save_ban=Ban.HARD)
    return smallest(replace(problem, values=tuple(values)), rough=True)


def within(problem: Problem, target: Within) -> Schedule | None:
    room = max(target.peak - target.saved - outputs_bytes(problem) - _tangent_bytes(problem), 0)
    return fitting(problem, target.peak, room, rough=target.rough)


def usage_of(problem: Problem, schedule: Schedule) -> Usage:
    simulation, outputs = simulate(problem, schedule), outputs_bytes(problem)
    memory, boundary, price = simulation.memory, simulation.boundary, prices(problem)
    return Usage(
        forward=max(memory[:boundary]),
        saved=memory[boundary] - outputs - _tangent_bytes(problem),
        backward=max(memory[boundary:]) - outputs,
        price=sum(price[op] * (runs - 1) for op, runs in Counter(schedule).items()),
    )


def ladder(problem: Problem, leanest: Usage) -> dict[Within | None, Usage]:
    """Plans from the fastest (None) down towards `leanest`: with a free peak, and with one to match."""
    top = usage_of(problem, fastest(problem))
    rungs: dict[Usage, Within | None] = {top: None}
    low, high = (max(u.forward, u.backward + outputs_bytes(problem)) for u in (leanest, top))
    for rung in range(_RUNGS):
        saved = leanest.saved + max(top.saved - leanest.saved, 0) * rung // _RUNGS
        for peak in (2 * high, low + max(high - low, 0) * (rung + 1) // (_RUNGS + 1)):
            target = Within(peak, saved, rough=True)
            if (schedule := within(problem, target)) is not None:
                rungs.setdefault(usage_of(problem, schedule), target)
    return {target: usage for usage, target in rungs.items()}


def outputs_bytes(problem: Problem) -> int:
    made = (value for op in problem.ops[: problem.boundary] for value in op.outputs)
    return sum(problem.sizes[value] for value in made if problem.values[value].returned)


def _tangent_bytes(problem: Problem) -> int:
    return sum(problem.sizes[value] for value in problem.ops[problem.boundary].outputs)
