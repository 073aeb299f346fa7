"""remat for `transformers` models, under `Trainer` or in a loop of your own, with or without PEFT."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from remat.api import remat_backend
from remat.eager.checkpoint import checkpoint
from remat.policy.answers import PolicyLike

if TYPE_CHECKING:
    from remat.backend.backend import Backend

__all__ = ["checkpoint_layers", "compile_for_training"]


def compile_for_training(model: nn.Module, policy: PolicyLike = None, **options: Any) -> Backend:
    """Compile a model's training steps, in place. Takes what `remat_backend` does, and returns it.

    A call in training mode with `labels` then returns only the loss, so that the logits can be freed or
    sliced. Evaluation and generation run as before, and the model saves as it would without remat.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    backend = remat_backend(policy, **{"model": model, **options})
    avoid_graph_breaks(model)
    forward = model.forward
    original = forward.original if isinstance(forward, _Forward) else forward
    model.forward = _Forward(model, original, backend)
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


def avoid_graph_breaks(model: nn.Module) -> None:
    """Where no kind of loss is set, `transformers` falls back on one, and logs that in mid-graph."""
    for module in model.modules():
        if vars(module).get("loss_type", "") is None:
            module.loss_function = module.loss_function


class _Forward:
    is_compiled = True  # tells the backend that its graph is all of the model

    def __init__(self, model: nn.Module, original: Callable[..., Any], backend: Backend) -> None:
        self._model, self.original, self._backend = model, original, backend

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` reads it, to choose a dataset's columns."""
        return inspect.signature(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles for itself. The model refers to this object, so it is filled in later."""
        state = {name: value for name, value in vars(self).items() if name != "_compiled"}
        return object.__new__, (type(self),), state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._model.training and torch.is_grad_enabled()):
            return self.original(*args, **kwargs)
        return self._compiled(self.original, args, kwargs)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(_train, backend=self._backend)


def _train(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    if kwargs.get("labels") is None:
        return output
    return output[:1] if isinstance(output, tuple) else type(output)(loss=output.loss)
