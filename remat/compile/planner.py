"""Lowers a joint graph once, and finds its plans.

The search chooses among candidates: the graph whole and, if slicing is allowed, the graph with more and
more of its widest tensors sliced, or in micro-batches. Each is lowered when the search first gets to it.
"""

import copy
import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import fx

from remat.chunking import samples
from remat.chunking.choose import chunked_graphs, tiled_graphs
from remat.chunking.configs import LoopConfigs, description_of
from remat.chunking.redo import REDOES_KEY
from remat.chunking.rewrite import CHUNKED_KEY
from remat.chunking.rewriter import GraphRewriter
from remat.graph import nodes
from remat.graph.joint import JointGraph
from remat.log import stage
from remat.passes.lower import CONFIGS_KEY, DESCRIBE_KEY, Lowered, lower
from remat.passes.target import TargetInfo
from remat.plan.objective import MinSaved, Objective, PeakLimit
from remat.plan.problem import Problem
from remat.plan.solve import Candidates, Solution, solve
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


class _OnDemand:
    """Problems that are made on demand, and can be iterated over any number of times."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        (self._problems,) = itertools.tee(problems, 1)

    def __iter__(self) -> Iterator[Problem]:
        return copy.copy(self._problems)


class Planner:
    """Plans one joint graph for any number of objectives, and searches only once for each."""

    def __init__(self, joint: JointGraph, target: TargetInfo) -> None:
        self._joint, self._target = joint, target
        self._lowered: list[Lowered] = []
        self._found: dict[Objective, tuple[Solution | None, float]] = {}
        self._configs: dict[object, LoopConfigs] = {}  # equal layers share theirs
        self.candidates = Candidates(_OnDemand(self._by_width()))
        if target.slicing:
            one = samples.in_one_pass(joint, target.loop_op, may_guess=target.may_guess)
            in_one_pass = _OnDemand(self._sliced(one))
            self.candidates = self.candidates._replace(
                in_one_pass=in_one_pass,
                in_two_passes=_OnDemand(self._sliced(samples.in_two_passes(joint, target.loop_op))),
                by_class=_OnDemand(self._sliced(self._tiled())),
                last_resort=_OnDemand(self._with_no_room_to_redo(in_one_pass)),
            )

    def solve(self, objective: Objective) -> Solution | None:
        if objective not in self._found:
            start = time.perf_counter()
            _ = self._whole  # so that lowering is not logged as part of the search
            with stage(f"solve for {objective}"):
                solution = solve(self.candidates, objective)
            self._found[objective] = solution, time.perf_counter() - start
        return self._found[objective][0]

    def plan(self, objective: Objective, *, audits_loops: bool = True) -> Plan:
        """Returns the plan for an objective, or the lean plan if the objective cannot be met."""
        if (solution := self.solve(objective)) is None:
            return self.plan(MinSaved(), audits_loops=audits_loops)
        if audits_loops and (ratios := self._loop_errors(solution)):
            scaled = (map(self._scaled, each, itertools.repeat(ratios)) for each in self.candidates)
            solution = solve(Candidates(*map(_OnDemand, scaled)), objective) or solution
        lowered = self._lowered[solution.problem.candidate]
        _check_obeyed(lowered, solution)
        budget = objective.peak if isinstance(objective, PeakLimit) else None
        return Plan(lowered, solution, self._whole, budget, self._found[objective][1])

    @functools.cached_property
    def _whole(self) -> Problem:
        joint, target = self._joint, self._target
        with stage("lower"):
            return self._add(lower(joint.copy() if target.slicing else joint, target))

    def _by_width(self) -> Iterator[Problem]:
        yield self._whole
        if self._target.slicing:
            yield from self._sliced(chunked_graphs(self._joint, self._target.loop_op, self._least))

    def _tiled(self) -> Iterator[GraphRewriter]:
        yield from tiled_graphs(self._joint, self._target.loop_op, self._least)

    @property
    def _least(self) -> int:
        """Returns the bytes of the smallest tensor that is worth slicing."""
        return sum(int(v.size) for v in self._whole.values if v.returned) // _NEGLIGIBLE

    def _sliced(self, rewriters: Iterable[GraphRewriter]) -> Iterator[Problem]:
        whole = self._whole
        for rewriter in rewriters:
            with stage("lower a sliced candidate"):
                rewriter.joint.lint()
                self._configure(list(filter(nodes.is_loop, rewriter.graph.nodes)))
                problem = self._add(lower(rewriter.joint.copy(), self._target))
            problem = replace(problem, whole_cost=whole.cost, whole_forward_cost=whole.forward_cost)
            yield replace(problem, overrules=rewriter.overrules)

    def _with_no_room_to_redo(self, problems: Iterable[Problem]) -> Iterator[Problem]:
        """Yields those that guess, planned as if the guess were sure to be right."""
        for problem in problems:
            ops = list(problem.ops)
            for index, task in enumerate(self._lowered[problem.candidate].tasks):
                if task.node and REDOES_KEY in task.node.meta and (op := ops[index]).configs:
                    config = replace(op.configs[-1], scratch=0, uncounted=op.configs[-1].scratch)
                    ops[index] = replace(op, configs=(config,)).with_config(config)
                    yield replace(problem, ops=tuple(ops))

    def _configure(self, loops: list[fx.Node]) -> None:
        """Gives each loop its configs. One that only redoes the loop before it seldom runs."""
        for node in loops:
            if REDOES_KEY not in node.meta:
                key = description_of(node), *node.meta[CHUNKED_KEY].origins.values()
                if key not in self._configs:
                    self._configs[key] = LoopConfigs(node, self._target)
                configs = self._configs[key]
            free = tuple(replace(config, cost=0.0) for config in configs.all)
            node.meta[CONFIGS_KEY] = free if REDOES_KEY in node.meta else configs.all
            node.meta[DESCRIBE_KEY] = configs.description

    def _add(self, lowered: Lowered) -> Problem:
        self._lowered.append(lowered)
        return replace(lowered.problem.bind(lowered.bounds), candidate=len(self._lowered) - 1)

    def _loop_errors(self, solution: Solution) -> dict[str, float]:
        """Returns audited over simulated scratch space, for each loop where they differ much."""
        audit, ratios = self._target.audit_loop, {}
        tasks = self._lowered[solution.problem.candidate].tasks
        for op, task in zip(solution.problem.ops, tasks, strict=True):
            if audit and op.config and task.node and not op.config.uncounted:
                real = audit(task.node, task.node.meta[DESCRIBE_KEY](op.config), op.config.longest)
                if abs(real - op.config.scratch) > solution.peak * _TOLERANCE:
                    ratios[description_of(task.node)] = real / op.config.scratch
        return ratios

    def _scaled(self, problem: Problem, ratios: dict[str, float]) -> Problem:
        ops = list(problem.ops)
        for index, task in enumerate(self._lowered[problem.candidate].tasks):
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
