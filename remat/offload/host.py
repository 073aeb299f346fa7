"""Offloads from an accelerator to pinned host memory, with copies on a side stream."""

import functools
from collections.abc import Sequence

import torch

from remat.offload.pinned import PinnedMemory

# PyTorch rounds a pinned block up to a power of two. Pages waste less, and suit tensors of any size.
PAGE_BYTES = 4 * 2**20

_pinned = PinnedMemory()


class _Copying:
    """Copies on the side stream. The allocator knows nothing of them, so this holds their tensors."""

    def __init__(
        self, sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor], device: torch.device
    ) -> None:
        self._held: tuple[torch.Tensor, ...] = (*sources, *targets)
        self._stream, side = torch.accelerator.current_stream(device), _side_stream(device)
        # Earlier kernels may still be writing the source, or using the memory that the target got.
        side.wait_stream(self._stream)
        with side:
            for source, target in zip(sources, targets, strict=True):
                target.copy_(source, non_blocking=True)
        self.done = side.record_event()

    def wait(self) -> None:
        """Orders the step's stream after the copy. The host does not block."""
        if self._held:
            self._stream.wait_event(self.done)
            self._held = ()

    __del__ = wait


class HostCopy:
    """Starts to copy flat bytes to the host, where they lie in `pages`."""

    def __init__(self, data: torch.Tensor) -> None:
        self.pages = pages_for(data)
        self.sending = _Copying(data.split(PAGE_BYTES), self.pages, data.device)

    def load(self, into: torch.Tensor) -> _Copying:
        return upload(self.pages, into)


def upload(pages: Sequence[torch.Tensor], into: torch.Tensor) -> _Copying:
    return _Copying(pages, into.split(PAGE_BYTES), into.device)


def pages_for(data: torch.Tensor) -> list[torch.Tensor]:
    return [pinned_bytes(len(part)) for part in data.split(PAGE_BYTES)]


def pinned_bytes(count: int) -> torch.Tensor:
    """Allocates pinned bytes. PyTorch keeps them between steps, and reuses them once copies end."""
    return _pinned.allocate(count)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)
