"""The modes that put a region's ops to its policy, and replay the saved ones from a cache."""

from __future__ import annotations

import functools
import sys
import warnings
from types import FrameType
from typing import Any

import torch

from remat._torch import SAC_IGNORED_OPS, autograd, is_builtin, is_view_op
from remat._torch.ambient import StateSnapshot
from remat.eager.cache import Cache, Call, Entry, Kept, Offloaded, only
from remat.eager.modes import Mode, tensors_in
from remat.eager.state.generators import default_generators, generator_accessor
from remat.eager.switches import local
from remat.policy.answers import (
    MUSTS,
    OFFLOADS,
    RUNS_ONCE,
    Answer,
    CheckpointPolicy,
    Policy,
    ask,
    with_name,
)
from remat.policy.fqn import FqnResolver, module_calls
from remat.policy.naming import name_being_given
from remat.policy.rules import warn_unmatched
from remat.policy.safety import cannot_recompute, is_collective, why_op_runs_once
from remat.policy.source import user_line


class _Selective(Mode):
    def __init__(self, cache: Cache) -> None:
        super().__init__()
        self.cache = cache

    def __enter__(self) -> Any:
        self._counts: dict[Any, int] = {}
        # With its cache, autocast would cast a weight in one run and not in the other.
        self._autocast_cache = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        torch.set_autocast_cache_enabled(self._autocast_cache)
        super().__exit__(*error)

    def _key(self, op: Any, args: Any) -> Any:
        """Identifies a call in both runs. Shapes keep an op that only a hook runs from shifting it."""
        kind = id(op), *[a.shape for a in args if type(a) is torch.Tensor and not a.is_nested]
        count = self._counts[kind] = self._counts.get(kind, 0) + 1
        return kind, count


class CachingMode(_Selective):
    """Runs around forward. A region's policy outranks those of the regions around it."""

    def __init__(self, policy: Policy | None, cache: Cache) -> None:
        super().__init__(cache)
        self.policy_fn = policy
        self.owner_type: type | None = None  # read by remat's backend, like `policy_fn`
        self.folder: str | None = None  # likewise: see `Annotation.folder`
        self._decided: tuple[Any, Answer] | None = None
        self._paths = FqnResolver()

    def __enter__(self) -> Any:
        self._outer, self._entered_from = local.selections, len(module_calls(sys._getframe(1)))
        local.selections = (*self._outer, self)
        self._quick_answer = getattr(self.policy_fn, "quick_answer", None)
        if self._outer and self.cache.offloader.folder is None:
            self.cache.offloader.folder = self._outer[-1].cache.offloader.folder
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        local.selections = self._outer
        super().__exit__(*error)
        if error[0] is None:
            for entry in self.cache.entries.values():
                for kept in entry.kept:
                    kept.store()
            self.cache.offloader.drain()
            warn_unmatched(self.policy_fn)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_ignored, is_view = _kind_of(func)
        is_quick = self._quick_answer and local.selections == (self,) and not name_being_given()
        if is_ignored or (is_quick and is_view) or self not in local.selections:
            return func(*args, **kwargs)
        cache, written = self.cache, autograd.written_by(func, args, kwargs)
        if written and cache.offloads:
            cache.need(tensors_in(args, kwargs))
        for tensor in written:
            cache.offloader.before_write(tensor)
            maker = cache.maker_of(tensor)
            entry = cache.entries.get(maker.key) if maker and not cache.allow_mutation else None
            for kept in entry.kept if entry else ():
                kept.copy_before_write()
        result = func(*args, **kwargs)
        if self._quick_answer and is_quick:
            answer = self._quick_answer(func, result)
        else:
            answer = self._answer(func, args, kwargs, result)
        if is_view:
            if name_being_given() is not None:
                self._rename(result, answer)
        elif written:
            cache.record(None, tensors_in(args, kwargs), written).answer = answer
        else:
            self._note(func, args, kwargs, result, answer)
        return result

    def _answer(self, op: Any, args: Any, kwargs: Any, result: Any) -> Answer:
        """Returns the answer for an op. The outermost mode gets its result first, and asks for all."""
        first = local.selections[0]
        if self is first:
            self._decided = op, self._ask_all(op, args, kwargs, result)
        return first._decided[1] if first._decided and first._decided[0] is op else None

    def _ask_all(self, op: Any, args: Any, kwargs: Any, result: Any) -> Answer:
        caller, asked = sys._getframe(1), reversed(local.selections)
        policies = ((each.policy_fn, functools.partial(each._path, caller)) for each in asked)
        return ask(policies, op, args, kwargs, result, name_being_given())

    def _path(self, frame: FrameType) -> str:
        calls = module_calls(frame)
        modules = [call.f_locals["self"] for call in calls[: len(calls) - self._entered_from]]
        return self._paths.of_call(modules, self.cache.root)

    def _note(self, op: Any, args: Any, kwargs: Any, result: Any, answer: Answer) -> None:
        reason = why_op_runs_once(op)
        if reason and answer is CheckpointPolicy.MUST_RECOMPUTE:
            raise cannot_recompute(op, user_line(), reason)
        tensors = only(torch.Tensor, result)
        inputs, runs_once = tensors_in(args, kwargs), bool(reason) or answer in RUNS_ONCE
        if self.cache.offloads and not runs_once:
            self.cache.need(inputs)
        call = self.cache.record(self._key(op, args), inputs, tensors)
        call.answer = answer
        if not (reason or _draws(op)) and _is_plain(result):
            call.blank = result.shape, result.stride(), result.dtype, result.device
        if runs_once:
            self._keep(call, op, result, _generators_after(op, kwargs, tensors))

    def _rename(self, alias: torch.Tensor, answer: Answer) -> None:
        """Applies the answer for a name to the op, if the named tensor is all that the op left."""
        maker = self.cache.maker_of(alias)
        if maker is None or maker.blank is None:
            return
        shape, strides, dtype, _ = maker.blank
        before, maker.answer = maker.answer, with_name(maker.answer, answer)
        if maker.answer not in RUNS_ONCE:
            self.cache.entries.pop(maker.key, None)
            for entry in (self.cache.entries.get(read.key) for read in maker.reads):
                self.cache.needs_every_op |= entry is not None and entry.has_blanks
        elif maker.answer is not before and dtype == alias.dtype:
            self._keep(maker, None, autograd.detach(alias, (shape, strides, 0)), None)

    def _keep(self, call: Call, op: Any, result: Any, generators: StateSnapshot | None) -> None:
        cache = self.cache
        runs_once = call.answer in MUSTS or bool(why_op_runs_once(op))
        offloads = call.answer in OFFLOADS and not is_collective(op)
        if cache.warn_of_hooks and not offloads:
            cache.warn_of_hooks = False
            warnings.warn(
                "remat: tensors that a policy saves go around the active saved_tensors_hooks. Pass "
                "respect_saved_tensors_hooks=True to send them through, or False to keep this.",
                stacklevel=2,
            )

        def keep(tensor: torch.Tensor) -> Kept | Offloaded:
            if not (offloads and cache.offloader.can_send(tensor)):
                return Kept(tensor, cache.hooks)
            cache.offloads, kept = True, Offloaded(tensor, cache.offloader)
            if not (cache.sees_saves and _is_plain(tensor)):
                kept.send(tensor)
            return kept

        cache.entries[call.key] = Entry(result, keep, generators, runs_once)


