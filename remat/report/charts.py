"""Draws a report's charts as inline SVG. Their colours come from the page's style."""

import math
from collections.abc import Iterable, Sequence

from remat.budget import format_bytes
from remat.report.records import GraphReport, Point

_WIDTH, _HEIGHT = 560, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 32, 14, 44


class _Chart:
    def __init__(self, label: str, x_max: float, y_max: float) -> None:
        self._label, self._x_max, self._y_max = label, x_max or 1, y_max or 1
        self._parts: list[str] = []

    def at(self, x: float, y: float) -> tuple[float, float]:
        return (
            round(_LEFT + x / self._x_max * (_WIDTH - _LEFT - _RIGHT), 1),
            round(_HEIGHT - _BOTTOM - y / self._y_max * (_HEIGHT - _TOP - _BOTTOM), 1),
        )

    def line(self, kind: str, points: Iterable[tuple[float, float]]) -> None:
        text = " ".join("{},{}".format(*self.at(*point)) for point in points)
        self._parts.append(f'<polyline class="{kind}" points="{text}"/>')

    def dot(self, kind: str, x: float, y: float, tip: str) -> None:
        cx, cy = self.at(x, y)
        title = f"<title>{tip}</title>"
        self._parts.append(f'<circle class="{kind}" cx="{cx}" cy="{cy}" r="4.5">{title}</circle>')

    def text(self, text: str, x: float, y: float, anchor: str = "middle") -> None:
        self._parts.append(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>')

    def axes(self, title: str, x_ticks: dict[float, str], y_ticks: dict[float, str]) -> None:
        for y, text in y_ticks.items():
            self.line("grid", [(0, y), (self._x_max, y)])
            self.text(text, _LEFT - 6, self.at(0, y)[1] + 4, "end")
        for x, text in x_ticks.items():
            self.text(text, self.at(x, 0)[0], _HEIGHT - _BOTTOM + 17)
        self.text(title, (_WIDTH + _LEFT - _RIGHT) / 2, _HEIGHT - 6)

    def __str__(self) -> str:
        start = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{self._label}">'
        return "".join([start, *self._parts, "</svg>"])


def memory_chart(graph: GraphReport) -> str:
    """Draws memory over time. The unit is the baseline step, so a slower plan's line ends later."""
    length = 1 + graph.added_compute
    top = 1.05 * max(*graph.memory, *graph.baseline_memory)
    chart = _Chart("Memory over the step", length, top)
    chart.axes("time, as a share of the baseline step", _percent_ticks(length), _byte_ticks(top))
    for kind, held, end in (("before", graph.baseline_memory, 1), ("after", graph.memory, length)):
        corners = (((i + side) / len(held) * end, y) for i, y in enumerate(held) for side in (0, 1))
        chart.line(kind, [(0, 0), *corners, (end, 0)])
    if graph.budget_bytes is not None and graph.budget_bytes < top:
        chart.line("budget", [(0, graph.budget_bytes), (length, graph.budget_bytes)])
    return str(chart)


def curve_chart(points: Sequence[Point], chosen: Point) -> str:
    right = 1.05 * max(point.peak_bytes for point in (*points, chosen))
    top = 1.1 * max(0.05, *(point.added_compute for point in (*points, chosen)))
    chart = _Chart("Added time against peak", right, top)
    chart.axes("peak", _byte_ticks(right), _percent_ticks(top))
    chart.line("curve", ((point.peak_bytes, point.added_compute) for point in points))
    for kind, point in (*(("point", point) for point in points), ("chosen", chosen)):
        tip = f"{format_bytes(point.peak_bytes)} for {point.added_compute:+.0%}"
        chart.dot(kind, point.peak_bytes, point.added_compute, tip)
    return str(chart)


def _ticks(top: float) -> list[float]:
    power = 10 ** math.floor(math.log10(top / 5))
    step = next(each * power for each in (1, 2, 5, 10) if top / (each * power) <= 6)
    return [index * step for index in range(int(top / step) + 1)]


def _percent_ticks(top: float) -> dict[float, str]:
    return {tick: f"{100 * tick:g}%" for tick in _ticks(top)}


def _byte_ticks(top: float) -> dict[float, str]:
    unit = 1024 ** int(math.log(max(top, 1), 1024))
    name = format_bytes(unit).split()[1]
    return {tick * unit: f"{tick:g} {name}" for tick in _ticks(max(top, 1) / unit)}
