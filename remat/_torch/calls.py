"""Lets remat's backends see each call of a function compiled with them, even one that has no graph.

Dynamo enters a backend's `backend_ctx_ctor` for each call, but `torch.compile` hides the backend behind
a wrapper that does not pass the attribute on. So its class is patched, once a backend is in use.
"""

from collections.abc import Callable
from typing import Any

import torch

from remat import pickling


def watch_compiled_calls() -> None:
    """Gives a `Watcher` to each wrapper that is made from now on for a backend with `coverage_for`."""
    torch._TorchCompileWrapper.kwargs = _OnKwargs()


class _OnKwargs:
    """Sees a wrapper's last attribute being set. Reads of it go straight to the wrapper."""

    def __set__(self, wrapper: Any, kwargs: dict[str, Any]) -> None:
        vars(wrapper)["kwargs"] = kwargs
        if hasattr(wrapper.compiler_fn, "coverage_for"):
            wrapper.backend_ctx_ctor = Watcher(wrapper.compiler_fn, kwargs)


class Watcher:
    """Makes the context for each call of one compiled function."""

    def __init__(self, backend: Any, kwargs: dict[str, Any]) -> None:
        self._backend, self._kwargs = backend, kwargs

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced("watcher", self._backend, self._kwargs)

    def __call__(self) -> "_Call":
        coverage = self.coverage
        return _Call(coverage and coverage.before_call(self))

    @property
    def coverage(self) -> Any:
        return self._backend.coverage_for(self._kwargs.get("options"))


class _Call:
    """A context that Dynamo enters at once, and whose work has therefore begun."""

    def __init__(self, after: Callable[[], None] | None) -> None:
        self._after = after

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        if self._after:
            self._after()
