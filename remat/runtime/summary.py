"""Puts a whole step in the user's terms: its line in the report, its error and its warnings."""

from collections import Counter
from collections.abc import Sequence

from remat.budget import format_bytes
from remat.compile.advice import GRADIENTS, out_of_reach
from remat.compile.driver import CompiledPlan, GraphUnit
from remat.errors import BudgetError
from remat.plan.allocate import Trace
from remat.plan.objective import UNLIMITED, Fastest, RunOnce, Usage
from remat.report.records import Holding, StepReport
from remat.runtime.step_plan import Overrun, ProfiledStep

_OUTSIDE = "tensors between graphs, and of eager code"

NOT_CHECKED = (
    "remat: compiled autograd compiles backward anew, so the step is planned for its budget but "
    "cannot be checked against it. Turn compiled autograd off to have the budget kept."
)


def summarize(
    trace: Trace, plans: Sequence[CompiledPlan], units: Sequence[GraphUnit | None], limit: int
) -> StepReport:
    usages = [plan.usage for plan in plans]
    plain = [_baseline(unit) or plan.usage for plan, unit in zip(plans, units, strict=True)]
    peak = max(trace.load(usages))
    caveats = [_excess(trace, usages)] if peak > limit else []
    return StepReport(
        budget_bytes=limit if limit < UNLIMITED else peak,
        peak_bytes=peak,
        baseline_peak_bytes=max(trace.load(plain)),
        outside_bytes=max(
            moment.seen + moment.guessed + moment.carried for moment in trace.moments
        ),
        caveats=tuple(caveats),
    )


def with_gradients(plan: CompiledPlan, carried: int) -> StepReport:
    """Returns the report for a step of one graph, which adds to the gradients of an earlier one."""
    graph = plan.report
    figures = graph.budget_bytes or 0, graph.peak_bytes, graph.baseline_peak_bytes
    budget, peak, baseline = (figure + carried for figure in figures)
    return StepReport(budget, peak, baseline, carried, caveats=())


def overran(overrun: Overrun) -> str:
    """Returns the warning for a step that was not the one that its plan was made for."""
    peak, limit = format_bytes(overrun.peak), format_bytes(overrun.limit)
    what = f"peaked at {peak}" if overrun.is_measured else f"may have taken {peak}"
    causes = (f"{format_bytes(size):>12}  {cause}" for cause, size in overrun.causes.most_common())
    return "\n".join(
        [
            f"remat: this step {what}, over its budget of {limit}. Its plan did not allow for:",
            *causes,
            "If later steps are like this one, they get plans with room for that.",
        ]
    )


def too_large(step: ProfiledStep) -> str:
    """Returns the warning for a step that may not fit even on lean plans."""
    excess = _excess(step.trace, step.usages, step.footprint.widest_op)
    limit = format_bytes(step.limit)
    return f"remat: the step saves as little as it can, and may yet exceed {limit}: {excess}"


def _excess(trace: Trace, usages: Sequence[Usage], widest_op: str = "") -> str:
    """Names the largest part of the peak, of those that no plan can make smaller."""
    load = trace.load(usages)
    moment = trace.moments[load.index(peak := max(load))]
    eager, gradients = moment.seen + moment.guessed, moment.carried
    certain = format_bytes(trace.certain_peak(usages))
    figures = f"may take the step to {format_bytes(peak)}, of which {certain} is certain"
    is_accumulating = gradients or moment.gradients > eager
    if is_accumulating and gradients + moment.gradients > eager:
        return (
            f"gradients ({format_bytes(gradients + moment.gradients)}), which are held while a "
            f"backward makes more, {figures}. Raise the budget, or freeze some parameters."
        )
    if moment.in_hooks:
        return (
            f"the weights' hooks, with their gradients and temporaries, {figures}. Raise the budget, "
            "or pass fused=True to the optimizers in them."
        )
    if eager < peak / 10:
        return f"what its graphs must hold at once {figures}. Raise the budget, or use a smaller batch."
    widest = f" Its largest result is {widest_op}." if widest_op else ""
    return (
        f"eager code, such as a loss outside the graph, {figures}.{widest} Compute the loss inside "
        "the compiled function, or raise the budget."
    )


def shortfall(step: ProfiledStep) -> BudgetError:
    trace, usages = step.trace.without_carried(), step.usages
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
    return out_of_reach(step.limit, least, holdings, [call.plan.report for call in step.calls])


def _baseline(unit: GraphUnit | None) -> Usage | None:
    """Returns a call's figures with every op run once, as audited if they have been."""
    if unit is None:
        return None
    fastest = unit.prepared.get(Fastest())
    return fastest if fastest and not fastest.price else unit.estimate(RunOnce())
