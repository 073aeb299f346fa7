"""The time that compiling takes with empty caches. Each figure comes from a process of its own."""

import logging
import multiprocessing
import os
import tempfile
from logging.handlers import BufferingHandler

from bench.harness import Step, load, progress, seconds
from remat import remat_backend
from remat.capture.annotate import Annotator
from remat.capture.remap import FqnRemap
from remat.compile.driver import GraphUnit, Source
from remat.compile.options import Options
from remat.plan.objective import Fastest, PeakLimit


def run(name, rounds):
    plain, peak = _isolated(_first_step, name, None)
    budgets = {"bytes": peak // 2, "share": 0.5}
    rows = {"plain_seconds": plain}
    for label in progress(budgets, f"{name}: compiling"):
        rows[label] = _isolated(_first_step, name, budgets[label])[0] / plain
        print(f"{name}, half the peak as {label}: {rows[label]:.2f} of plain's {plain:.0f} s")
    return rows


def second_plan(name, rounds):
    """A plan for 0.6 of the peak, against the one for 0.5 that was made first. No kernel is built."""
    rows = {}
    for compiler in progress(("aten", "inductor"), f"{name}: planning"):
        (first, first_code), (second, second_code) = _isolated(_two_plans, name, compiler)
        rows[compiler] = {
            "planning": (second - second_code) / (first - first_code),
            "with code generation": second / first,
        }
        shares = ", ".join(f"{label} {share:.2f}" for label, share in rows[compiler].items())
        print(f"{name}, {compiler}: {shares} of the first plan's {first:.1f} s")
    return rows


def _isolated(function, name, option):
    with (
        tempfile.TemporaryDirectory() as cache,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        return pool.apply(function, (name, option, cache))


def _first_step(name, budget, cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    step = Step(load(name), "inductor" if budget is None else remat_backend(budget=budget))
    return seconds(step), step.peak()


def _two_plans(name, compiler, cache):
    """For each plan: all of its seconds, and those spent in the compiler on its emitted graphs."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    times, log = [], BufferingHandler(10**6)
    logging.getLogger("remat").addHandler(log)
    logging.getLogger("remat").setLevel(logging.DEBUG)

    def backend(gm, inputs):
        sites = Annotator(gm, inputs, None, None, draws_as_eager=compiler == "aten").sites(
            FqnRemap()
        )
        unit = GraphUnit(Source(gm, inputs, Options(compiler, builds=False)), sites, {}, {})
        for share in (0.5, 0.6):
            log.flush()
            total = seconds(
                lambda s=share: unit.compile(PeakLimit(int(s * unit.estimate(Fastest()).peak)))
            )
            stages = (record.args for record in log.buffer)
            times.append((total, sum(t for stage, t in stages if str(stage).startswith("compile"))))
        return gm

    Step(load(name), backend)()
    return times[:2]
