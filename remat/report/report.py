"""The report as users get it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from remat.report.records import EagerReport, GraphReport, SliceReport, StepReport, TensorReport
from remat.report.table import render, render_eager, render_step

FORMAT_VERSION = 1

_NO_GRAPH = (
    "remat has seen no training graph yet. Run a step with gradients enabled first. If you have, "
    "Dynamo ran the code eagerly: TORCH_LOGS=graph_breaks,recompiles shows why."
)


@dataclass(frozen=True, repr=False)
class Report:
    """What remat planned for each graph that it has seen. It prints as a table."""

    graphs: tuple[GraphReport, ...]
    step: StepReport | None = None
    eager: tuple[EagerReport, ...] = ()

    @property
    def peak_bytes(self) -> int:
        """The predicted peak of the step. Of graphs that share no budget, the highest."""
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

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dump`."""
        return {
            "version": FORMAT_VERSION,
            "peak_bytes": self.peak_bytes,
            "baseline_peak_bytes": self.baseline_peak_bytes,
            "planning_seconds": self.planning_seconds,
            **json.loads(json.dumps(asdict(self))),
        }

    @property
    def _parts(self) -> Sequence[GraphReport | StepReport]:
        return [self.step] if self.step else self.graphs

    def __repr__(self) -> str:
        several = len(self.graphs) > 1
        titles = [f"remat, graph {i + 1}" if several else "remat" for i in range(len(self.graphs))]
        sections = [render_step(self.step)] if self.step else []
        sections += map(render, titles, self.graphs) if self.graphs else [_NO_GRAPH]
        return "\n\n".join([*sections, *map(render_eager, self.eager)])
