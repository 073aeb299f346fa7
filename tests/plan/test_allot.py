"""Dividing a budget among calls."""

import random

import pytest

from remat.plan.allocate import Allocation, Moment, Span, Trace, Usage
from remat.plan.parts import MinSaved, ladder, lean, usage_of, within
from remat.plan.simulate import check
from remat.plan.solve import unbudgeted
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


@pytest.mark.parametrize("seed", range(4))
def test_each_rung_of_a_ladder_keeps_to_its_limits(seed):
    problem = random_step(seed, 12)
    leanest = usage_of(lean([problem], MinSaved()))
    top = usage_of(unbudgeted([problem]))
    assert leanest.saved < top.saved
    rungs = ladder([problem], top, leanest)
    assert len(rungs) > 2
    for target, usage in rungs.items():
        if target is not None:
            assert check(problem, within([problem], target).schedule).peak <= target.peak
            assert usage.saved <= target.saved
