"""Blocks compiled one by one: under one budget, beside checkpointing every block."""

from bench.harness import MIB, Step, load, median_seconds, per_block, progress
from remat import remat_backend


def run(name, rounds):
    workload = load(name)
    steps = {
        "plain": Step(workload, "inductor", by_block=True),
        "every block": Step(workload, "inductor", per_block(), by_block=True),
    }
    peaks = {label: steps[label].peak() for label in progress(steps, f"{name}: compiling")}
    budgets = {
        "remat at that peak": peaks["every block"],
        "remat midway": sum(peaks.values()) // 2,
    }
    for label in progress(budgets, f"{name}: compiling"):
        steps[label] = Step(workload, remat_backend(budget=budgets[label]), by_block=True)
        peaks[label] = steps[label].peak()
    times = median_seconds(steps, rounds)
    rows = {}
    for label, peak in peaks.items():
        rows[label] = {
            "peak": peak,
            "budget": budgets.get(label),
            "time": times[label] / times["plain"],
        }
        print(f"{name}, {label}: {peak / MIB:.1f} MiB, {rows[label]['time']:.2f} of plain's time")
    return rows
