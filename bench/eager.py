"""remat's eager checkpoint beside PyTorch's, on every block."""

import torch.utils.checkpoint as stock

import remat
from bench.harness import Step, load, median_seconds, per_block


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
