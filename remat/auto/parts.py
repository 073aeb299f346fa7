"""Finds a block's parts: the children that a plan may checkpoint one by one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from remat.eager.switches import local
from remat.policy.fqn import call_with

if TYPE_CHECKING:
    from remat.auto.run import Call

_LISTS = nn.ModuleList, nn.ModuleDict


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the children that have weights. A linear layer saves only its input, and is left out."""
    for child in module.children():
        is_list = isinstance(child, nn.Sequential) and any(map(has_children, child))
        if is_list or isinstance(child, _LISTS):
            yield from parts_of(child)
        elif is_called(child) and not isinstance(child, nn.Linear) and [*child.parameters()]:
            yield child


def has_children(module: nn.Module) -> bool:
    return any(True for _ in module.children())


def is_called(module: nn.Module) -> bool:
    """Returns whether a module has a `forward` in Python, which can be wrapped."""
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return type(module).forward is not nn.Module.forward and not is_scripted


def run_part(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a part as the plan of the present block says."""
    run = local.run_part if torch.is_grad_enabled() else None
    return (run or call_with)(forward, args, kwargs)


def with_parts(call: Call) -> Call:
    """Returns the same call of a block that has no wrappers, with its parts wrapped as it runs."""
    return call._replace(forward=functools.partial(_run_with_parts, call.module, call.forward))


def _run_with_parts(block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    parts = {part: functools.partial(run_part, part.forward) for part in parts_of(block)}
    with replaced_forwards(parts):
        return forward(*args, **kwargs)


@contextlib.contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Gives some modules another `forward` for the length of a `with` statement."""
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, earlier in own.items():
            vars(module)["forward"] = earlier
            if earlier is None:
                del vars(module)["forward"]
