"""The planner alone: how close it comes to the optimum, and how it scales."""

import contextlib
import statistics
import tracemalloc
from unittest import mock

import remat
from bench.harness import MIB, Step, progress, seconds
from bench.workloads import neox
from remat import remat_backend
from remat.budget import Share
from remat.compile import driver
from remat.compile.partitioner import plan_unaudited
from remat.compile.planner import Planner
from remat.plan.search import fastest, fitting, smallest
from remat.plan.simulate import check
from tests.plan.problems import random_step

SOLVER_SECONDS = 20


def optimality():
    """Random steps of 20 to 100 ops, each at two budgets between its least and its plain peak."""
    from bench.referee import least_added_cost  # needs SciPy, which the other benchmarks do not

    gaps = {True: [], False: []}
    for length, seed in progress(((n, s) for n in (10, 20, 35, 50) for s in range(3)), "solving"):
        problem = random_step(seed, length)
        least, plain = (check(problem, plan(problem)).peak for plan in (smallest, fastest))
        for share in (0.6, 0.2):
            budget = int(least + share * (plain - least))
            found = check(problem, fastest(problem, budget)).added_cost
            verdict = least_added_cost(problem, budget, SOLVER_SECONDS)
            if verdict.bound > 0:
                gaps[verdict.is_exact].append(found / verdict.bound - 1)
    rows = {}
    for label, found in (
        ("the optimum", gaps[True]),
        ("a bound, the solver timing out", gaps[False]),
    ):
        if found:
            mean, worst = statistics.mean(found), max(found)
            rows[label] = {"cases": len(found), "mean": mean, "worst": worst}
            print(f"over {label}: {len(found)} cases, mean {mean:.1%}, worst {worst:.1%}")
    return rows


class _PlannedError(remat.RematError):
    """Ends a compile once its plan is made."""


def scaling():
    """Language models of about 2,000 and 20,000 nodes, planned for Inductor but not compiled."""
    rows = []

    def plan_only(joint, target):
        nodes = len(joint.graph.nodes)
        plan = plan_unaudited(Planner(joint, target), Share(0.3))
        tracemalloc.start()
        fitting(plan.problem, plan.budget, 0, rough=True)
        memory = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{nodes} nodes: {plan.seconds:.1f} s at 30%, {memory / MIB:.1f} MiB of search state")
        least = seconds(lambda: smallest(plan.problem))
        print(f"{nodes} nodes: {least:.1f} s of search at min")
        rows.append({"nodes": nodes, "seconds": plan.seconds, "min": least, "bytes": memory})
        raise _PlannedError

    for layers in progress((9, 92), "tracing"):
        with (
            mock.patch.object(driver, "Planner", plan_only),
            contextlib.suppress(_PlannedError),
        ):
            Step(neox(layers, width=48), remat_backend())()
    return rows
