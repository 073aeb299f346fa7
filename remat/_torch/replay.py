"""What an eager replay has to set up so that compiled code inside it runs as it did in forward."""

import contextlib
import itertools
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from remat._torch import OpOverload, OpOverloadPacket
from remat._torch.ambient import StateAccessor

_DDP = torch.nn.parallel.DistributedDataParallel
_CALLS_OF_OPS = {id(kind.__call__.__code__) for kind in (OpOverload, OpOverloadPacket)}


def _set_active_ddp_module(module: torch.nn.parallel.DistributedDataParallel | None) -> None:
    _DDP._active_ddp_module = module


SEEN_BY_DYNAMO: list[StateAccessor] = [
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    (_DDP._get_active_ddp_module, _set_active_ddp_module),
]
"""Dynamo compiles again if the first has changed, and splits a new graph for the second."""


def is_compiled(function: Any) -> bool:
    """Returns whether `torch.compile` has made a Python function."""
    known = vars(function)
    return "_torchdynamo_orig_callable" in known and "_torchdynamo_disable" not in known


def any_is_compiled(attributes: list[dict[str, Any]]) -> bool:
    """Returns whether `compile()` has been called on a module that has any of these attributes."""
    return any(map(dict.get, attributes, itertools.repeat("_compiled_call_impl")))


def op_called_by(frame: FrameType) -> str:
    """Returns the name of the op in `torch.ops` that a frame is the call of, or ""."""
    is_op = id(frame.f_code) in _CALLS_OF_OPS
    return frame.f_locals["self"].__name__.partition(".")[0] if is_op else ""


@contextlib.contextmanager
def own_autocast_cache() -> Iterator[None]:
    """Keeps autocast from sharing a weight's cast between a replay's graph and any other."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
