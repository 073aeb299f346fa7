"""Plans a step of one graph as the run time would, for `explain`, and tries other budgets too."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from remat._torch import autograd
from remat.budget import Bytes, Least, Share
from remat.errors import BudgetError
from remat.plan.solve import curve
from remat.report.records import GraphReport, Point, StepReport
from remat.runtime.footprint import weights_among
from remat.runtime.layouts import Layouts
from remat.runtime.sole_graph import plan_sole_graph
from remat.runtime.split import Gradients
from remat.runtime.split_report import curve_of, joined

_NO_ROOM = "no plan fits the budget beside the gradients of an earlier pass. This one peaks lowest."


class Forecast(NamedTuple):
    """The plan that was asked for, and the curve of the others."""

    graph: GraphReport
    step: StepReport | None
    curve: tuple[Point, ...]


def gradients_of(model: nn.Module) -> Gradients:
    """Returns what the weights show of their gradients, whatever device they are on."""
    weights = weights_among(model.parameters())
    carried = sum(weight.nbytes for weight in weights if weight.grad is not None)
    return Gradients(carried, any(map(autograd.has_optimizer_hook, weights)))


def forecast(
    graph: Layouts,
    budget: Bytes | Share | Least | None,
    gradients: Gradients,
    progress: Callable[[str], None],
) -> Forecast:
    progress("planning")
    adds = budget and gradients.carried >= graph.whole.weight_bytes and not gradients.are_hooked
    first_pass, graph, caveats = graph, graph.adding_in_place if adds else graph, []
    try:
        step_plan = plan_sole_graph(graph, {}, budget or Share(1), gradients, persists=bool(budget))
    except BudgetError:
        if not (budget and gradients.carried):
            raise
        plan_sole_graph(
            first_pass, {}, budget, Gradients()
        )  # which raises, if it is sure not to fit
        step_plan, caveats = plan_sole_graph(graph, {}, Least(), gradients), [_NO_ROOM]
    split, plans = step_plan.layouts[graph], list(step_plan.plans.values())
    report = (joined(split, plans, gradients, step_plan.limit) if split else plans[0]).report
    report = replace(report, caveats=(*report.caveats, *caveats))
    if caveats or not isinstance(budget, (Bytes, Share)):
        report = replace(report, budget_bytes=None)
    progress("trying other budgets")
    others = curve_of(split, gradients) if split else _curve_of_whole(graph, gradients)
    points = pareto_front([Point(step_plan.peak, report.added_compute), *others])
    step = step_plan.report
    if step and caveats and isinstance(budget, (Bytes, Share)):
        asked = budget.count if isinstance(budget, Bytes) else budget.of(step.baseline_peak_bytes)
        step = replace(step, budget_bytes=asked)
    return Forecast(report, step, points)


def _curve_of_whole(graph: Layouts, gradients: Gradients) -> Iterator[Point]:
    candidates = graph.whole.at({}).planner.candidates
    seconds = candidates.whole.cost
    return (Point(s.peak + gradients.carried, s.added_cost / seconds) for s in curve(candidates))


def pareto_front(points: Iterable[Point]) -> tuple[Point, ...]:
    front: list[Point] = []
    for point in sorted(points, key=lambda each: (each.peak_bytes, each.added_compute)):
        if not front or point.added_compute < front[-1].added_compute:
            front.append(point)
    return tuple(front)
