"""A rematerialization compiler for PyTorch."""

from remat import policies
from remat.api import remat_backend, remat_partition_fn
from remat.errors import BudgetError, CheckpointError, PolicyError, RematError
from remat.policy.answers import CheckpointPolicy, SelectiveCheckpointContext
from remat.policy.naming import checkpoint_name

__all__ = [
    "BudgetError",
    "CheckpointError",
    "CheckpointPolicy",
    "PolicyError",
    "RematError",
    "SelectiveCheckpointContext",
    "checkpoint_name",
    "policies",
    "remat_backend",
    "remat_partition_fn",
]
