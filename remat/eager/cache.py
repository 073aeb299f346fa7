"""Holds what a selective region keeps from forward, and finds the ops that its replay can skip."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from remat._torch import autograd, reserve_storage_id, storage_id
from remat._torch.ambient import StateSnapshot
from remat.eager.offload import OffloadedTensor, Offloader

Hooks = tuple[Callable[..., Any], Callable[..., Any]]


class Kept:
    """One result of an op that the policy saves, held on its device for the replay."""

    def __init__(self, tensor: torch.Tensor, hooks: Hooks | None) -> None:
        self.tensor: Any = autograd.detach(tensor)
        self.version = autograd.version(tensor)
        self._hooks = hooks
        self._rewritten = False  # by a later op of the region, which the replay will run too

    def store(self) -> None:
        if self._hooks is not None:
            self.tensor = self._hooks[0](self.tensor)

    def copy_before_write(self) -> None:
        if not self._rewritten:
            self.tensor, self._rewritten = self.tensor.clone(), True

    def is_intact(self) -> bool:
        unwatched = self._rewritten or self._hooks is not None
        return unwatched or autograd.version(self.tensor) == self.version

    def take(self) -> torch.Tensor:
        tensor = self.tensor if self._hooks is None else self._hooks[1](self.tensor)
        return tensor.clone() if self._rewritten else autograd.detach(tensor)


class Offloaded:
    """One result of an op that the policy offloads. It is sent only if a replay will need it."""

    def __init__(self, tensor: torch.Tensor, offloader: Offloader) -> None:
        self._offloader, self.storage = offloader, storage_id(tensor)
        self._blank = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        self._offset = tensor.storage_offset()
        self.away: OffloadedTensor | None = None
        self._rewritten = False

    def send(self, alias: torch.Tensor) -> None:
        """Starts to offload the tensor, by way of `alias`, which shares its storage."""
        if self.away is None and alias.dtype == self._blank[2]:
            with autograd.Unobserved():
                whole = autograd.detach(alias, (*self._blank[:2], self._offset))
            self.away = self._offloader.send(whole)

    def store(self) -> None:
        pass

    def copy_before_write(self) -> None:
        self._rewritten = True

    def is_intact(self) -> bool:
        return self.away is None or self._rewritten or self.away.is_intact()

    def take(self) -> torch.Tensor:
        shape, strides, dtype, device = self._blank
        if self.away is None:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        tensor = self.away.take()
        return tensor.clone() if self._rewritten else tensor


class Entry:
    """The cached result of one op, which the replay takes instead of running that op."""

    def __init__(
        self,
        result: Any,
        keep: Callable[[torch.Tensor], Kept | Offloaded],
        generators: StateSnapshot | None,
        runs_once: bool,
    ) -> None:
        self.runs_once = runs_once  # even if there is another replay
        self.generators = generators  # after a random op: skipping it must still advance them
        self._result = _map(torch.Tensor, keep, result)
        self.kept: list[Kept | Offloaded] = only((Kept, Offloaded), self._result)

    @property
    def has_blanks(self) -> bool:
        return any(isinstance(kept, Offloaded) and kept.away is None for kept in self.kept)

    def take(self) -> Any:
        if self.generators is not None:
            self.generators.restore()
        return _map((Kept, Offloaded), lambda kept: kept.take(), self._result)


@dataclass(eq=False)
class Call:
    """A record of one op that forward ran, and of the earlier calls whose results it read."""

    key: Any
    progress: int  # how many tensors autograd had saved by then
    reads: list[Call]
    blank: tuple[Any, ...] | None = None  # shape, strides, dtype and device, if it may be left out
    answer: Any = None
    was_read: bool = False
    needed: bool = False


@dataclass
class Cache:
    """The record of a selective region's ops, which its forward mode fills and its replay reads."""

    allow_mutation: bool
    root: nn.Module | None = None  # where module paths start
    hooks: Hooks | None = None
    warn_of_hooks: bool = False
    entries: dict[Any, Entry] = field(default_factory=dict)
    unneeded: dict[Any, tuple[Any, ...]] = field(default_factory=dict)
    offloader: Offloader = field(default_factory=Offloader)
    offloads: bool = False  # whether any op has been offloaded
    sees_saves: bool = False  # whether `autograd_saved` is called, as it is in remat's own regions
    may_leave_blank: bool = False  # whether offloaded results that no op reads may stay unset
    needs_every_op: bool = False  # set if a name un-saves an op that reads such an unset result
    has_spent_a_must: bool = False  # a replay has taken the result of an op that may not run again
    _calls: list[Call] = field(default_factory=list)
    _makers: dict[int | None, Call] = field(default_factory=dict)  # by storage
    _reserved: list[object] = field(default_factory=list)  # keep the keys of `_makers` unique
    _progress: int = 0

    def maker_of(self, tensor: torch.Tensor) -> Call | None:
        return self._makers.get(storage_id(tensor))

    def need(self, tensors: Iterable[torch.Tensor]) -> None:
        """Sends those of these tensors that are offloaded, since a replay will read them."""
        for tensor in tensors:
            maker = self.maker_of(tensor)
            entry = self.entries.get(maker.key) if maker else None
            for kept in entry.kept if entry else ():
                if isinstance(kept, Offloaded) and kept.storage == storage_id(tensor):
                    kept.send(tensor)

    def record(
        self, key: Any, inputs: Iterable[torch.Tensor], outputs: Iterable[torch.Tensor]
    ) -> Call:
        reads = [maker for tensor in inputs if (maker := self.maker_of(tensor))]
        for maker in reads:
            maker.was_read = True
        call = Call(key, self._progress, reads)
        self._calls.append(call)
        for tensor in outputs:
            self._makers[storage_id(tensor)] = call
            self._reserved.append(reserve_storage_id(tensor))
        return call

    def autograd_saved(self, tensor: torch.Tensor) -> Any:
        """Notes that autograd saved a tensor, and returns the policy's answer for its op."""
        self._progress += 1
        if self.offloads:
            self.need([tensor])
        if maker := self.maker_of(tensor):
            maker.needed = True
        return maker and maker.answer

    def prune(self, *, leave_out: bool) -> None:
        """Drops what a replay that stops at the last saved tensor will not reach or read."""
        self.may_leave_blank = leave_out = leave_out and not self.needs_every_op
        for call in reversed(self._calls):
            if call.progress == self._progress:
                self.entries.pop(call.key, None)
            elif call.key in self.entries:
                continue
            elif leave_out and call.blank and call.was_read and not call.needed:
                self.unneeded[call.key] = call.blank
            else:
                for maker in call.reads:
                    maker.needed = True
        self._calls, self._makers, self._reserved = [], {}, []


def only(kind: Any, tree: Any) -> list[Any]:
    """Returns the leaves of one type. Ops nest only tuples and lists, so this beats a pytree walk."""
    if isinstance(tree, kind):
        return [tree]
    items = tree if isinstance(tree, (tuple, list)) else ()
    return [leaf for item in items for leaf in only(kind, item)]


def _map(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, (tuple, list)):
        return type(tree)([_map(kind, function, item) for item in tree])
    return tree
