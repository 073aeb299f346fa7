"""The pass: a joint graph in, a plan, and forward and backward graphs out."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TypeAlias

from torch import fx

from remat._torch import aot
from remat.budget import Bytes, Least, Share
from remat.chunking.configs import apply_config
from remat.compile.candidates import Candidates
from remat.graph import nodes
from remat.graph.annotations import Annotations
from remat.graph.joint import JointGraph, analyze
from remat.passes.emit import emit
from remat.passes.lower import Lowered
from remat.passes.target import TargetInfo
from remat.plan.parts import MinSaved, Within, lean, within
from remat.plan.problem import Problem, Schedule
from remat.plan.simulate import Simulation
from remat.plan.solve import Solution, least, plain, unbudgeted, under
from remat.policy.answers import CheckpointPolicy
from remat.policy.safety import cannot_recompute

Target: TypeAlias = Bytes | Share | Least | MinSaved | Within | None
"""What to plan one graph for."""

# Eager cross-entropy takes three times its input, and `square().mean()` four. One is the tangent.
_LOSS_TEMPORARIES = 3


@dataclass(frozen=True)
class Plan:
    lowered: Lowered
    solution: Solution
    candidates: tuple[Problem, ...]  # those that were looked at, from the one with nothing sliced
    slicing: bool  # whether that was allowed
    budget: int | None  # what was asked for, in bytes
    loss_room: int  # what a loss outside the graph may need, beyond the tangents
    seconds: float

    @property
    def problem(self) -> Problem:
        return self.solution.problem

    @property
    def schedule(self) -> Schedule:
        return self.solution.schedule

    @property
    def simulation(self) -> Simulation:
        return self.solution.simulation

    @property
    def added_cost(self) -> float:
        return self.solution.added_cost

    @property
    def baseline_peak(self) -> int:
        """With every op run once, whole."""
        return plain(self.candidates[0]).peak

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
        self,
        module: fx.GraphModule,
        annotations: Annotations,
        num_fwd_outputs: int,
        compiler: TargetInfo,
        *,
        slicing: bool = False,
    ) -> None:
        self._started, self._slicing = time.perf_counter(), slicing
        self._joint = analyze(module, annotations, num_fwd_outputs)
        self.candidates = Candidates(self._joint, compiler, slicing)

    def plan(self, target: Target) -> Plan:
        """The fastest plan within the budget or, if there is none, the smallest."""
        candidates = self.candidates
        limit = target.count if isinstance(target, Bytes) else None
        if isinstance(target, Share):
            limit = int(target.fraction * unbudgeted(candidates).peak)
        room = 0 if limit is None else _loss_room(self._joint)

        def choose() -> Solution:
            return _choose(candidates, target) if limit is None else under(candidates, limit, room)

        if candidates.correct(solution := choose()):
            solution = choose()
        lowered = candidates.lowered[solution.candidate]
        _check_obeyed(lowered, solution.simulation)
        seconds = time.perf_counter() - self._started
        return Plan(
            lowered, solution, tuple(candidates.problems), self._slicing, limit, room, seconds
        )


def _choose(candidates: Candidates, target: Target) -> Solution:
    if isinstance(target, Within):
        return within(candidates, target) or lean(candidates, MinSaved())
    if isinstance(target, MinSaved):
        return lean(candidates, target)
    return unbudgeted(candidates) if target is None else least(candidates)


def emit_plan(
    module: fx.GraphModule, plan: Plan, static_inputs: list[int] | None, compiler: TargetInfo
) -> tuple[fx.GraphModule, fx.GraphModule]:
    for op, task in zip(plan.problem.ops, plan.lowered.tasks, strict=True):
        if op.config and task.node:
            apply_config(task.node, op.config, compiler)
    return emit(module, plan.lowered, plan.solution, static_inputs or [], compiler.fix_layout)


def _loss_room(joint: JointGraph) -> int:
    """A graph with no scalar output to differentiate leaves its loss to eager code."""
    tangents = [node for node in joint.graph.nodes if aot.is_tangent(node) and nodes.numel(node)]
    if any(nodes.numel(node) == 1 for node in tangents):
        return 0
    return _LOSS_TEMPORARIES * max(map(nodes.nbytes, tangents), default=0)


def _check_obeyed(lowered: Lowered, simulation: Simulation) -> None:
    for value in sorted(simulation.saved):
        node = lowered.sources[value]
        if node is None or not nodes.tensors(node) or nodes.is_seed(node):
            continue
        annotation, reason = (
            lowered.joint.annotations[node],
            nodes.why_once(nodes.producer_of(node)),
        )
        if annotation.answer is CheckpointPolicy.MUST_RECOMPUTE and reason and nodes.nbytes(node):
            raise cannot_recompute(annotation.op, annotation.source, reason)
