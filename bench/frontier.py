"""Peak against step time: remat over a sweep of budgets, beside what PyTorch offers."""

from bench.harness import MIB, Step, load, median_seconds, per_block, progress
from remat import remat_backend

STOCK = {
    "plain": {},
    "every block": {"checkpoint": per_block()},
    "selective": {"checkpoint": per_block(selective=True)},
    "memory_budget 0.5": {"stock_budget": 0.5},
    "memory_budget 0.2": {"stock_budget": 0.2},
}


def run(name, rounds):
    workload = load(name)
    steps, rows = {}, {}
    for label in progress(STOCK, f"{name}: compiling PyTorch's"):
        steps[label] = Step(workload, "inductor", **STOCK[label])
        rows[label] = {"by": "pytorch", "peak": steps[label].peak()}

    plain, least = rows["plain"]["peak"], min(row["peak"] for row in rows.values())
    budgets = {
        "no budget": None,
        "midway": (plain + least) // 2,
        "PyTorch's least": least,
        "min": "min",
    }
    for label in progress(budgets, f"{name}: compiling remat's"):
        backend = remat_backend(budget=budgets[label])
        steps[label] = Step(workload, backend)
        rows[label] = {"by": "remat", "peak": steps[label].peak()}
        graph = backend.report().graphs[-1]
        rows[label] |= {"budget": graph.budget_bytes, "predicted_time": 1 + graph.added_compute}

    times = median_seconds(steps, rounds)
    print(f"\n{name:28}{'peak MiB':>9}{'budget':>8}{'time':>6}{'predicted':>10}")
    for label, row in rows.items():
        row["time"] = times[label] / times["plain"]
        budget = f"{row['budget'] / MIB:.1f}" if row.get("budget") else ""
        predicted = row.get("predicted_time", 0) * times["no budget"] / times["plain"]
        print(
            f"{row['by']:8}{label:20}{row['peak'] / MIB:9.1f}{budget:>8}{row['time']:6.2f}"
            + (f"{predicted:10.2f}" if predicted else "")
        )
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
    for panel, (name, rows) in zip(panels.flat, results.items(), strict=False):
        points = {label: (row["peak"] / MIB, row["time"]) for label, row in rows.items()}
        ours = sorted(point for label, point in points.items() if rows[label]["by"] == "remat")
        panel.plot(*zip(*ours, strict=True), "o-", color="tab:blue", label="remat")
        for label, marker in zip(STOCK, "sD^vv", strict=True):
            legend = label if "0.2" not in label else None
            legend = "activation_memory_budget" if "0.5" in label else legend
            panel.plot(*points[label], marker, color="tab:orange", label=legend)
        panel.set(title=name, xlabel="peak (MiB)", xlim=0)
        panel.grid(alpha=0.3)
    for panel in panels[:, 0]:
        panel.set_ylabel("step time / plain compile")
    figure.legend(
        *panels.flat[0].get_legend_handles_labels(), loc="outside lower center", ncols=columns + 1
    )
    figure.savefig(path, dpi=110)
