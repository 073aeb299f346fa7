"""Puts a whole step in the user's terms: its line in the report, and its error."""

from collections import Counter
from collections.abc import Sequence

from remat.budget import format_bytes
from remat.compile.advice import GRADIENTS, out_of_reach
from remat.compile.driver import CompiledPlan, GraphUnit
from remat.errors import BudgetError
from remat.plan.allocate import Trace
from remat.plan.objective import UNLIMITED, Fastest, RunOnce, Usage
from remat.report.records import Holding, StepReport

_OUTSIDE = "tensors between graphs, and of eager code"


def summarize(
    trace: Trace, plans: Sequence[CompiledPlan], units: Sequence[GraphUnit | None], limit: int
) -> StepReport:
    usages = [plan.usage for plan in plans]
    plain = [_baseline(unit) or plan.usage for plan, unit in zip(plans, units, strict=True)]
    peak, certain = (max(trace.load(usages, guesses=guesses)) for guesses in (True, False))
    caveats = []
    if peak > limit:
        caveats.append(
            f"eager code, such as a loss outside the graph, may take the step to {format_bytes(peak)}, "
            f"though only {format_bytes(certain)} of that is certain. Compute the loss inside the "
            "compiled function, or raise the budget."
        )
    return StepReport(
        budget_bytes=limit if limit < UNLIMITED else peak,
        peak_bytes=peak,
        baseline_peak_bytes=max(trace.load(plain)),
        outside_bytes=max(moment.seen + moment.guessed for moment in trace.moments),
        caveats=tuple(caveats),
    )


def shortfall(trace: Trace, leanest: Sequence[CompiledPlan], limit: int) -> BudgetError:
    usages = [plan.usage for plan in leanest]
    load = trace.load(usages, guesses=False)
    least = max(load)
    at = load.index(least)
    held = Counter({_OUTSIDE: trace.moments[at].seen, GRADIENTS: trace.moments[at].gradients})
    for number, (span, usage) in enumerate(zip(trace.spans, usages, strict=True), start=1):
        if at == span.start:
            held[f"the forward of graph call {number}"] = usage.forward
        elif at == span.end and span.has_backward:
            held[f"the backward of graph call {number}"] = usage.backward
        elif span.start < at < span.end:
            held["tensors that graphs have to save"] += usage.saved
    holdings = [Holding(what, size) for what, size in held.most_common() if size]
    return out_of_reach(limit, least, holdings, [plan.report for plan in leanest])


def _baseline(unit: GraphUnit | None) -> Usage | None:
    """Returns a call's figures with every op run once, as audited if they have been."""
    if unit is None:
        return None
    fastest = unit.prepared.get(Fastest())
    return fastest if fastest and not fastest.price else unit.estimate(RunOnce())
