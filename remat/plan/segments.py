"""Cuts forward into segments that each run again whole, as in Chen et al. (2016).

On a long chain the sweep gets to such a plan only in quadratic time, as it lengthens each segment by
one op at a time. So a long problem's search can start here.
"""

import math
from dataclasses import replace
from itertools import accumulate, groupby
from statistics import median

from remat.plan.problem import Ban, Problem


def saving_only_at_cuts(problem: Problem) -> Problem:
    """Returns the problem with a soft ban on saving any value that stays within one segment."""
    ops, last_reader = problem.ops, _last_readers_in_forward(problem)
    cuts = set(_cuts(problem, last_reader))
    segment = list(accumulate(index in cuts for index in range(problem.boundary)))
    values = list(problem.values)
    for value, reader in last_reader.items():
        maker, old = problem.producers[value], values[value]
        is_free = not (ops[maker].recompute_ban or old.returned or old.save_ban)
        if is_free and problem.sizes[value] and segment[maker] == segment[reader]:
            values[value] = replace(old, save_ban=Ban.SOFT)
    return replace(problem, values=tuple(values))


def _last_readers_in_forward(problem: Problem) -> dict[int, int]:
    """Returns the last op of forward to make or read each of its values."""
    forward = enumerate(problem.ops[: problem.boundary])
    return {value: index for index, op in forward for value in op.inputs + op.outputs}


def _cuts(problem: Problem, last_reader: dict[int, int]) -> list[int]:
    """Returns narrow places, as many as make what crosses them weigh about as much as a segment."""
    read_in_backward = {value for op in problem.ops[problem.boundary :] for value in op.inputs}
    change, saves = [0] * (problem.boundary + 1), [0] * (problem.boundary + 1)
    for value, reader in last_reader.items():
        after, size = problem.producers[value] + 1, problem.sizes[value]
        change[after] += size
        change[reader + 1] -= size
        saves[after] += size * (value in read_in_backward)
    width, saved = list(accumulate(change)), list(accumulate(saves))
    per_segment = max(math.isqrt(int(median(width)) * saved[-1]), 1)
    # The cuts are sought in every other stretch of half a segment, which keeps them apart.
    halves = groupby(range(problem.boundary), lambda index: 2 * saved[index] // per_segment)
    return [min(places, key=width.__getitem__) for half, places in halves if half % 2]
