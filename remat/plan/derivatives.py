"""Moves a recomputed activation next to its derivative, so that one kernel makes both.

Backward makes an activation again for a weight's gradient, and later differentiates it. Both read the
same input, and do much the same arithmetic. To share that, the weight's gradient has to wait until the
activation's own has been made, and so more is held at once.
"""

from remat.plan.problem import Ban, Problem, Schedule
from remat.plan.simulate import simulate

_REACH = 8  # ops, from an activation to its derivative
_SHARED = 0.6  # of the activation's time. What is left is to write its result.


def beside_derivatives(problem: Problem, schedule: Schedule, limit: int) -> tuple[Schedule, float]:
    """Returns the schedule with all such moves that fit within a peak, and the time that they save."""
    if not any(op.fuses for op in problem.ops) or len(schedule) == len(problem.ops):
        return schedule, 0.0
    boundary, moves, end = schedule.index(problem.boundary), [], 0
    for start, index in enumerate(schedule):
        is_recomputed = start > boundary and index < problem.boundary
        if start >= end and is_recomputed and problem.ops[index].fuses:
            moved = _moved(problem, schedule[start : start + _REACH])
            moves += [(slice(start, end := start + len(moved)), moved)] if moved else []
    # A move changes what is held only within its own stretch, so one simulation judges them all.
    memory = simulate(problem, _with(schedule, moves)).memory
    moves = [(stretch, moved) for stretch, moved in moves if max(memory[stretch]) <= limit]
    seconds = sum(problem.ops[schedule[stretch.start]].cost for stretch, _ in moves)
    return _with(schedule, moves), _SHARED * seconds


def _with(schedule: Schedule, moves: list[tuple[slice, list[int]]]) -> Schedule:
    order = list(schedule)
    for stretch, moved in moves:
        order[stretch] = moved
    return tuple(order)


def _moved(problem: Problem, stretch: Schedule) -> list[int] | None:
    """Reorders the ops from an activation up to its derivative: its readers go last."""
    activation = problem.ops[stretch[0]]
    size = sum(problem.sizes[value] for value in activation.outputs)
    read = {value for value in activation.inputs if 2 * problem.sizes[value] >= size}
    late = set(activation.outputs)
    before, fused, after = list[int](), [stretch[0]], list[int]()
    for index in stretch[1:]:
        op = problem.ops[index]
        waits = not late.isdisjoint(op.reads(again=True))
        is_derivative = op.fuses and not (waits or read.isdisjoint(op.inputs))
        is_fixed = op.recompute_ban is Ban.HARD or index in (*before, *fused, *after)
        is_fixed |= not set(activation.inputs).isdisjoint(op.outputs)
        if is_fixed or (fused[1:] and not is_derivative):
            break
        (fused if is_derivative else after if waits else before).append(index)
        late.update(op.outputs if waits else ())
    return [*before, *fused, *after] if fused[1:] and after else None
