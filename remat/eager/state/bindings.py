"""Lets a replay see a region's variables and containers as forward saw them, and then restores them.

Some replays need what forward left for them, such as a router's choices. Such a replay sees the state
as it is now, as PyTorch's does. Afterwards, only the places that forward wrote too are restored.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import compress, repeat
from operator import is_
from typing import Any

import torch
from torch import nn

from remat._torch import fsdp
from remat.eager.state.contents import ABSENT, Contents, Places, changed_keys, put
from remat.eager.state.reachable import (
    ReachableState,
    attributes_of,
    contents_of,
    is_stateful,
    is_table,
    not_plain,
)
from remat.eager.state.tables import as_built_in


class Bindings:
    """What each variable, attribute and container that a region can reach held before forward."""

    def __init__(self, reachable: ReachableState) -> None:
        self._sharded = fsdp.forgetful(reachable.modules)
        self.has_lazy_module = any(map(_is_lazy, set(map(type, reachable.modules))))
        self._whole = reachable.snapshot()
        self._owned = [(each, contents_of(each), _holds_state(each)) for each in reachable.owned]
        self._loose = [(table, keys, _entries(table, keys)) for table, keys in reachable.loose]
        self.written: Places = set()  # by forward

    def finish_forward(self) -> None:
        self._owned = [entry for entry in self._owned if entry[2] or _holds_state(entry[0])]
        self.written = self.written.union(*(contents.changes() for contents in self._then))
        for table, keys, before in self._loose:
            changed = _stateful_changes(before, _entries(table, keys))
            self.written.update((id(table), key) for key in changed)

    def rebound(self) -> list[str]:
        """Returns the names of the variables that have another value now, and are not restored."""
        return [
            key
            for table, _, before in self._loose
            for key, value in before.items()
            if table.get(key, ABSENT) is not value
            and isinstance(key, str)
            and not is_stateful(value)
        ]

    @contextlib.contextmanager
    def revisited(
        self, stand_ins: dict[int, torch.Tensor], *, as_they_are_now: bool
    ) -> Iterator[None]:
        """Sets up the state for a replay. Stand-ins replace tensors, so real ones are not written."""
        swap = functools.partial(_swapped, stand_ins) if stand_ins else list
        now = [contents.now() for contents in self._then]
        loose = [(table, keys, _entries(table, keys)) for table, keys, _ in self._loose]
        try:
            for wanted, present in zip(now if as_they_are_now else self._then, now, strict=True):
                wanted.put_back(present, swap)
            for (table, _, then), (_, _, entries) in zip(self._loose, loose, strict=True):
                seen = entries if as_they_are_now else then
                seen = dict(zip(seen, swap([*seen.values()]), strict=True))
                for key in _stateful_changes(entries, seen):
                    put(table, key, seen.get(key, ABSENT))
            with fsdp.casting(self._sharded):
                yield
        finally:
            for contents in now:
                if as_they_are_now:
                    contents.put_back_only(self.written, set(map(id, stand_ins.values())))
                else:
                    contents.put_back(contents.now())
            for table, keys, entries in loose:
                for key in _stateful_changes(entries, _entries(table, keys)):
                    if not as_they_are_now or key in table:
                        put(table, key, entries.get(key, ABSENT))

    @property
    def _then(self) -> list[Contents]:
        return [self._whole, *(contents for _, contents, _ in self._owned)]


def _is_lazy(kind: type) -> bool:
    return issubclass(kind, nn.modules.lazy.LazyModuleMixin)


def _entries(table: Any, keys: Iterable[Any] | None) -> dict[Any, Any]:
    return dict(table) if keys is None else {key: table[key] for key in keys if key in table}


def _stateful_changes(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    """Returns the changed variables that hold tensors or modules. Counters and logs see the replay."""
    return [k for k in changed_keys(old, new) if is_stateful(old.get(k)) or is_stateful(new.get(k))]


def _holds_state(container: Any, depth: int = 0) -> bool:
    """Returns whether a container holds tensors or modules, as a cache does and a log does not."""
    # Only such a container is rewound. A replay adds to any other.
    for value in not_plain([*(container.values() if is_table(container) else container)]):
        is_container = issubclass(type(value), (dict, list, deque))
        inner = as_built_in(value) if is_container else attributes_of(value)
        if is_stateful(value) or (depth < 2 and inner and _holds_state(inner, depth + 1)):
            return True
    return False


def _swapped(stand_ins: dict[int, torch.Tensor], values: list[Any]) -> list[Any]:
    swapped: list[Any] = list(map(stand_ins.get, map(id, values), values))
    for index, value in compress(enumerate(values), map(is_, map(type, values), repeat(tuple))):
        if not stand_ins.keys().isdisjoint(map(id, value)):
            swapped[index] = tuple(_swapped(stand_ins, list(value)))
    return swapped
