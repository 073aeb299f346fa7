"""Lists the ways to run one call of a block, from nested checkpoints to none."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch

from remat.auto.recorder import OpKey, Storage, Tick
from remat.auto.timeline import CallTimeline
from remat.plan.objective import PeakAndSavedLimit, Usage
from remat.plan.problem import Ban, Link, Op, Problem, Value
from remat.plan.solve import Candidates, solve
from remat.policy.answers import MUSTS, RECOMPUTES, RUNS_ONCE, CheckpointPolicy

_LEVELS = 8  # of saved bytes, between none and all
_SECONDS_PER_REGION = 2e-3  # of Python
_SECONDS_PER_OP = 2.5e-4  # in a selective region: from 1e-4 on a fast host to 5e-4 on a slow one
_PENALTY = 10  # times the block's forward, for overruling the policy's preferences


class Way(Enum):
    NESTED = auto()  # a region for the block, and inside it one for each of its parts
    REGION = auto()
    PLAIN = auto()


@dataclass(frozen=True)
class BlockPlan:
    way: Way
    saves: frozenset[OpKey] = frozenset()
    room: int = 0  # that their results may take
    offloads: bool = False  # whether those leave the device
    parts: frozenset[int] = frozenset()  # the calls of a plain block's children that are regions
    is_lean: bool = False  # so that it offloads its inputs if it may, and overrules preferences


LEAN = BlockPlan(Way.NESTED, is_lean=True)
WHOLE = BlockPlan(Way.REGION, is_lean=True)


def plans_of(call: CallTimeline, link: Link | None) -> dict[BlockPlan, Usage]:
    """Returns each plan's figures. `link` is what tensors may be offloaded over."""
    answers = set(filter(None, call.call.answers.values()))
    replay = call.seconds_of(recomputed(call, WHOLE)) + _SECONDS_PER_REGION
    penalty = _PENALTY * replay * bool(answers - MUSTS)
    plans = {
        LEAN: replace(call.as_recorded(), price=2 * replay + penalty),
        WHOLE: replace(call.saving(()), price=replay + penalty),
    }
    python = _SECONDS_PER_REGION + _SECONDS_PER_OP * len(call.forward)
    for saves in _sets_to_save(call):
        kept = [s for tick in _ticks(call) if tick.key in saves for s in tick.makes]
        plan = BlockPlan(Way.REGION, saves, room=sum(storage.size for storage in kept))
        price = call.seconds_of(recomputed(call, plan)) + python
        plans[plan] = replace(usage := call.saving(kept), price=price)
        if link and kept:
            moving = 2 * link.drag * sum(link.seconds(storage.size) for storage in kept)
            ahead = max(storage.size for storage in kept)
            sent = Usage(usage.forward, plans[WHOLE].saved, usage.backward + ahead, price + moving)
            plans[replace(plan, offloads=True)] = sent
    if answers <= {CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE}:
        plans[BlockPlan(Way.PLAIN)] = call.plain()
    return plans if answers else plans | _with_regions(call)


def _with_regions(call: CallTimeline) -> dict[BlockPlan, Usage]:
    """Returns plans that checkpoint more and more of a block's parts, the cheapest by the byte first."""
    parts, whole = call.call.parts, call.plain().saved

    def price(numbers: Iterable[int]) -> float:
        plan = BlockPlan(Way.PLAIN, parts=frozenset(numbers))
        return call.seconds_of(recomputed(call, plan)) + _SECONDS_PER_REGION * len(plan.parts)

    freed = {at: whole - call.with_regions([part]).saved for at, part in enumerate(parts)}
    order = sorted((at for at in freed if freed[at] > 0), key=lambda at: price([at]) / freed[at])
    sets = [*(order[: count + 1] for count in range(len(order))), *([at] for at in order)]
    return {
        BlockPlan(Way.PLAIN, parts=frozenset(numbers)): replace(
            call.with_regions([parts[at] for at in numbers]), price=price(numbers)
        )
        for numbers in sets
    }


def recomputed(call: CallTimeline, plan: BlockPlan) -> list[int]:
    """Returns the ticks whose ops run again. Without a policy a replay runs all, needed or not."""
    saves = plan.saves
    if plan.way is Way.PLAIN:
        ranges = (call.call.parts[at].ticks for at in plan.parts)
        ends = (
            (each, max((at for at, _ in call.call.saved_at if at in each), default=0))
            for each in ranges
        )
        return [at for each, end in ends for at in range(each.start, end)]
    ticks, answers = call.step.ticks, call.call.answers
    if not (saves or answers):
        return list(call.replayed)
    needed, found = set[Storage](call.wanted), []
    for at in reversed(call.replayed):
        tick = ticks[at]
        is_kept = tick.key in saves or (tick.key and answers.get(tick.key) in RUNS_ONCE & MUSTS)
        if not is_kept and (tick.writes or not needed.isdisjoint(tick.makes)):
            needed.update(tick.reads)
            found.append(at)
    return found


def _ticks(call: CallTimeline) -> list[Tick]:
    return [call.step.ticks[at] for at in call.replayed]


def _sets_to_save(call: CallTimeline) -> Iterator[frozenset[OpKey]]:
    ticks = _ticks(call)
    asked = {key for key, answer in call.call.answers.items() if answer in RUNS_ONCE - MUSTS}
    for indices in _solutions(_problem(call)):
        yield frozenset(asked.union(filter(None, (ticks[index].key for index in indices))))


@functools.lru_cache(maxsize=256)
def _solutions(problem: Problem) -> list[frozenset[int]]:
    """Returns the ops whose results the planner saves, at each level. Equal blocks share the search."""
    total = sum(problem.sizes[value] for value in problem.ops[-1].inputs)
    found: dict[frozenset[int], None] = {}
    ample = 4 * sum(problem.sizes)
    for level in range(1, _LEVELS + 1):
        limit = PeakAndSavedLimit(ample, total * level // _LEVELS, rough=True)
        if solution := solve(Candidates([problem]), limit):
            saved = (value for value in solution.simulation.saved if problem.sizes[value])
            found[frozenset(problem.producers[value] for value in saved)] = None
    return list(found)


def _problem(call: CallTimeline) -> Problem:
    """Returns a call's forward, followed by one op that reads all that autograd saves."""
    ticks, ops, values = _ticks(call), list[Op](), list[Value]()
    overwritten = {storage for tick in ticks for storage in tick.writes}
    latest: dict[Storage, int] = {}
    for at, tick in zip(call.replayed, ticks, strict=True):
        answer = call.call.answers.get(tick.key) if tick.key else None
        inputs, start = tuple(latest[s] for s in tick.reads if s in latest), len(values)
        # Autocast may find a cast in its cache, so casts cannot be told apart by their order.
        is_cast = bool(tick.key and tick.key[0] is torch.ops.aten._to_copy.default)
        is_banned = is_cast or answer in RECOMPUTES or not overwritten.isdisjoint(tick.makes)
        for storage in (*tick.makes, *(s for s in tick.writes if s in latest)):
            latest[storage] = len(values)
            ban = Ban.HARD if (is_banned or tick.writes) and answer not in RUNS_ONCE else Ban.NONE
            values.append(Value("", 0 if answer in RUNS_ONCE else storage.size, save_ban=ban))
        ops.append(Op("", inputs, tuple(range(start, len(values))), call.step.costs[at].seconds))
    wanted = tuple(latest[storage] for storage in call.wanted if storage in latest)
    ends = Op("the caller", recompute_ban=Ban.HARD), Op("backward", wanted, recompute_ban=Ban.HARD)
    return Problem((*ops, *ends), tuple(values), boundary=len(ops))
