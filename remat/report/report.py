"""Defines `Report`, the object through which users read, print and save remat's plans."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from remat.report import page, table
from remat.report.records import (
    EagerReport,
    GraphReport,
    Outlook,
    SliceReport,
    StepReport,
    TensorReport,
    from_plain,
)
from remat.report.verdict import verdict

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report:
    """What remat planned for each graph that it has seen. It prints as a verdict and a short table."""

    graphs: tuple[GraphReport, ...]
    step: StepReport | None = None
    eager: tuple[EagerReport, ...] = ()
    outlook: Outlook | None = None

    @property
    def peak_bytes(self) -> int:
        """The predicted peak of the step, or the highest of any graph if they share no budget."""
        return max((part.peak_bytes for part in self._parts), default=0)

    @property
    def baseline_peak_bytes(self) -> int:
        """The peak with no policy and no budget."""
        return max((part.baseline_peak_bytes for part in self._parts), default=0)

    @property
    def planning_seconds(self) -> float:
        return sum(graph.planning_seconds for graph in self.graphs)

    @property
    def tensors(self) -> list[TensorReport]:
        return [tensor for graph in self.graphs for tensor in graph.tensors]

    @property
    def sliced(self) -> list[SliceReport]:
        return [loop for graph in self.graphs for loop in graph.sliced]

    def details(self) -> str:
        """Returns the report as text with every row of its tables, however long or wide."""
        return self._text(in_full=True)

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain data, ready for `json.dump`."""
        data = json.loads(json.dumps(asdict(self)))
        for each in fields(Outlook) if self.outlook else ():
            if getattr(self.outlook, each.name) == each.default:  # a question that was not asked
                del data["outlook"][each.name]
        return {
            "version": FORMAT_VERSION,
            "peak_bytes": self.peak_bytes,
            "baseline_peak_bytes": self.baseline_peak_bytes,
            "planning_seconds": self.planning_seconds,
            **data,
        }

    @classmethod
    def from_dict(cls, data: Any) -> Report:
        """Rebuilds a report from what `to_dict` returned."""
        version = data.get("version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(f"this report has format version {version}. Upgrade remat to read it.")
        try:
            if version != FORMAT_VERSION:
                raise TypeError("it has no format version")
            return from_plain(cls, data)
        except TypeError as error:
            raise ValueError(f"this is not a report that remat saved: {error}") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a page if the name ends in .html, and otherwise JSON, which `load` reads."""
        is_page = Path(path).suffix.lower() in (".html", ".htm")
        text = self.to_html() if is_page else json.dumps(self.to_dict())
        Path(path).write_text(text, encoding="utf-8", errors="backslashreplace")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        try:
            return cls.from_dict(json.loads(Path(path).read_bytes()))
        except ValueError as error:
            message = f"cannot load {os.fspath(path)!r} as a JSON report: {error}"
            raise ValueError(message) from error

    def to_html(self) -> str:
        """Returns the report as an HTML page that needs no other file."""
        return page.document(self._repr_html_())

    @property
    def _parts(self) -> Sequence[GraphReport | StepReport]:
        return [self.step] if self.step else self.graphs

    @property
    def _titled(self) -> dict[str, GraphReport]:
        if len(self.graphs) == 1:
            return {"remat": self.graphs[0]}
        return {f"remat, graph {i}": graph for i, graph in enumerate(self.graphs, 1)}

    def _repr_html_(self) -> str:
        return page.fragment(self._titled, self.step, self.eager, self.outlook)

    def __repr__(self) -> str:
        return self._text(in_full=False)

    def _text(self, *, in_full: bool) -> str:
        sections = [table.wrapped(verdict(self.graphs, self.step, self.outlook))]
        if self.outlook:
            sections.append(self.outlook.line and f"    {self.outlook.line}")
            sections.append(table.render_outlook(self.outlook, self.peak_bytes))
        if self.step:
            sections.append(table.wrapped(table.step_summary(self.step)))
        graphs = [table.render(*titled, in_full=in_full) for titled in self._titled.items()]
        sections += graphs or [table.wrapped([table.NO_GRAPH])]
        sections.append(table.wrapped(map(table.eager_summary, self.eager)))
        return "\n\n".join(filter(None, sections))
