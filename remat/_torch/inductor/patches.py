"""Changes to one of Inductor's compiles, each of which has to prove that it took effect.

Replacing a method succeeds whether or not Inductor still calls it. A change that silently did nothing
would give a peak that is too low, so it is an error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import custom_graph_pass

from remat.errors import RematError

# Before 2.13, a scheduler's passes have no class of their own.
_SchedulerPass: Any = getattr(custom_graph_pass, "CustomSchedulerPass", object)


def cannot_audit(reason: str) -> RematError:
    return RematError(
        f"remat cannot tell the peak of the code that Inductor generates: {reason}. Take back any "
        f'unusual Inductor setting, or pass compiler="aten". This is torch {torch.__version__}.'
    )


class Patches:
    """The set of changes made to one compile, with those that Inductor has yet to call."""

    def __init__(self) -> None:
        self._unproven: dict[str, Callable[[], bool]] = {}

    def tracked(
        self, name: str, function: Callable[..., Any], due: Callable[[], bool] = lambda: True
    ) -> Callable[..., Any]:
        """Wraps a function that Inductor must have called by the end, if it is `due` then."""
        self._unproven[name] = due

        def run(*args: Any, **kwargs: Any) -> Any:
            self._unproven.pop(name, None)
            return function(*args, **kwargs)

        return run

    def replace(
        self,
        owner: object,
        name: str,
        method: Callable[..., Any],
        due: Callable[[], bool] = lambda: True,
    ) -> None:
        """Replaces one object's method with `method`, whose first argument is the old one."""
        stock = getattr(owner, name, None)
        if stock is None:
            raise cannot_audit(f"{type(owner).__name__} has no method {name}")
        setattr(owner, name, self.tracked(name, lambda *a, **k: method(stock, *a, **k), due))

    def verify(self) -> None:
        if missed := [name for name, due in self._unproven.items() if due()]:
            raise cannot_audit(f"it never called {', '.join(missed)}")


class Keyed:
    """An object in Inductor's config, which is copied and pickled for cache keys, this one as `key`."""

    key: str

    def uuid(self) -> str:
        return self.key

    def __deepcopy__(self, memo: Any) -> Keyed:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.key,)


class Hook(Keyed, custom_graph_pass.CustomGraphPass, _SchedulerPass):
    """Wraps a function as an Inductor pass, since a compile with any other kind is not cached."""

    def __init__(self, function: Callable[[Any], Any], key: str) -> None:
        self.function, self.key = function, key

    def __call__(self, graph: Any) -> Any:
        return self.function(graph)
