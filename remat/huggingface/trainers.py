"""Finds the `Trainer` that is running a model, and has its loss of the logits taken inside the graph."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import nn

from remat.huggingface.forward import Forward, Loss

# Of these, it is known that they read the logits only for the loss. A subclass may read them again.
_KNOWN = "transformers.trainer", "trl.trainer.sft_trainer"


def calling(model: nn.Module) -> Any:
    """Returns the trainer of this model, or of an adapter around it, that has made the present call."""
    kind = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    for frame, _ in traceback.walk_stack(sys._getframe()) if kind else ():
        trainer = frame.f_locals.get("self") if frame.f_code.co_name == "training_step" else None
        if isinstance(trainer, kind) and model in trainer.model.modules():
            return trainer
    return None


def take_loss_into_the_graph(trainer: Any, forward: Forward) -> None:
    """Lets `label_smoothing_factor` and `compute_loss_func` be sliced, if slicing is on."""
    has_one = trainer.compute_loss_func is not None or trainer.label_smoother is not None
    own = type(trainer).compute_loss
    is_ours = getattr(trainer.compute_loss, "func", None) is _compute_loss
    is_known = own.__module__ in _KNOWN and (is_ours or "compute_loss" not in vars(trainer))
    if has_one and is_known and forward.backend.options.slicing:
        trainer.compute_loss = functools.partial(_compute_loss, trainer, forward)


def _compute_loss(
    trainer: Any,
    forward: Forward,
    model: nn.Module,
    inputs: dict[str, Any],
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    own = functools.partial(type(trainer).compute_loss, trainer, model, inputs, return_outputs)
    name = "label_smoother" if trainer.compute_loss_func is None else "compute_loss_func"
    is_unused = name == "label_smoother" and getattr(trainer.args, "loss_type", "nll") != "nll"
    if return_outputs or is_unused or not model.training or "labels" not in inputs:
        return own(num_items_in_batch)
    options = {"num_items_in_batch": num_items_in_batch}
    if name == "label_smoother" and _is_causal(forward.model):
        options["shift_labels"] = True
    function = getattr(trainer, name)
    loss: Loss = functools.partial(_loss, function, inputs["labels"], options)
    with (
        mock.patch.object(forward, "loss", loss),
        mock.patch.object(trainer, name, functools.partial(_taken_already, function)),
    ):
        return own(num_items_in_batch)


def _loss(function: Callable[..., Any], labels: Any, options: dict[str, Any], outputs: Any) -> Any:
    return function(outputs, labels, **options)


def _taken_already(function: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns the loss from the graph. A replica of the model, which has no graph, returns logits."""
    is_taken = type(outputs) is dict and outputs.keys() == {"loss"}
    return outputs["loss"] if is_taken else function(outputs, *args, **kwargs)


def _is_causal(model: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return base._get_name() in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
