"""What a compiler is asked to do with a graph, and what comes of it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from remat._torch import dynamo
from remat.graph.origins import Site
from remat.graph.partition import Compiler, Plan, Target
from remat.graph.timings import Timings
from remat.plan.allot import Usage
from remat.plan.parts import Lean
from remat.plan.problem import Problem
from remat.report.records import GraphReport


@dataclass(frozen=True)
class Request:
    sites: list[Site]  # with the policy's answers
    target: Target
    measure_costs: bool
    sizes: dict[str, int] = field(default_factory=dict)  # to plan for, by symbol

    def costed(self, compiler: Compiler) -> Compiler:
        return (
            replace(compiler, timings=Timings(cache_folder())) if self.measure_costs else compiler
        )

    def outcome(self, plan: Plan, report: GraphReport, usage: Usage) -> Outcome:
        return Outcome(report, usage, plan.problem if isinstance(self.target, Lean) else None)


@dataclass(frozen=True)
class Outcome:
    report: GraphReport
    usage: Usage
    problem: Problem | None  # comes with a lean plan, to look for the others in


def cache_folder() -> Path:
    return Path(dynamo.cache_dir()) / "remat"
