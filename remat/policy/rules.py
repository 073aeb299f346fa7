"""Policies that combine with `|`, and that notice when a pattern has matched nothing."""

from __future__ import annotations

import difflib
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy

from remat import pickling
from remat.policy.answers import OpSet, Policy, PolicyLike, as_policy, name_of


class Combinable:
    """A ready-made policy. In `first | second`, `second` is asked only where `first` has no opinion."""

    arguments: tuple[Any, ...]  # of the constructor

    def __call__(self, ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __or__(self, other: PolicyLike) -> Combinable:
        return FirstOpinion(self, as_policy(other))

    def __ror__(self, other: PolicyLike) -> Combinable:
        return FirstOpinion(as_policy(other), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced(type(self).__name__, *self.arguments)


class FirstOpinion(Combinable):
    def __init__(self, *policies: Policy | None) -> None:
        self.arguments = policies
        self.policies = [policy for policy in policies if policy is not None]

    def __call__(self, ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        for part in _pattern_rules(self):
            part.notice(ctx)  # a pattern that an earlier policy shadows has still matched
        for policy in self.policies:
            if (answer := policy(ctx, op, *args, **kwargs)) is not None:
                return answer
        return None


class Always(Combinable):
    def __init__(self, answer: CheckpointPolicy) -> None:
        self.arguments = (answer,)
        self.answer = answer

    def __call__(self, ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        return self.answer


class ByOp(Combinable):
    def __init__(self, answer: CheckpointPolicy, ops: Sequence[Any]) -> None:
        self.arguments = answer, tuple(ops)
        self.answer, self.ops = answer, OpSet(ops)

    def __call__(self, ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.answer if op in self.ops else None

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced("ByOp", self.answer, list(map(name_of, self.arguments[1])))


class ByPattern(Combinable):
    """Matches shell-style patterns against `ctx.module` or `ctx.name`."""

    def __init__(self, answer: CheckpointPolicy, field: str, patterns: Sequence[str]) -> None:
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"pass one or more {field} patterns, each a str, not {patterns!r}")
        self.arguments = answer, field, patterns
        self.answer, self.field, self.patterns = answer, field, patterns
        self._matches: dict[str, bool] = {}
        self._unmatched = dict.fromkeys(patterns)

    def __call__(self, ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.answer if self.notice(ctx) else None

    def notice(self, ctx: Any) -> bool:
        if not hasattr(ctx, self.field):
            raise TypeError(
                f"PyTorch's own context has no ctx.{self.field}: pass this policy to remat."
            )
        text = getattr(ctx, self.field)
        return text is not None and self.match(text)

    def match(self, text: str) -> bool:
        if text not in self._matches:
            parent = self.field == "module" and text and self.match(text.rpartition(".")[0])
            own = [p for p in self.patterns if text == p or fnmatchcase(text, p)]
            for pattern in own:
                self._unmatched.pop(pattern, None)
            self._matches[text] = bool(own or parent)
        return self._matches[text]

    def warn_unmatched(self) -> None:
        seen = [text for text in self._matches if text]
        for pattern in self._unmatched:
            nearest = difflib.get_close_matches(pattern, seen, n=3, cutoff=0)
            names = ", ".join(map(repr, nearest))
            hint = f"The nearest are {names}." if nearest else "There is none."
            warnings.warn(f"remat: {pattern!r} matches no {self.field}. {hint}", stacklevel=2)
        self._unmatched = {}


def as_constant(policy: Any) -> Any:
    """Returns a policy as a partial, which Dynamo can hand on where it cannot an object that it made."""
    if not isinstance(policy, Combinable):
        return policy
    return functools.partial(_rebuild, type(policy), *[as_constant(a) for a in policy.arguments])


def from_constant(constant: Any) -> Any:
    return constant() if getattr(constant, "func", None) is _rebuild else constant


def _rebuild(kind: type, *arguments: Any) -> Any:
    return kind(*map(from_constant, arguments))


def warn_unmatched(policy: Callable[..., Any] | None, modules: Iterable[str] = ()) -> None:
    """Warns, once, of each pattern that has matched neither an op so far nor any of `modules`."""
    modules = list(modules)
    for rule in _pattern_rules(policy):
        for path in modules if rule.field == "module" else ():
            rule.match(path)
        rule.warn_unmatched()


def _pattern_rules(policy: Callable[..., Any] | None) -> list[ByPattern]:
    if isinstance(policy, FirstOpinion):
        return [rule for part in policy.policies for rule in _pattern_rules(part)]
    return [policy] if isinstance(policy, ByPattern) else []
