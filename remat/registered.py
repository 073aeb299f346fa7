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

_OURS = inspect.signature(remat_backend).parameters.keys()


class RegisteredBackend:
    """The backend named "remat". Calls of torch.compile with equal options share one, and its budget."""

    __name__ = "remat"

    def __init__(self) -> None:
        self._backends: list[tuple[dict[str, Any], Backend]] = []  # the one used last is last

    def __call__(
        self,
        gm: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        ours = {name: value for name, value in (options or {}).items() if name in _OURS}
        others = {name: value for name, value in (options or {}).items() if name not in _OURS}
        try:
            backend = self._backend(ours)
        except (TypeError, ValueError) as error:
            from remat._torch import dynamo  # which importing remat does not load

            return dynamo.raising(error)
        return backend(gm, inputs, mode=mode, options=others)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced("registered_backend")

    def report(self) -> Report:
        return self._backends[-1][1].report() if self._backends else Report(())

    def reset(self) -> None:
        """Forgets every backend. `torch.compiler.reset()` calls this."""
        self._backends.clear()

    def _backend(self, arguments: dict[str, Any]) -> Backend:
        typed = {name: (type(value), value) for name, value in arguments.items()}  # 1 is not 1.0
        known = next((entry for entry in self._backends if entry[0] == typed), None)
        entry = known or (typed, remat_backend(**arguments))
        self._backends = [*(other for other in self._backends if other is not entry), entry]
        return entry[1]


registered = RegisteredBackend()


def last_report() -> Report:
    """Returns the report for the latest model to be compiled with `backend="remat"`."""
    return registered.report()
