"""What a compiler is asked to do with a graph, and what comes of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import fx

from remat._torch import dynamo
from remat.compile.plan import Plan, Planner, Target
from remat.cost.timings import Timings
from remat.graph.annotations import Origins, Site
from remat.passes.offload import Allowance
from remat.passes.target import Compiler
from remat.plan.allocate import Usage
from remat.plan.parts import Lean
from remat.plan.problem import Problem
from remat.report.records import GraphReport


@dataclass(frozen=True)
class Options:
    """What the user allows the planner."""

    measure_costs: bool = False
    slicing: bool = False
    allowance: Allowance = field(default_factory=Allowance)


@dataclass(frozen=True)
class Request:
    sites: list[Site]  # with the policy's answers
    target: Target
    options: Options
    sizes: dict[str, int] = field(default_factory=dict)  # to plan for, by symbol

    @property
    def is_lean(self) -> bool:
        return isinstance(self.target, Lean)

    def planner(
        self, joint: fx.GraphModule, origins: Origins, num_fwd_outputs: int, compiler: Compiler
    ) -> Planner:
        compiler = replace(compiler, allowance=self.options.allowance)
        if self.options.measure_costs:
            compiler = replace(compiler, costs=Timings(cache_folder()))
        return Planner(joint, origins, num_fwd_outputs, compiler, slicing=self.options.slicing)

    def outcome(self, plan: Plan, report: GraphReport, usage: Usage, listing: str) -> Outcome:
        return Outcome(report, usage, listing, plan.forms if self.is_lean else ())


@dataclass(frozen=True)
class Outcome:
    report: GraphReport
    usage: Usage
    listing: str
    forms: tuple[Problem, ...]  # come with a lean plan, to look for the others in


def cache_folder() -> Path:
    return Path(dynamo.cache_dir()) / "remat"
