"""A step lowered as it is, and then with more and more of it sliced."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from remat.chunking.choose import drafts
from remat.chunking.configs import cuts_of, description_of
from remat.graph import nodes
from remat.graph.joint import Step
from remat.passes.lower import CUTS_KEY, Lowered
from remat.passes.target import Compiler
from remat.plan.problem import Cut, Op, Problem
from remat.plan.solve import Choice

# A tensor this much smaller than the gradients and outputs cannot matter to the peak.
_NEGLIGIBLE = 32
_TOLERANCE = 0.01  # of the peak


class Forms:
    """Iterates over the problems. Each is made when it is first reached."""

    def __init__(self, step: Step, compiler: Compiler, slicing: bool) -> None:
        self.lowered: list[Lowered] = []
        self.problems: list[Problem] = []
        self._compiler = compiler
        self._source = self._make(step, slicing)

    def __iter__(self) -> Iterator[Problem]:
        for index in itertools.count():
            if index == len(self.problems):
                if (made := next(self._source, None)) is None:
                    return
                self.lowered.append(made[0])
                self.problems.append(made[1])
            yield self.problems[index]

    def correct(self, choice: Choice) -> bool:
        """Scale the memory of the choice's loops to their audit. Returns whether any changed."""
        audit, ratios = self._compiler.audit_loop, {}
        for op, task in zip(choice.problem.ops, self.lowered[choice.form].tasks, strict=True):
            if audit and op.cut and task.node:
                real = audit(task.node, op.cut)
                if abs(real - op.cut.scratch) > choice.peak * _TOLERANCE:
                    ratios[description_of(task.node)] = real / op.cut.scratch
        for index, lowered in enumerate(self.lowered if ratios else ()):
            ops = (
                _scaled(op, ratios.get(description_of(task.node), 1))
                if op.cuts and task.node
                else op
                for op, task in zip(self.problems[index].ops, lowered.tasks, strict=True)
            )
            self.problems[index] = replace(self.problems[index], ops=tuple(ops))
        return bool(ratios)

    def _make(self, step: Step, slicing: bool) -> Iterator[tuple[Lowered, Problem]]:
        lowered = self._compiler.lower(step.copy() if slicing else step)
        whole = lowered.problem.bind(lowered.bounds)
        yield lowered, whole
        if not slicing:
            return
        returned = sum(int(value.size) for value in whole.values if value.returned)
        cuts: dict[str, tuple[Cut, ...]] = {}  # layers share theirs
        for draft in drafts(step, self._compiler.loop_op, returned // _NEGLIGIBLE):
            for node in filter(nodes.is_loop, draft.graph.nodes):
                if description_of(node) not in cuts:
                    cuts[description_of(node)] = cuts_of(node, self._compiler)
                node.meta[CUTS_KEY] = cuts[description_of(node)]
            lowered = self._compiler.lower(draft.step.copy())
            problem = lowered.problem.bind(lowered.bounds)
            yield (
                lowered,
                replace(
                    problem,
                    whole_cost=whole.cost,
                    whole_forward_cost=whole.forward_cost,
                    overrules=draft.overrules,
                ),
            )


def _scaled(op: Op, ratio: float) -> Op:
    cuts = tuple(replace(cut, scratch=round(ratio * cut.scratch)) for cut in op.cuts)
    return replace(op, cuts=cuts).with_cut(cuts[0])
