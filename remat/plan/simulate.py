"""Defines a schedule's peak and cost, before transfers are overlapped, and what makes one valid."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from remat.plan.problem import Ban, Problem, Schedule


@dataclass
class Lifetime:
    """The span of one occurrence of a value, as positions in the schedule."""

    value: int
    born: int
    last_read: int
    freed_after: int


@dataclass(frozen=True)
class Simulation:
    """The memory and the added time of one schedule."""

    lifetimes: list[Lifetime]
    memory: list[int]  # bytes held at each position in the schedule
    added_cost: float  # of every occurrence but the first of each op
    boundary: int  # the position at which forward has ended

    @property
    def peak(self) -> int:
        return max(self.memory)

    @property
    def peak_step(self) -> int:
        return self.memory.index(self.peak)

    @property
    def saved(self) -> set[int]:
        """The values that forward makes and backward reads."""
        return {life.value for life in self.lifetimes if life.born < self.boundary < life.last_read}

    def live_at(self, position: int) -> list[int]:
        return [each.value for each in self.lifetimes if each.born <= position <= each.freed_after]


class InvalidScheduleError(AssertionError):
    """Raised for a bug in the planner: no input should lead to one."""


def simulate(problem: Problem, schedule: Schedule) -> Simulation:
    """Simulates a schedule. An op holds its inputs, outputs and scratch; a value dies at last use."""
    lifetimes: list[Lifetime] = []
    latest: dict[int, Lifetime] = {}
    ran: set[int] = set()
    added_cost = 0.0
    for position, index in enumerate(schedule):
        op, again = problem.ops[index], index in ran
        ran.add(index)
        added_cost += op.replay_cost * again
        for value in op.reads(again=again):
            if value not in latest:
                name = problem.values[value].name
                raise InvalidScheduleError(f"{op.name} reads {name} before it is made")
            latest[value].last_read = position
            latest[value].freed_after = max(latest[value].freed_after, position)
        for value in op.outputs:
            with_caller = problem.values[value].returned and not again
            freed_after = len(schedule) - 1 if with_caller else position
            latest[value] = Lifetime(value, position, position, freed_after)
            lifetimes.append(latest[value])

    allocated, freed = [0] * len(schedule), [0] * len(schedule)
    for life in lifetimes:
        allocated[life.born] += problem.sizes[life.value]
        freed[life.freed_after] += problem.sizes[life.value]
    memory, held = [], 0
    for index, made, dying in zip(schedule, allocated, freed, strict=True):
        op = problem.ops[index]
        memory.append(held + made + op.scratch - min(op.in_place, dying))
        held += made - dying
    return Simulation(lifetimes, memory, added_cost, schedule.index(problem.boundary))


def finishing_times(problem: Problem, schedule: Schedule) -> list[float]:
    """Returns the time at which the op at each position ends."""
    costs, ran = [], set()
    for index in schedule:
        costs.append(problem.ops[index].replay_cost if index in ran else problem.ops[index].cost)
        ran.add(index)
    return list(accumulate(costs))


def check(problem: Problem, schedule: Schedule) -> Simulation:
    """Simulates a schedule, and raises unless it runs the whole graph and obeys every hard ban.

    Ops first run in the problem's order. Only those that could run again, having no effect, may swap.
    """
    runs = Counter(schedule)
    if sorted(runs) != list(range(len(problem.ops))):
        raise InvalidScheduleError("the schedule does not run each of the problem's ops")
    for position, (index, highest) in enumerate(zip(runs, accumulate(runs, max), strict=True)):
        is_pinned = problem.ops[index].recompute_ban is Ban.HARD or index == problem.boundary
        if is_pinned and not position == index == highest:
            raise InvalidScheduleError(f"an op has changed places with {problem.ops[index].name}")
    for index, op in enumerate(problem.ops):
        if runs[index] > 1 and (op.recompute_ban is Ban.HARD or index == problem.boundary):
            raise InvalidScheduleError(f"{op.name} may run only once")
    simulation = simulate(problem, schedule)
    for value in simulation.saved:
        if problem.values[value].save_ban is Ban.HARD:
            raise InvalidScheduleError(f"{problem.values[value].name} may not be saved")
    return simulation
