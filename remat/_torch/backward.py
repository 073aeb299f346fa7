"""The other ways in which PyTorch runs a backward: compiled, batched, or inside forward's graph."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from remat._torch import aot

_REPLAYS = aot.run_with_rng_state, aot.run_with_rng_state_on_device


def is_hook_state(node: fx.Node) -> bool:
    """Returns whether this input holds the hooks that compiled autograd runs inside the graph."""
    return partitioners._is_backward_state(node)


def batchable(gm: fx.GraphModule) -> fx.GraphModule:
    """Returns a backward graph that can also take a batch of gradients, under either kind of vmap.

    Both refuse to draw random numbers. A replayed op reads no gradient, so it can step outside them.
    """
    if not any(node.target in _REPLAYS for node in gm.graph.nodes):
        return gm
    copy = aot.copy_module(gm)
    for node in copy.graph.nodes:
        if node.target in _REPLAYS:
            node.target = _replay_outside_vmap
    copy.recompile()
    return copy


def _replay_outside_vmap(*args: Any, **kwargs: Any) -> Any:
    with _outside_legacy_vmap(), temporarily_clear_interpreter_stack():
        return aot.run_with_rng_state_on_device(*args, **kwargs)


@contextlib.contextmanager
def _outside_legacy_vmap() -> Iterator[None]:
    """Suspends the vmap of `is_grads_batched`, whose depth the engine's threads do not inherit."""
    key = torch._C._dispatch_key_parse("VmapMode")
    with torch._C._SetExcludeDispatchKeyGuard(key, True):
        yield
