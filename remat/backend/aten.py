"""Runs a plan op by op on PyTorch's own kernels, so that the simulated peak is the real one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from remat._torch import dynamo
from remat.graph.describe import describe, out_of_reach
from remat.graph.origins import Origins, Site, inherit
from remat.graph.partition import ATEN, emit_plan, plan_graph
from remat.plan.budget import Budget
from remat.report.records import GraphReport
from remat.report.report import Report


@dataclass
class Partitioner:
    """A `partition_fn` for AOTAutograd."""

    _origins: Callable[[fx.Graph], Origins]
    _budget: Budget
    _graphs: list[GraphReport] = field(default_factory=list)

    def __call__(
        self,
        joint: fx.GraphModule,
        joint_inputs: Any,
        *,
        num_fwd_outputs: int,
        static_lifetime_input_indices: list[int] | None = None,
        **others: Any,
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        plan = plan_graph(joint, self._origins(joint.graph), num_fwd_outputs, self._budget, ATEN)
        if plan.budget is not None and plan.simulation.peak > plan.budget:
            raise out_of_reach(plan, plan.budget, plan.simulation.peak)
        self._graphs.append(describe(plan, ATEN.name))
        return emit_plan(joint, plan, num_fwd_outputs, static_lifetime_input_indices, ATEN)

    def report(self) -> Report:
        return Report(tuple(self._graphs))


def compile_graph(
    gm: fx.GraphModule, inputs: Sequence[Any], sites: list[Site], budget: Budget
) -> tuple[Callable[..., Any], GraphReport | None]:
    """The compiled graph, and its report if it has a backward."""
    partitioner = Partitioner(lambda graph: inherit(graph, sites), budget)
    compiled = dynamo.compile_to_aten(gm, inputs, partitioner)
    return compiled, next(reversed(partitioner.report().graphs), None)
