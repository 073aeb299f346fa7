"""What a compiler is asked to do with a graph."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from remat._torch import dynamo
from remat.graph.origins import Site
from remat.graph.partition import Compiler
from remat.graph.timings import Timings
from remat.plan.budget import Budget


@dataclass(frozen=True)
class Request:
    sites: list[Site]  # with the policy's answers
    budget: Budget
    measure_costs: bool

    def costed(self, compiler: Compiler) -> Compiler:
        return (
            replace(compiler, seconds=Timings(cache_folder())) if self.measure_costs else compiler
        )


def cache_folder() -> Path:
    return Path(dynamo.cache_dir()) / "remat"
