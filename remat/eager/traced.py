"""Turns a region under torch.compile into PyTorch's own `checkpoint`, which alone Dynamo knows."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.traceback
import torch.utils.checkpoint as stock

from remat._torch import autograd, is_view_op
from remat._torch.tagging import tagging_contexts, traced_node
from remat.eager.offload import HOST
from remat.eager.selective import selective_contexts
from remat.policy.answers import (
    OFFLOADS,
    CheckpointPolicy,
    Policy,
    PolicyLike,
    as_policy,
    ask,
    with_name,
)
from remat.policy.fqn import owner_of, textual_path_within
from remat.policy.naming import NAME_KEY
from remat.policy.rules import as_constant, from_constant


def create_selective_checkpoint_contexts(
    policy_fn_or_list: PolicyLike, allow_cache_entry_mutation: bool = False
) -> tuple[Any, Any]:
    """Returns the two contexts for a `context_fn`, which do what `checkpoint(policy=...)` does.

    A saved result that the region overwrites later is copied first. With
    `allow_cache_entry_mutation`, it is not, and the replay gets it as overwritten.
    """
    policy = as_policy(policy_fn_or_list)
    if policy is None:
        raise TypeError("pass a policy function, or a list of ops to save, not None")
    if autograd.is_tracing():
        return tagging_contexts(_ForStockPartitioner(policy, None))
    return selective_contexts(policy, allow_cache_entry_mutation)


def trace_region(
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    policy: PolicyLike,
    context_fn: Any,
    offload_dir: Any,
) -> Any:
    """Runs a region as Dynamo traces it. The function's keywords are kept from `checkpoint`."""
    options = {} if context_fn is None else {"context_fn": context_fn}
    if context_fn is None and (policy is not None or offload_dir is not None):
        owner = owner_of(function, args)
        owner_type = None if owner is None or owner is function else type(owner)
        folder = None if offload_dir is None else "" if offload_dir is HOST else str(offload_dir)
        options = {
            "context_fn": functools.partial(_contexts, as_constant(policy), owner_type, folder)
        }
    return stock.checkpoint(
        lambda *a: function(*a, **kwargs), *args, use_reentrant=False, **options
    )


def _contexts(
    policy_like: PolicyLike, owner_type: type | None, folder: str | None
) -> tuple[Any, Any]:
    """Returns a region's two contexts. `owner_type` is the class of the module that it is part of."""
    policy = as_policy(from_constant(policy_like))
    if autograd.is_tracing():
        if policy is None:
            return stock.create_selective_checkpoint_contexts([])
        return tagging_contexts(_ForStockPartitioner(policy, owner_type))
    forward, replay = selective_contexts(policy)
    forward.owner_type, forward.folder = owner_type, folder and os.path.abspath(folder)
    return forward, replay


class _ForStockPartitioner:
    """Gives a policy its usual context while another backend traces, and tags nodes in its terms."""

    def __init__(self, policy: Policy, owner_type: type | None) -> None:
        self._policy, self._owner_type = policy, owner_type
        self._around = _module_stack()
        self._answers: dict[torch.fx.Node, Any] = {}

    def __call__(self, ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        name = torch.fx.traceback.get_current_meta().get("custom", {}).get(NAME_KEY)
        path = textual_path_within(self._around, _module_stack(), self._owner_type)
        answer = ask([(self._policy, path)], op, args, kwargs, ctx.op_output, name)
        node = traced_node(ctx.op_output) if isinstance(ctx.op_output, torch.Tensor) else None
        if node is not None:
            self._answers[node] = answer
        if node is not None and name is not None:
            while is_view_op(node.target):
                node = node.all_input_nodes[0]
            if node.op == "call_function":
                node.meta["recompute"] = _tag(with_name(self._answers.get(node), answer))
        return _tag(None if is_view_op(op) else answer)


def _module_stack() -> list[tuple[str, type]]:
    return list((torch.fx.traceback.get_current_meta().get("nn_module_stack") or {}).values())


def _tag(answer: CheckpointPolicy | None) -> CheckpointPolicy:
    """Translates an answer for PyTorch's partitioner, which saves an op only for MUST_SAVE."""
    if answer in OFFLOADS or answer is CheckpointPolicy.PREFER_SAVE:
        return CheckpointPolicy.MUST_SAVE
    return answer or CheckpointPolicy.PREFER_RECOMPUTE
