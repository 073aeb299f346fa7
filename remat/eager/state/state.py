"""Holds all that one call of a region has to rewind for its replay."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from remat._torch import ambient
from remat._torch.replay import SEEN_BY_DYNAMO
from remat.eager.state.bindings import Bindings
from remat.eager.state.draws import Draws
from remat.eager.state.generators import accelerator_generators
from remat.eager.state.history import history_of
from remat.eager.state.reachable import ReachableState
from remat.eager.state.tensors import Tensors


class State:
    """A region's state before forward. If `is_checked`, a replay on the wrong state is found out."""

    def __init__(
        self,
        function: Any,
        inputs: list[torch.Tensor],
        others: list[Any],
        *,
        preserves_draws: bool,
        is_checked: bool,
    ) -> None:
        reachable = ReachableState(function, others)
        self._history = history = history_of(function, reachable.modules)
        self.bindings, self.tensors = Bindings(reachable), Tensors(inputs, reachable, history)
        self.is_checked, self.is_as_left = is_checked, history.reads_what_it_left
        self._has_tried_both = False
        devices = {tensor.device for tensor in inputs}
        devices.update(tensor.device for _, tensor in reachable.tensors)
        self._settings = ambient.StateSnapshot(ambient.settings(devices) + SEEN_BY_DYNAMO)
        if reachable.may_draw_unseen:
            history.draws_from.add("torch")
        own = accelerator_generators(devices) + reachable.generators
        self._draws = Draws(own, history, is_checked=is_checked) if preserves_draws else None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Runs around forward."""
        with self.tensors.recording():
            yield
        self.bindings.finish_forward()
        if self.bindings.has_lazy_module and self.bindings.written:
            self.is_as_left = True  # it has made its weights, and become another class
        if self._draws:
            self._draws.finish_forward()

    def note_backward(self) -> None:
        self._history.is_learnt = True

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Runs around a replay."""
        self.note_backward()
        stand_ins = self.tensors.stand_ins(as_they_are_now=self.is_as_left)
        with (
            self.bindings.revisited(stand_ins, as_they_are_now=self.is_as_left),
            self._settings.changed().revisited(),
            self.tensors.revisited(as_they_are_now=self.is_as_left),
            self._draws.revisited() if self._draws else contextlib.nullcontext(),
        ):
            yield

    @property
    def has_missed_a_draw(self) -> bool:
        return bool(self._draws and self._draws.has_missed_a_draw)

    def rewind_more(self, *, has_raised: bool) -> bool:
        """Rewinds all generators from now on. Returns whether a failed replay could gain by that."""
        return bool(self._draws and self._draws.rewind_more(only_if_drawn=has_raised))

    def turn(self, *, has_raised: bool) -> bool:
        """Turns from the state before forward to the state as it is, or back, if that could help."""
        may_help = self.bindings.written or (self.tensors.were_written and not has_raised)
        if self._has_tried_both or not may_help:
            return False
        self.is_as_left, self._has_tried_both = not self.is_as_left, True
        return True

    def remember_this_way(self) -> None:
        if self._has_tried_both:
            self._history.reads_what_it_left = self.is_as_left
