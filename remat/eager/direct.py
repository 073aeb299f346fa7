"""Hands backward the saved tensors of a region that offloads, where that needs no replay."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from remat._torch import autograd, storage_id
from remat.eager.offload import OffloadedTensor, Offloader, is_weight
from remat.errors import CheckpointError
from remat.policy.answers import OFFLOADS, RUNS_ONCE, Answer

_SMALL_BYTES = 64 * 1024


class _Held:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor if tensor.is_leaf else autograd.without_history(tensor)
        self._version = autograd.version(tensor)

    def is_intact(self) -> bool:
        return autograd.version(self._tensor) == self._version

    def take(self) -> torch.Tensor:
        return self._tensor


class NoReplayStore:
    """Holds saved tensors that come back one by one, where a replay would make them all at once."""

    def __init__(self, offloader: Offloader, inputs: Iterable[torch.Tensor]) -> None:
        self._offloader = offloader
        self._inputs = set(map(storage_id, inputs))
        self._saved: dict[int, OffloadedTensor | _Held] = {}
        self._of_inputs: list[int] = []

    def add(self, index: int, tensor: torch.Tensor, answer: Answer, *, is_own: bool) -> None:
        """Stores a tensor that its op's `answer` offloads or saves, is held anyway, or is small."""
        if answer in OFFLOADS and self._offloader.can_send(tensor):
            self._saved[index] = self._offloader.send(tensor).expect()
        elif answer in RUNS_ONCE or is_weight(tensor):
            self._saved[index] = _Held(tensor)
        elif not is_own and storage_id(tensor) in self._inputs:
            self._saved[index] = _Held(tensor)
            self._of_inputs.append(index)
        elif not is_own and type(tensor) is torch.Tensor and _is_small(tensor):
            self._saved[index] = _Held(tensor)

    def close(self) -> None:
        """Ends forward. A region that has offloaded nothing drops these, and is replayed as usual."""
        if not self._offloader.has_sent:
            self._saved.clear()
        for index in self._of_inputs:
            held = self._saved.get(index)
            if held is not None and self._offloader.has_left(tensor := held.take()):
                del self._saved[index]
                if held.is_intact():
                    self._saved[index] = self._offloader.send(tensor).expect()
        self._offloader.drain()

    def take(self, index: int) -> torch.Tensor | None:
        """Returns a tensor, or None to leave it to a replay, which also reports overwritten ones."""
        saved = self._saved.get(index)
        return saved.take() if saved is not None and saved.is_intact() else None

    def release(self, index: int) -> None:
        self._saved.pop(index, None)

    def save_input(self, tensor: torch.Tensor) -> Any:
        """Saves an input, offloading it if it is an activation and no hooks surround the region."""
        # The caller holds any other input, so offloading that would free nothing.
        is_activation = tensor.grad_fn is not None and self._offloader.can_send(tensor)
        if not is_activation or autograd.active_hooks() is not None:
            return autograd.save_input(tensor)
        with saved_tensors_hooks(self._offloader.send, _take_input):
            return autograd.save_input(tensor)


def _take_input(offloaded: OffloadedTensor) -> torch.Tensor:
    if not offloaded.is_intact():
        raise CheckpointError(
            "an offloaded input of a region has been modified by an inplace operation since forward. "
            "Call backward before changing it, or change a clone."
        )
    return offloaded.take()


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.untyped_storage().nbytes() <= _SMALL_BYTES
