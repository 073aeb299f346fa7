"""From an observed step to a compiled plan for each of its calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from remat.compile.plan import Target
from remat.plan.allocate import Allocation, Trace, Usage
from remat.plan.parts import Within, outputs_bytes, usage_of, within
from remat.runtime.menu import Menu, Variant

_AIM = 0.99  # of the limit, by estimates, so that a small error does not cost another compile
_FULL = 0.998  # of the limit, which leaves some for scalars
_ROUNDS = 3
_NEW_PER_GRAPH = 3


@dataclass(frozen=True)
class Slot:
    """A call that is yet to be given its plan."""

    lean: Variant
    menu: Menu | None  # None if it has to stay lean


def settle(trace: Trace, slots: Sequence[Slot], limit: int) -> list[Variant]:
    """Choose by simulated figures, compile, and choose again by real ones, until the two agree."""
    errors = {slot.menu: Usage(0, 0, 0) for slot in slots if slot.menu}
    chosen = [slot.lean for slot in slots]
    for _ in range(_ROUNDS):
        drafts, hoped = _draft(trace, slots, int(_AIM * limit), errors)
        for (menu, target), estimate in drafts.items():
            real = menu.get(target).outcome.usage
            errors[menu] = _plus(errors[menu], _excess(real, estimate))
        allocation = _lean(trace, slots, int(_FULL * limit))
        lean_price = allocation.price
        taken = allocation.spend([_compiled(slot.menu) for slot in slots])
        chosen = [
            slot.menu.variants[taken[call]] if slot.menu and call in taken else slot.lean
            for call, slot in enumerate(slots)
        ]
        if not drafts or allocation.price <= 1.1 * hoped + 0.01 * min(lean_price, 10 * hoped):
            break
    return chosen


def _draft(
    trace: Trace, slots: Sequence[Slot], limit: int, errors: dict[Menu, Usage]
) -> tuple[dict[tuple[Menu, Target], Usage], float]:
    """The plans worth compiling, with their estimates, and the price of the step that they promise."""
    calls = Counter(slot.menu for slot in slots)
    options: dict[Menu | None, dict[Target, Usage]] = {None: {}}
    for menu, error in errors.items():
        rungs = menu.ladder if len(slots) > 1 else {None: menu.fastest}
        options[menu] = {target: _plus(u, error) for target, u in rungs.items()} | _compiled(menu)
    while True:
        allocation = _lean(trace, slots, limit)
        taken = allocation.spend([options[slot.menu] for slot in slots])
        uses = Counter((slots[call].menu, target) for call, target in taken.items())
        new = [(menu, target) for menu, target in uses if menu and target not in menu.variants]
        kinds = Counter(menu for menu, _ in new)
        surplus = [each for each in new if kinds[each[0]] > _NEW_PER_GRAPH]
        if not surplus:
            break
        menu, target = min(surplus, key=uses.__getitem__)
        del options[menu][target]

    alone = [call for call, slot in enumerate(slots) if slot.menu and calls[slot.menu] == 1]
    for call in sorted(alone, key=lambda call: -allocation.usages[call].price):
        sole = slots[call].menu
        assert sole is not None
        if made := _tailor(allocation, call, sole, errors[sole]):
            taken[call] = made
    drafts = {
        (own, target): allocation.usages[call]
        for call, target in taken.items()
        if (own := slots[call].menu) and target not in own.variants
    }
    return drafts, allocation.price


def _tailor(allocation: Allocation, call: int, menu: Menu, error: Usage) -> Within | None:
    """A graph that runs once can have a plan for just the room that is left."""
    if allocation.usages[call].price <= menu.fastest.price:
        return None
    room, outputs = allocation.room(call), outputs_bytes(menu.candidates[0])
    peak = min(room.forward - error.forward, room.backward - error.backward + outputs)
    target = Within(peak, min(room.saved - error.saved, peak))
    choice = within(menu.candidates, target)
    better = choice and allocation.take(call, _plus(usage_of(choice), error))
    return target if better else None


def _lean(trace: Trace, slots: Sequence[Slot], limit: int) -> Allocation:
    return Allocation(trace, [slot.lean.outcome.usage for slot in slots], limit)


def _compiled(menu: Menu | None) -> dict[Target, Usage]:
    return {t: variant.outcome.usage for t, variant in menu.variants.items()} if menu else {}


def _plus(usage: Usage, more: Usage) -> Usage:
    return replace(
        usage,
        forward=usage.forward + more.forward,
        saved=usage.saved + more.saved,
        backward=usage.backward + more.backward,
    )


def _excess(real: Usage, estimate: Usage) -> Usage:
    return Usage(
        max(real.forward - estimate.forward, 0),
        max(real.saved - estimate.saved, 0),
        max(real.backward - estimate.backward, 0),
    )
