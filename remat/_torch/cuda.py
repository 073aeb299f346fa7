"""The settings and counters of CUDA's allocator and libraries."""

from collections.abc import Callable
from typing import NamedTuple

import torch

_LARGEST_WORKSPACE = 32 * 2**20  # by default, for releases that do not tell


class AllocatorSettings(NamedTuple):
    """The settings that `PYTORCH_ALLOC_CONF` has given the native allocator."""

    expandable_segments: bool
    max_split_size: int  # not positive if there is none
    divisions: tuple[int, ...]  # `roundup_power2_divisions`, for each range of sizes


def has_native_allocator() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


def allocator_settings() -> AllocatorSettings | None:
    """Returns the allocator's settings, or None for an allocator other than PyTorch's own."""
    if not has_native_allocator():
        return None
    torch.cuda.init()
    found = torch.cuda.memory._snapshot()["allocator_settings"]
    divisions = tuple(n if n > 1 else 0 for n in found["roundup_power2_divisions"].values())
    return AllocatorSettings(found["expandable_segments"], found["max_split_size"], divisions)


def tf32_settings() -> tuple[bool, bool]:
    """Returns whether float32 matmuls, and whether float32 convolutions, may use TF32."""
    precision = torch._C._get_fp32_precision_getter
    return precision("cuda", "matmul") == "tf32", precision("cuda", "conv") == "tf32"


def lasting_workspace_bytes(device: torch.device) -> int:
    """Returns the most that cuBLAS takes at a step's first matmuls, and keeps from then on.

    The step's thread and autograd's each get one workspace, and one more for cuBLASLt.
    """
    if hasattr(torch._C, "_cuda_getCublasWorkspaceSize"):
        with torch.cuda.device(device):
            blas = torch._C._cuda_getCublasWorkspaceSize()
            blas_lt = torch._C._cuda_getCublasLtWorkspaceSize()
        return 2 * (blas + blas_lt)
    return 2 * (_LARGEST_WORKSPACE + 2**20)


def allocated_and_peak(device: torch.device) -> tuple[int, int]:
    """Reads two counters of any accelerator. The public functions take far longer, to copy them all."""
    counters = torch._C._accelerator_getDeviceStats(device.index)["allocated_bytes"]["all"]
    return counters["current"], counters["peak"]


def temporaries(run: Callable[[], object], device: torch.device) -> list[int]:
    """Returns the blocks that `run` requests and frees again, each at the mean size of its pool's.

    This reads running totals, so it leaves the user's peak alone. They count what was requested, which
    does not depend on the blocks that happen to be cached.
    """
    before = torch.cuda.memory_stats_as_nested_dict(device)
    results = run()
    after = torch.cuda.memory_stats_as_nested_dict(device)
    del results
    blocks = []
    for pool in ("small_pool", "large_pool"):
        count, nbytes = (
            after[stat][pool]["freed"] - before[stat][pool]["freed"]
            for stat in ("allocation", "requested_bytes")
        )
        blocks += [-(-nbytes // count)] * count if count else []
    return blocks


def idle_graph_pool_bytes(device: torch.device) -> int:
    """Returns what CUDA graphs keep for their replays, and the allocator does not count as allocated."""
    if device.type != "cuda" or not has_native_allocator():
        return 0
    index = torch.cuda._get_device_index(device, optional=True)
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == index and any(segment["segment_pool_id"])
    )
