"""Reads and writes the places that hold state, without running any method of the user's."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, MutableMapping
from types import CellType
from typing import Any

_BUILT_IN = dict, OrderedDict, list, deque, tuple


def as_built_in(container: Any) -> Any:
    """Returns a container, or if it is of a subclass, a view that has only its base's behaviour."""
    kind = type(container)
    if kind in _BUILT_IN:
        return container
    base = next(each for each in kind.__mro__ if each in _BUILT_IN)
    return (_Dict if issubclass(base, dict) else _List)(container, base)


class _Dict(MutableMapping[Any, Any]):
    def __init__(self, table: Any, base: Any) -> None:
        self._table, self._base = table, base

    def __iter__(self) -> Iterator[Any]:
        return iter([*self._base.__iter__(self._table)])

    def __len__(self) -> int:
        return dict.__len__(self._table)

    def __getitem__(self, key: Any) -> Any:
        if not dict.__contains__(self._table, key):
            raise KeyError(key)
        return dict.__getitem__(self._table, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._base.__setitem__(self._table, key, value)

    def __delitem__(self, key: Any) -> None:
        self._base.__delitem__(self._table, key)


class _List:
    def __init__(self, items: Any, base: Any) -> None:
        self._items, self._base = items, base

    def __iter__(self) -> Iterator[Any]:
        return self._base.__iter__(self._items)

    def __len__(self) -> int:
        return self._base.__len__(self._items)

    def __getitem__(self, index: int) -> Any:
        return self._base.__getitem__(self._items, index)

    def __setitem__(self, index: int, value: Any) -> None:
        self._base.__setitem__(self._items, index, value)

    def clear(self) -> None:
        self._base.clear(self._items)

    def extend(self, items: Iterable[Any]) -> None:
        self._base.extend(self._items, items)


class ClassAttributes(MutableMapping[str, Any]):
    """A class's own attributes, as a table."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self._kind))

    def __len__(self) -> int:
        return len(vars(self._kind))

    def __getitem__(self, name: str) -> Any:
        return vars(self._kind)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        type.__setattr__(self._kind, name, value)

    def __delitem__(self, name: str) -> None:
        type.__delattr__(self._kind, name)


class Cell(MutableMapping[str, Any]):
    """A closure's variable, as a table of one entry."""

    def __init__(self, name: str, cell: CellType) -> None:
        self._name, self._cell = name, cell

    def __iter__(self) -> Iterator[str]:
        return iter([] if self._cell == CellType() else [self._name])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> Any:
        if not len(self):
            raise KeyError(name)
        return self._cell.cell_contents

    def __setitem__(self, name: str, value: Any) -> None:
        self._cell.cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self._cell.cell_contents


class Slots(MutableMapping[int, Any]):
    """A list's items, as a table whose length is not to be changed."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self._items)))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        if index >= len(self._items):
            raise KeyError(index)
        return self._items[index]

    def __setitem__(self, index: int, value: Any) -> None:
        if index < len(self._items):
            self._items[index] = value

    def __delitem__(self, index: int) -> None:
        pass
