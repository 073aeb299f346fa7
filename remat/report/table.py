"""Renders a report as text."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from remat.budget import format_bytes
from remat.report.records import (
    EagerReport,
    GraphReport,
    Holding,
    Outlook,
    SliceReport,
    StepReport,
    TensorReport,
)

HEADER = ("module", "op", "action", "count", "size", "reason", "source")
RIGHT_ALIGNED = {"count", "size"}

NO_GRAPH = (
    "remat has seen no training graph yet. Run a step with gradients enabled first. If you have, "
    "Dynamo ran the code eagerly: TORCH_LOGS=graph_breaks,recompiles shows why."
)


def render(title: str, graph: GraphReport) -> str:
    body = rows(graph)
    return "\n".join(summary(title, graph) + (["", *_columns([HEADER, *body])] if body else []))


def summary(title: str, graph: GraphReport) -> list[str]:
    budget = "" if graph.budget_bytes is None else f", budget {format_bytes(graph.budget_bytes)}"
    totals = {
        action: format_bytes(sum(t.bytes for t in graph.tensors if t.action == action))
        for action in ("saved", "recomputed", "offloaded")
    }
    offloads = any(tensor.action == "offloaded" for tensor in graph.tensors)
    lines = [
        f"{title} ({graph.compiler}): peak {format_bytes(graph.peak_bytes)}, "
        f"baseline {format_bytes(graph.baseline_peak_bytes)}{budget}",
        f"saves {totals['saved']}, recomputes {totals['recomputed']}, "
        + (f"offloads {totals['offloaded']}, " if offloads else "")
        + f"adds {graph.added_compute:.0%} compute",
    ]
    if graph.calls > 1:
        lines.append(f"runs {graph.calls} times in a step")
    if graph.sizes:
        lines.append(f"holds for {', '.join(f'{name} <= {n}' for name, n in graph.sizes.items())}")
    if graph.loss_room_bytes:
        lines.append(f"leaves {format_bytes(graph.loss_room_bytes)} for a loss outside the graph")
    lines += [f"note: {caveat}" for caveat in graph.caveats]
    lines += [f"to use less: {advice}" for advice in graph.advice]
    return lines


def render_step(step: StepReport) -> str:
    lines = [
        f"remat, whole step: peak {format_bytes(step.peak_bytes)}, "
        f"baseline {format_bytes(step.baseline_peak_bytes)}, budget {format_bytes(step.budget_bytes)}",
        f"up to {format_bytes(step.outside_bytes)} is held between graphs and by eager code",
    ]
    return "\n".join(lines + [f"note: {caveat}" for caveat in step.caveats])


def on_device(outlook: Outlook, peak: int) -> list[Holding]:
    parts = {
        "weights": outlook.weight_bytes,
        "optimizer state": outlook.optimizer_bytes,
        "the step's peak": peak,
    }
    return [Holding(*part) for part in (*parts.items(), ("in all", sum(parts.values())))]


def render_outlook(outlook: Outlook, peak: int) -> str:
    parts = (f"{part.what} {format_bytes(part.bytes)}" for part in on_device(outlook, peak))
    lines = [f"{'peak':>10}  {'in all':>10}  added time"]
    for point in reversed(outlook.curve):
        whole = on_device(outlook, point.peak_bytes)[-1].bytes
        sizes = f"{format_bytes(point.peak_bytes):>10}  {format_bytes(whole):>10}"
        lines.append(f"{sizes}  {point.added_compute:>10.0%}" + "  <" * (point.peak_bytes == peak))
    lines += ["", f"on {outlook.device}: {', '.join(parts)}"]
    return "\n".join(lines + [f"note: {note}" for note in outlook.notes])


def render_eager(eager: EagerReport) -> str:
    function = f"{eager.function} ({eager.source})"
    return f"runs eagerly, with nothing recomputed: {function}: {eager.reason}"


class _Row(NamedTuple):
    module: str
    op: str
    action: str
    bytes: int
    reason: str
    source: str

    @classmethod
    def of_tensor(cls, tensor: TensorReport) -> _Row:
        action = tensor.action if tensor.recomputes < 2 else f"{tensor.action} x{tensor.recomputes}"
        if tensor.action != "recomputed" and tensor.recomputes:
            action = f"{tensor.action}, recomputed x{tensor.recomputes}"
        op = tensor.op or tensor.name
        return cls(tensor.module, op, action, tensor.bytes, tensor.reason, tensor.source)

    @classmethod
    def of_loop(cls, loop: SliceReport) -> _Row:
        action = f"sliced in {loop.slices}"
        return cls(loop.module, loop.op, action, loop.bytes, f"in {loop.when}", loop.source)


def rows(graph: GraphReport) -> list[tuple[str, ...]]:
    """Returns the table's rows. Numbered modules that are treated alike share one."""
    groups = defaultdict(list)
    for row in (*map(_Row.of_loop, graph.sliced), *map(_Row.of_tensor, graph.tensors)):
        op = row.op.removeprefix("aten.").removesuffix(".default")
        family = tuple(re.split(r"(?<![^.])\d+(?![^.])", row.module, maxsplit=1))
        groups[family, op, row.action, row.reason, PurePath(row.source).name].append(row)
    table: list[tuple[str, ...]] = []
    for (_, op, action, reason, source), group in groups.items():
        size = format_bytes(sum(row.bytes for row in group))
        table.append((_modules(group), op, action, str(len(group)), size, reason, source))
    return table


def _modules(group: Sequence[_Row]) -> str:
    """Names a row's modules: `h.0.mlp`, `h.1.mlp` and `h.3.mlp` become `h.{0-1,3}.mlp`."""
    paths = [path.split(".") for path in dict.fromkeys(tensor.module for tensor in group)]
    if len(paths) == 1:
        return group[0].module or "-"
    position = next(i for i, part in enumerate(paths[0]) if part.isdecimal())
    numbers = {int(path[position]) for path in paths}
    firsts = sorted(n for n in numbers if n - 1 not in numbers)
    lasts = sorted(n for n in numbers if n + 1 not in numbers)
    spans = [f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    return ".".join([*paths[0][:position], "{" + ",".join(spans) + "}", *paths[0][position + 1 :]])


def _columns(rows: list[tuple[str, ...]]) -> list[str]:
    printable = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*printable, strict=True)]
    aligns = [">" if name in RIGHT_ALIGNED else "<" for name in HEADER]
    return [
        "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)).rstrip()
        for row in printable
    ]
