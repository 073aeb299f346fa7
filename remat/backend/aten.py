"""Runs a plan op by op on PyTorch's own kernels, so that the simulated peak is the real one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from remat._torch import dynamo
from remat.backend.request import Request
from remat.graph.describe import describe, out_of_reach
from remat.graph.origins import Origins, inherit
from remat.graph.partition import ATEN, Compiler, emit_plan, plan_graph
from remat.plan.budget import Budget
from remat.report.records import GraphReport
from remat.report.report import Report


@dataclass
class Partitioner:
    """A `partition_fn` for AOTAutograd."""

    _origins: Callable[[fx.Graph], Origins]
    _budget: Budget
    _compiler: Compiler = ATEN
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
        origins = self._origins(joint.graph)
        plan = plan_graph(joint, origins, num_fwd_outputs, self._budget, self._compiler)
        if plan.budget is not None and plan.simulation.peak > plan.budget:
            raise out_of_reach(plan, plan.budget, plan.simulation.peak)
        self._graphs.append(describe(plan, ATEN.name))
        return emit_plan(joint, plan, num_fwd_outputs, static_lifetime_input_indices, ATEN)

    def report(self) -> Report:
        return Report(tuple(self._graphs))


def compile_graph(
    gm: fx.GraphModule, inputs: Sequence[Any], request: Request
) -> tuple[Callable[..., Any], GraphReport | None]:
    """The compiled graph, and its report if it has a backward."""
    partitioner = Partitioner(
        lambda graph: inherit(graph, request.sites), request.budget, request.costed(ATEN)
    )
    compiled = dynamo.compile_to_aten(gm, inputs, partitioner)
    return compiled, next(reversed(partitioner.report().graphs), None)
