"""The pass: a joint graph in, a plan, and forward and backward graphs out."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TypeAlias

from torch import fx

from remat._torch import aot
from remat.budget import Bytes, Least, Share
from remat.chunking.configs import apply_cut
from remat.compile.candidates import Forms
from remat.graph import nodes
from remat.graph.annotations import Origins
from remat.graph.joint import Step, read_step
from remat.passes.emit import emit
from remat.passes.lower import Lowered
from remat.passes.target import Compiler
from remat.plan.parts import Lean, Within, lean, within
from remat.plan.problem import Problem, Schedule
from remat.plan.simulate import Simulation
from remat.plan.solve import Choice, least, plain, unbudgeted, under
from remat.policy.answers import CheckpointPolicy
from remat.policy.safety import cannot_recompute

Target: TypeAlias = Bytes | Share | Least | Lean | Within | None
"""What to plan one graph for."""

# Eager cross-entropy takes three times its input, and `square().mean()` four. One is the tangent.
_LOSS_TEMPORARIES = 3


@dataclass(frozen=True)
class Plan:
    lowered: Lowered
    choice: Choice
    forms: tuple[Problem, ...]  # those that were looked at, from the one with nothing sliced
    slicing: bool  # whether that was allowed
    budget: int | None  # what was asked for, in bytes
    loss_room: int  # what a loss outside the graph may need, beyond the tangents
    seconds: float

    @property
    def problem(self) -> Problem:
        return self.choice.problem

    @property
    def schedule(self) -> Schedule:
        return self.choice.schedule

    @property
    def simulation(self) -> Simulation:
        return self.choice.simulation

    @property
    def added_cost(self) -> float:
        return self.choice.added_cost

    @property
    def baseline_peak(self) -> int:
        """With every op run once, whole."""
        return plain(self.forms[0]).peak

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
        joint: fx.GraphModule,
        origins: Origins,
        num_fwd_outputs: int,
        compiler: Compiler,
        *,
        slicing: bool = False,
    ) -> None:
        self._started, self._slicing = time.perf_counter(), slicing
        self._step = read_step(joint, origins, num_fwd_outputs)
        self.forms = Forms(self._step, compiler, slicing)

    def plan(self, target: Target) -> Plan:
        """The fastest plan within the budget or, if there is none, the smallest."""
        forms = self.forms
        limit = target.count if isinstance(target, Bytes) else None
        if isinstance(target, Share):
            limit = int(target.fraction * unbudgeted(forms).peak)
        room = 0 if limit is None else _loss_room(self._step)

        def choose() -> Choice:
            return _choose(forms, target) if limit is None else under(forms, limit, room)

        if forms.correct(choice := choose()):
            choice = choose()
        lowered = forms.lowered[choice.form]
        _check_obeyed(lowered, choice.simulation)
        seconds = time.perf_counter() - self._started
        return Plan(lowered, choice, tuple(forms.problems), self._slicing, limit, room, seconds)


def _choose(forms: Forms, target: Target) -> Choice:
    if isinstance(target, Within):
        return within(forms, target) or lean(forms, Lean())
    if isinstance(target, Lean):
        return lean(forms, target)
    return unbudgeted(forms) if target is None else least(forms)


def emit_plan(
    joint: fx.GraphModule, plan: Plan, static_inputs: list[int] | None, compiler: Compiler
) -> tuple[fx.GraphModule, fx.GraphModule]:
    for op, task in zip(plan.problem.ops, plan.lowered.tasks, strict=True):
        if op.cut and task.node:
            apply_cut(task.node, op.cut, compiler)
    return emit(joint, plan.lowered, plan.choice, static_inputs or [], compiler.fix_layout)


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
