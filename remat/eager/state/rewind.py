"""Lets a replay see a region's state as forward saw it, and leave it as it found it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, repeat
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn

from remat._torch import autograd, fsdp, storage_id
from remat.eager.state.reachable import ReachableState, attributes_of, is_stateful, not_plain
from remat.eager.state.tables import Contents

_SMALL_BYTES = 64 * 1024
_ABSENT = object()


@dataclass
class _MutationHistory:
    """Records whether a region writes large tensors. Until its first backward it copies them, to see."""

    writes_large: bool = False
    is_learnt: bool = False


# These are keyed by a region's first module, and then by its code.
_histories: WeakKeyDictionary[Any, dict[Any, _MutationHistory]] = WeakKeyDictionary()


class Watched:
    """A tensor that a region may read, with a copy of its contents if it may also write them."""

    copy: torch.Tensor | None = None
    written = small = False

    def __init__(self, name: object, tensor: torch.Tensor, copy_large: bool) -> None:
        self.name, self.ref, self.version = name, ref(tensor), autograd.version(tensor)
        self.requires_grad = tensor.requires_grad
        if _is_copyable(tensor):
            self.small = tensor.nbytes <= _SMALL_BYTES
            if self.small or copy_large:
                self.copy = tensor.clone()

    def has_new_version(self) -> bool:
        tensor = self.ref()
        return tensor is not None and autograd.version(tensor) != self.version

    def differs(self) -> bool:
        """Returns whether the tensor has changed. BatchNorm and `.data` write with no new version."""
        tensor = self.ref()
        changed = tensor is not None and autograd.version(tensor) != self.version
        if tensor is None or self.copy is None or changed:
            return changed
        if self.small and tensor.device.type != "cpu":  # comparing would stall the accelerator
            return not tensor.requires_grad
        return not torch.equal(tensor, self.copy)

    def stand_in(self, requires_grad: bool) -> torch.Tensor:
        """Returns a fresh copy of the old contents. It is no leaf, so the replay may write to it."""
        assert self.copy is not None
        return (self.copy.detach().requires_grad_() if requires_grad else self.copy).clone()


class State:
    """A region's state before forward. It copies no weights, and large tensors only if written."""

    def __init__(self, function: Any, inputs: list[torch.Tensor], others: list[Any]) -> None:
        reachable = ReachableState(function, others)
        self.generators, self._sharded = reachable.generators, fsdp.forgetful(reachable.modules)
        self._modules = Contents(reachable.module_tables, [])
        self._owned = [(each, _contents_of(each), _holds_state(each)) for each in reachable.owned]
        self._loose = [(table, keys, _entries(table, keys)) for table, keys in reachable.loose]

        code = _code_of(function)
        by_code = _histories.setdefault(next(iter(reachable.modules), code), {})
        self._history = by_code.setdefault(code, _MutationHistory())
        copy_large = self._history.writes_large or not self._history.is_learnt
        with autograd.Unobserved():
            self.inputs = [Watched("an input", tensor, copy_large) for tensor in inputs]
            self._watched = [Watched(name, t, copy_large) for name, t in reachable.tensors]
            for watched in self._watched if reachable.fixed else ():
                watched.copy = None if id(watched.ref()) in reachable.fixed else watched.copy
            self.devices = {tensor.device for tensor in inputs}
            self.devices.update(tensor.device for _, tensor in reachable.tensors)

    def finish_forward(self) -> None:
        """Drops all copies but those of what forward wrote, and of small state."""
        with autograd.Unobserved():
            for watched in (*self.inputs, *self._watched):
                watched.written = watched.differs()
        for watched in self.inputs:
            watched.copy = watched.copy if watched.written else None
        for watched in self._watched:
            watched.copy = watched.copy if watched.written or watched.small else None
        if any(w.written and not w.small for w in (*self.inputs, *self._watched)):
            self._history.writes_large = True
        self._owned = [entry for entry in self._owned if entry[2] or _holds_state(entry[0])]

    def note_backward(self) -> None:
        """Notes that backward has begun, so every call of the region in a step has been seen."""
        self._history.is_learnt = True

    def lost(self) -> dict[int | None, Watched]:
        """Returns the tensors that have been overwritten and cannot be restored, by storage."""
        changed = [w for w in self._watched if w.copy is None and w.has_new_version()]
        return {storage_id(t): w for w in changed if (t := w.ref()) is not None}

    def rebound(self) -> list[str]:
        """Returns the names of the variables that have another value now, and are not restored."""
        return [
            key
            for table, _, before in self._loose
            for key, value in before.items()
            if table.get(key, _ABSENT) is not value
            and isinstance(key, str)
            and not is_stateful(value)
        ]

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Rewinds the state for a replay. Stand-ins replace tensors, so real ones are not written."""
        with autograd.Unobserved():
            pairs = [(w.ref(), w) for w in self._watched if w.copy is not None]
            stale = [(t, w) for t, w in pairs if t is not None and (w.written or w.differs())]
        stand_ins = {id(tensor): w.stand_in(tensor.requires_grad) for tensor, w in stale}
        self.note_backward()
        held = ((w.ref(), w.requires_grad) for w in self._watched)
        toggled = [t for t, was in held if type(t) is nn.Parameter and t.requires_grad != was]
        swap = functools.partial(_swapped, stand_ins) if stand_ins else list
        then = [self._modules, *(contents for _, contents, _ in self._owned)]
        now = [contents.now() for contents in then]
        now_loose = [_entries(table, keys) for table, keys, _ in self._loose]
        try:
            _toggle(toggled)
            for old, new in zip(then, now, strict=True):
                old.put_back(new, swap)
            for table, keys, before in self._loose:
                values = swap([*before.values()])
                _reset_stateful(table, keys, dict(zip(before, values, strict=True)))
            with fsdp.casting(self._sharded):
                yield
        finally:
            _toggle(toggled)
            for contents in now:
                contents.put_back(contents.now())
            for (table, keys, _), entries in zip(self._loose, now_loose, strict=True):
                _reset_stateful(table, keys, entries)


def _toggle(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(not parameter.requires_grad)


def _is_copyable(tensor: torch.Tensor) -> bool:
    """Returns whether this is a plain dense tensor with data. Parameters and subclasses are not."""
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested)


def _code_of(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _contents_of(container: Any) -> Contents:
    return Contents([container], []) if isinstance(container, dict) else Contents([], [container])


def _entries(table: Any, keys: Iterable[Any] | None) -> dict[Any, Any]:
    return dict(table) if keys is None else {key: table[key] for key in keys if key in table}


def _holds_state(container: Any, depth: int = 0) -> bool:
    """Returns whether a container holds tensors or modules, as a cache does and a log does not."""
    # Only such a container is rewound. A replay adds to any other.
    values = container.values() if isinstance(container, dict) else container
    for value in not_plain(values):
        inner = value if isinstance(value, (dict, list)) else attributes_of(value)
        if is_stateful(value) or (depth < 2 and inner and _holds_state(inner, depth + 1)):
            return True
    return False


def _swapped(stand_ins: dict[int, torch.Tensor], values: list[Any]) -> list[Any]:
    swapped: list[Any] = list(map(stand_ins.get, map(id, values), values))
    for index, value in compress(enumerate(values), map(is_, map(type, values), repeat(tuple))):
        if not stand_ins.keys().isdisjoint(map(id, value)):
            swapped[index] = tuple(_swapped(stand_ins, list(value)))
    return swapped


def _reset_stateful(table: Any, keys: Iterable[Any] | None, entries: dict[Any, Any]) -> None:
    """Resets the variables that hold tensors or modules. Counters and logs see the replay too."""
    for key, value in _entries(table, keys).items():
        if key not in entries and is_stateful(value):
            del table[key]
    for key, value in entries.items():
        current = table.get(key, _ABSENT)
        if current is not value and (is_stateful(value) or is_stateful(current)):
            table[key] = value
