"""Bytes that wait off their device, in either tier."""

from __future__ import annotations

from typing import Protocol

import torch

from remat.offload.files import FileCopy
from remat.offload.host import HostCopy


class Transfer(Protocol):
    """Holds its tensor on the device until it has been waited for."""

    def wait(self) -> None: ...


class Copy(Protocol):
    """What a tier makes of some bytes."""

    @property
    def sending(self) -> Transfer: ...

    def load(self, into: torch.Tensor) -> Transfer: ...


def can_leave(device: torch.device, folder: str | None) -> bool:
    """A CPU tensor has nowhere to go but a folder."""
    return device.type != "meta" and (bool(folder) or device.type != "cpu")


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class OffloadedStorage:
    """Starts to send `data`, which is flat bytes. It can be fetched any number of times."""

    def __init__(self, data: torch.Tensor, folder: str | None) -> None:
        self._count, self._device = len(data), data.device
        self._copy: Copy = FileCopy(data, folder) if folder else HostCopy(data)

    def release(self) -> None:
        """Wait until the bytes have left, and let go of them."""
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
