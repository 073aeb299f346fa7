"""What the driver needs of a compiler, and the simpler of the two: ATen."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import fx

from remat._torch import staged
from remat.chunking.run import INTERPRETED
from remat.compile.planner import Plan
from remat.graph.annotations import Site
from remat.passes.inner_backward import recompute_regions
from remat.passes.target import TargetInfo
from remat.plan.objective import Usage

Graphs: TypeAlias = tuple[fx.GraphModule, fx.GraphModule]
Finish: TypeAlias = Callable[[staged.FrontEnd, Graphs], Callable[..., Any]]
"""Takes a forward and a backward graph through the rest of AOTAutograd."""


class Executable(NamedTuple):
    """What a compiler made of a plan."""

    usage: Usage  # as audited
    run: Callable[..., Any] | None  # None if its kernels were not worth building
    cache_key: str = ""  # under which AOTAutograd's cache has it
    usage_for: Callable[[Plan], Usage] | None = None  # audits it for another plan with equal graphs


class Target(NamedTuple):
    """A compiler. It builds the kernels of a plan only if the audited peak is in the given range."""

    info: TargetInfo
    front_end: staged.FrontEnd
    compile: Callable[[Plan, Graphs, Finish, range], Executable]
    is_exact: bool  # whether its peak is always the simulated one
    is_cached: bool = False  # whether its front end takes a `cache_key`
    # Compiles a graph with no backward in the order of its ops, and tells a list of its audited peak.
    in_order: Callable[[list[int]], staged.FrontEnd] | None = None

    def compile_unpartitioned(
        self, gm: fx.GraphModule, inputs: Sequence[Any], sites: Sequence[Site]
    ) -> Callable[..., Any]:
        """Compiles a graph whose outputs need no gradient. It may take gradients of its own."""
        if not any(site.is_backward for site in sites):
            return self.front_end(gm, inputs)
        return self.compile_rewritten(gm, inputs, lambda graph: recompute_regions(graph, sites))[0]

    def compile_rewritten(
        self, gm: fx.GraphModule, inputs: Sequence[Any], rewrite: Callable[[fx.Graph], None]
    ) -> tuple[Callable[..., Any], int]:
        """Compiles such a graph after a pass over its ops. Returns its audited peak too, or else 0."""
        peaks: list[int] = []
        front_end = self.in_order(peaks) if self.in_order else self.front_end
        return staged.compile_rewritten(front_end, gm, inputs, rewrite), max(peaks, default=0)


def compile_to_aten(plan: Plan, graphs: Graphs, finish: Finish, peaks: range) -> Executable:
    """Runs a plan op by op on PyTorch's own kernels, so that the simulation is the audit."""
    usage = plan.solution.usage
    code = finish(staged.aten_front_end, graphs) if usage.peak in peaks else None
    return Executable(usage, code, usage_for=lambda other: other.solution.usage)


_ATEN_INFO = TargetInfo("aten", INTERPRETED)
ATEN = Target(_ATEN_INFO, staged.aten_front_end, compile_to_aten, is_exact=True)
