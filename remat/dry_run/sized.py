"""A traced step at one batch size or length, with estimates that are quick to make."""

from dataclasses import dataclass, field, replace

from remat.compile.driver import CompiledPlan
from remat.plan.allocate import Allocation
from remat.plan.objective import (
    MinPeak,
    MinSaved,
    Objective,
    PeakAndSavedLimit,
    PeakLimit,
    RunOnce,
    Usage,
)
from remat.report.records import Point
from remat.runtime import summary
from remat.runtime.captured import CapturedGraph
from remat.runtime.forecast import Forecast, pareto_front
from remat.runtime.layouts import Layouts, usages_of
from remat.runtime.shapes import Sizes
from remat.runtime.split import Gradients, Split
from remat.runtime.split_report import joined, previews_within

_NEARLY_FULL = 0.9


@dataclass
class SizedStep:
    """One layout of a graph, for the sizes in `bounds`. With no `split`, the graph is whole."""

    graph: Layouts
    split: Split | None
    bounds: Sizes
    gradients: Gradients
    _sliced: set[CapturedGraph] = field(default_factory=set)

    def plain_peak(self) -> int:
        if self.split is None:
            return self._estimate(self.graph.whole, RunOnce()).peak + self.gradients.carried
        usages = usages_of(self.split, self.bounds, RunOnce())
        return max(self.split.trace(self.bounds, self.gradients).load(usages))

    def least_peak(self) -> int:
        """Returns the peak under lean plans. Slicing is dear to plan, so only pieces at the peak do."""
        room = self.graph.loss_room(self.bounds)
        if self.split is None:
            return self._estimate(self.graph.whole, MinPeak()).peak + self.gradients.carried + room
        trace, graphs = self.split.trace(self.bounds, self.gradients), self._graphs
        while True:
            load = trace.load(list(map(self._estimate, graphs, self._lean)))
            at = load.index(max(load))
            running = {
                g for g, s in zip(graphs, trace.spans, strict=True) if at in (s.start, s.end)
            }
            if running <= self._sliced:
                return load[at] + room
            self._sliced |= running

    def forecast(self, limit: int) -> Forecast:
        """Plans for a limit that `least_peak` is within, and tries no other budget."""
        carried = self.gradients.carried
        if self.split is None:
            plan = self.graph.whole.at(self.bounds).preview(PeakLimit(limit - carried))
        else:
            plan = joined(self.split, self._plans(self.split, limit), self.gradients, limit)
        report = replace(plan.report, sizes={})
        ends = (report.peak_bytes, report.added_compute), (report.baseline_peak_bytes, 0.0)
        points = pareto_front(Point(peak + carried, added) for peak, added in ends)
        return Forecast(report, summary.with_gradients(plan, carried) if carried else None, points)

    def _plans(self, split: Split, limit: int) -> list[CompiledPlan]:
        """Returns the pieces' plans. Near the limit, none can save more, but each may peak higher."""
        if self.least_peak() < _NEARLY_FULL * limit:
            return previews_within(split, self.bounds, limit, self.gradients, lean=self._lean)
        graphs, plans = self._graphs, {}
        usages = list(map(self._estimate, graphs, self._lean))
        allocation = Allocation(split.trace(self.bounds, self.gradients), usages, limit)
        for graph, lean in dict(zip(graphs, self._lean, strict=True)).items():
            calls = [call for call, other in enumerate(graphs) if other is graph]
            unit, own, room = graph.at(self.bounds), usages[calls[0]], allocation.room(*calls)
            peak = min(room.forward, room.backward + own.outputs)
            usage = unit.estimate(faster := PeakAndSavedLimit(peak, own.saved, rough=True))
            is_taken = usage and all(allocation.take(call, usage) for call in calls)
            plans[graph] = unit.preview(faster if is_taken else lean)
        return [plans[graph] for graph in graphs]

    @property
    def _graphs(self) -> list[CapturedGraph]:
        return [piece.graph for piece in self.split.pieces] if self.split else []

    @property
    def _lean(self) -> list[Objective]:
        return [MinSaved(may_slice=graph in self._sliced) for graph in self._graphs]

    def _estimate(self, graph: CapturedGraph, objective: Objective) -> Usage:
        usage = graph.at(self.bounds).estimate(objective)
        assert usage is not None
        return usage
