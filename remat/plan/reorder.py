"""Orders backward so that large values die early."""

from collections import defaultdict
from dataclasses import replace
from heapq import heappop, heappush

import networkx

from remat.plan.problem import Ban, Problem
from remat.plan.simulate import simulate

# An op whose outputs are this much smaller than its inputs is a sink, like a weight's gradient.
_SHRINKS = 4


def reorder(problem: Problem) -> tuple[Problem, list[int]]:
    """Returns the problem with its ops in a better order, and the old index of each op.

    Autograd makes a layer's input gradient before its weight gradient, so that both the saved input
    and its gradient are alive at once. Here an op that shrinks its inputs runs as soon as it can,
    unless that would have two regions recomputed at once.
    """
    given = list(range(len(problem.ops)))
    order = given[: problem.boundary] + _sinks_first(problem)
    reordered = replace(problem, ops=tuple(problem.ops[index] for index in order))
    if simulate(reordered, tuple(given)).peak > 1.02 * simulate(problem, tuple(given)).peak:
        return problem, given
    return reordered, order


def _sinks_first(problem: Problem) -> list[int]:
    ops, sizes = problem.ops, problem.sizes
    backward = range(problem.boundary, len(ops))
    waits_for = {i: {problem.producers[v] for v in ops[i].reads(again=True)} for i in backward}
    followers = defaultdict(list)
    for index, producers in waits_for.items():
        producers -= {producer for producer in producers if producer < problem.boundary}
        for producer in producers:
            followers[producer].append(index)

    def is_sink(index: int) -> bool:
        op = ops[index]
        made, read = (sum(sizes[v] for v in values) for values in (op.outputs, op.inputs))
        return op.recompute_ban is not Ban.HARD and _SHRINKS * made <= read

    earliest = _after_other_regions(problem)
    order: dict[int, None] = {}
    for due in backward:
        ready = [] if due in order else [due]
        while ready:
            index = heappop(ready)
            order[index] = None
            for follower in followers[index]:
                waits_for[follower].discard(index)
                if not waits_for[follower] and is_sink(follower) and earliest[follower] <= due:
                    heappush(ready, follower)
    return list(order)


def _after_other_regions(problem: Problem) -> dict[int, int]:
    """Returns, for each op of backward, the last op before it that reads only other regions.

    A region here is a connected set of values that may not be saved. All of it is recomputed for its
    first reader, so a reader that overtook another region's would keep both in memory.
    """
    links = networkx.utils.UnionFind()
    banned = {index for index, value in enumerate(problem.values) if value.save_ban}
    for op in problem.ops[: problem.boundary]:
        if made := banned.intersection(op.outputs):
            links.union(*made, *banned.intersection(op.inputs))
    earliest: dict[int, int] = {}
    readers: list[tuple[int, set[int]]] = []
    for index in range(problem.boundary, len(problem.ops)):
        own = {links[value] for value in banned.intersection(problem.ops[index].inputs)}
        others = (reader for reader, read in reversed(readers) if own.isdisjoint(read))
        earliest[index] = next(others, 0) if own else 0
        if own:
            readers.append((index, own))
    return earliest
