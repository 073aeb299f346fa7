"""Gives each call in a step its plan, so that the whole step is as fast as its budget allows.

Every call starts on its lean plan. The room that is left goes to faster plans, by their estimates. Only
the plans that were picked are then prepared, and the final choice rests on their exact figures.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from remat.plan.allocate import Allocation, Trace
from remat.plan.objective import Fastest, Objective, PeakAndSavedLimit, Usage

_AIM = 0.99  # of the limit, by estimates, so that a small error does not cost another compile
_FULL = 0.998  # of the limit, which leaves some for scalars
_NEW_PER_UNIT = 3
_LEVELS = 6  # of saved bytes, between a unit's lean plan and its fastest


class Unit(Protocol):
    """A part of a step that offers several plans: a compiled graph, a piece of one, or a block."""

    @property
    def prepared(self) -> Mapping[Objective, Usage]:
        """Returns the exact figures of the plans that are ready to run."""

    def estimate(self, objective: Objective) -> Usage | None:
        """Returns the figures of a plan without preparing it, or None if there is no such plan."""

    def prepare(self, objective: Objective, room: Usage) -> Objective:
        """Makes a plan ready to run, or a smaller one if it needs more room. Returns which."""


class CallSite(NamedTuple):
    """One call of a unit in a step."""

    lean: Usage
    unit: Unit | None  # None if the call has no other plan


def assign_plans(
    trace: Trace, calls: Sequence[CallSite], limit: int, *, prepares: bool = True
) -> dict[int, Objective]:
    """Returns a plan for each call that does not stay lean. Unless it `prepares`, by estimates."""
    usages, chosen = _draft(trace, calls, int(_AIM * limit))
    sharing = defaultdict(list)
    for call, objective in chosen.items():
        if prepares and (unit := calls[call].unit) and objective not in unit.prepared:
            sharing[unit, objective].append(call)
    for (unit, objective), sites in sharing.items():
        ready = unit.prepare(objective, Allocation(trace, usages, int(_FULL * limit)).room(*sites))
        for call in sites:
            chosen[call], usages[call] = ready, unit.prepared[ready]

    options = {unit: dict(unit.prepared if unit else {}) for _, unit in calls}
    final, kept = Allocation(trace, [call.lean for call in calls], int(_FULL * limit)), {}
    for call, objective in chosen.items():
        options[calls[call].unit][objective] = usages[call]
        if final.take(call, usages[call]):
            kept[call] = objective
    return kept | final.spend([options[call.unit] for call in calls])


def pareto_front(unit: Unit, lean: Usage, levels: int = _LEVELS) -> dict[Objective, Usage]:
    """Returns plans from the fastest down to `lean`: with a free peak, and with one to match."""
    top = unit.estimate(Fastest())
    assert top is not None
    front: dict[Usage, Objective] = {top: Fastest()}
    low, high = max(lean.forward, lean.backward + top.outputs), top.peak
    for level in range(levels):
        saved = lean.saved + max(top.saved - lean.saved, 0) * level // levels
        matching = low + max(high - low, 0) * (level + 1) // (levels + 1)
        for peak in (2 * high, matching):
            if usage := unit.estimate(objective := PeakAndSavedLimit(peak, saved, rough=True)):
                front.setdefault(usage, objective)
                if usage.peak <= matching:
                    break
    return {objective: usage for usage, objective in front.items()}


def _draft(
    trace: Trace, calls: Sequence[CallSite], limit: int
) -> tuple[list[Usage], dict[int, Objective]]:
    """Picks plans by their estimates, with few new ones for each unit, since each costs a compile."""
    options: dict[Unit | None, dict[Objective, Usage]] = {None: {}}
    for lean, unit in calls:
        if unit is not None and unit not in options:
            front = pareto_front(unit, lean, _LEVELS if len(calls) > 1 else 0)
            options[unit] = front | dict(unit.prepared)
    while True:
        allocation = Allocation(trace, [call.lean for call in calls], limit)
        chosen = allocation.spend([options[call.unit] for call in calls])
        uses = Counter((calls[call].unit, objective) for call, objective in chosen.items())
        new = [(unit, goal) for unit, goal in uses if unit and goal not in unit.prepared]
        counts = Counter(unit for unit, _ in new)
        if not (surplus := [each for each in new if counts[each[0]] > _NEW_PER_UNIT]):
            break
        unit, objective = min(surplus, key=uses.__getitem__)
        del options[unit][objective]

    callers = Counter(call.unit for call in calls)
    for call in sorted(range(len(calls)), key=lambda call: -allocation.usages[call].price):
        unit = calls[call].unit
        if (
            unit
            and callers[unit] <= _NEW_PER_UNIT
            and (fitted := _fit_to_slack(allocation, call, unit))
        ):
            chosen[call] = fitted
    return allocation.usages, chosen


def _fit_to_slack(allocation: Allocation, call: int, unit: Unit) -> Objective | None:
    """Gives a call of a unit that has few a plan for just the room that is left, if that gains."""
    fastest, room = unit.estimate(Fastest()), allocation.room(call)
    if fastest is None or allocation.usages[call].price <= fastest.price:
        return None
    peak = min(room.forward, room.backward + fastest.outputs)
    objective = PeakAndSavedLimit(peak, min(room.saved, peak))
    usage = unit.prepared.get(objective) or unit.estimate(objective)
    return objective if usage and allocation.take(call, usage) else None
