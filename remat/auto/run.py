"""Runs one call of a block on its plan."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from remat._torch import autograd, tree_leaves
from remat.auto.block_plans import BlockPlan, Way
from remat.auto.recorder import OpKey, Recorder
from remat.eager.cache import only
from remat.eager.checkpoint import checkpoint
from remat.eager.switches import local, setting
from remat.policy.answers import MUSTS, Answer, CheckpointPolicy, Policy, ask
from remat.policy.fqn import call_with


class Planned:
    """The policy for one call: the user's answers, and then the plan's."""

    def __init__(self, plan: BlockPlan, users: Policy | None, path: str) -> None:
        self._plan, self._users, self._path, self._room = plan, users, path, plan.room
        self._counts: Counter[Any] = Counter()
        self.answers: dict[OpKey, Answer] = {}  # the user's
        self.has_the_users = users is not None

    @property
    def quick_answer(self) -> Callable[[Any, Any], Answer] | None:
        """Returns what answers for an op and its result, if no policy of the user's needs more."""
        return None if self.has_the_users else self._next_of_the_plan

    def __call__(self, ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> Answer:
        key = op, self._counts[op]
        self._counts[op] += 1
        if self._users is not None:
            path = lambda: ".".join(filter(None, (self._path, ctx.module)))  # noqa: E731
            answer = ask([(self._users, path)], op, args, kwargs, ctx.op_output, ctx.name)
            self.answers[key] = answer
            if answer in MUSTS or (answer and not self._plan.is_lean):
                return answer
        return self._of_the_plan(key, ctx.op_output)

    def _next_of_the_plan(self, op: Any, result: Any) -> Answer:
        self._counts[op] += 1
        return self._of_the_plan((op, self._counts[op] - 1), result)

    def _of_the_plan(self, key: OpKey, result: Any) -> Answer:
        if key not in self._plan.saves:
            return None
        # Where sizes depend on data, results may be larger than they were recorded to be.
        size = sum(tensor.nbytes for tensor in only(torch.Tensor, result))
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


def run_block(
    call: Call,
    plan: BlockPlan,
    policy: Planned | None,
    folder: str | None,
    recorder: Recorder | None = None,
) -> Any:
    if plan.way is Way.PLAIN:
        with setting("run_part", _Parts(plan.parts) if plan.parts else None):
            return call.forward(*call.args, **call.kwargs)
    nests = functools.partial(_Parts, None, recorder) if plan.way is Way.NESTED else _no_parts
    function = functools.partial(_run, call.module, call.forward, nests)
    may_offload = plan.is_lean or plan.offloads or (policy and policy.has_the_users)
    folder = folder if may_offload else None
    return checkpoint(
        call_with, function, call.args, call.kwargs, policy=policy, offload_dir=folder
    )


def leaves_of(outputs: Any) -> list[Any]:
    """Returns the leaves of a module's outputs, which may be in objects that no pytree knows."""
    leaves = tree_leaves(outputs)
    others = (
        getattr(leaf, "__dict__", {}) for leaf in leaves if not isinstance(leaf, torch.Tensor)
    )
    return leaves + tree_leaves([dict(each) for each in others])


def _run(
    owner: nn.Module, forward: Callable[..., Any], parts: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs a block. Its region takes the `owner` for the root of modules' paths."""
    with setting("run_part", parts()):
        return forward(*args, **kwargs)


def _no_parts() -> None:
    return None


class _Parts:
    """Runs the children of one call of a block, and checkpoints the `chosen` calls of them, or all."""

    def __init__(self, chosen: frozenset[int] | None, recorder: Recorder | None = None) -> None:
        self._chosen, self._numbers, self._hooks = (
            chosen,
            itertools.count(),
            autograd.active_hooks(),
        )
        self._recorder = None if local.recomputing or autograd.backward_id() != -1 else recorder

    def __call__(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # Inside a checkpoint of the model's own, a part has to run as it will in that one's replay.
        if self._hooks != autograd.active_hooks():
            return forward(*args, **kwargs)
        if self._chosen is not None and next(self._numbers) not in self._chosen:
            with setting("run_part", None):
                return forward(*args, **kwargs)
        recording = self._recorder and self._recorder.part(tree_leaves((args, kwargs)))
        with recording or contextlib.nullcontext():
            return checkpoint(call_with, forward, args, kwargs)
