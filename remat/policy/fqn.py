"""The paths that `ctx.module` gives."""

from __future__ import annotations

import functools
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from remat._torch import autograd


def paths_by_identity(root: nn.Module) -> dict[int, str]:
    """Maps `id(module)` to its path. torch.compile's wrapper is not part of the user's model."""
    return {
        id(module): ".".join(part for part in path.split(".") if part != "_orig_mod")
        for path, module in root.named_modules()
    }


def module_calls(frame: types.FrameType | None) -> list[types.FrameType]:
    """The frames of the modules being called, innermost first."""
    calls = []
    while frame is not None:
        if frame.f_code is autograd.MODULE_CALL:
            calls.append(frame)
        frame = frame.f_back
    return calls


def calling_modules() -> list[nn.Module]:
    """Innermost first."""
    return [call.f_locals["self"] for call in module_calls(sys._getframe())]


def textual_path(stack: Sequence[str]) -> str:
    """The path of the innermost module in a stack of source paths, from the outermost."""
    if not stack or not stack[-1].startswith(stack[0]):
        return ""
    rest = stack[-1][len(stack[0]) :].replace("._modules", "")
    return ".".join(re.findall(r"[^.\[\]']+", rest))


def call_with(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """As a region's function, lets the real one have keywords named like `checkpoint`'s own."""
    return function(*args, **kwargs)


def owner_of(function: Any, args: Sequence[Any]) -> nn.Module | None:
    """The module that a region's paths start from: its function, or the `self` of that."""
    if function is call_with:
        return owner_of(args[0], args[1])
    if isinstance(function, nn.Module):
        return function
    if isinstance(function, functools.partial):
        return owner_of(function.func, (*function.args, *args))
    if isinstance(function, types.MethodType):
        return function.__self__ if isinstance(function.__self__, nn.Module) else None
    return args[0] if args and isinstance(args[0], nn.Module) else None
