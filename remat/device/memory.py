"""Reads how much memory a device has, and how much is in use or free."""

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from remat._torch import cuda, tree_leaves
from remat.errors import RematError

_MEMINFO = Path("/proc/meminfo")
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_GROUP_FILES = {  # by controller: none in cgroup v2, and "memory" in v1
    "": (("memory.max", "memory.high"), "memory.current", "inactive_file"),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),
}


def main_device(tensors: Any) -> torch.device:
    """Returns the device whose memory matters: the accelerator, if any tensor is on one."""
    devices = (leaf.device for leaf in tree_leaves(tensors) if isinstance(leaf, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def allocated_bytes(device: torch.device) -> int:
    """Returns the bytes in use. PyTorch keeps no count for the CPU, so there it is malloc's total."""
    if device.type != "cpu":
        return torch.accelerator.memory_allocated(device)
    return _malloc_counter()()


@functools.cache
def capacity_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[1]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for limit, _ in _containers())])


def free_bytes(device: torch.device) -> int:
    """Returns what this process could still allocate. The ranks on a machine share its CPU memory."""
    if device.type != "cpu":
        return _free_on_accelerator(device)
    available = _fields(_MEMINFO).get("MemAvailable:")
    if available is None:
        raise RematError(
            'budget="fit" reads the free CPU memory from /proc/meminfo, which this system lacks. '
            'Pass a size such as "6GiB".'
        )
    free = min([1024 * available, *(limit - used for limit, used in _containers())])
    return max(free, 0) // _local_ranks()


def share_of_the_host() -> int:
    """Returns this rank's part of the machine's memory, or of its container's."""
    return capacity_bytes(torch.device("cpu")) // _local_ranks()


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _free_on_accelerator(device: torch.device) -> int:
    """Returns free memory plus the allocator's cache, less the gaps in segments that are partly used."""
    free, total = torch.accelerator.get_memory_info(device)
    reachable = free + torch.accelerator.memory_reserved(device)
    if device.type == "cuda":
        reachable = min(reachable, int(torch.cuda.get_per_process_memory_fraction(device) * total))
        reachable -= cuda.lasting_workspace_bytes(device)
    gaps = torch.accelerator.memory_stats(device).get("inactive_split_bytes.all.current", 0)
    return max(reachable - allocated_bytes(device) - gaps, 0)


def _containers() -> Iterator[tuple[int, int]]:
    """Yields the limit of each cgroup around this process, and its usage less its file cache."""
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            controller = "memory" if "memory" in controllers.split(",") else controllers
            if controller not in _GROUP_FILES:
                continue
            limits, usage, files = _GROUP_FILES[controller]
            own = PurePosixPath(path.lstrip("/"))
            folders = (_GROUPS / controllers / group for group in (own, *own.parents))
            for folder, limit in itertools.product(folders, limits):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    cached = _fields(folder / "memory.stat").get(files, 0)
                    used = int((folder / usage).read_text()) - cached
                    yield int((folder / limit).read_text()), used


def _fields(path: Path) -> dict[str, int]:
    try:
        lines = path.read_text().splitlines()
    except OSError:
        return {}
    return {name: int(value) for name, value, *_ in map(str.split, lines)}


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
