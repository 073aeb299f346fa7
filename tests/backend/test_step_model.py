"""Where a step ends, by its events alone. Nothing here is compiled."""

import pytest

from remat.plan.objective import Usage
from remat.runtime.step import DECLARED, Habit, State, Step, peak_of


def play(script, habit=Habit.UNKNOWN, least_backwards=1):
    """Returns the script with a bar wherever a step is over, and the last step.

    `F` is a forward, `B2` a whole backward through call 2, `B2+0` one through two calls, `K2` one that
    keeps its graph, `E2` one that raises, and `D2` drops that call's results.
    """
    step, first, told = Step(least_backwards), 0, []
    for word in script.replace("|", "").split():
        if word == "F" and step.calls and not step.takes_a_call:
            told += ["|"] * (step.state is not State.OVER)
            step, first = Step(least_backwards), first + step.calls
        told.append(word)
        calls = [int(call) - first for call in word[1:].split("+") if call]
        if word == "F":
            step.forward(habit)
        elif word[0] == "D":
            step.release(*calls)
        else:
            for call in calls:
                step.backward(call, retains=word[0] == "K")
            if word[0] != "E":
                step.end_backward()
            told += ["|"] * (step.state is State.OVER)
    return " ".join(told), step


LOOPS = {
    "one graph": "F B0 | F B1 |",
    "several graphs": "F F F B2+1+0 | F",
    "GPipe": "F F F B0 B1 B2 | F",
    "GPipe, last first": "F F F B2 B1 B0 | F",
    "1F1B": "F F B0 F B1 F B2 B3 | F",
    "a GAN": "F F B1 F B2+0 | F",
    "results that are kept": "F F B1 F B2 | F B3 |",
    "results that are dropped": "F F D1 B0 | F",
    "results that are dropped late": "F F B0 D1 | F",
    "no backward": "F F D0 F D1 | F",
    "a backward that raises": "F E0 | F B1 |",
    "a graph that is retained, and used": "F K0 B0 | F",
    "a graph that is retained for nothing": "F K0 | F K1 | F",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_step_is_over_when_no_call_awaits_a_backward(loop):
    assert play(LOOPS[loop])[0] == LOOPS[loop]


def test_a_graph_whose_results_have_been_dropped_before_is_not_waited_for():
    assert play("F F B1 F", Habit.DROPPED)[0] == "F F B1 | F"


def test_a_graph_that_has_had_a_late_backward_is_waited_for_but_not_for_ever():
    script = "F F B1 F B2 F B3 F B4+0 |"
    assert play(script, Habit.LATE)[0] == script
    assert "|" in play("F " + " ".join(f"F B{n}" for n in range(1, 100)), Habit.LATE)[0]


def test_a_pipeline_that_never_drains_is_cut_into_steps():
    step = Step()
    step.forward()
    while step.state is not State.OVER:
        step.backward(step.forward() - 1)
        step.end_backward()
    assert 1000 < step.calls < 10_000


def test_a_step_lasts_for_as_many_backwards_as_it_is_told():
    assert play("F B0 F B1 F B2", least_backwards=2)[0] == "F B0 F B1 | F B2"
    assert "|" not in play("F B0 F D1 F E2 F B3", least_backwards=DECLARED)[0]


def test_the_states_of_a_pipeline():
    scripts = "F F", "F F E0", "F F B0", "F F B0 F", "F F B0 B1"
    states = [play(script)[1].state.name for script in scripts]
    assert states == ["FORWARD", "BACKWARD", "WAITING", "FORWARD", "OVER"]


@pytest.mark.parametrize(
    ("script", "peak"),
    [
        ("F B0", 13),
        ("F F B1+0", 11 + 13),
        ("F F D0 B1", 11 + 12),
        ("F F F B0 B1 B2", 22 + 13),
        ("F K0 B0", 11 + 13),
    ],
)
def test_the_peak_of_the_graphs_follows_from_the_events(script, peak):
    usage = Usage(forward=12, saved=10, backward=12, outputs=1)
    assert peak_of(play(script)[1].events, [usage] * 3, gradients=[0] * 3) == peak
