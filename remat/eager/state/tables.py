"""Saves and restores many dicts and lists at once. Every region does this, so it loops in C."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, compress, islice, repeat
from operator import is_not, methodcaller
from typing import Any

_values = methodcaller("values")


class Contents:
    """A shallow snapshot of some dicts and lists."""

    def __init__(self, dicts: Sequence[dict[Any, Any]], lists: Sequence[Any]) -> None:
        self._dicts, self._lists = dicts, lists
        self._lengths = list(map(len, dicts))
        filled = list(filter(None, dicts))
        self._keys = list(chain.from_iterable(filled))
        self._values = list(chain.from_iterable(map(_values, filled)))
        self._items = list(map(list, lists))

    def now(self) -> Contents:
        return Contents(self._dicts, self._lists)

    def put_back(self, now: Contents, swap: Callable[[list[Any]], list[Any]] = list) -> None:
        """Restores the containers, which hold `now`, to this snapshot, passed through `swap`."""
        values = swap(self._values)
        if self._lengths == now._lengths and self._keys == now._keys:
            owners = chain.from_iterable(map(repeat, self._dicts, self._lengths))
            entries = zip(owners, self._keys, values, strict=True)
            for table, key, value in compress(entries, map(is_not, values, now._values)):
                table[key] = value
        else:
            pairs = zip(self._keys, values, strict=True)
            for table, length in zip(self._dicts, self._lengths, strict=True):
                _refill(table, dict(islice(pairs, length)))
        for container, items in zip(self._lists, map(swap, self._items), strict=True):
            if len(container) != len(items) or any(map(is_not, container, items)):
                container.clear()
                container.extend(items)


def _refill(table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    """Sets a dict's entries. Another thread may be reading it, so it is emptied only to reorder it."""
    for key in table.keys() - entries.keys():
        del table[key]
    table.update(entries)
    if list(table) != list(entries):
        table.clear()
        table.update(entries)
