"""Finds the state that a function can reach: through modules, closures, globals and arguments."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from itertools import chain, compress
from operator import itemgetter, methodcaller, not_
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import nn

from remat._torch import OpOverload, OpOverloadPacket, autograd
from remat._torch.ambient import StateAccessor
from remat.eager.state.generators import generator_accessor
from remat.policy.source import LIBRARIES

_PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_PLAIN |= {OpOverload, OpOverloadPacket, ModuleType}
_tables_of = itemgetter(*autograd.MODULE_TABLES)
_items, _values = methodcaller("items"), methodcaller("values")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# Beyond these lie data sets, loggers and trainers. What is missed is caught when the replay is checked.
_MAX_DEPTH = 5
_MAX_ITEMS = 512


def is_stateful(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return any(map(is_stateful, not_plain(value[:_MAX_ITEMS])))
    return isinstance(value, (nn.Module, torch.Tensor))


def not_plain(values: Any) -> Iterator[Any]:
    return compress(values, _are_not_plain(values))


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Returns an object's `__dict__`, or None unless its class is the user's."""
    attributes = getattr(value, "__dict__", None) if _is_users(value.__class__) else None
    return attributes if isinstance(attributes, dict) else None


def _are_not_plain(values: Any) -> Iterator[bool]:
    return map(not_, map(_PLAIN.__contains__, map(type, values)))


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


class ReachableState:
    """The state that a function can reach: `owned` by modules and arguments, or `loose` elsewhere."""

    def __init__(self, function: Any, arguments: Iterable[Any]) -> None:
        self.modules: list[nn.Module] = []
        self.module_tables: list[dict[Any, Any]] = []
        self.owned: list[Any] = []  # lists, deques, dicts and objects' attributes
        self.loose: list[tuple[Any, Iterable[Any] | None]] = []  # closures, globals; their keys
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.fixed: set[int] = set()  # ids of what is held where no stand-in can be put
        self.generators: list[StateAccessor] = []
        self._seen: set[int] = set()
        self._pending: deque[tuple[str, Any, bool, int]] = deque()
        self._add([("an argument", value) for value in arguments], True, 0)
        self._add([("the function", function)], False, 0)
        while self._pending:
            self._visit(*self._pending.popleft())

    def _add(self, items: Iterable[tuple[Any, Any]], owned: bool, depth: int) -> None:
        for name, value in items:
            if type(value) not in _PLAIN and id(value) not in self._seen:
                self._seen.add(id(value))
                self._pending.append((name, value, owned, depth))

    def _visit(self, name: str, value: Any, owned: bool, depth: int) -> None:
        if isinstance(value, nn.Module):
            self._visit_modules(value)
        elif isinstance(value, torch.Tensor):
            self.tensors.append((name, value))
        elif depth > _MAX_DEPTH:
            return
        elif isinstance(value, (dict, list, deque, tuple)):
            self._visit_container(name, value, owned, depth + 1)
        elif isinstance(value, functools.partial):
            self.fixed.update(map(id, value.args))
            self._add([(name, value.func)], False, depth)
            self._add([(name, value.args), (name, value.keywords)], True, depth)
        elif isinstance(value, MethodType):
            self._add([(name, value.__self__), (name, value.__func__)], False, depth)
        elif isinstance(value, BuiltinMethodType):
            if not isinstance(value.__self__, (list, dict)):
                self._add([(name, value.__self__)], False, depth)
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth + 1)
        elif accessor := generator_accessor(value):
            self.generators.append(accessor)
        elif (attributes := attributes_of(value)) is not None:
            self._visit_container(name, attributes, True, depth + 1)

    def _visit_modules(self, root: nn.Module) -> None:
        """Visits a module and all below it. This is most of a region's walk, so it loops in C."""
        modules, seen = [root], self._seen
        for module in modules:
            for child in autograd.children_of(module).values():
                if id(child) not in seen and child is not None:
                    seen.add(id(child))
                    modules.append(child)
        self.modules += modules
        attributes = list(map(vars, modules))
        parameters, buffers, *others = zip(*map(_tables_of, attributes), strict=True)
        self.module_tables += chain(attributes, buffers, *others)
        # FSDP swaps sharded weights for whole ones by its own schedule.
        self.module_tables += autograd.unless_sharded(parameters)

        for name, tensor in chain.from_iterable(map(_items, filter(None, parameters + buffers))):
            if tensor is not None and id(tensor) not in seen:
                seen.add(id(tensor))
                self.tensors.append((name, tensor))
        names = list(chain.from_iterable(attributes))
        is_own = list(map(not_, map(_MODULE_INTERNALS.__contains__, names)))
        values = list(compress(chain.from_iterable(map(_values, attributes)), is_own))
        extra = compress(zip(compress(names, is_own), values, strict=True), _are_not_plain(values))
        self._add([item for item in extra if not _is_plain_tuple(item[1])], True, 1)
        self._add([("forward", type(module).forward) for module in modules], False, 2)

    def _visit_container(self, name: str, container: Any, owned: bool, depth: int) -> None:
        if len(container) > _MAX_ITEMS:
            return
        if isinstance(container, dict):
            self._add(container.items(), owned, depth)
        elif items := [(name, value) for value in not_plain(container)]:
            self._add(items, owned, depth)
        if isinstance(container, tuple):
            return
        if owned:
            self.owned.append(container)
        elif isinstance(container, dict):
            self.loose.append((container, None))
        elif any(map(is_stateful, container)):
            self.loose.append((Slots(container), None))

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        code = function.__code__
        if code.co_filename.startswith(LIBRARIES) and not function.__closure__:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            variable = Cell(name, cell)
            self.loose.append((variable, None))
            self._add(variable.items(), False, depth)
        self.fixed.update(map(id, function.__defaults__ or ()))
        self._add([("a default", value) for value in function.__defaults__ or ()], False, depth)
        if not code.co_filename.startswith(LIBRARIES):
            scope = function.__globals__
            found = [(name, scope[name]) for name in _names(code) if name in scope]
            self.loose.append((scope, [name for name, _ in found]))
            self._add(found, False, depth)


def _is_plain_tuple(value: Any) -> bool:
    return type(value) is tuple and _PLAIN.issuperset(map(type, value))


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return tuple(dict.fromkeys([*code.co_names, *(name for names in inner for name in names)]))


@functools.lru_cache(maxsize=1024)
def _is_users(kind: Any) -> bool:
    """Returns whether a class is the user's. PyTorch's state, such as FSDP's, must not be rewound."""
    package = str(kind.__module__).partition(".")[0]  # Cython's may be a descriptor
    is_library = package in ("torch", "remat") or package in sys.stdlib_module_names
    return kind is SimpleNamespace or not (is_library or issubclass(kind, type))
