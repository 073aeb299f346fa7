"""Moves a storage's bytes off their device and back, through host memory or files."""

from __future__ import annotations

from typing import Protocol

import torch

from remat.offload.files import FileCopy
from remat.offload.host import HostCopy


class Transfer(Protocol):
    """A copy in progress, which holds its tensor on the device until it has been waited for."""

    def wait(self) -> None: ...


class Copy(Protocol):
    """The copy of some bytes that lies in host memory or in a file."""

    @property
    def sending(self) -> Transfer: ...

    def load(self, into: torch.Tensor) -> Transfer: ...


def can_leave(device: torch.device, folder: str | None) -> bool:
    """Returns whether a device's tensors can be offloaded. The CPU's can only go to a folder."""
    return device.type != "meta" and (bool(folder) or device.type != "cpu")


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's whole storage as flat bytes."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class OffloadedStorage:
    """Flat bytes that start to leave their device at once, and can be fetched any number of times."""

    def __init__(self, data: torch.Tensor, folder: str | None) -> None:
        self._count, self._device = len(data), data.device
        self._copy: Copy = FileCopy(data, folder) if folder else HostCopy(data)

    def release(self) -> None:
        """Waits until the bytes have left, and lets go of their memory on the device."""
        self._copy.sending.wait()

    def fetch(self) -> PendingReload:
        data = torch.empty(self._count, dtype=torch.uint8, device=self._device)
        return PendingReload(data, self._copy.load(data))


class PendingReload:
    def __init__(self, data: torch.Tensor, loading: Transfer) -> None:
        self._data, self._loading = data, loading

    def wait(self) -> torch.Tensor:
        self._loading.wait()
        return self._data
