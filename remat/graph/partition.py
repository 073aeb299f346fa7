"""The pass: a joint graph in, a plan, and forward and backward graphs out."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import fx

from remat._torch import aot
from remat.graph import nodes
from remat.graph.emit import FixLayout, emit
from remat.graph.fusion import Fusion, Kind, fuse
from remat.graph.lower import Lowered, Scratch, lower
from remat.graph.origins import Origins
from remat.graph.scratch import scratch_bytes
from remat.graph.step import Step, read_step
from remat.graph.timings import Timings
from remat.plan.budget import Bytes, Least, Share
from remat.plan.parts import Lean, Within, lean, within
from remat.plan.problem import Problem, Schedule
from remat.plan.search import fastest, smallest
from remat.plan.simulate import Simulation, check, simulate
from remat.policy.answers import CheckpointPolicy
from remat.policy.safety import cannot_recompute

Target: TypeAlias = Bytes | Share | Least | Lean | Within | None
"""What to plan one graph for."""

# Eager cross-entropy takes three times its input, and `square().mean()` four. One is the tangent.
_LOSS_TEMPORARIES = 3


@dataclass(frozen=True)
class Compiler:
    """What the pass has to know of whatever runs its graphs."""

    name: str
    kind: Callable[[fx.Node], Kind] | None = None  # None if it fuses nothing
    scratch: Scratch = scratch_bytes
    fix_layout: FixLayout | None = None
    timings: Timings | None = None  # None if costs are estimated


ATEN = Compiler("aten")


@dataclass(frozen=True)
class Plan:
    lowered: Lowered
    problem: Problem  # with its sizes bound
    schedule: Schedule
    simulation: Simulation
    budget: int | None  # what was asked for, in bytes
    loss_room: int  # what a loss outside the graph may need, beyond the tangents
    seconds: float

    @property
    def baseline_peak(self) -> int:
        """With every op run once."""
        return simulate(self.problem, tuple(range(len(self.problem.ops)))).peak

    @property
    def room_left(self) -> int:
        """How much of `loss_room` the plan leaves."""
        if self.budget is None:
            return 0
        spare = self.budget - self.simulation.memory[self.simulation.boundary]
        return max(min(self.loss_room, spare), 0)


class Planner:
    """Plans one joint graph, for as many targets as are asked of it."""

    def __init__(
        self, joint: fx.GraphModule, origins: Origins, num_fwd_outputs: int, compiler: Compiler
    ) -> None:
        self._started = time.perf_counter()
        step = read_step(joint, origins, num_fwd_outputs)
        fusion = fuse(step, compiler.kind) if compiler.kind else Fusion()
        self._lowered = lower(step, fusion, compiler.scratch, compiler.timings)

    def plan(self, target: Target) -> Plan:
        """The fastest plan within the budget or, if there is none, the smallest."""
        lowered = self._lowered
        problem = lowered.problem.bind(lowered.bounds)
        limit = target.count if isinstance(target, Bytes) else None
        if isinstance(target, Share):
            limit = int(target.fraction * simulate(problem, fastest(problem)).peak)
        room = 0 if limit is None else _loss_room(lowered.step)
        schedule = _search(problem, target) if limit is None else fastest(problem, limit, room)
        simulation = check(problem, schedule)
        _check_obeyed(lowered, simulation)
        seconds = time.perf_counter() - self._started
        return Plan(lowered, problem, schedule, simulation, limit, room, seconds)


def _search(problem: Problem, target: Target) -> Schedule:
    if isinstance(target, Within):
        return within(problem, target) or lean(problem, Lean())
    if isinstance(target, Lean):
        return lean(problem, target)
    return fastest(problem) if target is None else smallest(problem)


def emit_plan(
    joint: fx.GraphModule,
    plan: Plan,
    num_fwd_outputs: int,
    static_inputs: list[int] | None,
    compiler: Compiler,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    return emit(
        joint,
        plan.lowered,
        plan.schedule,
        num_fwd_outputs,
        static_inputs or [],
        compiler.fix_layout,
    )


def _loss_room(step: Step) -> int:
    """A graph with no scalar output to differentiate leaves its loss to eager code."""
    tangents = [node for node in step.graph.nodes if aot.is_tangent(node) and nodes.numel(node)]
    if any(nodes.numel(node) == 1 for node in tangents):
        return 0
    return _LOSS_TEMPORARIES * max(map(nodes.nbytes, tangents), default=0)


def _check_obeyed(lowered: Lowered, simulation: Simulation) -> None:
    for value in sorted(simulation.saved):
        node = lowered.sources[value]
        if node is None or not nodes.tensors(node) or nodes.is_seed(node):
            continue
        origin, reason = lowered.step.origins[node], nodes.why_once(nodes.producer_of(node))
        if origin.answer is CheckpointPolicy.MUST_RECOMPUTE and reason and nodes.nbytes(node):
            raise cannot_recompute(origin.op, origin.source, reason)
