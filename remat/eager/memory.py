"""How much memory a device has, and how much is in use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import torch

from remat._torch import tree_leaves
from remat.errors import RematError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def device_of(inputs: Any) -> torch.device:
    devices = (leaf.device for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor))
    return next(devices, torch.device("cpu"))


def allocated_bytes(device: torch.device) -> int:
    """On the CPU, PyTorch keeps no count, so this is what the whole process has from malloc."""
    if device.type != "cpu":
        return torch.accelerator.memory_allocated(device)
    return _malloc_counter()()


@functools.cache
def capacity_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[1]
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


_MAPPED, _IN_USE = 4, 7  # hblkhd and uordblks in glibc's struct mallinfo2


@functools.cache
def _malloc_counter() -> Any:
    try:
        mallinfo2 = ctypes.CDLL(None).mallinfo2
    except (AttributeError, OSError, TypeError) as error:
        raise RematError(
            "measuring CPU memory as a step runs needs glibc 2.33 or later. "
            "Use a fixed CheckpointConfig, or a budget under torch.compile."
        ) from error
    mallinfo2.restype = _MallocInfo

    def count() -> int:
        fields = mallinfo2().fields
        return fields[_MAPPED] + fields[_IN_USE]

    return count
