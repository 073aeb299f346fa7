"""What a step is: a list of events, and the state machine that tells where the list ends.

A step begins with a call of a graph. A call is *in flight* from its forward until its backward, or until
its results are dropped. The step is over once a backward has ended and no call is in flight.

    FORWARD --backward--> BACKWARD --end of backward--> OVER
       ^                   ^    |
       |                   |    +--calls are in flight--> WAITING
       +------forward------+----------backward--------------+

A call in flight may also be one whose results are merely kept. Nothing tells the two apart at first, so
the step waits for one more backward, and goes on waiting for as long as backwards come for old calls.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from remat.plan.objective import UNLIMITED, Usage

DECLARED = UNLIMITED  # backwards, in a step that the user will end

_PATIENCE = 64  # backwards in a row that pass by a call which is known to get a late one
_MOST_EVENTS = 2**14  # after which a pipeline that never drains is cut into steps


class State(Enum):
    FORWARD = auto()  # graphs are being called
    BACKWARD = auto()  # a backward is running
    WAITING = auto()  # a backward has ended, and another may follow
    OVER = auto()


class Kind(Enum):
    FORWARD = auto()
    BACKWARD = auto()  # which frees what the call saved
    RETAINING_BACKWARD = auto()  # which does not
    RELEASE = auto()  # the call's results were dropped while it was in flight
    END_OF_BACKWARD = auto()


class Event(NamedTuple):
    kind: Kind
    call: int = -1  # numbered in the order of their forwards


class Habit(Enum):
    """What has become of a graph's earlier calls that a backward passed by."""

    UNKNOWN = auto()
    DROPPED = auto()
    LATE = auto()  # a later backward came for one


ONE_CALL = Event(Kind.FORWARD, 0), Event(Kind.BACKWARD, 0), Event(Kind.END_OF_BACKWARD)


class Step:
    """Takes the events of one step as they happen. It lasts for at least `least_backwards`."""

    def __init__(self, least_backwards: int = 1) -> None:
        self.state = State.FORWARD
        self.events: list[Event] = []
        self.calls = self.backwards = 0  # that have begun, and that have ended
        self.reached: set[int] = set()  # the calls that a backward has come for
        self._least_backwards = least_backwards
        self._awaited: dict[int, Habit] = {}  # calls in flight that have had no backward
        self._retained: set[int] = set()
        self._released: set[int] = set()
        self._old = 0  # how many calls were made before the latest backward ended
        self._fruitless = 0  # backwards since one came for an old call

    @property
    def in_flight(self) -> set[int]:
        return self._retained.union(self._awaited)

    @property
    def takes_a_call(self) -> bool:
        """Returns whether a call that comes now belongs to this step, and not to the next."""
        if self._least_backwards == DECLARED or self.state is State.OVER:
            return self.state is not State.OVER
        if self.state is State.BACKWARD:  # which has raised, since calls in backward are not events
            return False
        if self.backwards:
            return bool(self._awaited) or self.backwards < self._least_backwards
        # A loop with no backward drops each forward's results once it has the next one's.
        return not (0 in self._released and 2 * len(self._released) > self.calls)

    def forward(self, habit: Habit = Habit.UNKNOWN) -> int:
        """Returns the number of the new call."""
        call, self.calls, self.state = self.calls, self.calls + 1, State.FORWARD
        self._awaited[call] = habit
        self.events.append(Event(Kind.FORWARD, call))
        return call

    def release(self, call: int) -> None:
        if call in self._awaited or call in self._retained:
            self._awaited.pop(call, None)
            self._retained.discard(call)
            self._released.add(call)
            self.events.append(Event(Kind.RELEASE, call))

    def is_late(self, call: int) -> bool:
        """Returns whether a backward has ended without coming for this call."""
        return call < self._old and call not in self.reached

    def backward(self, call: int, *, retains: bool = False) -> None:
        if self.state is not State.BACKWARD:
            self._fruitless += bool(self.backwards)
        if self.is_late(call):
            self._fruitless = 0
        self.state = State.BACKWARD
        self.reached.add(call)
        self._awaited.pop(call, None)
        (self._retained.add if retains else self._retained.discard)(call)
        self.events.append(Event(Kind.RETAINING_BACKWARD if retains else Kind.BACKWARD, call))

    def end_backward(self) -> None:
        self.events.append(Event(Kind.END_OF_BACKWARD))
        self.backwards, self._old = self.backwards + 1, self.calls
        if self._gives_up_waiting():
            self._awaited.clear()
        goes_on = self._awaited or self._retained or self.backwards < self._least_backwards
        self.state = State.WAITING if goes_on else State.OVER

    def end(self) -> None:
        self.state = State.OVER

    def _gives_up_waiting(self) -> bool:
        habits = set(self._awaited.values())
        if len(self.events) > _MOST_EVENTS or habits == {Habit.DROPPED}:
            return True
        return self._fruitless > (_PATIENCE if Habit.LATE in habits else 0)


def peak_of(events: Sequence[Event], usages: Sequence[Usage], gradients: Sequence[int]) -> int:
    """Returns the most that the graphs hold, given each call's usage and its weights' gradients."""
    peak = held = 0
    is_first_backward = True  # later ones add to gradients that exist
    for kind, call in events:
        if kind is Kind.END_OF_BACKWARD:
            is_first_backward = False
            continue
        usage = usages[call]
        if kind is Kind.FORWARD:
            peak, held = max(peak, held + usage.forward), held + usage.saved + usage.outputs
            continue
        if kind is not Kind.RETAINING_BACKWARD:
            held -= usage.saved + usage.outputs
        if kind is not Kind.RELEASE:
            peak = max(peak, held + usage.outputs + usage.backward)
            held += gradients[call] * is_first_backward
    return peak
