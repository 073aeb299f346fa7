"""Puts the plans of an eager step in the user's terms."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from remat.auto.block_plans import BlockPlan, Way, recomputed
from remat.auto.timeline import CallTimeline, Timeline
from remat.compile.advice import GRADIENTS
from remat.compile.describe import over_time
from remat.plan.allocate import Trace
from remat.plan.objective import Usage
from remat.policy.answers import MUSTS, OFFLOADS, RUNS_ONCE
from remat.report.records import Action, GraphReport, Holding, TensorReport
from remat.report.report import Report

_OUTSIDE = "the blocks' inputs, and tensors of the code outside them"


def report_of(
    timeline: Timeline,
    trace: Trace,
    plans: Sequence[BlockPlan],
    usages: Sequence[Usage],
    plain: Sequence[Usage],
    limit: int,
) -> Report:
    """Returns a report in which the whole step is one graph."""
    load, baseline = trace.load(usages), trace.load(plain)
    ends = list(accumulate(map(timeline.seconds_in, timeline.stretches)))
    pairs = list(zip(timeline.calls, plans, strict=True))
    graph = GraphReport(
        compiler="eager",
        budget_bytes=limit,
        peak_bytes=max(load),
        baseline_peak_bytes=max(baseline),
        added_compute=sum(_added_seconds(*pair) for pair in pairs) / (ends[-1] or 1),
        planning_seconds=time.perf_counter() - timeline.started,
        loss_room_bytes=max(tick.guessed for tick in timeline.ticks),
        tensors=tuple(tensor for pair in pairs for tensor in _tensors(*pair)),
        at_peak=tuple(at_peak(trace, usages)),
        caveats=(),
        memory=over_time(ends, load),
        baseline_memory=over_time(ends, baseline),
    )
    return Report((graph,))


def at_peak(trace: Trace, usages: Sequence[Usage]) -> list[Holding]:
    load = trace.load(usages)
    moment = trace.moments[load.index(peak := max(load))]
    outside = moment.seen + moment.guessed
    held = Counter({GRADIENTS: moment.gradients, _OUTSIDE: outside})
    held["tensors inside the blocks"] = peak - held.total()
    return [Holding(what, size) for what, size in held.most_common() if size]


def _added_seconds(call: CallTimeline, plan: BlockPlan) -> float:
    times = 1 + (plan.way is Way.NESTED)
    return times * call.seconds_of(recomputed(call, plan))


def _tensors(call: CallTimeline, plan: BlockPlan) -> Iterator[TensorReport]:
    again = set(recomputed(call, plan))
    for at in call.forward:
        tick = call.step.ticks[at]
        if tick.key is None or not tick.makes:
            continue
        answer = call.call.answers.get(tick.key)
        answer = answer if answer in MUSTS or not plan.is_lean else None
        is_wanted = plan.way is Way.PLAIN and not call.wanted.keys().isdisjoint(tick.makes)
        action: Action
        if at in again:
            action, reason = "recomputed", "to fit the budget"
        elif answer in OFFLOADS or (plan.offloads and tick.key in plan.saves):
            action, reason = "offloaded", "to fit the budget"
        elif is_wanted or tick.key in plan.saves or answer in RUNS_ONCE:
            action, reason = "saved", "faster than recomputing"
        else:
            continue
        yield TensorReport(
            name=f"{tick.key[0].__name__}_{tick.key[1]}",
            op=str(tick.key[0]),
            module=call.call.path,
            source=tick.source,
            bytes=sum(storage.size for storage in tick.makes),
            action=action,
            recomputes=(1 + (plan.way is Way.NESTED)) * (at in again),
            reason=f"policy: {answer.name}" if answer else reason,
        )
