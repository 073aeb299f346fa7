"""Reads a step's peak from the allocator."""

from __future__ import annotations

import gc
from collections.abc import Callable
from itertools import accumulate

import torch

from remat._torch import allocations


def peak_bytes(step: Callable[[], object], device: torch.device | str = "cpu") -> int:
    """The most held at once during `step`, above what was held before. Clear gradients first."""
    device = torch.device(device)
    gc.collect()
    if device.type == "cpu":
        return max(accumulate(allocations(step, device)), default=0)
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    step()
    return torch.accelerator.max_memory_allocated(device) - before
