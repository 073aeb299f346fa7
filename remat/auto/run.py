"""Runs one call of a block on its plan."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from remat._torch import autograd
from remat.auto.block_plans import BlockPlan, Way
from remat.auto.recorder import OpKey
from remat.eager.cache import only
from remat.eager.checkpoint import checkpoint
from remat.eager.switches import setting
from remat.policy.answers import MUSTS, Answer, CheckpointPolicy, Policy, ask
from remat.policy.fqn import call_with


class Planned:
    """The policy for one call: the user's answers, and then the plan's."""

    def __init__(self, plan: BlockPlan, users: Policy | None, path: str) -> None:
        self._plan, self._users, self._path, self._room = plan, users, path, plan.room
        self._counts: Counter[Any] = Counter()
        self.answers: dict[OpKey, Answer] = {}  # the user's
        self.has_the_users = users is not None

    def __call__(self, ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> Answer:
        key = op, self._counts[op]
        self._counts[op] += 1
        if self._users is not None:
            path = lambda: ".".join(filter(None, (self._path, ctx.module)))  # noqa: E731
            answer = ask([(self._users, path)], op, args, kwargs, ctx.op_output, ctx.name)
            self.answers[key] = answer
            if answer in MUSTS or (answer and not self._plan.is_lean):
                return answer
        if key not in self._plan.saves:
            return None
        # Where sizes depend on data, results may be larger than they were recorded to be.
        size = sum(tensor.nbytes for tensor in only(torch.Tensor, ctx.op_output))
        if size > self._room:
            return None
        self._room -= size
        kinds = CheckpointPolicy
        return kinds.PREFER_CPU_OFFLOAD if self._plan.offloads else kinds.PREFER_SAVE


class Call(NamedTuple):
    """A call of a block that is yet to be made."""

    module: nn.Module
    path: str
    forward: Callable[..., Any]
    args: Any
    kwargs: Any


def run_block(call: Call, plan: BlockPlan, policy: Planned | None, folder: str | None) -> Any:
    if plan.way is Way.PLAIN:
        return call.forward(*call.args, **call.kwargs)
    function = functools.partial(_run, call.module, call.forward, plan.way is Way.NESTED)
    may_offload = plan.is_lean or plan.offloads or (policy and policy.has_the_users)
    folder = folder if may_offload else None
    return checkpoint(
        call_with, function, call.args, call.kwargs, policy=policy, offload_dir=folder
    )


def _run(
    owner: nn.Module, forward: Callable[..., Any], nests: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a block. Its region takes the `owner` for the root of modules' paths."""
    with setting("nests", autograd.active_hooks() if nests else None):
        return forward(*args, **kwargs)
