"""Sends a region's tensors off the device, and brings each back just before backward needs it."""

from __future__ import annotations

import enum
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from remat._torch import autograd
from remat.offload.storage import OffloadedStorage, PendingReload, bytes_of, can_leave


class _Tier(enum.Enum):
    HOST = enum.auto()


HOST: Any = _Tier.HOST
"""Passed as an `offload_dir`, this makes a region offload its inputs to the host's memory."""

_IN_FLIGHT = 2  # transfers that may still be running as a region goes on


class _Latest(threading.local):
    storage: Callable[[], _Storage | None] = staticmethod(lambda: None)


_latest = _Latest()


class _Storage:
    """One offloaded storage, as it was when sent. Once it is reloaded, all its views share the copy."""

    def __init__(self, tensor: torch.Tensor, folder: str | None) -> None:
        self.version = autograd.version(tensor)
        self.offloaded = OffloadedStorage(bytes_of(tensor), folder)
        self.earlier, _latest.storage = _latest.storage, weakref.ref(self)
        # These are the views that backward has yet to ask for.
        self.wanted_by: weakref.WeakSet[OffloadedTensor] = weakref.WeakSet()
        self._reload: PendingReload | None = None

    def prefetch(self) -> PendingReload:
        if (reload := self._reload) is None:
            reload = self._reload = self.offloaded.fetch()
            if autograd.backward_id() != -1:
                forget = weakref.WeakMethod(self.forget)
                autograd.after_backward(lambda: (forget() or _nothing)())
        return reload

    def take(self, by: OffloadedTensor) -> torch.UntypedStorage:
        """Waits for the storage, and prefetches the one sent before it, which backward wants next."""
        reload, in_backward = self.prefetch(), autograd.backward_id() != -1
        self.wanted_by.discard(by)
        if not (in_backward and self.wanted_by):
            self.forget()
        earlier = self.earlier()
        if in_backward and earlier is not None and earlier.wanted_by:
            earlier.prefetch()
        return reload.wait().untyped_storage()

    def forget(self) -> None:
        self._reload = None


def _nothing() -> None:
    pass


class OffloadedTensor:
    """A view of a storage that has been sent."""

    def __init__(self, tensor: torch.Tensor, storage: _Storage) -> None:
        self._storage, self._witness = storage, autograd.version_witness(tensor)
        self._version = autograd.version(tensor)
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._flags = tensor.is_conj(), tensor.is_neg()

    def expect(self) -> OffloadedTensor:
        """Notes that backward is sure to ask for this tensor, so that it may be prefetched."""
        self._storage.wanted_by.add(self)
        return self

    def is_intact(self) -> bool:
        return autograd.version(self._witness) == self._version

    def take(self) -> torch.Tensor:
        with autograd.Unobserved():
            tensor = self._witness.new_empty(0).set_(self._storage.take(self), *self._layout)
            return autograd.with_flags(tensor, *self._flags)


class Offloader:
    """Sends one region's tensors, and holds only the last few until they have left."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder
        self.has_sent = False
        self._in_flight: deque[OffloadedStorage] = deque()

    def can_send(self, tensor: torch.Tensor) -> bool:
        plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        if not plain or tensor.is_nested or tensor.is_quantized or is_weight(tensor):
            return False
        return can_leave(tensor.device, self.folder) and tensor.untyped_storage().nbytes() > 0

    def send(self, tensor: torch.Tensor) -> OffloadedTensor:
        """Starts to offload a tensor, unless this or another region has sent its storage already."""
        with autograd.Unobserved():
            storage = _sent(tensor)
            if storage is None or storage.version != autograd.version(tensor):
                storage = _Storage(tensor, self.folder)
                vars(tensor.untyped_storage())["remat_sent"] = weakref.ref(storage)
                self._in_flight.append(storage.offloaded)
            self.has_sent = True
            self.drain(leave=_IN_FLIGHT)
            return OffloadedTensor(tensor, storage)

    def has_left(self, tensor: torch.Tensor) -> bool:
        return self.can_send(tensor) and _sent(tensor) is not None

    def before_write(self, tensor: torch.Tensor) -> None:
        if self.can_send(tensor) and vars(tensor.untyped_storage()).pop("remat_sent", None):
            self.drain()

    def drain(self, leave: int = 0) -> None:
        while len(self._in_flight) > leave:
            self._in_flight.popleft().release()


def _sent(tensor: torch.Tensor) -> _Storage | None:
    return vars(tensor.untyped_storage()).get("remat_sent", _nothing)()


def is_weight(tensor: torch.Tensor) -> bool:
    base = autograd.base_of(tensor)
    return isinstance(tensor if base is None else base, nn.Parameter)
