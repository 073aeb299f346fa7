"""Finds the state that a function can reach: through modules, closures, globals and arguments."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, compress, islice
from operator import itemgetter, methodcaller, not_
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from remat._torch import OpOverload, OpOverloadPacket, autograd, replay
from remat._torch.ambient import StateAccessor
from remat.eager.state import registry
from remat.eager.state.contents import Contents
from remat.eager.state.generators import generator_accessor, is_seeded
from remat.eager.state.tables import Cell, Slots, as_built_in
from remat.eager.state.variables import is_users, is_users_package, variables_of

_PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_PLAIN |= {OpOverload, OpOverloadPacket, ModuleType, type, set, frozenset}
_tables_of = itemgetter(*autograd.MODULE_TABLES)
_items, _values = methodcaller("items"), methodcaller("values")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
# Beyond these lie data sets, loggers and trainers. What is missed is caught when the replay is checked.
_MAX_DEPTH = 5
_MAX_ITEMS = 512


def is_stateful(value: Any) -> bool:
    if issubclass(type(value), (tuple, list)):
        return any(map(is_stateful, not_plain([*islice(as_built_in(value), _MAX_ITEMS)])))
    return issubclass(type(value), (nn.Module, torch.Tensor))


def not_plain(values: Any) -> Iterator[Any]:
    return compress(values, _are_not_plain(values))


def attributes_of(value: Any, *, of_any_class: bool = False) -> dict[str, Any] | None:
    """Returns an object's `__dict__`, or None unless its class is the user's."""
    kind: Any = type(value)
    has_them = kind.__dictoffset__ and (of_any_class or is_users(kind))
    attributes = object.__getattribute__(value, "__dict__") if has_them else None
    return attributes if type(attributes) is dict else None


def _are_not_plain(values: Any) -> Iterator[bool]:
    return map(not_, map(_PLAIN.__contains__, map(type, values)))


class ReachableState:
    """The state that a function can reach: `owned` by modules and arguments, or `loose` elsewhere."""

    def __init__(self, function: Any, arguments: Iterable[Any]) -> None:
        self.modules: list[nn.Module] = []
        self._tables: list[Any] = []  # of modules, and those that the user has registered
        self._lists: list[Any] = []
        self.owned: list[Any] = []  # lists, deques, dicts and objects' attributes
        self.loose: list[tuple[Any, Iterable[Any] | None]] = []  # closures, globals; their keys
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.fixed: set[int] = set()  # ids of what is held where no stand-in can be put
        self.generators: list[StateAccessor] = []
        self.names: frozenset[str] = frozenset()  # that the code uses
        self.has_compiled_code = False  # which writes with no op
        self.may_draw_unseen = (
            False  # from PyTorch's generator, with no call that a profiler hears of
        )
        self._seen = set(map(id, registry.exempt.values()))
        self._exempt = tuple(each for each in registry.exempt.values() if isinstance(each, type))
        self._functions: list[FunctionType] = []
        self._classes: set[type] = set()
        self._pending: deque[tuple[str, Any, bool, int]] = deque()
        for state in registry.registered.values():
            self._add_registered(state)
        self._add([("an argument", value) for value in arguments], True, 0)
        self._add([("the function", function)], False, 0)
        self._walk()

    def snapshot(self) -> Contents:
        """Returns the contents of the containers that are rewound whatever they hold."""
        return Contents(self._tables, self._lists)

    def _walk(self) -> None:
        """Visits objects, then the variables that their code names, and then what those hold."""
        variables = None
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            variables, last = variables_of(self._functions, self._classes), variables
            for table, keys in variables.tables if variables is not last else ():
                self._add([(key, table[key]) for key in keys if key in table], False, 2)
        if variables is not None:
            self.loose += variables.tables
            self.names = variables.names
            self.has_compiled_code |= variables.has_compiled_code
        self.may_draw_unseen |= any(
            issubclass(each, torch.jit.ScriptModule) for each in self._classes
        )

    def _add(self, items: Iterable[tuple[Any, Any]], owned: bool, depth: int) -> None:
        for name, value in items:
            if type(value) not in _PLAIN and self._is_new(value):
                self._pending.append((name, value, owned, depth))

    def _is_new(self, value: Any) -> bool:
        if id(value) in self._seen or (self._exempt and issubclass(type(value), self._exempt)):
            return False
        self._seen.add(id(value))
        return True

    def _add_registered(self, state: Any) -> None:
        if isinstance(state, (dict, list, deque)):
            container = as_built_in(state)
        elif isinstance(state, (nn.Module, torch.Tensor)) or generator_accessor(state):
            container = None
        else:
            container = attributes_of(state, of_any_class=True)
        if container is None:
            self._add([("a registered object", state)], True, 0)
        elif self._is_new(state):
            (self._tables if is_table(container) else self._lists).append(container)
            self._add(_named_items("a registered object", container), True, 1)

    def _visit(self, name: str, value: Any, owned: bool, depth: int) -> None:
        kind = type(value)  # `isinstance` would ask a proxy for its `__class__`
        if issubclass(kind, nn.Module):
            self._visit_modules(value)
        elif issubclass(kind, torch.Tensor):
            self.tensors.append((name, value))
        elif depth > _MAX_DEPTH:
            return
        elif issubclass(kind, (dict, list, deque, tuple)):
            self._visit_container(name, value, owned, depth + 1)
        elif issubclass(kind, functools.partial):
            self.fixed.update(map(id, value.args))
            is_built_in = type(value.func) is BuiltinMethodType
            self.may_draw_unseen |= is_built_in and is_seeded(value.func.__name__)
            self._add([(name, value.func)], False, depth)
            self._add([(name, value.args), (name, value.keywords)], True, depth)
        elif kind is MethodType:
            self._add([(name, value.__self__), (name, value.__func__)], False, depth)
        elif kind is BuiltinMethodType:
            if not issubclass(type(value.__self__), (list, dict)):
                self._add([(name, value.__self__)], False, depth)
        elif kind is FunctionType:
            self._visit_function(value, depth + 1)
        elif kind is torch.jit.ScriptFunction:
            self.may_draw_unseen = True
        elif issubclass(kind, type):
            self._classes.add(value)
        elif accessor := generator_accessor(value):
            self.generators.append(accessor)
        elif (attributes := attributes_of(value)) is not None:
            self._classes.add(kind)
            self._visit_container(name, attributes, True, depth + 1)

    def _visit_modules(self, root: nn.Module) -> None:
        """Visits a module and all below it. This is most of a region's walk, so it loops in C."""
        modules = [root]
        for module in modules:
            children = autograd.children_of(module).values()
            modules += [child for child in children if child is not None and self._is_new(child)]
        self.modules += modules
        self._classes.update(map(type, modules))
        attributes = list(map(vars, modules))
        self.has_compiled_code |= replay.any_is_compiled(attributes)
        parameters, buffers, *others = zip(*map(_tables_of, attributes), strict=True)
        # FSDP swaps sharded weights for whole ones by its own schedule. TorchScript has no dicts.
        tables = chain(attributes, buffers, *others, autograd.unless_sharded(parameters))
        self._tables += [table for table in tables if isinstance(table, dict)]

        for name, tensor in chain.from_iterable(map(_items, filter(None, parameters + buffers))):
            if tensor is not None and self._is_new(tensor):
                self.tensors.append((name, tensor))
        names = list(chain.from_iterable(attributes))
        is_own = list(map(not_, map(_MODULE_INTERNALS.__contains__, names)))
        values = list(compress(chain.from_iterable(map(_values, attributes)), is_own))
        extra = compress(zip(compress(names, is_own), values, strict=True), _are_not_plain(values))
        self._add([item for item in extra if not _is_plain_tuple(item[1])], True, 1)

    def _visit_container(self, name: str, given: Any, owned: bool, depth: int) -> None:
        if len(container := as_built_in(given)) > _MAX_ITEMS:
            return
        self._add(_named_items(name, container), owned, depth)
        if issubclass(type(given), tuple):
            return
        if owned:
            self.owned.append(container)
        elif issubclass(type(given), dict):
            self.loose.append((container, None))
        elif any(map(is_stateful, container)):
            self.loose.append((Slots(container), None))

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        code = function.__code__
        self.has_compiled_code |= replay.is_compiled(function)
        if is_users_package(function.__globals__.get("__name__")):
            self._functions.append(function)
        elif not function.__closure__:
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            variable = Cell(name, cell)
            self.loose.append((variable, None))
            self._add(variable.items(), False, depth)
        self.fixed.update(map(id, function.__defaults__ or ()))
        self._add([("a default", value) for value in function.__defaults__ or ()], False, depth)


def is_table(container: Any) -> bool:
    """Returns whether something that `as_built_in` gave is a dict, and not a list."""
    return hasattr(container, "keys")


def contents_of(container: Any) -> Contents:
    return Contents([container], []) if is_table(container) else Contents([], [container])


def _named_items(name: str, container: Any) -> list[tuple[Any, Any]]:
    if is_table(container):
        return list(container.items())
    return [(name, value) for value in not_plain(list(container))]


def _is_plain_tuple(value: Any) -> bool:
    return type(value) is tuple and _PLAIN.issuperset(map(type, value))
