"""remat without the compiler, beside PyTorch's checkpoint."""

import functools

import torch.utils.checkpoint as stock

import remat
from bench.harness import MIB, Step, load, median_seconds, per_block
from remat.strategies.blocks import find_blocks


def run(name, rounds):
    workload = load(name)
    kinds = {"every block": False, "selective": True}
    steps = {
        (kind, library): Step(workload, checkpoint=per_block(library, selective))
        for kind, selective in kinds.items()
        for library in (stock, remat)
    }
    peaks = {key: step.peak() for key, step in steps.items()}
    times = median_seconds(steps, rounds)
    rows = {}
    for kind in kinds:
        time, peak = (figures[kind, remat] / figures[kind, stock] for figures in (times, peaks))
        rows[kind] = {"time": time, "peak": peak}
        print(f"{name}, {kind}: {time:.3f} of PyTorch's time, {peak:.3f} of its peak")
    return rows


def budgets(name, rounds):
    """`auto_checkpoint` at the peak of checkpointing every block, and halfway from there to plain."""
    workload = load(name)
    steps = {"plain": Step(workload), "every block": Step(workload, checkpoint=per_block())}
    steps["every second block"] = Step(workload)
    for block in find_blocks(steps["every second block"].model)[::2]:
        block.forward = functools.partial(per_block(), block.forward)
    peaks = {label: step.peak() for label, step in steps.items()}
    halfway = (peaks["plain"] + peaks["every block"]) // 2
    for label, budget in {
        "remat at every block": peaks["every block"],
        "remat halfway": halfway,
    }.items():
        steps[label] = Step(workload)
        remat.auto_checkpoint(steps[label].model, budget)
        peaks[label] = steps[label].peak()
    times = median_seconds(steps, rounds)
    rows = {label: {"peak": peaks[label], "time": times[label] / times["plain"]} for label in steps}
    for label, row in rows.items():
        print(f"{name}, {label}: {row['peak'] / MIB:.1f} MiB, {row['time']:.3f} of plain's time")
    return rows
