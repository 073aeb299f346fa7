"""What an eager replay has to set up so that compiled code inside it runs as it did in forward."""

import contextlib
from collections.abc import Iterator

import torch

from remat._torch.ambient import StateAccessor

_DDP = torch.nn.parallel.DistributedDataParallel


def _set_active_ddp_module(module: torch.nn.parallel.DistributedDataParallel | None) -> None:
    _DDP._active_ddp_module = module


SEEN_BY_DYNAMO: list[StateAccessor] = [
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    (_DDP._get_active_ddp_module, _set_active_ddp_module),
]
"""Dynamo compiles again if the first has changed, and splits a new graph for the second."""


@contextlib.contextmanager
def own_autocast_cache() -> Iterator[None]:
    """Keeps autocast from sharing a weight's cast between a replay's graph and any other."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
