"""A schedule that is cheap to edit.

Stage `s` runs any earlier ops again, in their order, and then op `s` for the first time. This is the
encoding of Checkmate (Jain et al., 2020). An occurrence of op `i` in stage `s` has the time
`s * len(ops) + i`, so adding or removing one moves no other. Any but the first is called a repeat.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Iterable

from remat.plan.problem import Ban, Problem, Schedule
from remat.plan.profile import Profile


def penalty(problem: Problem) -> float:
    """Returns the price of overruling one preference, which outweighs any amount of time."""
    return 10 * problem.cost + 1


def prices(problem: Problem) -> list[float]:
    """Returns the price of recomputing or reloading each op, with the penalty if that is soft-banned."""
    return [
        (op.cost if op.reload is None else op.reload)
        + penalty(problem) * (op.recompute_ban is Ban.SOFT)
        for op in problem.ops
    ]


class Timeline:
    """A schedule that keeps its peak and cost up to date as repeats are added, removed and undone."""

    def __init__(self, problem: Problem) -> None:
        ops = problem.ops
        self.problem = problem
        self.width = width = len(ops)
        self.boundary = problem.boundary * (width + 1)
        self.producer = [problem.producers[value] for value in range(len(problem.values))]
        self.replay_reads = [tuple(dict.fromkeys(op.reads(again=True))) for op in ops]
        self.price = prices(problem)

        self.runs = [[index * (width + 1)] for index in range(width)]  # sorted times, per op
        self.reads: list[list[int]] = [[] for _ in problem.values]  # sorted times, per value
        self.repeats: set[int] = set()
        self.added_cost = 0.0
        self.forced_cost = 0.0  # the part of that which bans demand, whatever the budget
        self.steps = 0  # work done so far, by which the search is bounded

        self._scratch = [op.scratch for op in ops]
        self._in_place = [op.in_place for op in ops]
        self._stages = [list(times) for times in self.runs]
        self._lifetimes: list[set[tuple[int, int]]] = [set() for _ in problem.values]
        self._allocated: defaultdict[int, int] = defaultdict(int)
        self._freed: defaultdict[int, int] = defaultdict(int)
        self._stale = set(range(width))
        self._profile = Profile(width)
        self._journal: list[tuple[Collection[int], Collection[int]]] = []
        for (time,), op in zip(self.runs, ops, strict=True):
            for value in dict.fromkeys(op.inputs):
                self.reads[value].append(time)
        self._account(range(len(problem.values)))

    def schedule(self) -> Schedule:
        return tuple(time % self.width for stage in self._stages for time in stage)

    def leave_room(self, room: int) -> None:
        """Lets the caller take `room` more bytes between the two passes."""
        boundary = self.problem.boundary
        self._scratch[boundary] = self.problem.ops[boundary].scratch + room
        self._stale.add(boundary)

    def stage(self, stage: int) -> list[int]:
        return self._stages[stage]

    def is_repeat(self, time: int) -> bool:
        return time % (self.width + 1) != 0

    def inputs_at(self, time: int) -> tuple[int, ...]:
        index = time % self.width
        return self.replay_reads[index] if self.is_repeat(time) else self.problem.ops[index].inputs

    def lifetime(self, value: int, time: int) -> tuple[int, int]:
        """Returns when the occurrence of `value` that is current at `time` is made and last read."""
        runs, reads = self.runs[self.producer[value]], self.reads[value]
        following = bisect_right(runs, time)
        born = runs[following - 1]
        end = bisect_left(reads, runs[following]) if following < len(runs) else len(reads)
        return born, reads[end - 1] if end and reads[end - 1] > born else born

    def is_with_caller(self, value: int, born: int) -> bool:
        return self.problem.values[value].returned and not self.is_repeat(born)

    def is_saved(self, value: int) -> bool:
        made_in_forward = self.producer[value] < self.problem.boundary
        return made_in_forward and self.lifetime(value, self.boundary)[1] > self.boundary

    def next_read(self, value: int, time: int) -> int:
        reads = self.reads[value]
        return reads[bisect_left(reads, time)]

    @property
    def peak(self) -> int:
        return self._fresh_profile().peak

    def last_overrun(self, budget: int) -> tuple[int, int] | None:
        """Returns the last time at which more than `budget` is held, and by how much."""
        found = self._fresh_profile().last_above(budget, self.width)
        if found is None:
            return None
        stage, held = found
        overrun = None
        for time in self._stages[stage]:
            excess = held + self._rise(time) - budget
            if excess > 0:
                overrun = time, excess
            held += self._allocated[time] - self._freed[time]
        return overrun

    def edit(self, add: Collection[int] = (), remove: Collection[int] = ()) -> None:
        """Adds and removes repeats, and then removes those that are no longer read."""
        while add or remove:
            self._journal.append((add, remove))
            self._apply(add, remove)
            suspects = {self._run_before(time % self.width, time) for time in add}
            suspects.update(
                self._run_before(self.producer[value], time)
                for time in remove
                for value in self.replay_reads[time % self.width]
            )
            add, remove = (), [time for time in suspects if self._is_unread_repeat(time)]

    def mark(self) -> int:
        return len(self._journal)

    def undo(self, mark: int) -> None:
        while len(self._journal) > mark:
            add, remove = self._journal.pop()
            self._apply(remove, add)

    def _run_before(self, op: int, time: int) -> int:
        runs = self.runs[op]
        return runs[bisect_left(runs, time) - 1]

    def _is_unread_repeat(self, time: int) -> bool:
        outputs = self.problem.ops[time % self.width].outputs
        return self.is_repeat(time) and all(self.lifetime(v, time)[1] == time for v in outputs)

    def _apply(self, add: Collection[int], remove: Collection[int]) -> None:
        ops, width = self.problem.ops, self.width
        self.steps += len(add) + len(remove)
        touched: set[int] = set()
        for time in (*add, *remove):
            touched.update(self.replay_reads[time % width], ops[time % width].outputs)
        for times, sign, change in ((remove, -1, list.remove), (add, 1, insort)):
            for time in times:
                stage, op = divmod(time, width)
                change(self.runs[op], time)
                change(self._stages[stage], time)
                for value in self.replay_reads[op]:
                    change(self.reads[value], time)
                self.added_cost += sign * ops[op].replay_cost
                self._stale.add(stage)
        self.repeats.difference_update(remove)
        self.repeats.update(add)
        self._account(touched)

    def _account(self, values: Iterable[int]) -> None:
        """Brings what is allocated and freed at each time up to date with these values' lifetimes."""
        lifetime, width = self.lifetime, self.width
        for value in values:
            old, size = self._lifetimes[value], self.problem.sizes[value]
            new = {lifetime(value, born) for born in self.runs[self.producer[value]]}
            self._lifetimes[value] = new
            for born, last_read in old ^ new:
                change = size if (born, last_read) in new else -size
                self._allocated[born] += change
                self._stale.add(born // width)
                if not self.is_with_caller(value, born):
                    self._freed[last_read] += change
                    self._stale.add(last_read // width)

    def _rise(self, time: int) -> int:
        op = time % self.width
        reused = self._in_place[op] and min(self._in_place[op], self._freed[time])
        return self._allocated[time] + self._scratch[op] - reused

    def _fresh_profile(self) -> Profile:
        summaries, allocated, freed = {}, self._allocated, self._freed
        for stage in self._stale:
            held = rise = 0
            for time in self._stages[stage]:
                if (top := held + self._rise(time)) > rise:
                    rise = top
                held += allocated[time] - freed[time]
            summaries[stage] = held, rise
        self._profile.update(summaries)
        self._stale.clear()
        return self._profile
