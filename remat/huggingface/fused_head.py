"""Puts TRL's fused head in plain ops, which the planner can count, and slice to fit the budget.

TRL's own is an autograd function with tiles of a fixed size, in which no compiler can look.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

_HOME = "trl.trainer.utils"


def is_asked_for(kwargs: Mapping[str, Any]) -> bool:
    """Returns whether a call is one of the fused head, over the whole vocabulary."""
    is_whole = kwargs.get("support_ids") is None and kwargs.get("score_ids") is None
    return bool(kwargs.get("fused_lm_head")) and is_whole and _HOME in sys.modules


def is_trls(function: Callable[..., Any]) -> bool:
    return getattr(function, "__globals__", {}).get("__name__") == _HOME


def in_plain_ops() -> AbstractContextManager[Any]:
    """Has the fused head call `_per_token`, on all positions, so that no size depends on data."""
    return mock.patch.multiple(
        sys.modules[_HOME], _ChunkedLogProbFunction=_Head, _use_triton=_never
    )


def _per_token(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    temperature: float,
    tile_width: int,
    cap: float | None,
    scale: float,
    wanted: tuple[str, ...],
    support_ids: None,
    score_ids: None,
) -> tuple[torch.Tensor | None, ...]:
    """Returns each target's log-probability, and those statistics of its logits that are `wanted`."""
    logits = F.linear(
        hidden, weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
    )
    logits = logits.float() * scale
    logits = (logits if cap is None else cap * torch.tanh(logits / cap)) / temperature
    log_probs = logits.log_softmax(-1)
    statistics = {
        "entropy": lambda: -(log_probs.exp() * log_probs).sum(-1),
        "log_sum_sq_probs": lambda: (2 * log_probs.detach()).logsumexp(-1),
        "mean_logits": lambda: logits.detach().mean(-1),
        "is_top1": lambda: logits.argmax(-1) == targets,
    }
    found = (compute() if name in wanted else None for name, compute in statistics.items())
    return log_probs.gather(-1, targets[:, None])[:, 0], *found, None


class _Head:
    apply = staticmethod(_per_token)


def _never(device: torch.device) -> bool:
    return False
