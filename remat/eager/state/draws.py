"""Makes a replay draw what forward drew, without rewinding a generator that only other threads use.

A global generator that moved during forward may have been moved by a data loader. So until a region is
known to draw from it, the replay's calls are watched, and it is rewound just before the first draw.
"""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType, MethodType
from typing import Any

from remat._torch import autograd, replay
from remat._torch.ambient import StateAccessor, StateSnapshot
from remat.eager.state.generators import global_generators, is_seeded
from remat.eager.state.history import History

_PYTHONS = random.random.__self__  # type: ignore[attr-defined]


class Draws:
    """The state of the generators before one call of a region."""

    def __init__(self, own: Iterable[StateAccessor], history: History, *, is_checked: bool) -> None:
        """`own` are generators that are always rewound. If values are not checked, all are."""
        self._own, self._history, self._rewinds_all = StateSnapshot(own), history, not is_checked
        self._global = {name: StateSnapshot([each]) for name, each in global_generators().items()}
        self._moved = set(self._global)
        self._waiting: set[str] = set()  # to be rewound, once the replay draws from them
        self._has_company = False  # of other threads
        self._left_alone: set[str] = set()  # by the last replay
        self._undo: list[StateSnapshot] = []  # for those of them that moved meanwhile
        self.has_missed_a_draw = False

    def finish_forward(self) -> None:
        self._moved = {name for name, state in self._global.items() if state.has_changed()}
        # A region may draw under `fork_rng`, which leaves no trace.
        self._global = {n: s for n, s in self._global.items() if n in self._moved or n == "torch"}

    def rewind_more(self, *, only_if_drawn: bool) -> bool:
        """Takes the region to draw from what the last replay left alone, and says if there was any."""
        if not (self._undo if only_if_drawn else self._left_alone):
            return False
        for state in self._undo:
            state.restore()
        self._history.draws_from.update(self._left_alone)
        return True

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        self._has_company = threading.active_count() > 1
        known = set(self._global) if self._rewinds_all or sys.getprofile() else set()
        known |= self._history.draws_from & self._global.keys()
        if "torch" not in self._moved and not self._has_company:
            known.add("torch")
        now = {name: self._global[name].now() for name in known | self._moved}
        for name in known:
            self._global[name].restore()
        self._waiting = self._moved - known
        try:
            with self._own.revisited(), self._watching():
                yield
        finally:
            unseen = {name for name in self._waiting if now[name].has_changed()}
            self.has_missed_a_draw = bool(unseen) and not self._has_company
            self._undo = [now[name] for name in unseen]
            self._left_alone = self._waiting | (self._global.keys() - now.keys())
            for name in now.keys() - self._waiting:
                now[name].restore()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        if not self._waiting:
            yield
            return
        sys.setprofile(self._see)
        try:
            yield
        finally:
            sys.setprofile(None)

    @autograd.hidden_from_dynamo
    def _see(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "call":
            name = "numpy" if "numpy" in self._waiting and _names_numpys(frame) else ""
            name = "torch" if is_seeded(replay.op_called_by(frame)) else name
        elif event == "c_call":
            self._has_company |= callee.__name__ in ("start_new_thread", "start_joinable_thread")
            is_pythons = getattr(callee, "__self__", None) is _PYTHONS
            name = "python" if is_pythons else "torch" if is_seeded(callee.__name__) else ""
        else:
            return
        if name in self._waiting:
            self._waiting.remove(name)
            self._history.draws_from.add(name)
            self._global[name].restore()
            if not self._waiting:
                sys.setprofile(None)


def _names_numpys(frame: FrameType) -> bool:
    """Returns whether a function names NumPy's generator, whose own calls no profiler is told of."""
    numpy, names = sys.modules["numpy.random"], frame.f_code.co_names
    values = [frame.f_globals.get(name) for name in names]
    owners = (value.__self__ if type(value) is MethodType else value for value in values)
    ways = {id(numpy), id(numpy.rand.__self__), *[id(sys.modules["numpy"])] * ("random" in names)}
    return not ways.isdisjoint(map(id, owners))
