"""Recomputing alone, offloading alone, and the planner's mix, at the same peak."""

import tempfile

from bench.harness import DEVICE, MIB, Step, load, median_seconds, progress
from remat import BudgetError, CheckpointPolicy, remat_backend


def run(name, rounds):
    """Offloading everything sets one budget, and the other is halfway from that to the plain peak."""
    workload = load(name)
    with tempfile.TemporaryDirectory() as folder:
        tier = {"offload_dir": folder} if DEVICE.type == "cpu" else {"cpu_offload": True}
        everything = remat_backend(lambda *a, **k: CheckpointPolicy.MUST_CPU_OFFLOAD, **tier)
        steps = {
            "plain": Step(workload, remat_backend()),
            "offload only": Step(workload, everything),
        }
        peaks = {label: steps[label].peak() for label in progress(steps, f"{name}: compiling")}
        budgets = {"": peaks["offload only"], ", halfway": sum(peaks.values()) // 2}
        for where, budget in budgets.items():
            for kind, options in {"recompute only": {}, "mix": tier}.items():
                step = Step(workload, remat_backend(budget=budget, **options))
                try:
                    peaks[kind + where], steps[kind + where] = step.peak(), step
                except BudgetError:
                    print(f"{name}: {kind}{where} cannot reach {budget / MIB:.1f} MiB")
        times = median_seconds(steps, rounds)
    rows = {label: {"peak": peaks[label], "time": times[label] / times["plain"]} for label in steps}
    print(f"\n{name:28}{'peak MiB':>9}{'time':>6}")
    for label, row in rows.items():
        print(f"{label:28}{row['peak'] / MIB:9.1f}{row['time']:6.2f}")
    return rows
