"""Runs one call of a checkpointed function: forward saves nothing, and backward replays it."""

from __future__ import annotations

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from remat._torch import autograd, storage_id, tree_flatten, tree_leaves, tree_unflatten
from remat._torch.replay import own_autocast_cache
from remat.eager.cache import Cache
from remat.eager.determinism import Check, DeterminismCheck, Difference
from remat.eager.direct import NoReplayStore
from remat.eager.modes import Watch
from remat.eager.offload import Offloader
from remat.eager.state.state import State
from remat.eager.state.tensors import Watched
from remat.eager.switches import local, setting
from remat.eager.tail import Tail
from remat.errors import CheckpointError
from remat.policy.answers import CheckpointPolicy
from remat.policy.source import user_line

Context = AbstractContextManager[Any]

_LEFT_OVER = "left over"  # by a backward, for another that could not replay without breaking a MUST


@dataclass(frozen=True)
class Options:
    preserve_rng_state: bool
    check: Check
    debug: bool
    early_stop: bool
    offloads_inputs: bool = False
    has_own_context: bool = False  # from the user's `context_fn`


class Handle:
    """The object that autograd holds in place of a saved tensor. It keeps the region alive."""

    __slots__ = ("index", "region")

    def __init__(self, region: Region, index: int) -> None:
        self.region, self.index = region, index

    @autograd.hidden_from_dynamo
    def __del__(self) -> None:
        self.region.release(self.index)


class _StopReplayError(Exception):
    """Ends a replay that has made every saved tensor."""


class _Collector:
    """Collects the tensors that a replay saves, and stops the replay once it has them all."""

    def __init__(
        self, check: DeterminismCheck, stop_at: int | None, tail: list[torch.Tensor]
    ) -> None:
        self._check: DeterminismCheck | None = check
        self._stop_at, self._tail = stop_at, tail
        self._tensors: list[torch.Tensor] = []
        self._versions: list[int] = []

    @autograd.hidden_from_dynamo
    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        detached = autograd.without_history(tensor)
        if self._check is None:
            return detached
        if len(self._tensors) != self._stop_at:
            self._tensors.append(detached)
            self._versions.append(autograd.version(tensor))
            self._check.add(tensor)
        if self._tail and len(self._tensors) + len(self._tail) == self._stop_at:
            self.keep(self._tail.pop(0))
        if len(self._tensors) == self._stop_at:
            raise _StopReplayError
        return detached

    def finish(self) -> tuple[list[torch.Tensor], set[int]]:
        """Returns the tensors, and the indices of those that were overwritten after saving.

        The replay's own graph may live on, and refers to this object, so it lets go of everything.
        """
        assert self._check is not None
        self._check.close()
        tensors, self._tensors, self._check, self._tail = self._tensors, [], None, []
        changed = map(operator.ne, map(autograd.version, tensors), self._versions)
        return tensors, set(itertools.compress(itertools.count(), changed))


