"""Runs graphs that have no budget, each on its fastest plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remat.capture.remap import FqnRemap
from remat.compile.driver import CompiledPlan
from remat.device.model import model_of
from remat.plan.objective import Fastest
from remat.runtime.captured import CapturedGraph
from remat.runtime.footprint import weights_among
from remat.runtime.layouts import Layout, Layouts
from remat.runtime.split import Gradients, Split
from remat.runtime.split_report import joined


class Unbudgeted:
    """Keeps each graph's layout, which its first call decides, and the places that it has run in."""

    def __init__(self) -> None:
        self._chosen: dict[Layouts, tuple[Layout, Gradients, Callable[..., Any]]] = {}
        self._places: dict[tuple[Layouts, FqnRemap], None] = {}

    def code_for(self, graph: Layouts, remap: FqnRemap, args: Sequence[Any]) -> Callable[..., Any]:
        if graph not in self._chosen:
            gradients = Gradients.of(weights_among(args), model_of(graph.whole.device))
            split = graph.first(gradients)
            code = _chained(split) if split else _fastest(graph.whole).code
            assert code is not None
            self._chosen[graph] = split, gradients, code
        self._places[graph, remap] = None
        return self._chosen[graph][2]

    def plans(self) -> list[tuple[CompiledPlan, FqnRemap]]:
        @functools.cache
        def plan_of(graph: Layouts) -> CompiledPlan:
            split, gradients, _ = self._chosen[graph]
            if split is None:
                return _fastest(graph.whole)
            return joined(split, [_fastest(piece.graph) for piece in split.pieces], gradients)

        return [(plan_of(graph), remap) for graph, remap in self._places]


def _fastest(graph: CapturedGraph) -> CompiledPlan:
    return graph.at(graph.shapes.traced).compile(Fastest())


def _chained(split: Split) -> Callable[..., Any]:
    plans = {piece.graph: _fastest(piece.graph) for piece in split.pieces}

    def run(*args: Any) -> Any:
        return split.run(args, lambda piece, operands: plans[piece.graph].run(*operands))

    return torch.compiler.disable(run)
