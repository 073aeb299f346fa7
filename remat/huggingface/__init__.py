"""remat for `transformers` models: under `Trainer` or TRL, or in a loop of your own."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from torch import nn

from remat.api import remat_backend
from remat.eager.checkpoint import checkpoint
from remat.huggingface.attachment import attach
from remat.huggingface.forward import Forward as _Forward  # noqa: F401 (for pickles of format 1)
from remat.huggingface.names import backend_name
from remat.huggingface.switches import avoid_graph_breaks
from remat.policy.answers import PolicyLike
from remat.strategies.arguments import check_model

if TYPE_CHECKING:
    from remat.backend import Backend

__all__ = ["backend_name", "checkpoint_layers", "compile_for_training"]


def compile_for_training(model: nn.Module, policy: PolicyLike = None, **options: Any) -> Backend:
    """Compile a model's training steps, in place. Takes what `remat_backend` does, and returns it.

    A call in training mode with `labels` then leaves out its large outputs, so that the logits can be
    freed or sliced. Evaluation and generation run as before, and the model saves as it would have.
    """
    check_model(model)
    backend = remat_backend(policy, **{"model": model, **options})
    avoid_graph_breaks(model)
    attach(model, backend, may_slice_heads=options.get("slicing", True))
    return backend


def checkpoint_layers(model: nn.Module, policy: PolicyLike = None, **options: Any) -> None:
    """Turn on a model's gradient checkpointing, with `remat.checkpoint` and these arguments for it."""
    checkpoint(policy=policy, **options)  # checks them
    enable = getattr(model, "activation_checkpointing_enable", None)
    enable = enable or getattr(model, "gradient_checkpointing_enable", None)
    if enable is None:
        raise TypeError(
            f"{type(model).__name__} is not a transformers model. Use CheckpointConfig.apply for it."
        )
    enable()
    function = functools.partial(checkpoint, policy=policy, **options)
    for module in model.modules():
        if "_gradient_checkpointing_func" in vars(module):
            vars(module)["_gradient_checkpointing_func"] = function
