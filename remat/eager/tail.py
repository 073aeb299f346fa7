"""Keeps the last tensors that a region saves, where holding them costs next to nothing.

A replay stops at the last tensor that it has to make. If weights and a norm's statistics follow that
one, and an output that the next region holds anyway, then the region's last ops need not run again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import nn

from remat._torch import autograd

_NEGLIGIBLE = 256  # times smaller than the activation saved before it

_Held = tuple[torch.Tensor, int]  # with its version when saved


class Tail:
    """The last of a region's saved tensors, which its replay takes instead of making them."""

    def __init__(self) -> None:
        self._held: list[_Held] = []
        self._before_last: list[_Held] = []
        self._last: Callable[[], object] = object  # the last activation, weakly
        self._last_version = self._limit = 0

    def add(self, tensor: torch.Tensor, *, may_hold: bool) -> None:
        version = autograd.version(tensor)
        if type(tensor) is not nn.Parameter:
            size = _stored_bytes(tensor)
            if tensor.requires_grad or not may_hold or not 0 < size <= self._limit:
                self._before_last, self._held = self._held, []
                self._last, self._last_version = weakref.ref(tensor), version
                self._limit = size // _NEGLIGIBLE
                return
        self._held.append((tensor, version))

    def offer(self, tensor: torch.Tensor) -> None:
        """Keeps `tensor` if it is the last activation, since the next region holds it anyway."""
        if tensor is self._last():
            self._held = [*self._before_last, (tensor.detach(), self._last_version), *self._held]
            self._before_last, self._last = [], object

    def take(self) -> list[torch.Tensor]:
        """Hands over the tensors, or none if one has been written. A second replay gets none."""
        held, self._held, self._before_last, self._last = self._held, [], [], object
        intact = all(autograd.version(tensor) == version for tensor, version in held)
        return [tensor for tensor, _ in held] if intact else []


def _stored_bytes(tensor: torch.Tensor) -> int:
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return tensor.untyped_storage().nbytes() if plain else 0