class CachedMode(_Selective):
    """Runs around each replay."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        cache = self.cache
        if not (cache.entries or cache.unneeded) or any(_kind_of(func)):
            return func(*args, **kwargs)
        key = self._key(func, args)
        if blank := cache.unneeded.get(key):
            shape, strides, dtype, device = blank
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        last_use = autograd.backward_id() != -1 and not autograd.keeps_graph()
        entry = cache.entries.pop(key, None) if last_use else cache.entries.get(key)
        cache.has_spent_a_must |= bool(last_use and entry and entry.runs_once)
        if entry and entry.has_blanks and not cache.may_leave_blank:
            entry = None
        if entry and (cache.allow_mutation or all(kept.is_intact() for kept in entry.kept)):
            return entry.take()
        return func(*args, **kwargs)


def selective_contexts(
    policy: Policy | None, allow_mutation: bool = False
) -> tuple[CachingMode, CachedMode]:
    cache = Cache(allow_mutation)
    return CachingMode(policy, cache), CachedMode(cache)


@functools.lru_cache(maxsize=2048)
def _kind_of(op: Any) -> tuple[bool, bool]:
    """Returns whether an op is ignored, as one that reads sizes is, and whether it is a view."""
    return op in SAC_IGNORED_OPS, is_view_op(op)


@functools.lru_cache(maxsize=2048)
def _draws(op: Any) -> bool:
    """Returns whether an op may draw random numbers, as a custom op may without saying so."""
    tags = getattr(op, "tags", None)
    return tags is None or torch.Tag.nondeterministic_seeded in tags or not is_builtin(op)


def _generators_after(op: Any, kwargs: Any, tensors: list[torch.Tensor]) -> StateSnapshot | None:
    if not _draws(op):
        return None
    own = generator_accessor(kwargs.get("generator"))
    return StateSnapshot([own] if own else default_generators(tensor.device for tensor in tensors))


def _is_plain(result: Any) -> bool:
    """Integers are never left blank, since they may be indices."""
    dense = type(result) is torch.Tensor and result.layout is torch.strided and not result.is_nested
    return dense and result.is_floating_point()
