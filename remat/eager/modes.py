"""Dispatch modes that only watch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from remat._torch import SAC_IGNORED_OPS, TorchDispatchMode, autograd


class Mode(TorchDispatchMode):
    """A dispatch mode that Dynamo leaves alone. PyTorch's wrapper for that would double an op's cost."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__torch_dispatch__" in vars(cls):
            autograd.hidden_from_dynamo(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A compiled function inside a region stays compiled."""
        return True


class Watch(Mode):
    """Calls `see(op, args, kwargs)` before each op."""

    def __init__(self, see: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in SAC_IGNORED_OPS:
            self._see(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def tensors_in(args: Any, kwargs: Any) -> list[torch.Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found
