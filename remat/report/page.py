"""Renders a report as HTML, with no script and nothing to fetch."""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from remat.budget import format_bytes
from remat.report import table
from remat.report.charts import curve_chart, memory_chart
from remat.report.records import EagerReport, GraphReport, Holding, Outlook, Point, StepReport
from remat.report.rows import HEADER, RIGHT_ALIGNED, Row, largest_and_rest
from remat.report.verdict import on_device, verdict

# Everything is under one class, and takes its text colour from around it, as a notebook needs.
_STYLE = """
.remat { font: 14px/1.45 system-ui, sans-serif; max-width: 1160px; overflow-wrap: anywhere }
.remat h1 { font-size: 1.5em; line-height: 1.3; margin: 0 0 .3em }
.remat pre { background: #8882; padding: .6em .8em; margin: .7em 0; white-space: pre-wrap }
.remat summary { cursor: pointer; margin: .5em 0 }
.remat h2 { font-size: 1.3em; margin: 1.2em 0 .3em }
.remat h3 { font-size: 1em; margin: 1.1em 0 .3em }
.remat p { margin: .2em 0 }
.remat .panels { display: grid; gap: 0 2em;
  grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)) }
.remat svg { width: 100%; height: auto }
.remat svg text { font-size: 12px; fill: currentColor }
.remat polyline { fill: none; stroke-width: 1.5; stroke-linejoin: round }
.remat .grid { stroke: #8884; stroke-width: 1 }
.remat .before { stroke: #888; fill: #8882 }
.remat .after { stroke: #2f7ed8; fill: #2f7ed840 }
.remat .curve, .remat .point { stroke: #2f7ed8 }
.remat .point { fill: #2f7ed8 }
.remat .chosen { fill: #e2691f; stroke: #e2691f; stroke-width: 3 }
.remat .budget { stroke: #e2691f; stroke-dasharray: 6 4 }
.remat .scroll { overflow-x: auto }
.remat table { border-collapse: collapse; width: 100% }
.remat th, .remat td { padding: .2em .6em; text-align: left; border-bottom: 1px solid #8883 }
.remat th { overflow-wrap: normal }
.remat td.text { min-width: 7em }
.remat .whole { white-space: nowrap }
.remat .number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.remat .share { width: 25% }
.remat .bar { height: .8em; min-width: 1px; background: #2f7ed8 }
"""


def document(body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>remat report</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta name="color-scheme" content="light dark"><body style="margin: 1.5em">{body}</html>\n'
    )


def fragment(
    graphs: dict[str, GraphReport],
    step: StepReport | None,
    eager: Sequence[EagerReport],
    outlook: Outlook | None,
) -> str:
    """Renders a report for a page or a notebook to embed. `graphs` are keyed by their titles."""
    answer = verdict(list(graphs.values()), step, outlook)
    parts = [f"<h1>{escape(answer[0])}</h1>", *_paragraphs(answer[1:])] if answer else []
    parts += [f"<pre>{escape(outlook.line)}</pre>"] if outlook and outlook.line else []
    parts += _paragraphs(table.step_summary(step)) if step else []
    for title, graph in graphs.items():
        heading, *lines = table.summary(title, graph)
        notes = [f"note: {note}" for note in outlook.notes] if outlook else []
        parts += [f"<h2>{escape(heading)}</h2>", *_paragraphs(lines + notes)]
        panels = (f"<div><h3>{name}</h3>{html}</div>" for name, html in _panels(graph, outlook))
        parts += ['<div class="panels">', *panels, "</div>", *_tensors(graph)]
    parts += _paragraphs([] if graphs else [table.NO_GRAPH])
    parts += _paragraphs(map(table.eager_summary, eager))
    return f'<style>{_STYLE}</style><div class="remat">{"".join(parts)}</div>'


def _panels(graph: GraphReport, outlook: Outlook | None) -> Iterator[tuple[str, str]]:
    if graph.memory:
        key = "<p>Grey is the baseline, blue the plan, and the dashed line the budget.</p>"
        yield "Memory over the step", memory_chart(graph) + key
    chosen = Point(graph.peak_bytes, graph.added_compute)
    if outlook:
        curve, key = outlook.curve, "Each point is a plan."
    else:
        curve, key = (Point(graph.baseline_peak_bytes, 0),), "remat.explain gives the whole curve."
    caption = f"<p>This plan is orange. {key}</p>"
    yield "Added time against peak", curve_chart(curve, chosen) + caption
    yield "What makes up the peak", _bars(graph.at_peak)
    if outlook:
        yield f"On {escape(outlook.device)}", _bars(on_device(outlook, graph.peak_bytes))


def _bars(holdings: Sequence[Holding]) -> str:
    most = max((holding.bytes for holding in holdings), default=0) or 1
    rows = (
        f'<tr><td>{_with_source_whole(each.what)}</td><td class="number">{format_bytes(each.bytes)}</td>'
        f'<td class="share"><div class="bar" style="width: {each.bytes / most:.1%}"></div></td></tr>'
        for each in holdings
    )
    return f"<table>{''.join(rows)}</table>"


def _with_source_whole(what: str) -> str:
    """Escapes a tensor's label, and keeps the file and line at its end from breaking in two."""
    return re.sub(r"(?<=  )\S{1,40}:\d+$", r'<span class="whole">\g<0></span>', escape(what))


def _tensors(graph: GraphReport) -> Iterator[str]:
    shown, rest = largest_and_rest(graph)
    if shown:
        yield f"<h3>What happens to each module's tensors</h3>{_table(shown)}"
    if rest:
        yield f"<details><summary>{table.rest_summary(rest)}</summary>{_table(rest)}</details>"


def _table(rows: Sequence[Row]) -> str:
    kinds = dict.fromkeys(HEADER, "text") | dict.fromkeys(RIGHT_ALIGNED, "number")
    kinds |= {"op": "whole", "source": "whole"}

    def line(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(kinds.values(), cells, strict=True)
        inner = "".join(f'<{tag} class="{kind}">{escape(cell)}</{tag}>' for kind, cell in pairs)
        return f"<tr>{inner}</tr>"

    lines = line("th", HEADER), *(line("td", row.cells) for row in rows)
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def _paragraphs(lines: Iterable[str]) -> list[str]:
    return [f"<p>{escape(line)}</p>" for line in lines]
