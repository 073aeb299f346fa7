"""Finds the globals and class attributes that some code names, through its helpers and methods.

Code seldom changes, so this is worked out once for each set of functions and classes.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections import defaultdict
from collections.abc import Collection
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from remat._torch import replay
from remat.eager.state.tables import Cell, ClassAttributes

_MAX_CALLS = 5  # from the region's function to a helper
_MAX_KNOWN = 512


class Variables(NamedTuple):
    tables: list[tuple[Any, list[str]]]  # each with the keys that are named
    names: frozenset[str]  # all that the code uses, of attributes too
    has_compiled_code: bool


_known: dict[frozenset[int], tuple[object, Variables]] = {}


def variables_of(functions: Collection[FunctionType], classes: Collection[type]) -> Variables:
    """Returns what some functions name, along with the `forward` and `__call__` of some classes."""
    codes = [function.__code__ for function in functions]
    if (key := frozenset(map(id, (*codes, *classes)))) not in _known:
        if len(_known) == _MAX_KNOWN:
            _known.clear()
        _known[key] = (codes, [*classes]), _Search(functions, classes).variables()
    return _known[key][1]


class _Search:
    def __init__(self, functions: Collection[FunctionType], classes: Collection[type]) -> None:
        self._names = {"forward", "__call__"}
        self._scopes = [(each.__globals__, each.__code__) for each in functions]
        self._namespaces: dict[int, Any] = {}  # of classes and modules, which any name may be in
        self._tables: dict[int, Any] = {}
        self._keys: dict[int, dict[str, None]] = defaultdict(dict)
        self._seen: set[int] = set()
        self._has_compiled_code = False
        for kind in classes:
            self._follow(kind)

    def variables(self) -> Variables:
        for _ in range(_MAX_CALLS):
            scopes, self._scopes = self._scopes, []
            for scope, code in scopes:
                self._names.update(names := _names(code))
                self._look_up(scope, [name for name in names if name in scope], _stored(code))
            for table in list(self._namespaces.values()):
                self._look_up(table, [name for name in list(table) if name in self._names])
        tables = [(self._tables[key], list(names)) for key, names in self._keys.items()]
        return Variables(tables, frozenset(self._names), self._has_compiled_code)

    def _look_up(self, table: Any, names: list[str], stored: Collection[str] = ()) -> None:
        data = [name for name in names if not self._follow(table[name])]
        for name in (name for name in (*data, *stored) if not name.startswith("__")):
            self._tables[id(table)], self._keys[id(table)][name] = table, None

    def _follow(self, value: Any) -> bool:
        """Returns whether a value is code, and not data. If it is the user's, it is searched too."""
        kind = type(value)
        if kind in (staticmethod, classmethod, property):
            return self._follow(value.fget if kind is property else value.__func__)
        if not issubclass(kind, (FunctionType, type, ModuleType)):
            return False
        if id(value) in self._seen:
            return True
        self._seen.add(id(value))
        if kind is FunctionType:
            self._has_compiled_code |= replay.is_compiled(value)
            if is_users_package(value.__globals__.get("__name__")):
                self._scopes.append((value.__globals__, value.__code__))
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._look_up(variable := Cell(name, cell), list(variable))
        elif issubclass(kind, type):
            for base in filter(is_users, value.__mro__):
                self._namespaces.setdefault(id(base), ClassAttributes(base))
        elif is_users_package(vars(value).get("__name__")):
            self._namespaces[id(value)] = vars(value)
        return True


@functools.lru_cache(maxsize=1024)
def is_users(kind: Any) -> bool:
    """Returns whether a class is the user's. PyTorch's state, such as FSDP's, must not be rewound."""
    return kind is SimpleNamespace or (
        is_users_package(kind.__module__) and not issubclass(kind, type)
    )


def is_users_package(module: object) -> bool:
    package = str(module).partition(".")[0]  # Cython's may be a descriptor
    return package not in ("torch", "remat", "numpy") and package not in sys.stdlib_module_names


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for inner in _nested(code) for name in _names(inner))]


def _stored(code: CodeType) -> list[str]:
    """Returns the globals that some code assigns, which need not exist yet."""
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "STORE_GLOBAL"]
    return [*own, *(name for inner in _nested(code) for name in _stored(inner))]


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]
