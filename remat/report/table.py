"""Renders a report as text."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from remat.budget import format_bytes
from remat.report.records import EagerReport, GraphReport, Outlook, StepReport
from remat.report.rows import HEADER, RIGHT_ALIGNED, Row, largest_and_rest, rows_of
from remat.report.verdict import on_device

WIDTH = 100
_SHORT_HEADER = ("module", "op", "count", "size", "source")
_WIDEST = 24  # of an op or a source line, which leaves the rest for a module's path

NO_GRAPH = (
    "remat has seen no training graph yet. Run a step with gradients enabled first. If you have, "
    "Dynamo ran the code eagerly: TORCH_LOGS=graph_breaks,recompiles shows why."
)


def wrapped(lines: Iterable[str]) -> str:
    return "\n".join(
        textwrap.fill(line, WIDTH, subsequent_indent="  ", break_on_hyphens=False) for line in lines
    )


def render(title: str, graph: GraphReport, *, in_full: bool) -> str:
    table = _all_rows(graph) if in_full else _largest_rows(graph)
    return "\n\n".join(filter(None, [wrapped(summary(title, graph)), "\n".join(table)]))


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


def step_summary(step: StepReport) -> list[str]:
    lines = [
        f"remat, whole step: peak {format_bytes(step.peak_bytes)}, "
        f"baseline {format_bytes(step.baseline_peak_bytes)}, budget {format_bytes(step.budget_bytes)}",
        f"up to {format_bytes(step.outside_bytes)} is held between graphs and by eager code",
    ]
    return lines + [f"note: {caveat}" for caveat in step.caveats]


def render_outlook(outlook: Outlook, peak: int) -> str:
    parts = (f"{part.what} {format_bytes(part.bytes)}" for part in on_device(outlook, peak))
    lines = [f"on {outlook.device}: {', '.join(parts)}", *(f"note: {n}" for n in outlook.notes)]
    lines += ["", f"{'peak':>10}  {'in all':>10}  added time"]
    for point in reversed(outlook.curve):
        whole = on_device(outlook, point.peak_bytes)[-1].bytes
        sizes = f"{format_bytes(point.peak_bytes):>10}  {format_bytes(whole):>10}"
        lines.append(f"{sizes}  {point.added_compute:>10.0%}" + "  <" * (point.peak_bytes == peak))
    return wrapped(lines)


def eager_summary(eager: EagerReport) -> str:
    function = f"{eager.function} ({eager.source})"
    return f"runs eagerly, with nothing recomputed: {function}: {eager.reason}"


def rest_summary(rest: Sequence[Row]) -> str:
    size = format_bytes(sum(row.bytes for row in rest))
    return f"{len(rest)} smaller row{'s' * (len(rest) > 1)}, of {size} in all"


def _all_rows(graph: GraphReport) -> list[str]:
    cells = [list(map(_printable, row.cells)) for row in rows_of(graph)]
    return _columns(HEADER, cells) if cells else []


def _largest_rows(graph: GraphReport) -> Iterator[str]:
    """Yields the rows that matter, under a heading for each action and its reason."""
    shown, rest = largest_and_rest(graph)
    if not shown:
        return
    cells = [
        [
            _printable(row.module),
            _cut_end(_printable(row.op), _WIDEST),
            str(row.number),
            format_bytes(row.bytes),
            _cut_start(_printable(row.source), _WIDEST),
        ]
        for row in shown
    ]
    others = max(map(len, _columns(("", *_SHORT_HEADER[1:]), [["", *row[1:]] for row in cells])))
    room = WIDTH - others - 2
    header, *lines = _columns(_SHORT_HEADER, [[_cut_start(r[0], room), *r[1:]] for r in cells])
    sections = defaultdict(list)
    for row, line in zip(shown, lines, strict=True):
        sections[f"{row.action} ({row.reason})"].append(f"  {line}")
    yield f"  {header}"
    for heading, section in sections.items():
        yield from (wrapped([heading]), *section)
    if rest:
        yield f"and {rest_summary(rest)}, which print(report.details()) shows"


def _printable(cell: str) -> str:
    return cell if cell.isprintable() else repr(cell)


def _cut_start(text: str, width: int) -> str:
    return text if len(text) <= width else f"...{text[3 - width :]}"


def _cut_end(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    aligns = [">" if name in RIGHT_ALIGNED else "<" for name in header]
    return [
        "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)).rstrip()
        for row in (header, *rows)
    ]
