"""Puts TRL's fused head in plain ops, which the planner can count, and slice to fit the budget.

TRL's own is an autograd function with tiles of a fixed size, in which no compiler can look.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from remat.errors import RematError

_HOME = "trl.trainer.utils"


def is_asked_for(kwargs: Mapping[str, Any]) -> bool:
    """Returns whether a call is one of the fused head, over the whole vocabulary."""
    is_whole = kwargs.get("support_ids") is None and kwargs.get("score_ids") is None
    return bool(kwargs.get("fused_lm_head")) and is_whole and _HOME in sys.modules


def is_trls(function: Callable[..., Any]) -> bool:
    return getattr(function, "__globals__", {}).get("__name__") == _HOME


def in_plain_ops() -> AbstractContextManager[Any]:
    """Has the fused head call `_per_token`, on all positions, so that no size depends on data."""
    home = sys.modules[_HOME]
    if home._ChunkedLogProbFunction is not _Head:
        _check_arguments(home._ChunkedLogProbFunction.forward)
    return mock.patch.multiple(home, _ChunkedLogProbFunction=_Head, _use_triton=_never)


def _check_arguments(forward: Callable[..., Any]) -> None:
    """Refuses a head whose arguments `_per_token` would misread. TRL passes them by position."""
    _, *theirs = inspect.signature(forward).parameters
    ours = list(inspect.signature(_per_token).parameters)
    if theirs not in (ours, ours[:-1]):  # TRL 1.20 has no `vocab_size`
        raise RematError(
            f"remat does not know the fused head of TRL {sys.modules['trl'].__version__}, so it "
            "cannot keep a budget there. Upgrade remat, or run `pip install 'trl>=1.20,<1.22'`."
        )


def _per_token(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    support_ids: None,
    score_ids: None,
    vocab_size: int | None = None,
) -> tuple[torch.Tensor | None, ...]:
    """Returns each target's log-probability, and the statistics of its logits named in `outputs`."""
    if vocab_size is not None:  # the rows after these are padding
        weight, bias = weight[:vocab_size], bias if bias is None else bias[:vocab_size]
    logits = F.linear(
        hidden, weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
    )
    logits = logits.float() * logit_scale
    cap = final_logit_softcapping
    logits = (logits if cap is None else cap * torch.tanh(logits / cap)) / temperature
    log_probs = logits.log_softmax(-1)
    statistics = {
        "entropy": lambda: -(log_probs.exp() * log_probs).sum(-1),
        "log_sum_sq_probs": lambda: (2 * log_probs.detach()).logsumexp(-1),
        "mean_logits": lambda: logits.detach().mean(-1),
        "is_top1": lambda: logits.argmax(-1) == targets,
    }
    found = (compute() if name in outputs else None for name, compute in statistics.items())
    return log_probs.gather(-1, targets[:, None])[:, 0], *found, None


class _Head:
    apply = staticmethod(_per_token)


def _never(device: torch.device) -> bool:
    return False
