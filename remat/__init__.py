"""A rematerialization compiler for PyTorch."""

from remat import versions

with versions.importing():
    from torch.utils.checkpoint import GraphExecGroup, get_device_states, set_device_states

    from remat import huggingface, policies, testing
    from remat.api import explain, remat_backend, remat_partition_fn
    from remat.auto.api import auto_checkpoint
    from remat.eager.checkpoint import checkpoint
    from remat.eager.state.registry import always_rewind, never_rewind
    from remat.eager.switches import (
        is_recomputing,
        set_checkpoint_debug_enabled,
        set_checkpoint_early_stop,
    )
    from remat.eager.traced import create_selective_checkpoint_contexts
    from remat.errors import (
        BudgetError,
        BudgetWarning,
        CheckpointError,
        OffloadError,
        PolicyError,
        RematError,
    )
    from remat.policy.answers import CheckpointPolicy, SelectiveCheckpointContext
    from remat.policy.naming import checkpoint_name
    from remat.registered import last_report
    from remat.report.measure import measure
    from remat.report.report import Report
    from remat.strategies.auto import AutoCheckpointer, MemoryStats
    from remat.strategies.config import CheckpointConfig
    from remat.strategies.sequential import checkpoint_sequential
    from remat.strategies.strategy import CheckpointStrategy

checkpoint.__module__ = __name__  # so that a model which holds it is pickled with its public name

__all__ = [
    "AutoCheckpointer",
    "BudgetError",
    "BudgetWarning",
    "CheckpointConfig",
    "CheckpointError",
    "CheckpointPolicy",
    "CheckpointStrategy",
    "GraphExecGroup",
    "MemoryStats",
    "OffloadError",
    "PolicyError",
    "RematError",
    "Report",
    "SelectiveCheckpointContext",
    "always_rewind",
    "auto_checkpoint",
    "checkpoint",
    "checkpoint_name",
    "checkpoint_sequential",
    "create_selective_checkpoint_contexts",
    "explain",
    "get_device_states",
    "huggingface",
    "is_recomputing",
    "last_report",
    "measure",
    "never_rewind",
    "policies",
    "remat_backend",
    "remat_partition_fn",
    "set_checkpoint_debug_enabled",
    "set_checkpoint_early_stop",
    "set_device_states",
    "testing",
]
