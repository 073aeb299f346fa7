"""`torch.compile(model, backend="remat", options={...})`, through the package's entry point."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import fx

from remat import pickling
from remat.api import remat_backend
from remat.report.report import Report

if TYPE_CHECKING:
    from remat.backend import Backend
    from remat.runtime.coverage import Coverage

_OURS = inspect.signature(remat_backend).parameters.keys()


class RegisteredBackend:
    """The backend named "remat". Calls of torch.compile with equal options share one, and its budget."""

    __name__ = "remat"

    def __init__(self) -> None:
        self._backends: list[tuple[dict[str, Any], Backend]] = []
        self._latest: Backend | None = None  # to have compiled a graph

    def __call__(
        self,
        gm: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        others = {name: value for name, value in (options or {}).items() if name not in _OURS}
        try:
            backend = self._backend(options)
        except (TypeError, ValueError) as error:
            from remat._torch import dynamo  # which importing remat does not load

            return dynamo.raising(error)
        self._latest = backend
        return backend(gm, inputs, mode=mode, options=others)

    def coverage_for(self, options: dict[str, Any] | None) -> Coverage | None:
        try:
            return self._backend(options).coverage_for(options)
        except (TypeError, ValueError):  # which the first graph will raise
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced("registered_backend")

    def report(self) -> Report:
        return self._latest.report() if self._latest else Report(())

    def reset(self) -> None:
        """Forgets every backend. `torch.compiler.reset()` calls this."""
        self._backends.clear()
        self._latest = None

    def _backend(self, options: dict[str, Any] | None) -> Backend:
        arguments = {name: value for name, value in (options or {}).items() if name in _OURS}
        typed = {name: (type(value), value) for name, value in arguments.items()}  # 1 is not 1.0
        backend = next((backend for known, backend in self._backends if known == typed), None)
        if backend is None:
            self._backends.append((typed, backend := remat_backend(**arguments)))
        return backend


registered = RegisteredBackend()


def last_report() -> Report:
    """Returns the report for the latest model to be compiled with `backend="remat"`."""
    return registered.report()
