"""Asks policies about an op, and checks their answers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch.utils.checkpoint
from torch.utils.checkpoint import CheckpointPolicy

from remat import pickling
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


class _LazyContext(SelectiveCheckpointContext):
    def __init__(self, op_output: Any, name: str | None, module: str | Callable[[], str]) -> None:
        self.is_recompute, self.op_output, self.name, self._module = False, op_output, name, module

    @functools.cached_property
    def module(self) -> str:  # type: ignore[override]
        return self._module if isinstance(self._module, str) else self._module()


class OpName(str):
    """An op as it is pickled, since PyTorch's own cannot be. It need not exist when it is loaded."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced("OpName", str(self))


@functools.lru_cache(maxsize=4096)
def name_of(op: Any) -> OpName:
    return OpName(op.name() if isinstance(op, HigherOrderOperator) else op)


class OpSet:
    """Ops given by overload (`aten.mm.default`) or by packet (`aten.mm`)."""

    def __init__(self, ops: Collection[Any]) -> None:
        for op in ops:
            if not isinstance(op, (*_OP_TYPES, OpName)):
                raise ValueError(
                    f"{op!r} is not an op. Name ops as the dispatcher sees them, "
                    "such as torch.ops.aten.mm.default."
                )
        self._ops = frozenset(ops)

    def __contains__(self, op: Any) -> bool:
        return _is_among(op, self._ops)


@functools.lru_cache(maxsize=4096)
def _is_among(op: Any, ops: frozenset[Any]) -> bool:
    known = op, getattr(op, "overloadpacket", op)
    return any(each in ops or name_of(each) in ops for each in known)


class _SaveListed(OpSet):
    """The policy that a list of ops stands for."""

    def __call__(self, ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> bool:
        return op in self

    def quick_answer(self, op: Any, result: Any) -> Answer:
        """Answers with no context, which an eager region would otherwise make for each op."""
        is_listed = _is_among(op, self._ops)
        return CheckpointPolicy.MUST_SAVE if is_listed else CheckpointPolicy.PREFER_RECOMPUTE

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced("SaveListed", sorted(map(name_of, self._ops)))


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
    policies: Iterable[tuple[Policy | None, str | Callable[[], str]]],
    op: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    output: Any,
    name: str | None,
) -> Answer:
    """Returns the first opinion on an op. Every path asks here, and gives the innermost policy first.

    Each policy comes with its `ctx.module`, or with a function that finds that if it is read.
    """
    for policy, module in policies:
        ctx = _LazyContext(output, name, module)
        if policy is not None and (answer := _answer(policy, ctx, op, args, kwargs)) is not None:
            return answer
    return None


def _answer(
    policy: Policy, ctx: SelectiveCheckpointContext, op: Any, args: Any, kwargs: Any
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
    """Returns the answer for a tensor, given those for the op that made it and for its name.

    The name is the more specific, but the two usual catch-alls do not displace an opinion.
    """
    catch_all = named in (None, CheckpointPolicy.PREFER_RECOMPUTE)
    return producer if catch_all and producer is not None else named


def _describe(op: Any, ctx: SelectiveCheckpointContext) -> str:
    return f"{op} in {ctx.module}" if ctx.module else str(op)
