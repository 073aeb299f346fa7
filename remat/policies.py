"""Ready-made policies.

Each has an opinion only on what it names, and `first | second` takes the first opinion. Answers are
PREFER, which a budget may overrule, unless `must=True`.

    policy = recompute_modules("*.mlp") | save_matmuls() | save_nothing()
"""

from __future__ import annotations

from typing import Any

from torch.utils.checkpoint import CheckpointPolicy

from remat.ops import Trait, ops_with
from remat.policy.rules import Always, ByOp, ByPattern, Combinable

__all__ = [
    "recompute_modules",
    "recompute_names",
    "recompute_ops",
    "save_everything",
    "save_matmuls",
    "save_modules",
    "save_names",
    "save_nothing",
    "save_ops",
]

_HEAVY_OPS = ops_with(Trait.HEAVY)


def save_matmuls(*, must: bool = False) -> Combinable:
    """Save matrix products, convolutions and fused attention: the ops that cost most per byte."""
    return ByOp(_save(must), _HEAVY_OPS)


def save_ops(*ops: Any, must: bool = False) -> Combinable:
    """Save these ops, given as `aten.mm.default` or, for every overload, `aten.mm`."""
    return ByOp(_save(must), ops)


def recompute_ops(*ops: Any, must: bool = False) -> Combinable:
    """Recompute these ops."""
    return ByOp(_recompute(must), ops)


def save_modules(*patterns: str, must: bool = False) -> Combinable:
    """Save the ops of modules whose path matches a shell-style pattern, and of their submodules."""
    return ByPattern(_save(must), "module", patterns)


def recompute_modules(*patterns: str, must: bool = False) -> Combinable:
    """Recompute the ops of matching modules, and of their submodules."""
    return ByPattern(_recompute(must), "module", patterns)


def save_names(*patterns: str, must: bool = False) -> Combinable:
    """Save the tensors that `checkpoint_name` gave a matching name."""
    return ByPattern(_save(must), "name", patterns)


def recompute_names(*patterns: str, must: bool = False) -> Combinable:
    """Recompute the tensors that `checkpoint_name` gave a matching name."""
    return ByPattern(_recompute(must), "name", patterns)


def save_everything(*, must: bool = False) -> Combinable:
    """Run every op once."""
    return Always(_save(must))


def save_nothing(*, must: bool = False) -> Combinable:
    """Recompute every op."""
    return Always(_recompute(must))


def _save(must: bool) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if must else CheckpointPolicy.PREFER_SAVE


def _recompute(must: bool) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_RECOMPUTE if must else CheckpointPolicy.PREFER_RECOMPUTE
