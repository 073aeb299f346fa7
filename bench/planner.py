"""The planner alone: how close it comes to the optimum, and how it scales."""

import contextlib
import statistics
import time

import remat
from bench.harness import progress
from bench.workloads import neox, rnn
from remat.plan.search import fastest, smallest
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


def scaling():
    """Graphs of about 20,000 nodes, planned for Inductor but not compiled. Tracing is not counted."""
    blocks, unrolled, rows = neox(92, width=48), rnn(1100), {}
    cases = [("repeated", blocks, budget, False) for budget in (0.3, "min")]
    cases += [("unrepeated", unrolled, budget, False) for budget in (0.3, "min")]
    cases += [("unrepeated, slicing", unrolled, 0.3, True)]
    for label, workload, budget, slicing in progress(cases, "planning"):
        rows[f"{label}, {budget}"] = taken = _seconds_to_plan(workload, budget, slicing)
        print(f"{label}, {budget}: {taken:.1f} s")
    return rows


class _PlannedError(remat.RematError):
    """Ends `explain` once its plan is made."""


def _seconds_to_plan(workload, budget, slicing):
    started = {}

    def note(stage):
        started[stage] = time.perf_counter()
        if stage == "trying other budgets":
            raise _PlannedError

    with contextlib.suppress(_PlannedError):
        options = {"budget": budget, "slicing": slicing, "progress": note}
        remat.explain(workload.model, kwargs=workload.inputs, **options)
    return started["trying other budgets"] - started["planning"]
