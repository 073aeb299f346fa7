"""The one entry to the search: `solve(candidates, objective)`.

`search.py` schedules one problem. This module chooses that problem: which candidate, how many slices
each loop has, and which ops are offloaded.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

from remat.plan import objective as goals
from remat.plan.derivatives import beside_derivatives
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


class Candidates(NamedTuple):
    """The forms that a graph can take. Each can be iterated over often, and may be made on demand."""

    by_width: Iterable[Problem]  # whole, and then with more and more of its widest tensors sliced
    in_one_pass: Iterable[Problem] = ()  # micro-batches, whose forward takes their gradients too
    in_two_passes: Iterable[Problem] = ()  # micro-batches, whose backward runs their forward again
    by_class: Iterable[Problem] = ()  # as `by_width`, but with the loss head sliced across classes
    last_resort: Iterable[Problem] = ()  # as `in_one_pass`, but with no room to redo a wrong guess

    @property
    def whole(self) -> Problem:
        return next(iter(self.by_width))

    @property
    def for_least_peak(self) -> Iterable[Problem]:
        in_micro_batches = islice(chain(self.in_one_pass, self.in_two_passes), 1)
        return chain(self.by_width, self.by_class, in_micro_batches, self.last_resort)


@dataclass(frozen=True)
class Solution:
    """A schedule, and the problem that it is for."""

    problem: Problem  # with the slices of each loop chosen, and the ops that are offloaded
    schedule: Schedule
    limit: int | None = 0  # up to which tensors in flight may raise the peak
    shared: float = (
        0.0  # the time that recomputed ops save by running in their derivatives' kernels
    )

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
        recomputing = self.simulation.added_cost - self.shared
        return recomputing + self.problem.surcharge + self.transfers.seconds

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


def solve(candidates: Candidates, objective: Objective) -> Solution | None:
    """Returns the best solution found. Only an objective that says so may have none."""
    whole = candidates.whole
    match objective:
        case goals.RunOnce():
            return run_once(whole)
        case goals.Fastest():
            return _unbudgeted(whole)
        case goals.MinPeak():
            return _least(candidates.for_least_peak, _brief_smallest, smallest)
        case goals.MinSaved(unless_under, may_slice):
            if (quickest := _unbudgeted(whole)).peak <= unless_under:
                return quickest
            lean = chain(candidates.by_width, candidates.by_class, candidates.in_two_passes)
            return _least(lean if may_slice else [whole], _saving_nothing, _saving_nothing)
        case goals.PeakLimit(peak):
            found = _cheapest(candidates, peak, whole.loss_room)
            return _fused(found, peak) if found else _nearest(candidates, peak)
        case goals.PeakAndSavedLimit(peak, saved, rough):
            room = max(peak - saved - sum(_at_boundary(whole)), 0)
            found = _cheapest(candidates, peak, room, rough=rough)
            return found and _fused(found, peak)
        case goals.InMicroBatches(limit, is_last_resort):
            problems = [
                *candidates.in_one_pass,
                *(candidates.last_resort if is_last_resort else ()),
            ]
            if limit is None:
                return _least(problems, _brief_smallest, smallest) if problems else None
            return _in_micro_batches(problems, limit, 0, rough=False)


def run_once(whole: Problem) -> Solution:
    """Returns the solution in which every op runs once, whatever the bans."""
    values = tuple(replace(value, save_ban=Ban.NONE) for value in whole.values)
    return Solution(replace(whole, values=values), tuple(range(len(whole.ops))))


def _unbudgeted(whole: Problem) -> Solution:
    return Solution(whole, fastest(whole), limit=None)


def _fused(solution: Solution, budget: int) -> Solution:
    """Spends the room that is left on fusing. Transfers take that room, if there are any."""
    if any(op.reload is not None for op in solution.problem.ops):
        return solution
    schedule, shared = beside_derivatives(solution.problem, solution.schedule, budget)
    return replace(solution, schedule=schedule, shared=shared) if shared else solution


def _nearest(candidates: Candidates, budget: int) -> Solution:
    """Returns what comes closest to a budget, for when nothing fits it with room for the loss."""
    whole = candidates.whole

    def last_resort(problem: Problem) -> Schedule:
        # The whole has failed a full search, and the others were tried only briefly.
        return (nearest if problem is whole else fastest)(problem, budget, whole.loss_room)

    solution = _leanest(candidates.for_least_peak, _brief_smallest, last_resort)
    return _coarsened(solution, max(budget, solution.peak))


def _cheapest(
    candidates: Candidates, budget: int, room: int, *, rough: bool = False
) -> Solution | None:
    """Returns the fastest that fits. Micro-batches are tried only where they could be faster."""
    whole = candidates.whole
    free = _unbudgeted(whole).price
    best = _cheapest_by_width(candidates.by_width, whole, budget, room, rough, free)
    if not best or best.problem.surcharge > whole.least_surcharge:
        tiled = _cheapest_by_width(candidates.by_class, whole, budget, room, rough, free)
        best = min(filter(None, (best, tiled)), key=lambda each: each.price, default=None)
    for problems, least in (
        (candidates.in_one_pass, whole.least_surcharge),
        (candidates.in_two_passes, whole.forward_cost),
    ):
        if best and best.price <= free + least:
            break
        if found := _in_micro_batches(problems, budget, room, rough):
            return min(filter(None, (best, found)), key=lambda solution: solution.price)
    return best or _in_micro_batches(candidates.last_resort, budget, room, rough)


def _in_micro_batches(
    problems: Iterable[Problem], budget: int, room: int, rough: bool
) -> Solution | None:
    found = (_cheapest_grain(problem, budget, room, rough, brief=True) for problem in problems)
    return next((_coarsened(solution, budget) for solution in found if solution), None)


def _cheapest_by_width(
    candidates: Iterable[Problem], whole: Problem, budget: int, room: int, rough: bool, free: float
) -> Solution | None:
    """Tries candidates for as long as each improves on the last. None has a price below `free`."""
    best = None
    for candidate in candidates:
        found = _cheapest_grain(candidate, budget, room, rough, brief=candidate is not whole)
        if not (found and found.price <= free):
            others = (_cheapest_grain(p, budget, room, rough, True) for p in offloading(candidate))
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


def curve(candidates: Candidates) -> list[Solution]:
    """Returns solutions from the least peak to the fastest plan, by brief searches."""
    low = _least(candidates.for_least_peak, _brief_smallest, _brief_smallest)
    high = _unbudgeted(candidates.whole)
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
        _chunked(problem, floor(_chunked(problem, 0)) // _SMALL_BESIDE_THE_FLOOR)
        for candidate in candidates
        for problem in (candidate, *islice(offloading(candidate), 1))
    ]
    if len(problems) == 1:
        return Solution(problems[0], finish(problems[0]))
    solutions = [Solution(problem, compare(problem)) for problem in problems]
    lowest = min(solution.peak for solution in solutions)
    best = next(solution for solution in solutions if solution.peak <= _SAME_PEAK * lowest)
    return best if finish is compare else replace(best, schedule=finish(best.problem))


def _cheapest_grain(
    candidate: Problem, budget: int, room: int, rough: bool, brief: bool
) -> Solution | None:
    best = None
    for problem in _finer_and_finer(candidate, budget // 8 if rough else budget // 2):
        schedule = fitting(problem, budget, room, rough=rough or brief)
        found = Solution(problem, schedule, budget) if schedule else None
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
    # A planned body is dear to compile, so loops that have the same one stay alike.
    keys = [(op.config and op.config.schedule) or index for index, op in enumerate(problem.ops)]
    spare = dict.fromkeys(keys, budget)
    memory = simulate(problem, solution.schedule).memory
    for index, held in zip(solution.schedule, memory, strict=True):
        spare[keys[index]] = min(spare[keys[index]], budget - held)
    pairs = zip(problem.ops, map(spare.__getitem__, keys), strict=True)
    ops = (_chunked_op(op, op.scratch + more) if more > 0 else op for op, more in pairs)
    return replace(solution, problem=replace(problem, ops=tuple(ops)))
