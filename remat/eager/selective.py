"""Keeps the results that a policy saves, and hands them back in place of running the op again."""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn

from remat._torch import (
    SAC_IGNORED_OPS,
    autograd,
    is_builtin,
    is_view_op,
    storage_id,
    tree_leaves,
    tree_map,
)
from remat.eager.ambient import Reading, default_generators, generator_knob
from remat.eager.modes import Mode
from remat.eager.switches import local
from remat.policy.answers import (
    RUNS_ONCE,
    Answer,
    CheckpointPolicy,
    Policy,
    SelectiveCheckpointContext,
    ask,
    with_name,
)
from remat.policy.modules import paths_by_identity
from remat.policy.naming import name_being_given
from remat.policy.rules import warn_unmatched
from remat.policy.safety import cannot_recompute, why_op_runs_once
from remat.policy.source import user_line

Hooks = tuple[Callable[..., Any], Callable[..., Any]]


class Kept:
    """One tensor of a saved op."""

    def __init__(self, tensor: torch.Tensor, hooks: Hooks | None) -> None:
        self.tensor: Any = autograd.detach(tensor)
        self.version = autograd.version(tensor)
        self._hooks = hooks
        self.rewritten = False  # by a later op of the region, which the replay will run too

    def store(self) -> None:
        if self._hooks is not None:
            self.tensor = self._hooks[0](self.tensor)

    def copy_before_write(self) -> None:
        if not self.rewritten:
            self.tensor, self.rewritten = self.tensor.clone(), True

    def is_intact(self) -> bool:
        unwatched = self.rewritten or self._hooks is not None
        return unwatched or autograd.version(self.tensor) == self.version

    def take(self) -> torch.Tensor:
        tensor = self.tensor if self._hooks is None else self._hooks[1](self.tensor)
        return tensor.clone() if self.rewritten else autograd.detach(tensor)


@dataclass
class Entry:
    result: Any  # with a Kept for each tensor
    progress: int  # how many tensors autograd had saved when the op ran
    generators: Reading | None  # after a random op: skipping it must still advance them

    @property
    def kept(self) -> list[Kept]:
        return [self.result] if isinstance(self.result, Kept) else _only(Kept, self.result)


class Cache:
    """Shared by a region's two modes."""

    def __init__(self, allow_mutation: bool) -> None:
        self.entries: dict[Any, Entry] = {}
        self.allow_mutation = allow_mutation
        self.hooks: Hooks | None = None
        self.warn_of_hooks = False
        self.root: nn.Module | None = None
        self.progress: Callable[[], int] = int

    def forget_after(self, progress: int) -> None:
        """A replay that stops early never reaches the ops after the last saved tensor."""
        self.entries = {key: e for key, e in self.entries.items() if e.progress < progress}


class _Selective(Mode):
    def __init__(self, cache: Cache) -> None:
        super().__init__()
        self.cache = cache

    def __enter__(self) -> Any:
        self._counts: Counter[Any] = Counter()
        # With its cache, autocast would cast a weight in one run and not in the other.
        self._autocast_cache = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        torch.set_autocast_cache_enabled(self._autocast_cache)
        super().__exit__(*error)

    def _key(self, op: Any, args: Any) -> Any:
        """Shapes keep the count in step when a hook, such as FSDP's, runs ops in forward only."""
        kind = op, *(a.shape for a in args if type(a) is torch.Tensor and not a.is_nested)
        self._counts[kind] += 1
        return kind, self._counts[kind]


