"""Puts a plan in the user's terms."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from remat.chunking.rewrite import CHUNKED_KEY, LoopInfo
from remat.compile import advice
from remat.compile.holdings import at_peak
from remat.compile.planner import Plan
from remat.graph import nodes
from remat.graph.joint import PROTECTS_KEY
from remat.offload.storage import can_leave
from remat.passes.lower import Role
from remat.plan.problem import Ban
from remat.plan.simulate import finishing_times
from remat.plan.solve import Solution, run_once
from remat.policy.answers import OFFLOADS, RECOMPUTES, RUNS_ONCE, CheckpointPolicy
from remat.report.records import Action, GraphReport, SliceReport, TensorReport

_MOMENTS = 160


def describe(plan: Plan, *, is_least: bool = False) -> GraphReport:
    """Returns a plan's report. One that `is_least` gets the advice that a `BudgetError` quotes."""
    simulation, step_cost = plan.solution.simulation, plan.whole.cost
    baseline = run_once(plan.whole)
    return GraphReport(
        compiler=plan.lowered.target.name,
        budget_bytes=plan.budget,
        peak_bytes=simulation.peak,
        baseline_peak_bytes=baseline.peak,
        added_compute=plan.solution.added_cost / step_cost if step_cost else 0.0,
        planning_seconds=plan.seconds,
        loss_room_bytes=advice.room_left(plan),
        tensors=tuple(_tensors(plan)),
        at_peak=tuple(at_peak(plan)),
        caveats=tuple(advice.caveats(plan)),
        sizes={f"the data-dependent {name}": n for name, n in advice.data_dependent(plan).items()},
        sliced=tuple(_loops(plan)),
        advice=tuple(advice.ways_to_less(plan, is_least=is_least)),
        memory=_over_time(plan.solution),
        baseline_memory=_over_time(baseline),
    )


def _over_time(solution: Solution) -> tuple[int, ...]:
    ends = finishing_times(solution.problem, solution.schedule)
    return over_time(ends, solution.simulation.memory)


def over_time(ends: Sequence[float], memory: Sequence[int]) -> tuple[int, ...]:
    """Returns the most that is held in each equal part of the time, given when each holding ends."""
    moments = [min(int(_MOMENTS * end / (ends[-1] or 1)), _MOMENTS - 1) for end in ends]
    most = [0] * _MOMENTS
    for first, last, held in zip([0, *moments], moments, memory, strict=False):
        most[first : last + 1] = [max(other, held) for other in most[first : last + 1]]
    return tuple(most)


def _loops(plan: Plan) -> Iterator[SliceReport]:
    for index, (op, task) in enumerate(zip(plan.problem.ops, plan.lowered.tasks, strict=True)):
        if op.config and task.node and CHUNKED_KEY in task.node.meta:
            chunked: LoopInfo = task.node.meta[CHUNKED_KEY]
            where = chunked.annotation.op, chunked.annotation.module, chunked.annotation.source
            when: Any = "forward, with its gradients" if chunked.takes_gradients else "forward"
            when = when if index < plan.problem.boundary else "backward"
            yield SliceReport(*where, chunked.bytes, op.config.count, when)


def _tensors(plan: Plan) -> list[TensorReport]:
    lowered, joint = plan.lowered, plan.lowered.joint
    runs, saved = Counter(plan.solution.schedule), plan.solution.simulation.saved
    away = {move.value for move in plan.solution.transfers.sends}
    found: dict[fx.Node, TensorReport] = {}
    for value, node in enumerate(lowered.sources):
        op = plan.problem.producers[value]
        if node is None or op >= plan.problem.boundary or not nodes.tensors(node):
            continue
        if node in joint.guards:
            continue  # the copy of a bias or the like is no activation, and no policy has a say in it
        if value in away:
            found[node] = _tensor(plan, node, "offloaded", 0, _why_offloaded(plan, node))
            continue
        repeats = runs[op] - 1 if plan.problem.ops[op].reload is None else 0
        if lowered.tasks[op].role is Role.SNAPSHOT and value in saved:
            reason = "a copy of an input that forward overwrites"
            found[node] = _tensor(plan, node, "saved", 0, reason)
        elif value in saved:
            found[node] = _tensor(plan, node, "saved", repeats, _why_saved(plan, node, value))
        elif repeats:
            found[node] = _tensor(plan, node, "recomputed", repeats, _why_recomputed(plan, node))
    for node in lowered.fusion.rederived - found.keys():
        if any(reader not in joint.forward for reader in nodes.readers(node)):
            asked = joint.annotations[node].answer in RECOMPUTES
            reason = _why_recomputed(plan, node) if asked else "it fuses into its reader for free"
            found[node] = _tensor(plan, node, "recomputed", 1, reason)
    return [found[node] for node in joint.graph.nodes if node in found]


def _tensor(
    plan: Plan, node: fx.Node, action: Action, recomputes: int, reason: str
) -> TensorReport:
    annotation = plan.lowered.joint.annotations[node]
    return TensorReport(
        name=annotation.name or node.name,
        op=annotation.op,
        module=annotation.module,
        source=annotation.source,
        bytes=nodes.nbytes(node),
        action=action,
        recomputes=recomputes,
        reason=reason,
    )


def _why_saved(plan: Plan, node: fx.Node, value: int) -> str:
    answer = plan.lowered.joint.annotations[node].answer
    producer = nodes.producer_of(node)
    if answer is not None and answer in OFFLOADS:
        return f"policy: {answer.name}, but {_why_not_offloaded(plan, node, value)}"
    if answer is not None and answer in RUNS_ONCE:
        return f"policy: {answer.name}"
    if plan.lowered.joint.recompute_ban(producer) is Ban.HARD:
        if nodes.is_loop(producer) and nodes.ONCE_KEY in producer.meta:
            return "a gradient that forward has taken"
        if nodes.is_loop(producer):
            return "it is sliced together with an op that runs once"
        if PROTECTS_KEY in producer.meta:
            return "the caller could write to what it is a clone of"
        return nodes.why_once(producer) or "rounding could change its choice on a second run"
    if answer is CheckpointPolicy.PREFER_RECOMPUTE:
        return "the budget overruled PREFER_RECOMPUTE"
    if plan.problem.values[value].returned:
        return "the caller holds it anyway"
    return "faster than recomputing"


def _why_not_offloaded(plan: Plan, node: fx.Node, value: int) -> str:
    lowered, problem = plan.lowered, plan.problem
    if not can_leave(lowered.joint.device, lowered.target.offload.folder_of(lowered.joint, node)):
        return "a CPU tensor is kept unless there is an offload_dir"
    if problem.values[value].returned:
        return "the caller holds it anyway"
    if problem.ops[problem.producers[value]].offload_ban or not problem.sizes[value]:
        return "it is not a tensor that can move"
    return "the budget overruled it"


def _why_offloaded(plan: Plan, node: fx.Node) -> str:
    answer = plan.lowered.joint.annotations[node].answer
    asked = answer and answer in OFFLOADS and f"policy: {answer.name}"
    return asked or _why_recomputed(plan, node)


def _why_recomputed(plan: Plan, node: fx.Node) -> str:
    answer = plan.lowered.joint.annotations[node].answer
    if answer is None:
        return "to fit the budget"
    return ("policy: " if answer in RECOMPUTES else "the budget overruled ") + answer.name
