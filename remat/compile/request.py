"""What a compiler is asked to do with a graph, and what comes of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import fx

from remat._torch import dynamo
from remat.compile.plan import Plan, Planner, Target
from remat.cost.timings import Timings
from remat.graph.annotations import Annotations, Site
from remat.passes.offload import OffloadConfig
from remat.passes.target import TargetInfo
from remat.plan.allocate import Usage
from remat.plan.parts import MinSaved
from remat.plan.problem import Problem
from remat.report.records import GraphReport


@dataclass(frozen=True)
class Options:
    """What the user allows the planner."""

    measure_costs: bool = False
    slicing: bool = False
    offload_config: OffloadConfig = field(default_factory=OffloadConfig)


@dataclass(frozen=True)
class Request:
    sites: list[Site]  # with the policy's answers
    target: Target
    options: Options
    sizes: dict[str, int] = field(default_factory=dict)  # to plan for, by symbol

    @property
    def is_lean(self) -> bool:
        return isinstance(self.target, MinSaved)

    def planner(
        self,
        module: fx.GraphModule,
        annotations: Annotations,
        num_fwd_outputs: int,
        compiler: TargetInfo,
    ) -> Planner:
        compiler = replace(compiler, offload_config=self.options.offload_config)
        if self.options.measure_costs:
            compiler = replace(compiler, costs=Timings(cache_folder()))
        return Planner(module, annotations, num_fwd_outputs, compiler, slicing=self.options.slicing)

    def outcome(self, plan: Plan, report: GraphReport, usage: Usage, listing: str) -> Outcome:
        return Outcome(report, usage, listing, plan.candidates if self.is_lean else ())


@dataclass(frozen=True)
class Outcome:
    report: GraphReport
    usage: Usage
    listing: str
    candidates: tuple[Problem, ...]  # come with a lean plan, to look for the others in


def cache_folder() -> Path:
    return Path(dynamo.cache_dir()) / "remat"
