"""Saves and restores many dicts and lists at once. Every region does this, so it loops in C."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, islice, repeat
from operator import is_not, methodcaller
from typing import Any

ABSENT: Any = object()

_values = methodcaller("values")

Places = set[tuple[int, Any]]
"""Entries, each as the id of its container and its key. A list is one place, with no key."""


class Contents:
    """A shallow snapshot of some dicts and lists."""

    def __init__(self, dicts: Sequence[Any], lists: Sequence[Any]) -> None:
        self._dicts, self._lists = dicts, lists
        self._lengths = list(map(len, dicts))
        filled = list(compress(dicts, self._lengths))
        self._keys = list(chain.from_iterable(filled))
        self._values = list(chain.from_iterable(map(_values, filled)))
        self._items = list(map(list, lists))

    def now(self) -> Contents:
        return Contents(self._dicts, self._lists)

    def changes(self) -> Places:
        """Returns the places that hold something else now."""
        now = self.now()
        lists = zip(self._lists, self._items, now._items, strict=True)
        found = {(id(container), None) for container, old, new in lists if _differ(old, new)}
        if not self._has_the_keys_of(now) or _differ(self._values, now._values):
            for (table, old), (_, new) in zip(self._tables(), now._tables(), strict=True):
                found.update((id(table), key) for key in changed_keys(old, new))
        return found

    def put_back(self, now: Contents, swap: Callable[[list[Any]], list[Any]] = list) -> None:
        """Restores the containers, which hold `now`, to this snapshot, passed through `swap`."""
        values = swap(self._values)
        if not self._has_the_keys_of(now):
            pairs = zip(self._keys, values, strict=True)
            for table, length in zip(self._dicts, self._lengths, strict=True):
                _refill(table, dict(islice(pairs, length)))
        elif _differ(values, now._values):
            owners = chain.from_iterable(map(repeat, self._dicts, self._lengths))
            entries = zip(owners, self._keys, values, strict=True)
            for table, key, value in compress(entries, map(is_not, values, now._values)):
                table[key] = value
        for container, items in zip(self._lists, map(swap, self._items), strict=True):
            _replace_items(container, items)

    def put_back_only(self, places: Places, stand_ins: set[int]) -> None:
        """Restores some places, and those that hold a stand-in. What was taken out stays out."""
        for table, old in self._tables():
            for key in changed_keys(old, table):
                if key in table and ((id(table), key) in places or _holds(table[key], stand_ins)):
                    put(table, key, old.get(key, ABSENT))
        for container, items in zip(self._lists, self._items, strict=True):
            is_listed = (id(container), None) in places or _holds(tuple(container), stand_ins)
            if is_listed and len(container) >= len(items):
                _replace_items(container, items)

    def _has_the_keys_of(self, other: Contents) -> bool:
        return self._lengths == other._lengths and not _differ(self._keys, other._keys)

    def _tables(self) -> Iterator[tuple[Any, dict[Any, Any]]]:
        pairs = zip(self._keys, self._values, strict=True)
        for table, length in zip(self._dicts, self._lengths, strict=True):
            yield table, dict(islice(pairs, length))


def changed_keys(old: Any, new: Any) -> list[Any]:
    if type(old) is type(new) is dict and not (
        _differ(old, new) or _differ(*map(_values, (old, new)))
    ):
        return []
    keys = dict.fromkeys(chain(old, new))
    return [key for key in keys if old.get(key, ABSENT) is not new.get(key, ABSENT)]


def put(table: Any, key: Any, value: Any) -> None:
    if value is ABSENT:
        del table[key]
    else:
        table[key] = value


def _differ(first: Any, second: Any) -> bool:
    return len(first) != len(second) or any(map(is_not, first, second))


def _holds(value: Any, ids: set[int]) -> bool:
    return id(value) in ids or (type(value) is tuple and any(_holds(each, ids) for each in value))


def _replace_items(container: Any, items: list[Any]) -> None:
    if _differ(container, items):
        container.clear()
        container.extend(items)


def _refill(table: Any, entries: dict[Any, Any]) -> None:
    """Sets a dict's entries. Another thread may be reading it, so it is emptied only to reorder it."""
    for key in changed_keys(table, entries):
        put(table, key, entries.get(key, ABSENT))
    if _differ(table, entries):
        table.clear()
        table.update(entries)
