"""The exact optimum of a small planning problem, as an integer program solved by HiGHS.

The schedules are those of Checkmate (Jain et al., 2020), and of remat's planner: stage `t` reruns any
earlier ops in their order, and then runs op `t`. The search itself never uses this.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from remat.plan.problem import Ban


@dataclass(frozen=True)
class Verdict:
    bound: float  # no schedule adds less than this
    is_exact: bool  # and one adds just this


def least_added_cost(problem, budget, seconds):
    """None if no schedule fits."""
    assert not any(value.returned or value.save_ban for value in problem.values)
    assert not any(op.in_place or op.replay_inputs for op in problem.ops)
    program = _Program()
    for stage in range(len(problem.ops)):
        _add_stage(program, problem, stage, budget)
    costs = {
        ("run", stage, index): op.cost
        for stage in range(len(problem.ops))
        for index, op in enumerate(problem.ops[:stage])
    }
    result = program.minimize(costs, seconds)
    if result.status == 2:
        return None
    return Verdict(result.fun if result.success else result.mip_dual_bound or 0.0, result.success)


def _add_stage(program, problem, stage, budget):
    """("held", t, v) is carried into stage t. ("until", t, v, i) is still held as op i runs in it."""
    ops, sizes, producers = problem.ops, problem.sizes, problem.producers
    runnable = [i for i in range(stage) if ops[i].recompute_ban is not Ban.HARD] + [stage]
    made = [value for value, op in producers.items() if op <= stage]
    readers = {v: [i for i in runnable if v in ops[i].inputs] for v in made}
    program.at_most({("run", stage, stage): -1}, -1)
    for value in made:
        sources = {("held", stage, value): -1} if producers[value] < stage else {}
        if producers[value] in runnable:
            sources["run", stage, producers[value]] = -1
        later = ("held", stage + 1, value)
        for reader in reversed(readers[value]):
            until = ("until", stage, value, reader)
            program.at_most({later: 1, until: -1}, 0)
            program.at_most({("run", stage, reader): 1, until: -1}, 0)
            later = until
        program.at_most({later: 1, **sources}, 0)

    for index in runnable:
        memory = {
            ("run", stage, index): ops[index].scratch + sum(sizes[v] for v in ops[index].outputs)
        }
        for value in made:
            if producers[value] < index:
                reader = next((i for i in readers[value] if i >= index), None)
                key = (
                    ("held", stage + 1, value)
                    if reader is None
                    else ("until", stage, value, reader)
                )
                memory[key] = sizes[value]
            elif producers[value] < stage:
                memory["held", stage, value] = sizes[value]
        program.at_most(memory, budget)


class _Program:
    """Linear constraints over variables in [0, 1], which are named by tuples."""

    def __init__(self):
        self._columns = defaultdict(lambda: len(self._columns))
        self._entries, self._limits = [], []

    def at_most(self, terms, limit):
        row = len(self._limits)
        self._entries += [(weight, row, self._columns[name]) for name, weight in terms.items()]
        self._limits.append(limit)

    def minimize(self, costs, seconds):
        weights, rows, columns = zip(*self._entries, strict=True)
        return milp(
            numpy.array([costs.get(name, 0.0) for name in self._columns]),
            constraints=LinearConstraint(coo_array((weights, (rows, columns))), ub=self._limits),
            integrality=[name[0] != "until" for name in self._columns],
            bounds=Bounds(0, 1),
            options={"time_limit": seconds},
        )
