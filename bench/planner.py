"""The planner alone: how close it comes to the optimum, and how it scales."""

import contextlib
import logging
import statistics
import time
from logging.handlers import BufferingHandler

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
    """Graphs of about 20,000 nodes, planned for Inductor but not compiled.

    Planning is lowering and searching. The second figure adds emitting, and tracing any more pieces.
    """
    blocks, unrolled, rows = neox(92, width=48), rnn(1100), {}
    cases = [("repeated", blocks, budget, False) for budget in (0.3, "min")]
    cases += [("unrepeated", unrolled, budget, False) for budget in (0.3, "min")]
    cases += [("unrepeated, slicing", unrolled, 0.3, True)]
    for label, workload, budget, slicing in progress(cases, "planning"):
        planning, in_all = _seconds_to_plan(workload, budget, slicing)
        rows[f"{label}, {budget}"] = {"seconds": planning, "seconds_in_all": in_all}
        print(f"{label}, {budget}: {planning:.1f} s, and {in_all:.1f} s in all", flush=True)
    return rows


class _PlannedError(remat.RematError):
    """Ends `explain` once its plan is made."""


def _seconds_to_plan(workload, budget, slicing):
    started, log = {}, BufferingHandler(10**6)
    logging.getLogger("remat").addHandler(log)
    logging.getLogger("remat").setLevel(logging.DEBUG)

    def note(stage):
        started[stage] = time.perf_counter()
        if stage == "trying other budgets":
            raise _PlannedError

    with contextlib.suppress(_PlannedError):
        options = {"budget": budget, "slicing": slicing, "progress": note}
        remat.explain(workload.model, kwargs=workload.inputs, **options)
    logging.getLogger("remat").removeHandler(log)
    stages = (record.args for record in log.buffer)
    planning = sum(t for stage, t in stages if stage == "lower" or str(stage).startswith("solve"))
    return planning, started["trying other budgets"] - started["planning"]
