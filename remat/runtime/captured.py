"""One of Dynamo's graphs as the run time sees it: its plans by size, and its place in the step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from remat._torch import autograd, default_store, dynamo, inner_tensors
from remat.compile.driver import CompiledPlan, GraphUnit, Source
from remat.device.memory import main_device
from remat.graph.annotations import Site
from remat.plan.objective import Fastest, MinSaved
from remat.policy.fqn import calling_modules
from remat.runtime.shapes import Shapes, Sizes, covers


@dataclass(eq=False)
class CapturedGraph:
    """One of Dynamo's graphs, under one set of the policy's answers."""

    source: Source
    sites: list[Site]
    shapes: Shapes
    device: torch.device
    weight_bytes: int  # of the weights that it trains
    has_loss: bool
    may_be_alone: bool  # nothing has shown that the step has other graphs

    def __post_init__(self) -> None:
        self._units: dict[tuple[int, ...], GraphUnit] = {}

    @classmethod
    def of(
        cls, gm: fx.GraphModule, inputs: Sequence[Any], source: Source, sites: list[Site]
    ) -> "CapturedGraph":
        device = main_device(dynamo.example_tensors(gm))
        trained = [v for v in inputs if isinstance(v, torch.Tensor) and v.requires_grad]
        weights = inner_tensors(v for v in trained if isinstance(v, nn.Parameter))
        results = map(dynamo.example_of, gm.graph.output_node().all_input_nodes)
        has_loss = any(getattr(r, "requires_grad", False) and r.dim() == 0 for r in results)
        is_part = (
            dynamo.is_cut_by_graph_break(gm)
            or dynamo.encloses_compiled_code(calling_modules())
            or not all(tensor.is_leaf for tensor in trained)
            or autograd.active_hooks() is not None
            or default_store() is not None  # other ranks, and the memory of FSDP's hooks
        )
        weight_bytes = sum(weight.nbytes for weight in weights)
        return cls(source, sites, Shapes(gm, inputs), device, weight_bytes, has_loss, not is_part)

    def with_annotations(self, sites: list[Site]) -> "CapturedGraph":
        """Returns the same graph under other answers. It is not traced again."""
        return replace(self, sites=sites, may_be_alone=False)

    def at(self, bounds: Sizes) -> GraphUnit:
        """Returns the graph's plans for sizes up to these."""
        if (key := tuple(bounds.values())) not in self._units:
            self._units[key] = GraphUnit(self.source, self.sites, bounds, self.shapes.labels)
        return self._units[key]

    @functools.cached_property
    def fastest(self) -> CompiledPlan:
        return self.at(self.shapes.traced).compile(Fastest())

    @functools.cached_property
    def replay_safe_plan(self) -> CompiledPlan:
        """Returns the one plan for calls that a checkpoint may replay, which must save alike."""
        return self.lean_covering({}) or self.at(self.shapes.traced).compile(MinSaved())

    def lean_covering(self, sizes: Sizes) -> CompiledPlan | None:
        """Returns a lean plan that holds for these sizes, if one is compiled already."""
        units = (unit for unit in self._units.values() if covers(unit.bounds, sizes))
        return next(filter(None, (unit.plans.get(MinSaved()) for unit in units)), None)
