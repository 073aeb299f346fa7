"""Asking a policy about an op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch.utils.checkpoint
from torch.utils.checkpoint import CheckpointPolicy

from remat._torch import HigherOrderOperator, OpOverload, OpOverloadPacket
from remat.errors import AnswerTypeError, PolicyError

Answer: TypeAlias = CheckpointPolicy | None
Policy: TypeAlias = Callable[..., CheckpointPolicy | bool | None]
PolicyLike: TypeAlias = Policy | Collection[Any] | None

RECOMPUTES = frozenset({CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE})
OFFLOADS = frozenset({CheckpointPolicy.MUST_CPU_OFFLOAD, CheckpointPolicy.PREFER_CPU_OFFLOAD})
RUNS_ONCE = OFFLOADS | {CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE}
MUSTS = frozenset(answer for answer in CheckpointPolicy if answer.name.startswith("MUST"))

_OP_TYPES = (OpOverload, OpOverloadPacket, HigherOrderOperator)


class SelectiveCheckpointContext(torch.utils.checkpoint.SelectiveCheckpointContext):
    """A policy's first argument.

    `module` is the dotted path of the module that runs the op, or "". `name` is set for the op that
    `checkpoint_name` adds, and is None for every other.
    """

    def __init__(
        self,
        *,
        is_recompute: bool,
        op_output: Any = None,
        name: str | None = None,
        module: str = "",
    ) -> None:
        self.is_recompute = is_recompute
        self.op_output = op_output
        self.name = name
        self.module = module


class OpSet:
    """Ops given by overload (`aten.mm.default`) or by packet (`aten.mm`)."""

    def __init__(self, ops: Collection[Any]) -> None:
        for op in ops:
            if not isinstance(op, _OP_TYPES):
                raise ValueError(
                    f"{op!r} is not an op. Name ops as the dispatcher sees them, "
                    "such as torch.ops.aten.mm.default."
                )
        self._ops = frozenset(ops)

    def __contains__(self, op: Any) -> bool:
        return op in self._ops or getattr(op, "overloadpacket", None) in self._ops


class _SaveListed(OpSet):
    def __call__(self, ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> bool:
        return op in self


def as_policy(policy: PolicyLike) -> Policy | None:
    if isinstance(policy, _OP_TYPES):
        raise TypeError(f"policy={policy} is an op. To save it, pass a list: policy=[{policy}].")
    if policy is None or callable(policy):
        return policy
    if isinstance(policy, (list, tuple, set, frozenset)):
        return _SaveListed(policy)
    raise TypeError(
        f"policy cannot be {policy!r}. "
        "Pass a function policy(ctx, op, *args, **kwargs), or a list of ops to save."
    )


def ask(
    policy: Policy,
    ctx: SelectiveCheckpointContext,
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Answer:
    try:
        answer = policy(ctx, op, *args, **kwargs)
    except Exception as error:
        message = f"the policy raised {error!r} when asked about {_describe(op, ctx)}"
        raise PolicyError(message) from error
    if isinstance(answer, bool):
        return CheckpointPolicy.MUST_SAVE if answer else CheckpointPolicy.PREFER_RECOMPUTE
    if answer is None or isinstance(answer, CheckpointPolicy):
        return answer
    raise AnswerTypeError(
        f"the policy returned {answer!r} for {_describe(op, ctx)}. "
        "Return a CheckpointPolicy, a bool, or None for no opinion."
    )


def with_name(producer: Answer, named: Answer) -> Answer:
    """The answer for a tensor, given those for the op that made it and for its name.

    The name is the more specific, but the two usual catch-alls do not displace an opinion.
    """
    catch_all = named in (None, CheckpointPolicy.PREFER_RECOMPUTE)
    return producer if catch_all and producer is not None else named


def _describe(op: Any, ctx: SelectiveCheckpointContext) -> str:
    return f"{op} in {ctx.module}" if ctx.module else str(op)
