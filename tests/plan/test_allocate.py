"""Dividing a budget among calls."""

import random
from dataclasses import replace

import pytest

from remat.plan.allocate import Allocation, Moment, Span, Trace
from remat.plan.objective import Fastest, MinSaved, Usage
from remat.plan.simulate import check
from remat.plan.solve import Candidates, solve
from remat.plan.units import CallSite, assign_plans, pareto_front
from tests.plan.problems import random_step


def nested(calls, outside=0):
    """Forward in order, and backward in reverse."""
    spans = tuple(Span(call, 2 * calls - 1 - call) for call in range(calls))
    return Trace((Moment(outside),) * 2 * calls, spans)


def test_a_call_holds_what_it_saved_until_its_backward():
    usages = [Usage(forward=5, saved=3, backward=7), Usage(forward=50, saved=30, backward=70)]
    assert nested(2, outside=100).load(usages) == [105, 153, 173, 107]


def test_a_call_with_no_backward_holds_it_until_it_dies():
    trace = Trace((Moment(0),) * 4, (Span(0, 3, has_backward=False),))
    assert trace.load([Usage(5, 3, 7)]) == [5, 3, 3, 0]


def test_only_the_gradients_stay_as_a_trace_grows():
    trace = Trace((Moment(seen=10, gradients=1, guessed=100),), ()).scaled(2)
    assert (trace.load([]), trace.load([], guesses=False)) == ([221], [21])


def test_the_room_goes_to_the_call_that_gains_most_per_byte():
    leanest = [Usage(1, 0, 1, price) for price in (1, 9, 3, 0)]
    allocation = Allocation(nested(4), leanest, limit=21)
    assert allocation.spend([{"save": Usage(10, 10, 10)}] * 4) == {1: "save", 2: "save"}
    assert allocation.room(0) == Usage(21, 0, 21)


@pytest.mark.parametrize("seed", range(20))
def test_no_moment_goes_over_the_limit_or_further_over_it(seed):
    rng, trace = random.Random(seed), nested(6)

    def usage(most, price):
        saved = rng.randrange(most)
        return Usage(saved + rng.randrange(most), saved, saved + rng.randrange(most), price)

    leanest, limit = [usage(10, 1) for _ in range(6)], rng.randrange(30, 150)
    allocation = Allocation(trace, leanest, limit)
    allocation.spend([{key: usage(40, rng.random()) for key in range(5)} for _ in range(6)])
    pairs = zip(trace.load(allocation.usages), trace.load(leanest), strict=True)
    assert all(now <= max(limit, before) for now, before in pairs)


class Block:
    """A unit that is no compiled graph. Its audit finds `error` more saved bytes than were planned."""

    def __init__(self, seed, error=0):
        self.problem, self.error, self.prepared = random_step(seed, 12), error, {}
        self.lean = self.prepared[MinSaved()] = self.estimate(MinSaved())

    def estimate(self, objective):
        solution = solve(Candidates([self.problem]), objective)
        return solution and solution.usage

    def prepare(self, objective, room):
        usage = self.estimate(objective)
        self.prepared[objective] = replace(usage, saved=usage.saved + self.error)
        return objective


@pytest.mark.parametrize("seed", range(4))
def test_each_plan_of_a_pareto_front_keeps_to_its_limits(seed):
    block = Block(seed)
    front = pareto_front(block, block.lean)
    assert block.lean.saved < front.pop(Fastest()).saved
    assert len(front) > 1
    for objective, usage in front.items():
        schedule = solve(Candidates([block.problem]), objective).schedule
        assert check(block.problem, schedule).peak <= objective.peak
        assert usage.saved <= objective.saved


def step_of_blocks(error=0):
    shared, sole, eager = Block(0, error), Block(1, error), Usage(50, 20, 50)
    calls = [*[CallSite(shared.lean, shared)] * 3, CallSite(eager, None), CallSite(sole.lean, sole)]
    fastest = [call.unit.estimate(Fastest()) if call.unit else call.lean for call in calls]
    least, most = (max(nested(5).load(each)) for each in ([call.lean for call in calls], fastest))
    return calls, (least + most) // 2


@pytest.mark.parametrize("error", [0, 30])
def test_any_units_share_a_budget_by_their_audited_figures(error):
    calls, limit = step_of_blocks(error)
    chosen = assign_plans(nested(5), calls, limit)
    usages = [c.unit.prepared[chosen[i]] if i in chosen else c.lean for i, c in enumerate(calls)]
    assert 3 not in chosen
    assert max(nested(5).load(usages)) <= limit
    assert sum(usage.price for usage in usages) < sum(call.lean.price for call in calls)


def test_a_preview_prepares_nothing_and_foretells_the_choice():
    calls, limit = step_of_blocks()
    foretold = assign_plans(nested(5), calls, limit, prepares=False)
    assert [len(call.unit.prepared) for call in calls if call.unit] == [1] * 4
    assert foretold == assign_plans(nested(5), calls, limit) != {}


def test_a_plan_that_its_audit_ruled_out_is_not_taken_the_next_time():
    block = Block(1, error=10**6)
    calls = [CallSite(block.lean, block), CallSite(Usage(1, 1, 1), None)]
    limit = (block.lean.peak + block.estimate(Fastest()).peak) // 2
    assert [assign_plans(nested(2), calls, limit) for _ in range(2)] == [{}, {}]
    assert len(block.prepared) > 1
