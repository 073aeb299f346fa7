"""Stands in for a model's `forward`, and compiles the calls that are part of a training step."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from remat import pickling
from remat._torch import autograd
from remat.huggingface import fused_head
from remat.huggingface.switches import install_output_hooks, without_own_checkpointing

if TYPE_CHECKING:
    from remat.backend import Backend

Loss = Callable[[Any], torch.Tensor]
"""Takes a model's outputs to its loss."""


class Forward:
    """A model's `forward`. Calls that train are compiled, and so are a reference model's scores."""

    is_compiled = True  # tells the backend that its graph is all of the model
    may_slice_heads = True
    loss: Loss | None = None  # that a trainer is about to take of the outputs
    is_retired = False  # and so a plain call of the original, for a later `forward` that leads here

    def __init__(self, model: nn.Module, original: Callable[..., Any], backend: Backend) -> None:
        self._model, self.original, self._backend = model, original, backend

    @property
    def backend(self) -> Backend:
        return self._backend

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.original

    @property
    def __signature__(self) -> inspect.Signature:
        """Returns the original's signature, from which `Trainer` chooses a dataset's columns."""
        return inspect.signature(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles all but the compiled code, as state, since the model refers back to this object."""
        state = {name: value for name, value in vars(self).items() if name != "_compiled"}
        return *pickling.reduced("compiled_forward", None, None, None), state

    @autograd.never_a_frame
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_retired:
            return self.original(*args, **kwargs)
        trains = self._model.training and torch.is_grad_enabled()
        is_fused = self._backend.has_budget and fused_head.is_asked_for(kwargs)
        if not (trains or (is_fused and self._backend.model_is_training)):
            return self.original(*args, **kwargs)
        install_output_hooks(self._model, kwargs)
        masks = (name for name in kwargs if name.endswith("attention_mask"))
        unpadded = tuple(name for name in masks if _is_all_ones(kwargs[name]))
        with contextlib.ExitStack() as stack:
            if self._backend.has_budget:
                stack.enter_context(without_own_checkpointing(self._model))
            if is_fused:
                stack.enter_context(fused_head.in_plain_ops())
                self._backend.options = replace(self._backend.options, slicing=self.may_slice_heads)
            if not trains:
                return self._compiled[_score](self.original, args, kwargs, unpadded)
            return self._compiled[_train](self.original, args, kwargs, unpadded, self.loss)

    @functools.cached_property
    def _compiled(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        """Dynamo's limit on compiles is for each function, so the two kinds of call have one each."""
        return {each: torch.compile(each, backend=self._backend) for each in (_train, _score)}


def _is_all_ones(mask: object) -> bool:
    """Returns whether a mask pads nothing. It waits for the device, as `transformers` does eagerly."""
    is_padding_mask = type(mask) is torch.Tensor and mask.dim() == 2 and not mask.is_meta
    return is_padding_mask and bool((mask.cpu() == 1).all())  # type: ignore[attr-defined]


def _score(forward: Callable[..., Any], args: Any, kwargs: Any, unpadded: tuple[str, ...]) -> Any:
    # Made here, such a mask follows from sizes alone, and the backend drops it with all that is built
    # on it. None would not mean the same: some models then look for padding tokens, or for packed
    # sequences.
    ones = {name: kwargs[name].new_ones(kwargs[name].shape) for name in unpadded}
    return forward(*args, **{**kwargs, **ones})


def _train(
    forward: Callable[..., Any],
    args: Any,
    kwargs: Any,
    unpadded: tuple[str, ...],
    loss: Loss | None,
) -> Any:
    output = _score(forward, args, kwargs, unpadded)
    if loss is not None:
        return {"loss": loss(output)}
    if kwargs.get("labels") is None or kwargs.get("fused_lm_head"):
        return output
    if not isinstance(output, Mapping):
        return output[:1] if isinstance(output, tuple) else type(output)(loss=output.loss)
    kept = (name for name in output if _is_small(output[name]) or kwargs.get(f"output_{name}"))
    return type(output)(**{name: output[name] for name in kept})


def _is_small(value: object) -> bool:
    """Returns whether an output lacks a vector for each token, as a loss or a classifier's logits do."""
    values = value if isinstance(value, tuple) else (value,)
    return all(isinstance(each, torch.Tensor) and each.dim() <= 2 for each in values)