class Region:
    """One eager call of `checkpoint`, which holds its inputs and replays it when backward asks."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        options: Options,
        replay: Context,
        offloader: Offloader,
        cache: Cache | None = None,
    ) -> None:
        self._function, self._options, self._replay_context = function, options, replay
        self._cache, self._line = cache, user_line()
        leaves, self._structure = tree_flatten((args, kwargs))
        tensors = _distinct_tensors(leaves)
        positions = {key: _Input(i) for i, key in enumerate(tensors)}
        self._leaves = [positions.get(id(leaf), leaf) for leaf in leaves]
        others = [leaf for leaf in leaves if id(leaf) not in tensors]
        self._state = State(
            function,
            list(tensors.values()),
            others,
            preserves_draws=options.preserve_rng_state,
            is_checked=options.check in ("samples", "values"),
        )
        if options.has_own_context and not self._state.is_checked:
            self._state.is_as_left = True  # nothing could tell that the context needs it so
        self._direct = NoReplayStore(offloader, tensors.values())
        if not options.offloads_inputs:
            _pass_back_outputs(tensors.values())
        self._save_inputs(tensors.values(), offload=options.offloads_inputs)

        self._check = DeterminismCheck(options.check)
        self._finished = False
        self.tail = Tail()
        self._overwritten_after_saving: set[int] = set()
        self._released: set[int] = set()
        self._replayed: dict[Any, dict[int, torch.Tensor]] = {}  # by backward call
        self._ops: dict[str, list[str]] = {}

    def forward(self, args: Any, kwargs: Any, context: Context) -> Any:
        try:
            with (
                self._state.recording(),
                autograd.checkpoint_hooks(self._pack, _unpack),
                self._logging("forward"),
                context,
            ):
                result = self._function(*args, **kwargs)
                self._finished = True
        finally:
            self._check.close()
        if not self._finished:
            raise CheckpointError("context_fn's forward context swallowed an exception")
        if self._cache is not None and self._cache.offloads and not self._options.offloads_inputs:
            self._save_inputs(_distinct_tensors(tree_leaves((args, kwargs))).values(), offload=True)
        self._direct.close()
        local.last_region = weakref.ref(self)
        if self._cache is not None and self._options.early_stop:
            self._cache.prune(leave_out=self._options.check in ("samples", "values"))
        return result

    def release(self, index: int) -> None:
        self._released.add(index)
        self._direct.release(index)
        for tensors in list(self._replayed.values()):
            tensors.pop(index, None)

    def fetch(self, index: int) -> torch.Tensor:
        group, task = autograd.exec_group(), autograd.backward_id()
        key = task if group is None else weakref.ref(group)
        if index in self._replayed.get(_LEFT_OVER, ()):
            left_over = self._replayed[_LEFT_OVER]
            self._check_intact(index)
            return (
                left_over[index] if task == -1 or autograd.keeps_graph() else left_over.pop(index)
            )
        if index not in self._replayed.get(key, ()):
            if (tensor := self._direct.take(index)) is not None:
                self._state.note_backward()
                return tensor
            tensors = self._checked_replay()
            if key == -1:  # someone is reading `grad_fn._saved_*`, outside any backward
                return tensors[index]
            self._replayed[key] = {i: t for i, t in enumerate(tensors) if i not in self._released}
            forget = _forgetter(weakref.ref(self), key)
            if group is None:
                autograd.after_backward(forget)
            else:
                weakref.finalize(group, forget)
        self._check_intact(index)
        return self._replayed[key].pop(index)

    def _check_intact(self, index: int) -> None:
        if index in self._overwritten_after_saving:
            raise self._refusal(
                "a tensor needed for gradient computation has been modified by an inplace operation "
                "after it was saved, which fails without checkpointing too. Use the out-of-place op"
            )

    @autograd.hidden_from_dynamo
    def _pack(self, tensor: torch.Tensor) -> Handle:
        self._check.add(tensor)
        if local.on_save is not None:
            local.on_save(tensor)
        answer = None if self._cache is None else self._cache.autograd_saved(tensor)
        self.tail.add(tensor, may_hold=answer is not CheckpointPolicy.MUST_RECOMPUTE)
        if self._cache is not None:
            is_own = self._cache.maker_of(tensor) is not None
            self._direct.add(self._check.count - 1, tensor, answer, is_own=is_own)
        return Handle(self, self._check.count - 1)

    def _save_inputs(self, inputs: Iterable[torch.Tensor], *, offload: bool) -> None:
        save = self._direct.save_input if offload else autograd.save_input
        self._inputs = list(map(save, inputs))

    def _checked_replay(self) -> list[torch.Tensor]:
        """Replays until the saved tensors are forward's, or raises what the first try came to."""
        self._check.close()
        state = self._state
        first: Exception | None = None
        while True:
            try:
                tensors, difference = self._replay()
            except (CheckpointError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                if not (state.rewind_more(has_raised=True) or state.turn(has_raised=True)):
                    raise first or error from error.__cause__
                first = first or error
                continue
            if not (difference or state.has_missed_a_draw):
                state.remember_this_way()
                return tensors
            tensors.clear()
            if difference:
                reason = f"the replay differs from forward: {difference.text}. {self._advice()}"
                first = first or self._refusal(reason)
            if not (
                state.rewind_more(has_raised=False)
                or (difference and self._run_all_next_time(difference))
                or state.turn(has_raised=False)
            ):
                assert first is not None
                raise first

    def _run_all_next_time(self, difference: Difference) -> bool:
        """Turns off the replay's short cuts, and returns whether they could explain a difference.

        The last op may fill a tensor after saving it, or Python may read one that no op does.
        """
        cache = self._cache
        skips = cache is not None and (cache.unneeded or (cache.may_leave_blank and cache.offloads))
        if not (self._options.early_stop and self._finished and (difference.in_values or skips)):
            return False
        if cache is not None:
            cache.unneeded.clear()
            cache.may_leave_blank = False
        self._options = replace(self._options, early_stop=False)
        return True

    def _replay(self) -> tuple[list[torch.Tensor], Difference | None]:
        # If backward is called inside the region itself, forward has not got any further yet.
        stop = self._options.early_stop or not self._finished
        check = DeterminismCheck(self._options.check, self._check)
        collector = _Collector(check, self._check.count if stop else None, self.tail.take())
        state = self._state
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            args, kwargs = self._arguments()
            for context in (
                setting("recomputing", True),
                setting("selections", ()),
                state.revisited(),
                own_autocast_cache(),
                self._guard_against_lost_tensors(),
                self._logging("replay"),
                _reusable(self._replay_context),
                autograd.checkpoint_hooks(collector.keep, lambda tensor: tensor),
            ):
                stack.enter_context(context)
            with contextlib.suppress(_StopReplayError):
                self._function(*args, **kwargs)
            tensors, self._overwritten_after_saving = collector.finish()
            tensors[:] = map(state.tensors.detached, tensors)
        if watched := state.tensors.misread():
            raise self._overwritten(watched, by_itself=False)
        return tensors, check.compare()

    def _arguments(self) -> tuple[Any, Any]:
        tensors = []
        for saved, watched in zip(self._inputs, self._state.tensors.inputs, strict=True):
            if watched.can_be_rewound:
                tensors.append(watched.stand_in())
            elif watched.written or watched.has_new_version():
                raise self._overwritten(watched, by_itself=watched.written)
            else:
                tensors.append(saved.unpack())
        leaves = [tensors[v.position] if isinstance(v, _Input) else v for v in self._leaves]
        return tree_unflatten(leaves, self._structure)

    def _guard_against_lost_tensors(self) -> Context:
        """Refuses any op that reads an overwritten tensor. One that is merely reachable is harmless."""
        lost = self._state.tensors.lost()

        def check(op: Any, args: Any, kwargs: Any) -> None:
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, torch.Tensor) and (watched := lost.get(storage_id(leaf))):
                    use = f", and {user_line()} reads it"
                    raise self._overwritten(watched, use, by_itself=watched.written)

        lost.pop(None, None)
        return Watch(check) if lost else contextlib.nullcontext()

    def _logging(self, run: str) -> Context:
        if not self._options.debug:
            return contextlib.nullcontext()
        ops = self._ops[run] = []
        return Watch(lambda op, args, kwargs: ops.append(f"  {op}  {user_line()}"))

    def _overwritten(self, watched: Watched, use: str = "", *, by_itself: bool) -> CheckpointError:
        name = watched.name if watched in self._state.tensors.inputs else repr(watched.name)
        when, fix = (
            ("by the region itself", "Move that write out of the region, or write to a clone")
            if by_itself
            else ("since forward", "Call backward before changing it, as before an optimizer step")
        )
        return self._refusal(f"{name} has been modified by an inplace operation {when}{use}. {fix}")

    def _advice(self) -> str:
        rebound = ", ".join(map(repr, dict.fromkeys(self._state.bindings.rebound())))
        cause = f"{rebound} changed since" if rebound else "Something that it reads changed since"
        hint = "" if self._options.debug else ". debug=True lists the ops of both runs"
        return f"{cause} forward began. Pass what varies to checkpoint() as an argument{hint}"

    def _refusal(self, reason: str) -> CheckpointError:
        logs = [line for run, ops in self._ops.items() for line in (f"Ops in {run}:", *ops)]
        return CheckpointError("\n".join([f"in the region at {self._line}, {reason}.", *logs]))


@dataclass(frozen=True)
class _Input:
    position: int


@autograd.hidden_from_dynamo
def _unpack(handle: Handle) -> torch.Tensor:
    return handle.region.fetch(handle.index)


def _distinct_tensors(leaves: Iterable[Any]) -> dict[int, torch.Tensor]:
    return {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}


def _pass_back_outputs(inputs: Iterable[torch.Tensor]) -> None:
    """Offers the inputs to the previous region's tail, unless hooks would free them otherwise."""
    previous = local.last_region and local.last_region()
    if previous is not None and autograd.active_hooks() is None:
        for tensor in inputs:
            previous.tail.offer(tensor)


def _forgetter(region: weakref.ref[Region], key: Any) -> Callable[[], None]:
    def forget() -> None:
        if (alive := region()) is not None:
            unused = alive._replayed.pop(key, {})
            if alive._cache is not None and alive._cache.has_spent_a_must:
                alive._replayed.setdefault(_LEFT_OVER, {}).update(unused)

    return forget


def _reusable(context: Context) -> Context:
    """Returns a context that can be entered again. A generator's cannot, but can make a fresh one."""
    recreate = getattr(context, "_recreate_cm", None)
    return recreate() if recreate else context
