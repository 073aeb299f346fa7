"""Remembers what earlier calls of a region have shown of it."""

import functools
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn


@dataclass
class History:
    is_learnt: bool = False  # a backward has begun, so every call in a step has been seen
    changes_large: bool = False  # a large tensor that it reaches is written, by it or by others
    writes_unseen: bool = False  # it writes one by some other way than an op, as compiled code does
    reads_what_it_left: bool = False  # its replay needs the state as forward left it
    draws_from: set[str] = field(default_factory=set)  # these of the global generators


# These are keyed by a region's first module, and then by its code.
_histories: WeakKeyDictionary[Any, dict[Any, History]] = WeakKeyDictionary()


def history_of(function: Any, modules: list[nn.Module]) -> History:
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", type(function))
    by_code = _histories.setdefault(next(iter(modules), code), {})
    return by_code.get(code) or by_code.setdefault(code, History())
