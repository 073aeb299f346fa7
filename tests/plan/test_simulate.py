from dataclasses import replace

import pytest
import sympy

from remat.plan.problem import Ban, Op, Problem, Value
from remat.plan.simulate import InvalidScheduleError, check, simulate

PROBLEM = Problem(
    ops=(
        Op("a", (), (0,), cost=3),
        Op("b", (0,), (1,), scratch=5),
        Op("boundary", (), (2,)),
        Op("gradient", (0, 2), (3,)),
    ),
    values=(Value("a", 100), Value("b", 10, returned=True), Value("tangent", 1), Value("g", 20)),
    boundary=2,
)


def test_a_value_is_held_until_its_last_read_and_a_returned_one_to_the_end():
    simulation = simulate(PROBLEM, (0, 1, 2, 3))
    assert simulation.memory == [100, 115, 111, 131]
    assert (simulation.saved, simulation.added_cost) == ({0}, 0)


def test_a_read_goes_to_the_latest_occurrence():
    simulation = simulate(PROBLEM, (0, 1, 2, 0, 3))
    assert simulation.memory == [100, 115, 11, 111, 131]
    assert (simulation.saved, simulation.added_cost) == (set(), 3)


def test_a_replay_input_is_held_only_if_the_op_runs_again():
    ops = (Op("state", (), (0,)), Op("draw", (), (1,), replay_inputs=(0,)), Op("boundary"))
    problem = Problem(ops, (Value("state", 7), Value("mask", 100)), boundary=2)
    assert simulate(problem, (0, 1, 2)).memory == [7, 100, 0]
    assert simulate(problem, (0, 1, 2, 1)).memory == [7, 107, 7, 107]


def test_symbolic_sizes_take_their_bounds():
    rows = sympy.Symbol("rows")
    problem = replace(PROBLEM, values=(Value("a", 4 * rows), *PROBLEM.values[1:]))
    assert [simulate(problem.bind({rows: n}), (0, 1, 2, 3)).peak for n in (25, 50)] == [131, 231]


@pytest.mark.parametrize("schedule", [(0, 1, 2), (1, 0, 2, 3), (0, 1, 2, 2, 3)])
def test_the_checker_rejects_a_schedule_that_is_not_the_step(schedule):
    with pytest.raises(InvalidScheduleError):
        check(PROBLEM, schedule)


def test_the_checker_holds_hard_bans():
    once = replace(PROBLEM, ops=(replace(PROBLEM.ops[0], recompute_ban=Ban.HARD), *PROBLEM.ops[1:]))
    with pytest.raises(InvalidScheduleError, match="a may run only once"):
        check(once, (0, 1, 2, 0, 3))
    unsaved = replace(PROBLEM, values=(Value("a", 100, save_ban=Ban.HARD), *PROBLEM.values[1:]))
    with pytest.raises(InvalidScheduleError, match="a may not be saved"):
        check(unsaved, (0, 1, 2, 3))
