"""Finds the modules that get plans, and puts wrappers in place of their `forward`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from remat import pickling
from remat.auto.parts import has_children, is_called, parts_of, run_part
from remat.eager.checkpoint import checkpoint
from remat.policy.fqn import call_with
from remat.strategies.blocks import find_blocks

if TYPE_CHECKING:
    from remat.auto.controller import Controller


class Forward:
    """The `forward` of the model (`path` is ""), of a block, or of a block's part (it is None)."""

    def __init__(self, controller: Controller, module: nn.Module, path: str | None) -> None:
        self.controller, self.module, self.path = controller, module, path
        self.own = vars(module).get("forward")

    def __reduce__(self) -> tuple[Any, ...]:
        return *pickling.reduced("eager_forward"), vars(self)

    @property
    def __signature__(self) -> inspect.Signature:
        """Lets a trainer see which arguments the model takes."""
        return inspect.signature(self._inner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._inner(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            if self.path:
                return checkpoint(call_with, self._inner, args, kwargs)
            return self._inner(*args, **kwargs)
        if self.path is None:
            return run_part(self._inner, *args, **kwargs)
        if self.path:
            return self.controller.call_block(self.module, self.path, self._inner, args, kwargs)
        return self.controller.call_model(self.module, self._inner, args, kwargs)

    def remove(self) -> None:
        if vars(self.module).get("forward") is self:
            del self.module.forward
            if self.own is not None:
                self.module.forward = self.own

    @property
    def _inner(self) -> Callable[..., Any]:
        return self.own or functools.partial(type(self.module).forward, self.module)


def unpickled_forward() -> Forward:
    return Forward.__new__(Forward)


def wrap(
    model: nn.Module, given: Iterable[nn.Module] | None, controller: Controller
) -> list[Forward]:
    """Wraps a model, its blocks and their parts, in place of any earlier wrappers."""
    paths = {module: path for path, module in model.named_modules()}
    blocks = _blocks_of(model) if given is None else list(dict.fromkeys(given))
    if not blocks or not all(isinstance(block, nn.Module) and paths.get(block) for block in blocks):
        raise ValueError(
            "blocks must be one or more submodules of the model"
            if given is not None
            else f"{type(model).__name__} has no submodules. Wrap it: nn.Sequential(model)."
        )
    inner = {each for block in blocks for child in block.children() for each in child.modules()}
    if nested := next((block for block in blocks if block in inner), None):
        raise ValueError(f"the block {paths[nested]} is inside another. Pass only one of the two.")
    for module in paths:
        if isinstance(old := vars(module).get("forward"), Forward):
            old.remove()
    places: dict[nn.Module, str | None] = {
        part: None for block in blocks for part in parts_of(block)
    }
    places |= {module: paths[module] for module in (model, *blocks)}
    wrappers = [Forward(controller, module, path) for module, path in places.items()]
    for wrapper in wrappers:
        wrapper.module.forward = wrapper
    return wrappers


def _blocks_of(model: nn.Module) -> list[nn.Module]:
    """Returns the repeated blocks, and whatever else beside them is more than one layer."""
    try:
        repeated = set(find_blocks(model))
    except ValueError:
        repeated = set()
    found = list(dict.fromkeys(_beside(model, repeated)))
    return found or [part for part in model.children() if is_called(part)]


def _beside(module: nn.Module, repeated: set[nn.Module]) -> Iterator[nn.Module]:
    """Yields those blocks, and the outermost modules that have children but hold none."""
    for child in module.children():
        is_alone = child in repeated or repeated.isdisjoint(child.modules())
        if not (is_alone and is_called(child)):
            yield from _beside(child, repeated)
        elif child in repeated or has_children(child):
            yield child
