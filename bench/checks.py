"""The time that a step under a budget spends on choosing its plans and on being checked."""

import contextlib
import statistics
import time
from unittest import mock

from bench.harness import Step, load, seconds
from remat import remat_backend
from remat._torch import calls
from remat.compile.driver import CompiledPlan
from remat.runtime.active_step import ActiveStep
from remat.runtime.controller import StepController

# Each way into the runtime adds its time. The compiled code, which runs inside one, takes its own away.
SIGNS = {
    (calls.Watcher, "__call__"): 1,
    (calls._Call, "__exit__"): 1,
    (StepController, "call"): 1,
    (CompiledPlan, "run"): -1,
    (ActiveStep, "_before_backward"): 1,
    (ActiveStep, "_end_backward"): 1,
}


def run(name, rounds):
    """Times the runtime from within, since its share is below the noise between two steps."""
    workload, rows = load(name), {}
    for label, by_block in (("one graph", False), ("by block", True)):
        step = Step(workload, remat_backend(budget=0.7), by_block=by_block)
        for _ in range(5):
            step()
        samples = [_seconds_in_runtime_and_in_all(step) for _ in range(rounds)]
        runtime, total = map(statistics.median, zip(*samples, strict=True))
        rows[label] = {"runtime": runtime, "step": total}
        print(
            f"{name}, {label}: {1e3 * runtime:.2f} of {1e3 * total:.0f} ms, {runtime / total:.2%}"
        )
    return rows


def _seconds_in_runtime_and_in_all(step):
    spent = []

    def timed(function, sign):
        def call(*args):
            start = time.perf_counter()
            result = function(*args)
            spent.append(sign * (time.perf_counter() - start))
            return result

        return call

    with contextlib.ExitStack() as patches:
        for (owner, name), sign in SIGNS.items():
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), sign)))
        total = seconds(step)
    return sum(spent), total
