"""The report as users get it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from remat.report.records import GraphReport, TensorReport
from remat.report.table import render

FORMAT_VERSION = 1

_NO_GRAPH = (
    "remat has seen no training graph yet. Run a step with gradients enabled first. If you have, "
    "Dynamo ran the code eagerly: TORCH_LOGS=graph_breaks,recompiles shows why."
)


@dataclass(frozen=True, repr=False)
class Report:
    """What remat planned for each graph that it has seen. It prints as a table."""

    graphs: tuple[GraphReport, ...]

    @property
    def peak_bytes(self) -> int:
        """The predicted peak. Of several graphs, the highest."""
        return max((graph.peak_bytes for graph in self.graphs), default=0)

    @property
    def baseline_peak_bytes(self) -> int:
        """The peak with no policy and no budget."""
        return max((graph.baseline_peak_bytes for graph in self.graphs), default=0)

    @property
    def planning_seconds(self) -> float:
        return sum(graph.planning_seconds for graph in self.graphs)

    @property
    def tensors(self) -> list[TensorReport]:
        return [tensor for graph in self.graphs for tensor in graph.tensors]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dump`."""
        return {
            "version": FORMAT_VERSION,
            "peak_bytes": self.peak_bytes,
            "baseline_peak_bytes": self.baseline_peak_bytes,
            "planning_seconds": self.planning_seconds,
            "graphs": json.loads(json.dumps([asdict(graph) for graph in self.graphs])),
        }

    def __repr__(self) -> str:
        several = len(self.graphs) > 1
        titles = [f"remat, graph {i + 1}" if several else "remat" for i in range(len(self.graphs))]
        return "\n\n".join(map(render, titles, self.graphs)) or _NO_GRAPH
