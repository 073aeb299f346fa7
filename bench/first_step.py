"""The time that compiling takes with empty caches. Each figure comes from a process of its own."""

import logging
import multiprocessing
import os
import random
import statistics
import tempfile
from logging.handlers import BufferingHandler

import torch

from bench.harness import Step, load, progress, seconds
from bench.workloads import llama
from remat import measure, remat_backend
from remat._torch.snapshot import CompileSnapshot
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


def depth():
    """The first three steps of a narrow language model, at 0.6 of its peak, against its depth."""
    rows = {}
    for layers in progress((4, 32), "compiling"):
        plain, peak = _isolated(_three_steps, layers, None)
        own, _ = _isolated(_three_steps, layers, int(0.6 * peak))
        rows[layers] = {"plain_seconds": plain, "seconds": own}
        print(f"{layers} layers: {own:.0f} s, {own / plain:.2f} of plain's {plain:.0f} s")
    print(f"32 layers against 4: {rows[32]['seconds'] / rows[4]['seconds']:.2f}")
    return rows


def changing_shapes():
    """The time that two layers lose to compiling, over 200 padded batches of random lengths."""
    plain, _, peak = _isolated(_random_lengths, 2, None)
    rows = {"plain_seconds": plain}
    for label, budget in progress(
        {"ample": 4 * peak, "tight": int(0.7 * peak)}.items(), "training"
    ):
        rows[label], stalls, _ = _isolated(_random_lengths, 2, budget)
        print(f"{label}: {stalls} stalls, {rows[label] / plain:.2f} of plain's {plain:.0f} s")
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


def _three_steps(layers, budget, cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    step = Step(llama(layers), "inductor" if budget is None else remat_backend(budget=budget))
    return sum(seconds(step) for _ in range(3)), step.peak()


def _random_lengths(layers, budget, cache):
    """Returns the seconds of the steps that stall, their number, and the longest batch's peak."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    model, rng = llama(layers).model, random.Random(0)
    run = torch.compile(
        model, backend="inductor" if budget is None else remat_backend(budget=budget)
    )

    def step(length):
        ids = torch.randint(1024, (4, length))
        is_token = torch.arange(length) < torch.tensor([[length], [length - 3], [length // 2], [9]])
        labels = ids.masked_fill(~is_token, -100)
        run(input_ids=ids, attention_mask=is_token.long(), labels=labels).loss.backward()
        model.zero_grad()

    lengths = [rng.randint(16, 256) for _ in range(200)]
    times = [seconds(lambda length=length: step(length)) for length in lengths]
    stalls = [each for each in times if each > 10 * statistics.median(times)]
    return sum(stalls), len(stalls), measure(lambda: step(max(lengths))).peak_bytes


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
        unit = GraphUnit(
            Source(gm, inputs, Options(compiler, builds=False), CompileSnapshot(inputs)),
            sites,
            {},
            {},
        )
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
