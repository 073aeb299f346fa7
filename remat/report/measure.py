"""Reads a step's peak from the allocator."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch

from remat._torch import allocations, cuda, is_distributed
from remat._torch.threads import peak_of_process
from remat.budget import format_bytes


@dataclass(frozen=True)
class Measurement:
    peak_bytes: int
    seconds: float

    def __str__(self) -> str:
        return f"peak {format_bytes(self.peak_bytes)} in {self.seconds:.3g} s"


def measure(step: Callable[[], object], device: torch.device | str | None = None) -> Measurement:
    """Runs `step()` once, and reads the most that it held at once above what was held before.

    First run the steps that compile, and clear gradients. The `device` is by default the accelerator if
    that holds any tensor, and otherwise the CPU. There, other threads are seen only under
    `torch.distributed`, whose threads free tensors. What CUDA graphs keep for their replays counts too.
    """
    if not callable(step):
        raise TypeError("measure takes a function: remat.measure(lambda: model(x).backward())")
    device = _in_use() if device is None else torch.device(device)
    seconds = 0.0

    def timed() -> None:
        nonlocal seconds
        start = time.perf_counter()
        step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        seconds = time.perf_counter() - start

    gc.collect()
    if device.type == "cpu" and is_distributed():
        return Measurement(peak_of_process(timed), seconds)
    if device.type == "cpu":
        return Measurement(max(accumulate(allocations(timed), initial=0)), seconds)
    torch.accelerator.synchronize(device)
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    timed()
    peak = torch.accelerator.max_memory_allocated(device) - before
    return Measurement(peak + cuda.idle_graph_pool_bytes(device), seconds)


def _in_use() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and torch.accelerator.memory_allocated():
        return accelerator
    return torch.device("cpu")
