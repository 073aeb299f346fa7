"""Puts the compiled `forward` on a model, and puts it back if a library replaces it.

Nothing reports an assignment to `forward`. But trainers call `train()` before each pass, so that is
where it is checked, and where the calling trainer is found.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from remat import pickling
from remat._torch import REPLICATE
from remat.huggingface import fused_head, trainers
from remat.huggingface.forward import Forward

if TYPE_CHECKING:
    from remat.backend import Backend

_OURS = "_remat_forward"
_REPLACED = (
    "remat: {} has replaced the model's forward since compile_for_training. remat compiles the new one "
    "from {} call on. Call compile_for_training last to be rid of this warning."
)
_TAKEN_OFF = (
    "remat: the model has its own forward again, so it trains with no policy or budget. Call "
    "compile_for_training to get them back."
)


def attach(model: nn.Module, backend: Backend, *, may_slice_heads: bool) -> None:
    current, earlier = model.forward, vars(model).get(_OURS)
    if earlier is None:
        model.register_forward_pre_hook(before_call)
        vars(model)["train"] = functools.partial(train, model)
        vars(model)[REPLICATE] = functools.partial(replicate, model)
    else:
        earlier.is_retired = True
    forward = Forward(model, current.original if isinstance(current, Forward) else current, backend)
    forward.may_slice_heads = may_slice_heads
    model.forward = vars(model)[_OURS] = forward


@pickling.pickled_as("train")
def train(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    result = type(model).train(model, *args, **kwargs)
    if model.training:
        _put_back(model, "its next")
        forward = vars(model)[_OURS]
        if trainer := trainers.calling(model):
            trainers.take_loss_into_the_graph(trainer, forward)
            _share_budget(forward, getattr(trainer, "ref_model", None))
    return result


@pickling.pickled_as("before_call")
def before_call(model: nn.Module, args: Any) -> None:
    if _OURS in vars(model) and not torch.compiler.is_dynamo_compiling():
        _put_back(model, "the next")


def _put_back(model: nn.Module, when: str) -> None:
    """Compiles a `forward` that has taken the place of remat's, unless it is a wrapper around that."""
    forward, chain = vars(model)[_OURS], list(_wrapped_by(model.forward))
    if any(each is forward for each in chain):
        forward.is_retired = False
        return
    if model.forward == forward.original:
        if not forward.is_retired:
            warnings.warn(_TAKEN_OFF, stacklevel=3)
        forward.is_retired = True
        return
    if not any(map(fused_head.is_trls, chain)):
        name = getattr(chain[0], "__qualname__", type(chain[0]).__name__)
        warnings.warn(_REPLACED.format(name, when), stacklevel=3)
    attach(model, forward.backend, may_slice_heads=forward.may_slice_heads)


def _wrapped_by(function: Callable[..., Any] | None) -> Iterator[Callable[..., Any]]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _share_budget(forward: Forward, reference: object) -> None:
    if isinstance(reference, nn.Module) and forward.backend.has_budget:
        own = vars(reference).get(_OURS)
        if own is None or own.backend is not forward.backend:
            attach(reference, forward.backend, may_slice_heads=forward.may_slice_heads)


@pickling.pickled_as("replicate")
def replicate(model: nn.Module) -> nn.Module:
    """Makes a replica without the compiled `forward`, which would run the original's weights."""
    warnings.warn(
        "remat: nn.DataParallel runs copies of the model in threads, which cannot be compiled, so they "
        "run plainly, with no policy or budget. Trainer uses it when it sees several GPUs. Start the "
        "script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU.",
        stacklevel=2,
    )
    replica = getattr(type(model), REPLICATE)(model)
    for name in ("forward", "train", _OURS):
        vars(replica).pop(name, None)
    return replica
