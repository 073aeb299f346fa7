"""Lowers a joint graph once, and finds its plans.

The search chooses among candidates: the graph whole and, if slicing is allowed, the graph with more and
more of its widest tensors sliced. Each candidate is lowered when the search first gets to it.
"""

import copy
import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from remat.chunking.choose import chunked_graphs
from remat.chunking.configs import configs_of, description_of
from remat.graph import nodes
from remat.graph.joint import JointGraph
from remat.log import stage
from remat.passes.lower import CONFIGS_KEY, Lowered, lower
from remat.passes.target import TargetInfo
from remat.plan.objective import MinSaved, Objective, PeakLimit
from remat.plan.problem import ChunkConfig, Problem
from remat.plan.solve import Solution, solve
from remat.policy.answers import CheckpointPolicy
from remat.policy.safety import cannot_recompute

# A tensor this much smaller than the gradients and outputs cannot matter to the peak.
_NEGLIGIBLE = 32
_TOLERANCE = 0.01  # of the peak, by which a loop's audit may differ from its simulation


@dataclass(frozen=True)
class Plan:
    """A solution, with the graph that it is for. It is all that emitting and reporting need."""

    lowered: Lowered
    solution: Solution
    whole: Problem  # the candidate with nothing sliced
    budget: int | None  # the peak that was asked for
    seconds: float  # that planning took

    @property
    def problem(self) -> Problem:
        return self.solution.problem


class Candidates:
    """Problems that are made on demand, and can be iterated over any number of times."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        (self._problems,) = itertools.tee(problems, 1)

    def __iter__(self) -> Iterator[Problem]:
        return copy.copy(self._problems)


class Planner:
    """Plans one joint graph for any number of objectives, and searches only once for each."""

    def __init__(self, joint: JointGraph, target: TargetInfo) -> None:
        self._target = target
        self._lowered: list[Lowered] = []
        self._found: dict[Objective, tuple[Solution | None, float]] = {}
        self.candidates = Candidates(self._lower(joint))

    def solve(self, objective: Objective) -> Solution | None:
        if objective not in self._found:
            start = time.perf_counter()
            next(iter(self.candidates))  # so that lowering is not logged as part of the search
            with stage(f"solve for {objective}"):
                solution = solve(self.candidates, objective)
            self._found[objective] = solution, time.perf_counter() - start
        return self._found[objective][0]

    def plan(self, objective: Objective, *, audits_loops: bool = True) -> Plan:
        """Returns the plan for an objective, or the lean plan if the objective cannot be met."""
        if (solution := self.solve(objective)) is None:
            return self.plan(MinSaved(), audits_loops=audits_loops)
        if audits_loops and (ratios := self._loop_errors(solution)):
            scaled = (self._scaled(i, problem, ratios) for i, problem in enumerate(self.candidates))
            solution = solve(Candidates(scaled), objective) or solution
        lowered, whole = self._lowered[solution.candidate], next(iter(self.candidates))
        _check_obeyed(lowered, solution)
        budget = objective.peak if isinstance(objective, PeakLimit) else None
        return Plan(lowered, solution, whole, budget, self._found[objective][1])

    def _lower(self, joint: JointGraph) -> Iterator[Problem]:
        target = self._target
        with stage("lower"):
            whole = self._add(lower(joint.copy() if target.slicing else joint, target))
        yield whole
        least = sum(int(value.size) for value in whole.values if value.returned) // _NEGLIGIBLE
        configs: dict[str, tuple[ChunkConfig, ...]] = {}  # equal layers share theirs
        for rewriter in chunked_graphs(joint, target.loop_op, least) if target.slicing else ():
            with stage("lower a sliced candidate"):
                rewriter.joint.lint()
                for node in filter(nodes.is_loop, rewriter.graph.nodes):
                    if (description := description_of(node)) not in configs:
                        configs[description] = configs_of(node, target)
                    node.meta[CONFIGS_KEY] = configs[description]
                problem = self._add(lower(rewriter.joint.copy(), target))
            problem = replace(problem, whole_cost=whole.cost, whole_forward_cost=whole.forward_cost)
            yield replace(problem, overrules=rewriter.overrules)

    def _add(self, lowered: Lowered) -> Problem:
        self._lowered.append(lowered)
        return lowered.problem.bind(lowered.bounds)

    def _loop_errors(self, solution: Solution) -> dict[str, float]:
        """Returns audited over simulated scratch space, for each loop where they differ much."""
        audit, ratios = self._target.audit_loop, {}
        tasks = self._lowered[solution.candidate].tasks
        for op, task in zip(solution.problem.ops, tasks, strict=True):
            if audit and op.config and task.node:
                real = audit(task.node, op.config.longest)
                if abs(real - op.config.scratch) > solution.peak * _TOLERANCE:
                    ratios[description_of(task.node)] = real / op.config.scratch
        return ratios

    def _scaled(self, candidate: int, problem: Problem, ratios: dict[str, float]) -> Problem:
        ops = list(problem.ops)
        for index, task in enumerate(self._lowered[candidate].tasks):
            if (op := ops[index]).configs and task.node:
                ratio = ratios.get(description_of(task.node), 1)
                configs = tuple(replace(c, scratch=round(ratio * c.scratch)) for c in op.configs)
                ops[index] = replace(op, configs=configs).with_config(configs[0])
        return replace(problem, ops=tuple(ops))


def _check_obeyed(lowered: Lowered, solution: Solution) -> None:
    """Raises if the policy says MUST_RECOMPUTE of a saved tensor whose op cannot run again."""
    for value in sorted(solution.simulation.saved):
        node = lowered.sources[value]
        if node is None or not nodes.tensors(node) or nodes.is_seed(node):
            continue
        asked, reason = lowered.joint.annotations[node], nodes.why_once(nodes.producer_of(node))
        if asked.answer is CheckpointPolicy.MUST_RECOMPUTE and reason and nodes.nbytes(node):
            raise cannot_recompute(asked.op, asked.source, reason)
