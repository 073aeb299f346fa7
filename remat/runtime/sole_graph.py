"""Plans a step that is one call of one graph. All of it is known, so it needs no profile."""

import contextlib
from dataclasses import replace

from remat.budget import Bytes, Least, Share
from remat.compile.advice import out_of_reach
from remat.compile.driver import CompiledPlan
from remat.device.allocator import allocator_of
from remat.errors import BudgetError
from remat.plan.objective import UNLIMITED, Fastest, MinSaved
from remat.plan.units import CallSite, assign_plans
from remat.runtime import summary
from remat.runtime.footprint import Footprint
from remat.runtime.layouts import Layouts, usages_of
from remat.runtime.resolver import BudgetResolver
from remat.runtime.shapes import FULL_HEADROOM, Sizes
from remat.runtime.split import Gradients, Split
from remat.runtime.split_report import joined
from remat.runtime.step import ONE_CALL
from remat.runtime.step_plan import StepPlan

LOSS_TERMS = 4  # allowed for in a loss that has not been seen yet
_SHARES_OF_HEADROOM = 1, 1 / 2, 1 / 4


def plan_first_step(graph: Layouts, budget: BudgetResolver, carried: int) -> StepPlan | None:
    """Plans a new graph for the sizes that it was traced with, or returns None if those do not fit.

    It raises only if the sizes are fixed. Otherwise smaller ones may fit, so that is left to the call.
    """
    sizes = graph.whole.shapes.traced
    try:
        return plan_with_headroom(graph, sizes, FULL_HEADROOM, budget, carried)
    except BudgetError:
        if not sizes:
            raise
        return None


def plan_with_headroom(
    graph: Layouts, sizes: Sizes, headroom: float, budget: BudgetResolver, carried: int
) -> StepPlan | None:
    """Plans for larger sizes, or failing that for these. Returns None if only `carried` is too much."""
    asked = budget.resolve(graph.whole.weight_bytes)
    tries = [(_roomiest(graph, sizes, headroom, asked, Gradients(carried)), asked), (sizes, asked)]
    # A small batch is mostly gradients, so a fraction of its own peak may be too little.
    if budget.granted:
        tries.append((sizes, Bytes(budget.granted)))
    for bounds, limit in tries:
        try:
            found = plan_sole_graph(
                graph, bounds, limit, Gradients(carried), persists=bounds == sizes
            )
            break
        except BudgetError as error:
            if (bounds, limit) != tries[-1]:
                continue
            if not carried:
                raise
            if isinstance(limit, Bytes) and error.least_bytes > limit.count:
                plan_sole_graph(
                    graph, bounds, limit, Gradients()
                )  # raises if it is sure not to fit
            return None
    if isinstance(asked, Share):
        budget.granted = max(budget.granted, found.limit)
    return found if budget.binds else replace(found, limit=UNLIMITED, report=None)


def _roomiest(
    graph: Layouts,
    sizes: Sizes,
    headroom: float,
    budget: Bytes | Share | Least,
    gradients: Gradients,
) -> Sizes:
    """Returns the widest bounds that fit by estimates, so that no compile is spent on finding out."""
    shapes = graph.whole.shapes
    for share in (1,) if shapes.are_declared else _SHARES_OF_HEADROOM:
        bounds = shapes.widen(sizes, share * headroom)
        if bounds == sizes or not isinstance(budget, Bytes):
            return bounds
        if graph.first_may_fit(bounds, budget.count, gradients):
            return bounds
    return sizes


def plan_sole_graph(
    graph: Layouts,
    bounds: Sizes,
    budget: Bytes | Share | Least,
    gradients: Gradients,
    *,
    persists: bool = True,
) -> StepPlan:
    """Returns the plan for the first layout that fits. Unless it `persists`, only one is tried."""
    if limit := graph.limit_for_micro_batches(bounds, budget, gradients):
        with contextlib.suppress(BudgetError):
            return _plan_whole(graph, bounds, Bytes(limit), gradients.carried)
    errors = []
    fitting = (layout for layout, _ in graph.fitting(bounds, budget, gradients))
    for layout in fitting if persists else [graph.first(gradients)]:
        try:
            if layout is None:
                return _plan_whole(graph, bounds, budget, gradients.carried)
            return _plan_pieces(graph, layout, bounds, budget, gradients)
        except BudgetError as error:
            errors.append(error)
    raise min(errors, key=lambda error: error.least_bytes)


def _plan_whole(
    graph: Layouts, bounds: Sizes, budget: Bytes | Share | Least, carried: int
) -> StepPlan:
    plan = graph.whole.at(bounds).compile_whole_step(budget, carried)
    usage = plan.usage
    return StepPlan(
        {(graph.whole, 0): plan},
        {graph: None},
        ONE_CALL,
        Footprint(carried=carried, accumulated=carried, kept=UNLIMITED),
        peak=usage.peak + carried,
        held=usage.saved + usage.outputs + carried + _scalars(graph),
        limit=(plan.report.budget_bytes or 0) + carried,
        report=summary.with_gradients(plan, carried) if carried else None,
    )


def _plan_pieces(
    graph: Layouts, split: Split, bounds: Sizes, budget: Bytes | Share | Least, gradients: Gradients
) -> StepPlan:
    plans, limit = _divide(split, bounds, budget, gradients)
    trace, usages = split.trace(bounds, gradients), [plan.usage for plan in plans]
    peak, carried = max(trace.load(usages)), gradients.carried
    limit = limit if limit < UNLIMITED else peak
    as_one = joined(split, plans, gradients, limit) if carried else None
    return StepPlan(
        dict(zip(split.keys, plans, strict=True)),
        {graph: split},
        split.events,
        Footprint(carried=carried, accumulated=carried, kept=carried + trace.moments[-1].gradients),
        peak=peak,
        held=trace.held_at_first_backward(usages) + _scalars(graph),
        limit=limit,
        report=summary.with_gradients(as_one, carried) if as_one else None,
    )


def _divide(
    split: Split, bounds: Sizes, budget: Bytes | Share | Least, gradients: Gradients
) -> tuple[list[CompiledPlan], int]:
    """Returns a plan for each piece and the limit that they keep to, or raises if none do."""
    trace, units = split.trace(bounds, gradients), [p.graph.at(bounds) for p in split.pieces]
    if isinstance(budget, Bytes):
        limit = budget.count
    elif budget == Share(1):
        limit = UNLIMITED
    elif isinstance(budget, Share):
        fastest = {unit: unit.audit(Fastest()).usage for unit in dict.fromkeys(units)}
        limit = budget.of(max(trace.load([fastest[unit] for unit in units])))
    else:
        limit = max(trace.load([unit.compile(MinSaved()).usage for unit in units]))
    while True:
        # A lean plan is compiled only if it is to run, and its audit may then differ from this.
        lean = usages_of(split, bounds, MinSaved())
        chosen = assign_plans(trace, list(map(CallSite, lean, units)), limit)
        plans = [unit.compile(chosen.get(call, MinSaved())) for call, unit in enumerate(units)]
        if max(trace.load([plan.usage for plan in plans])) <= limit:
            return plans, limit
        if lean == usages_of(split, bounds, MinSaved()):
            plans = [unit.compile(MinSaved()) for unit in units]
            report = joined(split, plans, gradients).report
            raise out_of_reach(
                max(limit - gradients.carried, 1), report.peak_bytes, report.at_peak, [report]
            )


def _scalars(graph: Layouts) -> int:
    return LOSS_TERMS * allocator_of(graph.whole.device).scalars
