"""One of Dynamo's graphs as the run time sees it: its plans by size, and its place in the step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import fx, nn

from remat._torch import autograd, default_store, dynamo, storage_id, tree_leaves
from remat.compile.driver import CompiledPlan, GraphUnit, Source
from remat.device.memory import main_device
from remat.graph.annotations import Site
from remat.passes import grad_ops
from remat.plan.objective import MinSaved
from remat.policy.fqn import calling_modules
from remat.runtime.shapes import Shapes, Sizes, covers
from remat.runtime.step import Habit


class Extent(Enum):
    """How much of a step a graph shows itself to be. This picks its first plan, and nothing else."""

    PART = auto()  # there is a sign of other graphs, such as a graph break
    MODEL = auto()  # there is none, but the loss is computed outside it
    STEP = auto()  # every output that takes a gradient is a scalar, or leads to one


@dataclass(eq=False)
class CapturedGraph:
    """One of Dynamo's graphs, under one set of the policy's answers."""

    source: Source
    sites: list[Site]
    shapes: Shapes
    device: torch.device
    weight_bytes: int  # of the weights that it trains
    extent: Extent
    large_weights: dict[int, int]  # the bytes of each, by its position among the inputs
    adds_in_place: bool = False  # whether backward adds their gradients to their `.grad`

    saves_in_python = False  # where a search of the heap finds it
    has_sizes_from_data = False  # which no plan has a bound on

    def __post_init__(self) -> None:
        self.habit = Habit.UNKNOWN
        self.may_guess = (
            True  # that only its loss gets a gradient, until a backward shows otherwise
        )
        self._units: dict[tuple[int, ...], GraphUnit] = {}

    @classmethod
    def of(
        cls, gm: fx.GraphModule, inputs: Sequence[Any], source: Source, sites: list[Site]
    ) -> "CapturedGraph":
        device = main_device(dynamo.example_tensors(gm))
        trained = [v for v in inputs if isinstance(v, torch.Tensor) and v.requires_grad]
        weights = dynamo.plain_parts(v for v in trained if isinstance(v, nn.Parameter))
        weight_bytes = sum(weight.nbytes for weight in weights)
        large = {at: value.nbytes for at, value in enumerate(inputs) if grad_ops.is_large(value)}
        shapes, extent = Shapes(gm, inputs), _extent(gm, trained)
        return cls(source, sites, shapes, device, weight_bytes, extent, large)

    @property
    def in_place(self) -> tuple[int, ...]:
        return tuple(self.large_weights) if self.adds_in_place else ()

    @property
    def gradient_bytes(self) -> int:
        """Returns the bytes of the weights' gradients that backward returns."""
        return self.weight_bytes - sum(self.large_weights[at] for at in self.in_place)

    def with_annotations(self, sites: list[Site]) -> "CapturedGraph":
        """Returns the same graph under other answers. It is not traced again."""
        return replace(self, sites=sites, extent=Extent.PART)

    def at(self, bounds: Sizes) -> GraphUnit:
        """Returns the graph's plans for sizes up to these."""
        if (key := (self.may_guess, *bounds.values())) not in self._units:
            given = self.source, self.sites, bounds, self.shapes.labels
            self._units[key] = GraphUnit(*given, self.in_place, self.may_guess)
        return self._units[key]

    @functools.cached_property
    def replay_safe_plan(self) -> CompiledPlan:
        """Returns the one plan for calls that a checkpoint may replay, which must save alike."""
        return self.lean_covering({}) or self.at(self.shapes.traced).compile(MinSaved())

    def lean_covering(self, sizes: Sizes) -> CompiledPlan | None:
        """Returns a lean plan that holds for these sizes, if one is compiled already."""
        units = (unit for unit in self._units.values() if covers(unit.bounds, sizes))
        return next(filter(None, (unit.plans.get(MinSaved()) for unit in units)), None)

    def run(self, plan: CompiledPlan, args: Sequence[Any], *, is_profiled: bool) -> Any:
        return plan.run(*args)

    def last_nodes(self, outputs: Any, first: int) -> list[Any]:
        """Returns where backward enters a call, which has made the nodes from number `first` on."""
        return list(filter(None, [autograd.compiled_node_behind(tree_leaves(outputs), first)]))

    def as_profiled(self, plan: CompiledPlan) -> CompiledPlan:
        """Returns the plan that a profiled call ran on, with the figures that are known by now."""
        return plan


def _extent(gm: fx.GraphModule, trained: Sequence[torch.Tensor]) -> Extent:
    if (
        dynamo.is_cut_by_graph_break(gm)
        or dynamo.encloses_compiled_code(calling_modules())
        or not all(tensor.is_leaf for tensor in trained)
        or autograd.active_hooks() is not None
        or default_store() is not None  # other ranks, and the memory of FSDP's hooks
    ):
        return Extent.PART
    values = {node: dynamo.example_of(node) for node in gm.graph.output_node().all_input_nodes}
    outputs = {node for node, value in values.items() if getattr(value, "requires_grad", False)}
    in_loss = {node for node in outputs if values[node].dim() == 0}
    for node in reversed(gm.graph.nodes):
        in_loss.update(node.all_input_nodes if node in in_loss else ())
    read = {storage_id(v) for v in map(dynamo.example_of, in_loss) if isinstance(v, torch.Tensor)}
    is_step = in_loss and all(storage_id(values[node]) in read for node in outputs)
    return Extent.STEP if is_step else Extent.MODEL
