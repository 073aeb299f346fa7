"""Small planning problems, and their exact answers."""

import heapq
import random

from remat.plan.problem import Ban, Op, Problem, Value


def training_step(forward, sizes, costs, keeps):
    """A step whose forward op `i` reads `forward[i]`, and whose gradient reads `keeps[i]`."""
    count = len(forward)
    values = [Value(f"x{i}", size) for i, size in enumerate(sizes)]
    values += [Value(f"g{i}", size) for i, size in enumerate(sizes)]
    ops = [Op(f"f{i}", tuple(forward[i]), (i,), costs[i]) for i in range(count)]
    ops.append(Op("boundary", (count - 1,), (2 * count - 1,), recompute_ban=Ban.HARD))
    for i in reversed(range(count - 1)):
        users = [j for j in range(count) if i in forward[j]]
        reads = {count + j for j in users} | {kept for j in users for kept in keeps[j]}
        ops.append(Op(f"b{i}", tuple(sorted(reads)), (count + i,), 2 * costs[i], 0, Ban.HARD))
    return Problem(tuple(ops), tuple(values), count)


def chain(length, size=10):
    forward = [[i - 1] if i else [] for i in range(length)]
    return training_step(forward, [size] * length, [1.0] * length, forward)


def random_step(seed, length):
    rng = random.Random(seed)
    forward = [[]]
    for i in range(1, length):
        skip = [rng.randrange(max(0, i - 5), i)] if rng.random() < 0.35 else []
        forward.append(sorted({i - 1, *skip}))
    keeps = [rng.choice([reads, reads, [i], []]) for i, reads in enumerate(forward)]
    sizes = [rng.choice([1, 2, 4, 4, 8, 16]) for _ in forward]
    costs = [float(rng.choice([1, 1, 2, 5, 20])) for _ in forward]
    return training_step(forward, sizes, costs, keeps)


def least_added_cost(problem, budget):
    """By Dijkstra over (ops run so far, values held), free to rerun or drop anything at any time.

    Dropping a value early gains nothing, so that waits until an op lacks room or none can read it.
    """
    ops, queue, seen = problem.ops, [(0.0, 0, 0)], set()
    reads = [sum(1 << value for value in set(op.inputs)) for op in ops]
    makes = [sum(1 << value for value in op.outputs) for op in ops]
    useful = [_may_be_read(ops, reads, makes, done) for done in range(len(ops) + 1)]
    while queue:
        cost, done, held = heapq.heappop(queue)
        done = -done
        if done == len(ops):
            return cost
        held &= useful[done]
        if (done, held) in seen:
            continue
        seen.add((done, held))
        live = [value for value in range(len(problem.values)) if held >> value & 1]
        room, lacks_room = budget - sum(problem.sizes[value] for value in live), False
        for index, op in enumerate(ops[: done + 1]):
            again, adds = index < done, makes[index] & useful[done] & ~held
            if reads[index] & ~held or (again and (op.recompute_ban is Ban.HARD or not adds)):
                continue
            if sum(problem.sizes[value] for value in op.outputs) + op.scratch <= room:
                state = cost + op.cost * again, -(done + (not again)), held | makes[index]
                heapq.heappush(queue, state)
            else:
                lacks_room = True
        for value in live if lacks_room else ():
            heapq.heappush(queue, (cost, -done, held & ~(1 << value)))
    return None


def _may_be_read(ops, reads, makes, done):
    """The values that the ops still to come read, and those that such values can be remade from."""
    values = 0
    for index in reversed(range(len(ops))):
        if index >= done or (makes[index] & values and ops[index].recompute_ban is not Ban.HARD):
            values |= reads[index]
    return values
