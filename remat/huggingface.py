"""remat for `transformers` models, under `Trainer` or in a loop of your own, with or without PEFT."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from remat import pickling
from remat._torch import REPLICATE
from remat.api import remat_backend
from remat.eager.checkpoint import checkpoint
from remat.policy.answers import PolicyLike

if TYPE_CHECKING:
    from remat.backend import Backend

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
    vars(model)[REPLICATE] = functools.partial(_replicate, model)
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
    """Sets each missing loss function now, or `transformers` would log its fallback in mid-graph."""
    for module in model.modules():
        if vars(module).get("loss_type", "") is None:
            module.loss_function = module.loss_function


@pickling.pickled_as("replicate")
def _replicate(model: nn.Module) -> nn.Module:
    """Makes a replica without the compiled `forward`, which would run the original's weights."""
    warnings.warn(
        "remat: nn.DataParallel runs copies of the model in threads, which cannot be compiled, so they "
        "run plainly, with no policy or budget. Trainer uses it when it sees several GPUs. Start the "
        "script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU.",
        stacklevel=2,
    )
    replica = getattr(type(model), REPLICATE)(model)
    vars(replica).pop("forward", None)
    return replica


class _Forward:
    """Stands in for a model's `forward`, and compiles only the calls that train."""

    is_compiled = True  # tells the backend that its graph is all of the model

    def __init__(self, model: nn.Module, original: Callable[..., Any], backend: Backend) -> None:
        self._model, self.original, self._backend = model, original, backend

    @property
    def __signature__(self) -> inspect.Signature:
        """Returns the original's signature, from which `Trainer` chooses a dataset's columns."""
        return inspect.signature(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles all but the compiled code, as state, since the model refers back to this object."""
        state = {name: value for name, value in vars(self).items() if name != "_compiled"}
        return *pickling.reduced("compiled_forward", None, None, None), state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._model.training and torch.is_grad_enabled()):
            return self.original(*args, **kwargs)
        masks = (name for name in kwargs if name.endswith("attention_mask"))
        unpadded = tuple(name for name in masks if _is_all_ones(kwargs[name]))
        return self._compiled(self.original, args, kwargs, unpadded)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(_train, backend=self._backend)


def _is_all_ones(mask: object) -> bool:
    """Returns whether a mask pads nothing. It waits for the device, as `transformers` does eagerly."""
    is_padding_mask = type(mask) is torch.Tensor and mask.dim() == 2 and not mask.is_meta
    return is_padding_mask and bool((mask.cpu() == 1).all())  # type: ignore[attr-defined]


def _train(forward: Callable[..., Any], args: Any, kwargs: Any, unpadded: tuple[str, ...]) -> Any:
    # Made here, such a mask follows from sizes alone, and the backend drops it with all that is built
    # on it. None would not mean the same: some models then look for padding tokens, or for packed
    # sequences.
    ones = {name: kwargs[name].new_ones(kwargs[name].shape) for name in unpadded}
    output = forward(*args, **{**kwargs, **ones})
    if kwargs.get("labels") is None:
        return output
    return output[:1] if isinstance(output, tuple) else type(output)(loss=output.loss)
