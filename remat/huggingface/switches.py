"""Sets those of a `transformers` model's switches that would break its graph, or overrule a plan."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from remat._torch import autograd
from remat.eager.checkpoint import checkpoint

_CAPTURED = "output_router_logits", "output_hidden_states", "output_attentions"


def avoid_graph_breaks(model: nn.Module) -> None:
    """Sets each missing loss function now, or `transformers` would log its fallback in mid-graph."""
    for module in model.modules():
        if vars(module).get("loss_type", "") is None:
            module.loss_function = module.loss_function


def install_output_hooks(model: nn.Module, kwargs: Mapping[str, Any]) -> None:
    """Installs the hooks that collect outputs, which a first call would do in mid-graph."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    config = getattr(model, "config", None)
    if capturing and any(kwargs.get(name, getattr(config, name, False)) for name in _CAPTURED):
        kind = sys.modules["transformers"].PreTrainedModel
        for module in (each for each in model.modules() if isinstance(each, kind)):
            if not any(isinstance(inner, kind) for inner in list(module.modules())[1:]):
                capturing.maybe_install_capturing_hooks(module)


@contextlib.contextmanager
def without_own_checkpointing(model: nn.Module) -> Iterator[None]:
    """Turns off a model's gradient checkpointing for one call, unless remat's own function does it.

    With it go the hooks that make frozen embeddings need a gradient, which only it has a use for.
    They go in a call with no gradient too, where they would break a reference model's graph.
    """
    modules = [module for module in model.modules() if _checkpoints_itself(module)]
    owners = model.modules() if modules or not torch.is_grad_enabled() else ()
    tables = map(autograd.forward_hooks_of, owners)
    found = [(table, key) for table in tables for key in table if _asks_for_grad(table[key])]
    hooks = [(table, key, table.pop(key)) for table, key in found]
    for module in modules:
        vars(module)["gradient_checkpointing"] = False
    try:
        yield
    finally:
        for module in modules:
            vars(module)["gradient_checkpointing"] = True
        for table, key, hook in hooks:
            table[key] = hook


def _asks_for_grad(hook: object) -> bool:
    """Knows such a hook by its name: each trainer adds one more, and only the last has a handle."""
    package = str(getattr(hook, "__module__", "")).partition(".")[0]
    name = getattr(hook, "__name__", "")
    return package in ("transformers", "peft") and name.startswith("make_inputs_require_grad")


def _checkpoints_itself(module: nn.Module) -> bool:
    function = vars(module).get("_gradient_checkpointing_func")
    is_on = vars(module).get("gradient_checkpointing") is True
    return is_on and getattr(function, "func", None) is not checkpoint
