"""Ops that run once whatever a policy says."""

from __future__ import annotations

import functools
from typing import Any

import torch

from remat import ops
from remat._torch import has_declared_effect
from remat.errors import PolicyError
from remat.ops import Trait

_COLLECTIVES = {"_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor"}


def is_collective(op: Any) -> bool:
    return getattr(op, "namespace", None) in _COLLECTIVES


@functools.lru_cache(maxsize=2048)
def why_op_runs_once(op: Any) -> str | None:
    if is_collective(op):
        return "it is a collective"
    if has_declared_effect(op):
        return "it has a side effect"
    unstable = torch.Tag.nondeterministic_bitwise in getattr(op, "tags", ())
    if unstable or ops.has(op, Trait.UNSTABLE):
        return "a second run may give a different result"
    return None


def cannot_recompute(op: object, source: str, reason: str) -> PolicyError:
    where = f" at {source}" if source else ""
    return PolicyError(
        f"the policy says MUST_RECOMPUTE for {op}{where}, but {reason}, so its result has to be "
        "kept for backward. Answer PREFER_RECOMPUTE for it, and it will be."
    )
