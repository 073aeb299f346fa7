"""The tier for an accelerator: pinned host memory, copied to and from on a side stream."""

from __future__ import annotations

import functools

import torch


class _Copying:
    """A copy on the side stream. The allocator knows nothing of it, so this holds its tensors."""

    def __init__(self, source: torch.Tensor, target: torch.Tensor, device: torch.device) -> None:
        self._held: tuple[torch.Tensor, ...] = (source, target)
        self._stream, side = torch.accelerator.current_stream(device), _side_stream(device)
        # Earlier kernels may still be writing the source, or using the memory that the target got.
        side.wait_stream(self._stream)
        with side:
            target.copy_(source, non_blocking=True)
        self.done = side.record_event()

    def wait(self) -> None:
        """Orders the step's stream after the copy. The host does not block."""
        if self._held:
            self._stream.wait_event(self.done)
            self._held = ()

    __del__ = wait


class HostCopy:
    def __init__(self, data: torch.Tensor) -> None:
        self.pinned = pinned_bytes(len(data))
        self.sending = _Copying(data, self.pinned, data.device)

    def load(self, into: torch.Tensor) -> _Copying:
        return upload(self.pinned, into)


def upload(pinned: torch.Tensor, into: torch.Tensor) -> _Copying:
    return _Copying(pinned, into, into.device)


def pinned_bytes(count: int) -> torch.Tensor:
    """PyTorch's host allocator keeps these between steps, and reuses one only once its copies end."""
    return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)
