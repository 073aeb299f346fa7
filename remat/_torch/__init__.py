"""Every private PyTorch import. This module is cheap to load; its submodules load the compiler."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._library.simple_registry import singleton as _registry
from torch._library.utils import is_builtin
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from torch.utils.checkpoint import SAC_IGNORED_OPS


def is_view_op(op: object) -> bool:
    return isinstance(op, OpOverload) and (op.is_view or op is torch.ops.aten._unsafe_view.default)


def has_declared_effect(op: object) -> bool:
    if not isinstance(op, OpOverload) or op.namespace == "aten":
        return False
    return _registry.find(op.name()).effect.effect is not None


def storage_id(tensor: torch.Tensor) -> int | None:
    """Returns a number that is equal for tensors that share memory, while one of them lives."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def reserve_storage_id(tensor: torch.Tensor) -> object:
    """Returns an object that keeps any later tensor from getting this one's id. It holds no data."""
    return StorageWeakRef(tensor.untyped_storage()) if torch._C._has_storage(tensor) else None


def inner_tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    """Yields the plain tensors with memory among `values`, and inside wrappers such as DTensor."""
    for value in values:
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            assert isinstance(value, torch.Tensor)
            if value.layout is torch.strided and torch._C._has_storage(value):
                yield value
        elif is_traceable_wrapper_subclass(value):
            yield from inner_tensors(getattr(value, name) for name in value.__tensor_flatten__()[0])


def is_plain_fake(value: object) -> TypeGuard[torch.Tensor]:
    """Returns whether a traced value stands for an ordinary strided tensor."""
    if not isinstance(value, torch._subclasses.FakeTensor):
        return False
    return value.layout is torch.strided and not (
        value.is_nested or value.is_conj() or value.is_neg()
    )


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def default_store() -> Any:
    """Returns the process group's store, or None unless there are other ranks."""
    if not is_distributed() or torch.distributed.get_world_size() == 1:
        return None
    return torch.distributed.distributed_c10d._get_default_store()


def ddp_has_rebuilt_buckets() -> bool | None:
    """Returns whether DDP has rebuilt its buckets, or None outside the forward of a DDP module."""
    active = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return None if active is None else active._has_rebuilt_buckets


def backwards_in_pipeline_step() -> int | None:
    """Returns how many backwards this rank takes in the pipeline schedule that is calling, if one is.

    That is 0 for the trial run by which a schedule learns its stages' shapes, before its first step.
    """
    if "torch.distributed.pipelining" not in sys.modules:
        return None
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") != "torch.distributed.pipelining.schedules":
            continue
        if frame.f_code.co_name.startswith("_initialize_stage"):
            return 0
        if frame.f_code.co_name == "_step_microbatches":
            schedule = frame.f_locals["self"]
            return schedule._n_microbatches * len(getattr(schedule, "_stages", [schedule]))
    return None


REPLICATE = "_replicate_for_data_parallel"  # the method by which nn.DataParallel copies a module


def agree_across_ranks(key: str, value: str) -> str:
    """Returns the value that the first rank to get here gave. No rank waits for another."""
    store = default_store()
    return value if store is None else store.compare_set(f"remat/{key}", "", value).decode()


def allocations(run: Callable[[], object]) -> list[int]:
    """Returns the bytes that `run` allocates (positive) and frees (negative) on the CPU, in this thread.

    The legacy profiler is used because its state is per thread, so that it can run beside the user's.
    """
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    torch.autograd._enable_profiler_legacy(config)
    try:
        run()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    events = (event for thread in threads for event in thread)
    return [event.cpu_memory_usage() for event in events if event.kind() == "memory_alloc"]