class Selection(_Selective):
    """Runs around forward. A region's policy outranks those of the regions around it."""

    def __init__(self, policy: Policy | None, cache: Cache) -> None:
        super().__init__(cache)
        self.policy_fn = policy
        self.owner_type: type | None = None  # read by remat's backend, like `policy_fn`
        self._decided: tuple[Any, Answer] | None = None
        self._paths: dict[int, dict[int, str]] = {}
        self._keys: dict[int | None, Any] = {}  # of entries, by the storage that they keep
        self._makers: dict[int | None, Any] = {}  # of every storage, for names

    def __enter__(self) -> Any:
        self._outer, self._entered_from = local.selections, _depth(sys._getframe(1))
        local.selections = (*self._outer, self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        local.selections = self._outer
        super().__exit__(*error)
        self._keys, self._makers = {}, {}
        if error[0] is None:
            for entry in self.cache.entries.values():
                for kept in entry.kept:
                    kept.store()
            warn_unmatched(self.policy_fn)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SAC_IGNORED_OPS or self not in local.selections:
            return func(*args, **kwargs)
        written = autograd.written_by(func, args, kwargs)
        for tensor in written if not self.cache.allow_mutation else ():
            entry = self.cache.entries.get(self._keys.pop(storage_id(tensor), None))
            for kept in entry.kept if entry else ():
                kept.copy_before_write()
        result = func(*args, **kwargs)
        answer = self._answer(func, args, kwargs, result)
        if is_view_op(func):
            if name_being_given() is not None:
                self._rename(result, answer)
        elif not written:
            self._note(func, self._key(func, args), kwargs, result, answer)
        return result

    def _answer(self, op: Any, args: Any, kwargs: Any, result: Any) -> Answer:
        """The outermost mode gets the op's result first, and decides for all of them."""
        first = local.selections[0]
        if self is first:
            self._decided = op, self._ask_all(op, args, kwargs, result)
        return first._decided[1] if first._decided and first._decided[0] is op else None

    def _ask_all(self, op: Any, args: Any, kwargs: Any, result: Any) -> Answer:
        calls = _module_calls(sys._getframe())
        for selection in reversed(local.selections):
            if selection.policy_fn is not None:
                ctx = SelectiveCheckpointContext(
                    is_recompute=False,
                    op_output=result,
                    name=name_being_given(),
                    module=selection._path(calls),
                )
                if (answer := ask(selection.policy_fn, ctx, op, args, kwargs)) is not None:
                    return answer
        return None

    def _path(self, calls: list[tuple[int, nn.Module]]) -> str:
        modules = [module for depth, module in calls if depth > self._entered_from]
        if not modules:
            return ""
        for root in (self.cache.root, modules[-1]):
            if root is not None:
                if id(root) not in self._paths:
                    self._paths[id(root)] = paths_by_identity(root)
                paths = self._paths[id(root)]
                for module in modules:
                    if id(module) in paths:
                        return paths[id(module)]
        return ""

    def _note(self, op: Any, key: Any, kwargs: Any, result: Any, answer: Answer) -> None:
        reason = why_op_runs_once(op)
        if reason and answer is CheckpointPolicy.MUST_RECOMPUTE:
            raise cannot_recompute(op, user_line(), reason)
        tensors = [result] if isinstance(result, torch.Tensor) else _only(torch.Tensor, result)
        if reason or answer in RUNS_ONCE:
            self._keep(key, result, tensors, _generators_after(op, kwargs, tensors))
        # A name can stand in for the op only if it covers all that the op did.
        nameable = not reason and result is tensors[0] if tensors else False
        for tensor in tensors:
            self._makers[storage_id(tensor)] = (
                (key, answer, _layout(tensor)) if nameable and not _draws(op) else None
            )

    def _rename(self, alias: torch.Tensor, answer: Answer) -> None:
        maker = self._makers.get(storage_id(alias))
        if maker is None:
            return
        key, made_answer, (layout, dtype) = maker
        if with_name(made_answer, answer) not in RUNS_ONCE:
            self.cache.entries.pop(key, None)
        elif key not in self.cache.entries and dtype == alias.dtype and not autograd.version(alias):
            result = autograd.detach(alias, layout)
            self._keep(key, result, [result], None)

    def _keep(
        self, key: Any, result: Any, tensors: list[torch.Tensor], generators: Reading | None
    ) -> None:
        cache = self.cache
        if cache.warn_of_hooks:
            cache.warn_of_hooks = False
            warnings.warn(
                "remat: tensors that a policy saves go around the active saved_tensors_hooks. Pass "
                "respect_saved_tensors_hooks=True to send them through, or False to keep this.",
                stacklevel=2,
            )
        kept = _map(torch.Tensor, lambda tensor: Kept(tensor, cache.hooks), result)
        cache.entries[key] = Entry(kept, cache.progress(), generators)
        self._keys.update(dict.fromkeys(map(storage_id, tensors), key))


class Recall(_Selective):
    """Runs around each replay."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        entries = self.cache.entries
        if not entries or func in SAC_IGNORED_OPS or is_view_op(func):
            return func(*args, **kwargs)
        key = self._key(func, args)
        last_use = autograd.backward_id() != -1 and not autograd.keeps_graph()
        entry = entries.pop(key, None) if last_use else entries.get(key)
        if entry is None or not (
            self.cache.allow_mutation or all(k.is_intact() for k in entry.kept)
        ):
            return func(*args, **kwargs)
        if entry.generators is not None:
            entry.generators.restore()
        return _map(Kept, Kept.take, entry.result)


def selective_contexts(
    policy: Policy | None, allow_mutation: bool = False
) -> tuple[Selection, Recall]:
    cache = Cache(allow_mutation)
    return Selection(policy, cache), Recall(cache)


def _draws(op: Any) -> bool:
    """A custom op may, without saying so."""
    tags = getattr(op, "tags", None)
    return tags is None or torch.Tag.nondeterministic_seeded in tags or not is_builtin(op)


def _generators_after(op: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Reading | None:
    if not _draws(op):
        return None
    own = generator_knob(kwargs.get("generator"))
    return Reading([own] if own else default_generators(tensor.device for tensor in tensors))


def _layout(tensor: torch.Tensor) -> Any:
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return (
        ((tensor.shape, tensor.stride(), tensor.storage_offset()), tensor.dtype)
        if plain
        else (None, None)
    )


def _only(kind: type, tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, kind)]


def _map(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)


def _depth(frame: FrameType | None) -> int:
    """How many module calls are in progress."""
    return len(_module_calls(frame))


def _module_calls(frame: FrameType | None) -> list[tuple[int, nn.Module]]:
    """The modules being called, innermost first, each with its depth."""
    modules = []
    while frame is not None:
        if frame.f_code is autograd.MODULE_CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return list(zip(range(len(modules), 0, -1), modules, strict=True))
