"""The other ways in which PyTorch runs a backward: compiled, batched, or inside forward's graph."""

from typing import Any

import torch
from torch import fx
from torch._functorch import partitioners

from remat._torch import aot
from remat.errors import RematError

_REPLAYS = aot.run_with_rng_state, aot.run_with_rng_state_on_device


def is_hook_state(node: fx.Node) -> bool:
    """Returns whether this input holds the hooks that compiled autograd runs inside the graph."""
    return partitioners._is_backward_state(node)


def batchable(gm: fx.GraphModule) -> fx.GraphModule:
    """Returns a backward graph that can also take a batch of gradients, for `is_grads_batched`.

    Its vmap refuses to draw random numbers. A replayed op reads no gradient, so it can step outside.
    """
    if not any(node.target in _REPLAYS for node in gm.graph.nodes):
        return gm
    copy = aot.copy_module(gm)
    for node in copy.graph.nodes:
        if node.target in _REPLAYS:
            node.target = _replay_outside_vmap
    copy.recompile()
    return copy


def refuse_batches(*tangents: object) -> None:
    """Raises if a backward that Inductor generated is given a batch of gradients."""
    if any(map(torch._C._functorch.is_legacy_batchedtensor, filter(torch.is_tensor, tangents))):
        raise RematError(
            "Inductor's kernels cannot take a batch of gradients, as from is_grads_batched=True. "
            'Take them one at a time, or pass compiler="aten" to remat_backend.'
        )


def _replay_outside_vmap(*args: Any, **kwargs: Any) -> Any:
    with torch._C._SetExcludeDispatchKeyGuard(torch._C._dispatch_key_parse("VmapMode"), True):
        return aot.run_with_rng_state_on_device(*args, **kwargs)
