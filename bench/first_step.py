"""The first step with empty caches, against plain compile's. Each runs in a process of its own."""

import multiprocessing
import os
import tempfile

from bench.harness import Step, load, progress, seconds
from remat import remat_backend


def run(name, rounds):
    plain, peak = _isolated(name, None)
    budgets = {"bytes": peak // 2, "share": 0.5}
    rows = {"plain_seconds": plain}
    for label in progress(budgets, f"{name}: compiling"):
        rows[label] = _isolated(name, budgets[label])[0] / plain
        print(f"{name}, half the peak as {label}: {rows[label]:.2f} of plain's {plain:.0f} s")
    return rows


def _isolated(name, budget):
    with (
        tempfile.TemporaryDirectory() as cache,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        return pool.apply(_first_step, (name, budget, cache))


def _first_step(name, budget, cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    step = Step(load(name), "inductor" if budget is None else remat_backend(budget=budget))
    return seconds(step), step.peak()
