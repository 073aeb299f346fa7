"""The search against the integer program, and that against brute force."""

import pytest

from bench import referee
from remat.plan.search import fastest, smallest
from remat.plan.simulate import check
from tests.plan.problems import chain, least_added_cost, random_step


@pytest.mark.parametrize("budget", [20, 30, 40, 50])
def test_the_referee_agrees_with_brute_force(budget):
    verdict = referee.least_added_cost(chain(6), budget, seconds=60)
    assert (verdict and round(verdict.bound)) == least_added_cost(chain(6), budget)


@pytest.mark.parametrize("seed", range(6))
def test_a_plan_is_within_a_tenth_of_the_optimum(seed):
    problem = random_step(seed, 16)
    least, plain = (check(problem, plan(problem)).peak for plan in (smallest, fastest))
    budget = (2 * least + plain) // 3
    optimum = referee.least_added_cost(problem, budget, seconds=60).bound
    assert optimum - 1e-6 <= check(problem, fastest(problem, budget)).added_cost <= 1.1 * optimum
