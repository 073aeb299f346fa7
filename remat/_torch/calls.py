"""Lets a backend see each call of a function that was compiled with it, even one with no graph."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from remat import pickling


class CallHook:
    """A backend's `__name__`, which has its `coverage(options).before_call` called for each call.

    Dynamo enters a backend's `backend_ctx_ctor`, but `torch.compile` hides that behind a wrapper.
    All that the wrapper asks of a backend is its name, so that is when it gets the attribute.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, backend: Any, kind: type) -> str:
        caller = sys._getframe(1)
        if caller.f_code is torch._TorchCompileWrapper.__init__.__code__:
            caller.f_locals["self"].backend_ctx_ctor = Watcher(backend, caller.f_locals["options"])
        return self._name


class Watcher:
    """Makes the context for each call of one compiled function."""

    def __init__(self, backend: Any, options: dict[str, Any] | None) -> None:
        self._arguments = backend, options

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced("watcher", *self._arguments)

    def __call__(self) -> "_Call":
        coverage = self.coverage
        return _Call(coverage and coverage.before_call(self))

    @property
    def coverage(self) -> Any:
        backend, options = self._arguments
        return backend.coverage(options)


class _Call:
    """A context that Dynamo enters at once, and whose work has therefore begun."""

    def __init__(self, after: Callable[[], None] | None) -> None:
        self._after = after

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        if self._after:
            self._after()
