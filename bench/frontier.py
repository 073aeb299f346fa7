"""Peak against step time: remat over a sweep of budgets, beside what people do by hand."""

import statistics

from bench.harness import MIB, Step, load, median_seconds, per_block, progress
from remat import remat_backend

MICRO_BATCHES = 8
MARKERS = {  # of the peers
    "plain": "s",
    "selective": "^",
    "memory_budget 0.5": "v",
    "every block": "D",
    "micro-batches": "P",
    "eager, every block": "d",
    "eager, every block, micro-batches": "X",
    "eager, every block, chunked loss": "*",
}


def peers(workload):
    """Returns the arguments of a `Step` for each peer that gives this workload's gradients."""
    compiled, blocks = {"backend": "inductor"}, {"checkpoint": per_block()}
    found = {
        "plain": compiled,
        "selective": compiled | {"checkpoint": per_block(selective=True)},
        "memory_budget 0.5": compiled | {"stock_budget": 0.5},
        "every block": compiled | blocks,
        "eager, every block": blocks,
    }
    if workload.splits:
        split = {"micro_batches": MICRO_BATCHES}
        found["micro-batches"] = compiled | split
        found["eager, every block, micro-batches"] = blocks | split
    if hasattr(workload.model, "chunks"):
        found["eager, every block, chunked loss"] = blocks | {"loss_chunks": 16}
    return found


def run(name, rounds):
    workload = load(name)
    steps, rows, stock = {}, {}, peers(workload)
    for label in progress(stock, f"{name}: preparing"):
        steps[label] = Step(workload, **stock[label])
        rows[label] = {"by": "hand", "peak": steps[label].peak()}

    peaks = {label: row["peak"] for label, row in rows.items()}
    matched = ["selective", "every block", "micro-batches", min(peaks, key=peaks.get)]
    budgets = {"no budget": None, "min": "min"}
    budgets |= {f"at {label}": peaks[label] for label in matched if label in peaks}
    for label in progress(budgets, f"{name}: compiling remat's"):
        if label.startswith("at") and budgets[label] < rows["min"]["peak"]:
            print(f"{name}: no plan fits {label}")
            continue
        backend = remat_backend(budget=budgets[label], slicing=True)
        steps[label] = Step(workload, backend)
        rows[label] = {"by": "remat", "peak": steps[label].peak()}
        rows[label]["predicted"] = backend.report().graphs[-1].added_compute

    # remat's random numbers are faster on x86, so its added time is against its own with no budget.
    times = median_seconds(steps, rounds)
    print(f"\n{name:46}{'peak MiB':>9}{'time':>6}{'added':>7}{'predicted':>10}")
    for label, row in rows.items():
        row["time"] = times[label] / times["plain"]
        row["added"] = times[label] / times["no budget" if row["by"] == "remat" else "plain"] - 1
        print(
            f"{row['by']:7}{label:39}{row['peak'] / MIB:9.1f}{row['time']:6.2f}{row['added']:7.0%}"
            + (f"{row['predicted']:10.0%}" if "predicted" in row else "")
        )
    errors = [abs(row["added"] - row["predicted"]) for row in rows.values() if row.get("predicted")]
    print(f"The predictions are off by {100 * statistics.mean(errors):.1f} points on average.")
    return rows


def plot(results, path):
    import matplotlib.pyplot as plt

    columns = min(len(results), 4)
    lines = -(-len(results) // columns)
    figure, panels = plt.subplots(
        lines,
        columns,
        figsize=(max(3.4 * columns, 5.5), 3.4 * lines),
        squeeze=False,
        layout="constrained",
    )
    legend = {}
    for panel, (name, rows) in zip(panels.flat, results.items(), strict=False):
        points = {label: (row["peak"] / MIB, 100 * row["added"]) for label, row in rows.items()}
        ours = sorted(point for label, point in points.items() if rows[label]["by"] == "remat")
        [legend["remat"]] = panel.plot(*zip(*ours, strict=True), "o-", color="tab:blue")
        for label in filter(points.__contains__, MARKERS):
            color = "tab:gray" if label.startswith("eager") else "tab:orange"
            [legend[label]] = panel.plot(*points[label], MARKERS[label], color=color)
        panel.set(title=name, xlabel="peak (MiB)", xlim=0)
        panel.grid(alpha=0.3)
    for panel in panels[:, 0]:
        panel.set_ylabel("added time (%)")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=columns + 1)
    figure.savefig(path, dpi=110)
