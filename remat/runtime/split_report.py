"""Reports on the pieces of a split graph as on one graph."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from remat._torch import aot
from remat.compile.advice import GRADIENTS
from remat.compile.describe import over_time
from remat.compile.driver import CompiledPlan, GraphUnit
from remat.plan.allocate import Trace
from remat.plan.objective import UNLIMITED, Fastest, MinSaved, Objective, RunOnce, Usage
from remat.plan.solve import budgets_between
from remat.plan.units import CallSite, assign_plans
from remat.report.records import GraphReport, Holding, Point, TensorReport
from remat.runtime.layouts import usages_of
from remat.runtime.shapes import Sizes
from remat.runtime.split import Gradients, Split

_BETWEEN = "tensors between blocks"


def joined(
    split: Split, plans: Sequence[CompiledPlan], gradients: Gradients, limit: int = UNLIMITED
) -> CompiledPlan:
    """Returns one plan that describes those of all the pieces. It cannot run.

    Like any graph's, its figures leave out the gradients that an earlier pass has made.
    """
    bounds, usages = plans[0].bounds, [plan.usage for plan in plans]
    trace, reports = split.trace(bounds, gradients).without_carried(), [p.report for p in plans]
    once = usages_of(split, bounds, RunOnce())
    plain = [own if not own.price else other for own, other in zip(usages, once, strict=True)]
    load, baseline = trace.load(usages), trace.load(plain)
    seconds = [plan.seconds for plan in plans]
    added = [plan.seconds * plan.report.added_compute for plan in plans]
    with aot.planning_for(bounds):
        tensors = tuple(_tensors(split, reports))
    report = GraphReport(
        compiler=reports[0].compiler,
        budget_bytes=limit - gradients.carried if limit < UNLIMITED else None,
        peak_bytes=max(load),
        baseline_peak_bytes=max(baseline),
        added_compute=sum(added) / (sum(seconds) or 1),
        planning_seconds=sum(plan.report.planning_seconds for plan in set(plans)),
        loss_room_bytes=0,
        tensors=tensors,
        at_peak=tuple(_at_peak(trace, plans)),
        caveats=tuple(dict.fromkeys(caveat for each in reports for caveat in each.caveats)),
        sizes=reports[0].sizes,
        sliced=tuple(
            replace(loop, module=piece.remap.path(loop.module))
            for piece, each in zip(split.pieces, reports, strict=True)
            for loop in each.sliced
        ),
        advice=max(reports, key=lambda each: each.peak_bytes).advice,
        memory=over_time(_finishing_times(seconds, added), load),
        baseline_memory=over_time(_finishing_times(seconds, [0.0] * len(plans)), baseline),
    )
    uses = Counter(plan.listing for plan in plans)
    listing = "\n".join(f"# piece, run {count}x\n{text}" for text, count in uses.items())
    usage = Usage(max(load), 0, 0, sum(usage.price for usage in usages))
    return CompiledPlan(usage, usage, report, listing, bounds, sum(seconds))


def curve_of(split: Split, gradients: Gradients) -> Iterator[Point]:
    """Yields what a graph of fixed sizes would cost under a range of budgets, by estimates."""
    trace, preview = split.trace({}, gradients), functools.cache(GraphUnit.preview)
    low, high = (max(trace.load(usages_of(split, {}, goal))) for goal in (MinSaved(), Fastest()))
    for limit in (low, *budgets_between(low, high), UNLIMITED):
        plans = previews_within(split, {}, limit, gradients, preview)
        added = sum(plan.seconds * plan.report.added_compute for plan in plans)
        peak = max(trace.load([plan.usage for plan in plans]))
        yield Point(peak, added / (sum(plan.seconds for plan in plans) or 1))


def previews_within(
    split: Split,
    bounds: Sizes,
    limit: int,
    gradients: Gradients,
    preview: Callable[[GraphUnit, Objective], CompiledPlan] | None = None,
    lean: Sequence[Objective] = (),
) -> list[CompiledPlan]:
    """Returns each piece's plan under a limit, by estimates. `lean` is what each falls back on."""
    trace, units = split.trace(bounds, gradients), [p.graph.at(bounds) for p in split.pieces]
    preview, lean = preview or functools.cache(GraphUnit.preview), lean or [MinSaved()] * len(units)
    calls = [CallSite(preview(*pair).usage, pair[0]) for pair in zip(units, lean, strict=True)]
    chosen = assign_plans(trace, calls, limit, prepares=False)
    return [preview(unit, chosen.get(call, lean[call])) for call, unit in enumerate(units)]


def _tensors(split: Split, reports: Sequence[GraphReport]) -> Iterator[TensorReport]:
    for piece, report in zip(split.pieces, reports, strict=True):
        yield from (replace(t, module=piece.remap.path(t.module)) for t in report.tensors)
        for node in (node for node in piece.makes if node in split.annotations):
            made = split.annotations[node]
            where = made.name or node.name, made.op, made.module, made.source
            yield TensorReport(*where, split.size_of(node), "saved", 0, "a later block's input")


def _at_peak(trace: Trace, plans: Sequence[CompiledPlan]) -> list[Holding]:
    """Returns what is held at the peak, largest first."""
    load = trace.load([plan.usage for plan in plans])
    at = load.index(max(load))
    moment = trace.moments[at]
    held = Counter({_BETWEEN: moment.seen, GRADIENTS: moment.gradients})
    for span, plan in zip(trace.spans, plans, strict=True):
        if span.start < at < span.end:
            held["tensors that other blocks have saved"] += plan.usage.saved
        elif at in (span.start, span.end):
            held.update({part.what: part.bytes for part in plan.report.at_peak})
    held[_BETWEEN] += load[at] - held.total()  # a piece's own peak counts its results too
    return [Holding(what, size) for what, size in held.most_common() if size > 0]


def _finishing_times(seconds: Sequence[float], added: Sequence[float]) -> list[float]:
    """Returns when each moment of a split's trace ends. Forward is taken to be a third of a piece."""
    pairs = reversed(list(zip(seconds, added, strict=True)))
    backward = (time for own, more in pairs for time in (2 * own / 3 + more, 0))
    return list(accumulate([*(own / 3 for own in seconds), *backward]))
