"""Lets a replay see a region's state as forward saw it, and leave it as it found it."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from remat._torch import autograd, storage_id
from remat.eager.reach import Reach, is_stateful

_SMALL_BYTES = 64 * 1024
_ABSENT = object()

# Whether a region writes to a large tensor, by its first module and its code.
_writes_large: weakref.WeakKeyDictionary[Any, dict[Any, bool]] = weakref.WeakKeyDictionary()


class Watched:
    """A tensor that a region may read, with a copy of its contents if it may also write them."""

    def __init__(self, name: object, tensor: torch.Tensor, copy_large: bool) -> None:
        self.name, self.ref, self.version = name, weakref.ref(tensor), autograd.version(tensor)
        self.copy: torch.Tensor | None = None
        self.written = False
        self.small = False
        if not isinstance(tensor, nn.Parameter) and _is_dense(tensor):
            self.small = tensor.numel() * tensor.element_size() <= _SMALL_BYTES
            if self.small or copy_large:
                self.copy = tensor.detach().clone()

    def has_new_version(self) -> bool:
        tensor = self.ref()
        return tensor is not None and autograd.version(tensor) != self.version

    def differs(self) -> bool:
        """BatchNorm and `.data` write without a new version. Comparing would stall an accelerator."""
        tensor = self.ref()
        if tensor is None or self.copy is None or self.has_new_version():
            return self.has_new_version()
        if self.small and tensor.device.type != "cpu":
            return not tensor.requires_grad
        return not torch.equal(tensor, self.copy)

    def stand_in(self, requires_grad: bool) -> torch.Tensor:
        """Not a leaf, so that the replay may write to it."""
        assert self.copy is not None
        return self.copy.detach().requires_grad_(requires_grad).clone()


class State:
    """Taken before forward. Weights are never copied, and large tensors only where they get written."""

    def __init__(self, function: Any, inputs: list[torch.Tensor], others: list[Any]) -> None:
        reach = Reach(function, others)
        self.generators = reach.generators
        self._tables = [(table, table.copy()) for table in reach.module_tables]
        self._owned = [(container, _contents(container)) for container in reach.owned]
        self._loose = [(table, keys, _entries(table, keys)) for table, keys in reach.loose]

        # A region's first run copies everything, to learn whether later ones need to.
        code = _code_of(function)
        self._lesson = _writes_large.setdefault(next(iter(reach.modules), code), {}), code
        copy_large = self._lesson[0].get(code, True)
        with autograd.Unobserved():
            self.inputs = [Watched("an input", tensor, copy_large) for tensor in inputs]
            self._watched = [Watched(name, tensor, copy_large) for name, tensor in reach.tensors]
            self.devices = {tensor.device for tensor in inputs}
            self.devices.update(tensor.device for _, tensor in reach.tensors)

    def settle(self) -> None:
        """Forward has ended: keep the copies of what it wrote, and of small state."""
        with autograd.Unobserved():
            for watched in (*self.inputs, *self._watched):
                watched.written = watched.differs()
        for watched in self.inputs:
            watched.copy = watched.copy if watched.written else None
        for watched in self._watched:
            watched.copy = watched.copy if watched.written or watched.small else None
        lessons, code = self._lesson
        wrote_large = any(w.written and not w.small for w in (*self.inputs, *self._watched))
        lessons[code] = lessons.get(code, False) or wrote_large
        self._owned = [
            (container, before)
            for container, before in self._owned
            if _holds_state(before) or _holds_state(container)
        ]

    def lost(self) -> dict[int | None, Watched]:
        """The tensors that have been overwritten and cannot be brought back, by storage."""
        changed = [w for w in self._watched if w.copy is None and w.has_new_version()]
        return {storage_id(t): w for w in changed if (t := w.ref()) is not None}

    def rebound(self) -> list[str]:
        """The variables that have another value now, and that are not restored."""
        return [
            str(key)
            for table, _, before in self._loose
            for key, value in before.items()
            if table.get(key, _ABSENT) is not value and not is_stateful(value)
        ]

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Tensors are swapped for stand-ins where they are held, so the real ones are not touched."""
        with autograd.Unobserved():
            pairs = [(w.ref(), w) for w in self._watched if w.copy is not None]
            stale = [(t, w) for t, w in pairs if t is not None and (w.written or w.differs())]
            stand_ins = {id(tensor): w.stand_in(tensor.requires_grad) for tensor, w in stale}
        whole = self._tables + self._owned
        now = [(container, _contents(container)) for container, _ in whole]
        now_loose = [_entries(table, keys) for table, keys, _ in self._loose]
        try:
            for container, before in whole:
                _refill(container, _swapped(before, stand_ins) if stand_ins else before)
            for table, keys, before in self._loose:
                _reset_stateful(table, keys, _swapped(before, stand_ins))
            yield
        finally:
            for container, contents in now:
                _refill(container, contents)
            for (table, keys, _), entries in zip(self._loose, now_loose, strict=True):
                _reset_stateful(table, keys, entries)


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested)


def _code_of(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _entries(table: Any, keys: Iterable[Any] | None) -> dict[Any, Any]:
    return dict(table) if keys is None else {key: table[key] for key in keys if key in table}


def _holds_state(container: Any, depth: int = 0) -> bool:
    """A cache does, and is rewound. A list of log lines does not, and a replay adds to it."""
    for value in container.values() if isinstance(container, dict) else container:
        inner = value if isinstance(value, (dict, list)) else getattr(value, "__dict__", None)
        if is_stateful(value) or (depth < 2 and inner and _holds_state(inner, depth + 1)):
            return True
    return False


def _swapped(value: Any, stand_ins: dict[int, torch.Tensor], top: bool = True) -> Any:
    if top and isinstance(value, dict):
        return {key: _swapped(each, stand_ins, False) for key, each in value.items()}
    if top:
        return [_swapped(each, stand_ins, False) for each in value]
    if type(value) is tuple and is_stateful(value):
        return tuple(_swapped(each, stand_ins, False) for each in value)
    return stand_ins.get(id(value), value)


def _refill(container: Any, contents: Any) -> None:
    if not isinstance(container, dict):
        if len(container) != len(contents) or not all(map(operator.is_, container, contents)):
            container.clear()
            container.extend(contents)
    elif container or contents:
        if list(container) != list(contents):
            # Another thread may be reading a module's attributes, so those are never emptied.
            for key in (
                container.keys() - contents.keys() if "training" in contents else list(container)
            ):
                del container[key]
        elif all(map(operator.is_, container.values(), contents.values())):
            return
        container.update(contents)


def _reset_stateful(table: Any, keys: Iterable[Any] | None, entries: dict[Any, Any]) -> None:
    """Other variables are left alone: to count calls or log is a side effect, and happens again."""
    for key, value in _entries(table, keys).items():
        if key not in entries and is_stateful(value):
            del table[key]
    for key, value in entries.items():
        current = table.get(key, _ABSENT)
        if current is not value and (is_stateful(value) or is_stateful(current)):
            table[key] = value
