import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from remat.plan.min_cut import min_cut
from remat.plan.problem import Ban, Op, Problem, Value
from remat.plan.reorder import reorder
from remat.plan.search import MAX_EXTRA_FORWARDS, _in_segments, _start, fastest, fitting, smallest
from remat.plan.simulate import check
from remat.plan.timeline import Timeline
from tests.plan.problems import chain, least_added_cost, random_step


def names(problem, schedule):
    return " ".join(problem.ops[index].name for index in schedule)


def with_bans(problem, repeat=(), save=()):
    repeat, save = dict(repeat), dict(save)
    ops = [
        replace(op, recompute_ban=repeat.get(i, op.recompute_ban))
        for i, op in enumerate(problem.ops)
    ]
    values = [replace(v, save_ban=save.get(i, Ban.NONE)) for i, v in enumerate(problem.values)]
    return replace(problem, ops=tuple(ops), values=tuple(values))


def test_with_no_budget_each_op_runs_once():
    assert names(chain(4), fastest(chain(4))) == "f0 f1 f2 f3 boundary b2 b1 b0"


def test_a_tight_budget_recomputes_an_op_several_times():
    problem = chain(5)
    schedule = fastest(problem, 30)
    assert names(problem, schedule) == "f0 f1 f2 f3 f4 boundary b3 f0 f1 f2 b2 f0 f1 b1 f0 b0"


def test_the_least_peak_stops_at_three_extra_forward_passes():
    problem = chain(40)
    simulation = check(problem, smallest(problem))
    assert simulation.added_cost <= MAX_EXTRA_FORWARDS * problem.forward_cost
    assert simulation.peak <= 70


def test_a_budget_out_of_reach_gives_the_smallest_schedule():
    assert fastest(chain(6), 1) == smallest(chain(6))


def test_a_long_chain_is_recomputed_in_segments():
    length = 1500
    problem, by_hand = chain(length), 10 * 2 * (math.isqrt(length) + 2)
    assert check(problem, smallest(problem, rough=True)).peak <= by_hand
    found = check(problem, fitting(problem, 10 * length // 3, 0, rough=True))
    assert found.peak <= 10 * length // 3
    assert found.added_cost <= 0.7 * length


@pytest.mark.parametrize("seed", range(5))
def test_segments_keep_every_hard_ban(seed):
    rng, problem = random.Random(seed), random_step(seed, 200)
    repeat, save = (rng.sample(range(half, 199, 2), 10) for half in range(2))
    problem = with_bans(problem, [(i, Ban.HARD) for i in repeat], [(i, Ban.HARD) for i in save])
    plain, segmented = (check(problem, f(problem).schedule()) for f in (_start, _in_segments))
    assert segmented.peak < plain.peak / 2


def test_room_is_left_between_the_passes():
    problem = chain(12)
    simulation = check(problem, fastest(problem, 90, room=40))
    assert simulation.memory[simulation.boundary] <= 50 < simulation.peak <= 90


def test_a_soft_ban_on_repeats_is_lifted_only_when_nothing_else_fits():
    problem = with_bans(chain(8), repeat=dict.fromkeys((0, 1, 2), Ban.SOFT))
    assert all(Counter(fastest(problem, 70))[op] == 1 for op in (0, 1, 2))
    assert check(problem, fastest(problem, 40)).peak <= 40


def test_a_soft_ban_on_saving_is_lifted_only_when_nothing_else_fits():
    values = (Value("wide", 100), Value("sum", 1, save_ban=Ban.SOFT), Value("tangent", 100))
    ops = (
        Op("wide", (), (0,), 1),
        Op("sum", (0,), (1,), 1),
        Op("boundary", (), (2,)),
        Op("g", (1, 2)),
    )
    problem = with_bans(Problem(ops, values, 2), {2: Ban.HARD}, dict.fromkeys((0, 1), Ban.SOFT))
    assert names(problem, fastest(problem, 201)) == "wide sum boundary wide sum g"
    assert names(problem, fastest(problem, 200)) == "wide sum boundary g"


def test_the_same_problem_gives_the_same_schedule():
    problem = random_step(0, 40)
    budget = check(problem, fastest(problem)).peak // 2
    assert fastest(problem, budget) == fastest(random_step(0, 40), budget)


def test_plans_are_close_to_brute_force():
    gaps, missed = [], 0
    for seed in range(40):
        problem = random_step(seed, 8)
        plain = check(problem, fastest(problem)).peak
        for budget in {int(plain * share) for share in (0.9, 0.8, 0.7)}:
            best = least_added_cost(problem, budget)
            found = check(problem, fastest(problem, budget))
            if found.peak <= budget:
                assert found.added_cost >= best
                gaps.append(found.added_cost / best - 1)
            else:
                missed += best is not None and best <= MAX_EXTRA_FORWARDS * problem.forward_cost
    assert len(gaps) > 40
    assert missed <= 1
    assert sum(gaps) / len(gaps) <= 0.02


@pytest.mark.parametrize("seed", range(30))
def test_any_bans_and_any_budget_give_a_valid_schedule(seed):
    rng = random.Random(seed)
    ops = rng.sample(range(20), 12)
    bans = [rng.choice([Ban.SOFT, Ban.HARD]) for _ in ops]
    problem = with_bans(
        random_step(seed, 20), zip(ops[:4], bans, strict=False), zip(ops[4:], bans, strict=False)
    )
    plain, least = (check(problem, plan(problem)).peak for plan in (fastest, smallest))
    budget = rng.randint(least, plain)
    assert check(problem, fastest(problem, budget)).peak <= budget


@pytest.mark.parametrize("seed", range(10))
def test_the_timeline_agrees_with_the_simulator_under_edits(seed):
    rng, problem = random.Random(seed), random_step(seed, 12)
    timeline = Timeline(problem)
    for _ in range(40):
        stage = rng.randrange(1, len(problem.ops))
        time = stage * timeline.width + rng.randrange(min(stage, problem.boundary))
        timeline.edit(**{"remove" if time in timeline.repeats else "add": [time]})
        simulation = check(problem, timeline.schedule())
        assert (timeline.peak, timeline.added_cost) == (simulation.peak, simulation.added_cost)
    timeline.undo(0)
    assert timeline.schedule() == tuple(range(len(problem.ops)))


def test_a_weight_gradient_runs_before_the_input_gradient():
    values = (Value("x", 100), Value("dy", 25), Value("dx", 100), Value("dw", 1))
    ops = (
        Op("x", (), (0,)),
        Op("boundary", (), (1,)),
        Op("dx", (1,), (2,)),
        Op("dw", (0, 1), (3,)),
    )
    reordered, _ = reorder(Problem(ops, values, boundary=1))
    assert names(reordered, range(4)) == "x boundary dw dx"


def test_the_cut_saves_one_input_in_place_of_its_two_results():
    inputs = {"sin": ["x"], "cos": ["x"], "mask": ["y"]}
    weights = {"x": 4, "sin": 4, "cos": 4, "y": 4, "mask": 1}
    assert min_cut(inputs, weights, needed={"sin", "cos", "mask"}) == {"sin", "cos"}
