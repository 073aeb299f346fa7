"""Allocates host memory for an accelerator's tensors: pinned up to a limit, and pageable beyond it.

The system cannot swap pinned memory, and PyTorch never gives any back. It rounds each block up to a
power of two and keeps it for a later request of that size. So what it holds is, for each size, the most
blocks that were ever in use at once.
"""

import threading
import warnings
import weakref
from collections import Counter

import torch

from remat.device.memory import share_of_the_host

_OF_THE_HOST = 0.5


class PinnedMemory:
    """Counts the pinned blocks that remat has asked for."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit  # by default, half of this rank's share of the host's memory
        self._held = 0
        self._idle: Counter[int] = Counter()  # blocks that PyTorch has cached, by their size
        self._lock = threading.RLock()  # a block may be freed by a collection within it

    def allocate(self, count: int) -> torch.Tensor:
        """Returns `count` bytes. Copies to and from pageable ones work too, but make the host wait."""
        size = 1 << max(count - 1, 0).bit_length()
        if self._reserve(size):
            try:
                block = torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError:  # the system has a lower limit of its own
                self._limit = self._held = self._held - size
            else:
                weakref.finalize(block.untyped_storage(), self._release, size)
                return block
        warnings.warn(
            "remat: there is no more pinned memory to offload to, so the rest goes to pageable memory, "
            "which is slower. Offload less, or pass an offload_dir.",
            stacklevel=1,
        )
        return torch.empty(count, dtype=torch.uint8, device="cpu")

    def _reserve(self, size: int) -> bool:
        with self._lock:
            if self._limit is None:
                self._limit = int(_OF_THE_HOST * share_of_the_host())
            if self._idle[size]:
                self._idle[size] -= 1
            elif self._held + size <= self._limit:
                self._held += size
            else:
                return False
            return True

    def _release(self, size: int) -> None:
        with self._lock:
            self._idle[size] += 1
