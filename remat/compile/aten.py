"""Runs a plan op by op on PyTorch's own kernels, so that the simulated peak is the real one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from remat._torch import dynamo
from remat.compile.describe import describe_or_refuse
from remat.compile.plan import emit_plan
from remat.compile.request import Outcome, Request
from remat.graph.annotations import Annotations, propagate_annotations
from remat.graph.listing import listing
from remat.passes.target import ATEN
from remat.plan.parts import usage_of
from remat.report.report import Report


@dataclass
class Partitioner:
    """A `partition_fn` for AOTAutograd."""

    _annotations: Callable[[fx.Graph], Annotations]
    _request: Request
    outcomes: list[Outcome] = field(default_factory=list)

    def __call__(
        self,
        module: fx.GraphModule,
        joint_inputs: Any,
        *,
        num_fwd_outputs: int,
        static_lifetime_input_indices: list[int] | None = None,
        **others: Any,
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        annotations, request = self._annotations(module.graph), self._request
        plan = request.planner(module, annotations, num_fwd_outputs, ATEN).plan(request.target)
        report = describe_or_refuse(plan, ATEN.name, is_least=request.is_lean)
        forward, backward = emit_plan(module, plan, static_lifetime_input_indices, ATEN)
        text = listing(forward=forward, backward=backward)
        self.outcomes.append(request.outcome(plan, report, usage_of(plan.solution), text))
        return forward, backward

    def report(self) -> Report:
        return Report(tuple(outcome.report for outcome in self.outcomes))


def compile_graph(
    gm: fx.GraphModule, inputs: Sequence[Any], request: Request
) -> tuple[Callable[..., Any], Outcome | None]:
    """The compiled graph, and its outcome if it has a backward."""
    partitioner = Partitioner(lambda graph: propagate_annotations(graph, request.sites), request)
    compiled = dynamo.compile_to_aten(gm, inputs, partitioner)
    return compiled, next(reversed(partitioner.outcomes), None)
