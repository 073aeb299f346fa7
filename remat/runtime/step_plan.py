"""The plan for a whole step, and the check of a step that has run against it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from remat.compile.driver import CompiledPlan, GraphUnit
from remat.plan.allocate import Trace
from remat.plan.objective import Usage
from remat.report.records import StepReport
from remat.runtime.captured import CapturedGraph
from remat.runtime.footprint import Footprint
from remat.runtime.layouts import Layout, Layouts
from remat.runtime.meter import Reading
from remat.runtime.shapes import Sizes, covers
from remat.runtime.step import Event, Kind, peak_of

AIM_IF_SIZES_VARY = 0.97  # of the budget, as when a router picks the tokens for each expert

Key: TypeAlias = tuple[CapturedGraph, int]
"""A graph, and how often it has run before in the step."""


@dataclass(frozen=True)
class Call:
    """One call of a graph in a step that has run."""

    key: Key
    sizes: Sizes
    plan: CompiledPlan
    may_be_replayed: bool = False  # by a checkpoint, so it runs the graph's `replay_safe_plan`

    @property
    def unit(self) -> GraphUnit | None:
        return None if self.may_be_replayed else self.key[0].at(self.plan.bounds)


@dataclass(frozen=True)
class ObservedStep:
    """What is known of every step once it has run."""

    calls: list[Call]
    layouts: dict[Layouts, Layout]
    events: tuple[Event, ...]
    footprint: Footprint
    reading: Reading

    @property
    def retains(self) -> bool:
        return any(event.kind is Kind.RETAINING_BACKWARD for event in self.events)

    @property
    def graphs_peak(self) -> int:
        return _graphs_peak(self.events, {call.key: call.plan for call in self.calls})


@dataclass(frozen=True)
class ProfiledStep:
    """A step that has run on lean plans, as it would be at the bounds of those plans."""

    calls: list[Call]
    layouts: dict[Layouts, Layout]
    events: tuple[Event, ...]
    footprint: Footprint
    trace: Trace
    limit: int

    @property
    def usages(self) -> list[Usage]:
        return [call.plan.usage for call in self.calls]

    @property
    def peak(self) -> int:
        """Returns its peak on those plans, with all that is only guessed."""
        return max(self.trace.load(self.usages))

    @property
    def least(self) -> int:
        """Returns that peak without guesses or earlier gradients, on which no error may rest."""
        return self.trace.without_carried().certain_peak(self.usages)


@dataclass(frozen=True)
class Overrun:
    """A step's peak above its budget, and the bytes by which each cause took it beyond its plan."""

    peak: int
    limit: int
    causes: Counter[str]
    is_measured: bool = False


@dataclass
class StepPlan:
    """A plan for each call of a step, and all that they assume of that step."""

    plans: dict[Key, CompiledPlan]  # the first one's bounds tell which steps it is for
    layouts: dict[Layouts, Layout]
    events: tuple[Event, ...]
    footprint: Footprint
    peak: int
    held: int  # as the first backward gets to a graph
    limit: int
    report: StepReport | None = None  # None for a graph that is the whole step
    profiled: ProfiledStep | None = None  # the same
    seconds_lost: float = 0.0  # to recomputing, in steps that were much smaller than its bounds

    @property
    def bounds(self) -> Sizes:
        return next(iter(self.plans.values())).bounds

    @property
    def slack(self) -> int:
        return max(self.limit - self.peak, 0)

    @property
    def costs_time(self) -> bool:
        return any(plan.report.added_compute for plan in self.plans.values())

    @property
    def added_seconds(self) -> float:
        """Returns the time that it adds to a step at its bounds, by the cost model."""
        return sum(plan.report.added_compute * plan.seconds for plan in self.plans.values())

    def plan_for(self, key: Key, sizes: Sizes) -> CompiledPlan | None:
        plan = self.plans.get(key)
        return plan if plan and covers(plan.bounds, sizes) else None

    def suits(self, sizes: Sizes, carried: int) -> bool:
        """Returns whether a step may begin on this plan, with these sizes and gradients."""
        return covers(self.bounds, sizes) and carried - self.footprint.carried <= self.slack

    def has_room_for(self, carried: int) -> bool:
        """Returns whether it recomputes nothing, and would fit beside these gradients."""
        return not self.costs_time and self.suits(self.bounds, carried)

    def verify(self, step: ObservedStep) -> Overrun | None:
        """Returns how a step that began on this plan may have exceeded its budget, if it may."""
        causes = Counter(step.footprint.beyond(self.footprint))
        is_as_planned = all(self.plans.get(call.key) is call.plan for call in step.calls)
        if not is_as_planned or step.events != self.events:
            more = max(step.graphs_peak - _graphs_peak(self.events, self.plans), 0)
            causes[self._difference(step)] = more
        unexplained = step.reading.held - self.held - causes.total()
        causes["tensors that are held beside the graphs"] = max(unexplained, 0)
        if step.reading.peak > self.peak + self.slack:
            unexplained = step.reading.peak - self.peak - causes.total()
            causes["temporaries that only the allocator saw"] = max(unexplained, 0)
            return Overrun(step.reading.peak, self.limit, +causes, is_measured=True)
        if causes.total() > self.slack:
            return Overrun(self.peak + causes.total(), self.limit, +causes)
        return None

    def _difference(self, step: ObservedStep) -> str:
        if Event(Kind.BACKWARD, 0) not in step.events and not step.retains:
            return "an earlier forward with no backward, whose results were still held"
        if any(call.key not in self.plans for call in step.calls):
            return "more graphs than before, or other ones"
        if not all(self.plan_for(call.key, call.sizes) for call in step.calls):
            return "larger inputs to a later graph"
        return "retain_graph=True" if step.retains else "more calls awaiting their backward at once"


def _graphs_peak(events: Sequence[Event], plans: dict[Key, CompiledPlan]) -> int:
    usages = [plan.usage for plan in plans.values()]
    return peak_of(events, usages, [graph.gradient_bytes for graph, _ in plans])
