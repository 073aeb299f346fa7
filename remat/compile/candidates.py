"""A step lowered as it is, and then with more and more of it sliced."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from remat.chunking.choose import chunked_graphs
from remat.chunking.configs import configs_of, description_of
from remat.graph import nodes
from remat.graph.joint import JointGraph
from remat.passes.lower import CONFIGS_KEY, Lowered
from remat.passes.target import TargetInfo
from remat.plan.problem import ChunkConfig, Op, Problem
from remat.plan.solve import Solution

# A tensor this much smaller than the gradients and outputs cannot matter to the peak.
_NEGLIGIBLE = 32
_TOLERANCE = 0.01  # of the peak


class Candidates:
    """Iterates over the problems. Each is made when it is first reached."""

    def __init__(self, joint: JointGraph, compiler: TargetInfo, slicing: bool) -> None:
        self.lowered: list[Lowered] = []
        self.problems: list[Problem] = []
        self._compiler = compiler
        self._source = self._make(joint, slicing)

    def __iter__(self) -> Iterator[Problem]:
        for index in itertools.count():
            if index == len(self.problems):
                if (made := next(self._source, None)) is None:
                    return
                self.lowered.append(made[0])
                self.problems.append(made[1])
            yield self.problems[index]

    def correct(self, solution: Solution) -> bool:
        """Scale the memory of the choice's loops to their audit. Returns whether any changed."""
        audit, ratios = self._compiler.audit_loop, {}
        for op, task in zip(
            solution.problem.ops, self.lowered[solution.candidate].tasks, strict=True
        ):
            if audit and op.config and task.node:
                real = audit(task.node, op.config)
                if abs(real - op.config.scratch) > solution.peak * _TOLERANCE:
                    ratios[description_of(task.node)] = real / op.config.scratch
        for index, lowered in enumerate(self.lowered if ratios else ()):
            ops = (
                _scaled(op, ratios.get(description_of(task.node), 1))
                if op.configs and task.node
                else op
                for op, task in zip(self.problems[index].ops, lowered.tasks, strict=True)
            )
            self.problems[index] = replace(self.problems[index], ops=tuple(ops))
        return bool(ratios)

    def _make(self, joint: JointGraph, slicing: bool) -> Iterator[tuple[Lowered, Problem]]:
        lowered = self._compiler.lower(joint.copy() if slicing else joint)
        whole = lowered.problem.bind(lowered.bounds)
        yield lowered, whole
        if not slicing:
            return
        returned = sum(int(value.size) for value in whole.values if value.returned)
        configs: dict[str, tuple[ChunkConfig, ...]] = {}  # layers share theirs
        for rewriter in chunked_graphs(joint, self._compiler.loop_op, returned // _NEGLIGIBLE):
            for node in filter(nodes.is_loop, rewriter.graph.nodes):
                if description_of(node) not in configs:
                    configs[description_of(node)] = configs_of(node, self._compiler)
                node.meta[CONFIGS_KEY] = configs[description_of(node)]
            lowered = self._compiler.lower(rewriter.joint.copy())
            problem = lowered.problem.bind(lowered.bounds)
            yield (
                lowered,
                replace(
                    problem,
                    whole_cost=whole.cost,
                    whole_forward_cost=whole.forward_cost,
                    overrules=rewriter.overrules,
                ),
            )


def _scaled(op: Op, ratio: float) -> Op:
    configs = tuple(replace(config, scratch=round(ratio * config.scratch)) for config in op.configs)
    return replace(op, configs=configs).with_config(configs[0])
