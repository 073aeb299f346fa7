"""Finds the modules that Dynamo has given up on, and runs each as a unit of a backend's step."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

from remat._torch import autograd, fallbacks, tree_leaves
from remat.auto.kernels import Costs
from remat.auto.parts import has_children, is_called, replaced_forwards
from remat.auto.run import Call
from remat.auto.step_plan import Inputs
from remat.auto.units import EagerBlock
from remat.capture.remap import FqnRemap
from remat.device.memory import main_device
from remat.device.model import model_of
from remat.policy.answers import Policy
from remat.policy.fqn import calling_modules, paths_by_identity
from remat.policy.source import LIBRARIES
from remat.runtime.controller import StepController
from remat.runtime.coverage import Coverage
from remat.runtime.layouts import Layouts
from remat.strategies.blocks import find_blocks

ControllerFor = Callable[[torch.device, list[Any]], StepController]


class GivenUp:
    """The eager blocks of one model. Their `forward` is replaced only while a compiled call runs."""

    def __init__(
        self,
        model: nn.Module,
        policy: Policy | None,
        folder: str | None,
        coverage: Coverage,
        controller_for: ControllerFor,
    ) -> None:
        self._model, self._policy, self._folder = model, policy, folder
        self._coverage, self._controller_for = coverage, controller_for
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._units: dict[tuple[nn.Module, Any], Layouts] = {}  # by the kind of their inputs
        self._costs = functools.cache(lambda device: Costs(model_of(device)))
        self._frames_seen, self._is_in_call = -1, False

    def covers(self, source: str) -> bool:
        """Returns whether a "file:line" is in the `forward` of one of these blocks."""
        codes = set(filter(None, map(_code_of, self._forwards)))
        return any(source == f"{c.co_filename}:{line}" for c in codes for *_, line in c.co_lines())

    @contextlib.contextmanager
    def planned(self) -> Iterator[None]:
        """Runs around a call of a compiled function."""
        if self._is_in_call:
            yield
            return
        if self._frames_seen != (frames := fallbacks.frames_seen()):
            self._frames_seen = frames
            self._find_more()
        with contextlib.ExitStack() as stack:

            def on_giving_up() -> None:
                if found := self._find_more():
                    self._coverage.has_missed_a_block |= any(m in found for m in calling_modules())
                    stack.enter_context(replaced_forwards(found))

            stack.enter_context(replaced_forwards(dict(self._forwards)))
            stack.enter_context(fallbacks.telling_of_failures(on_giving_up))
            self._is_in_call = True
            stack.callback(setattr, self, "_is_in_call", False)
            yield

    def _find_more(self) -> dict[nn.Module, Callable[..., Any]]:
        """Returns what is to replace the `forward` of each block that has not been found before."""
        failed = fallbacks.left_eager(
            {source for _, source, _ in self._coverage.fallbacks.collect()}
        )
        if not (eager := set(_eager_modules(self._model, failed)) - {self._model, *self._forwards}):
            return {}
        try:
            repeated = set(find_blocks(self._model))
        except ValueError:
            repeated = set()
        paths, found = paths_by_identity(self._model), {}
        for module in _outermost(self._model, eager, repeated, self._forwards):
            found[module] = self._planned_forward(module, paths[id(module)])
        self._forwards |= found
        return found

    def _planned_forward(self, module: nn.Module, path: str) -> Callable[..., Any]:
        own = module.forward

        @functools.wraps(own, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._run(Call(module, path, own, args, kwargs))

        return torch.compiler.disable(forward)

    def _run(self, call: Call) -> Any:
        module, _, forward, args, kwargs = call
        # Under saved-tensor hooks, a checkpoint may replay the block with its own `forward`.
        is_ours = autograd.can_hook_saved_tensors() and autograd.active_hooks() is None
        if not (is_ours and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        weights = list(module.parameters())
        device, leaves = main_device(weights[:1]), tree_leaves((args, kwargs))
        if (key := (module, Inputs.of(module, args, kwargs, device).kind)) not in self._units:
            block = EagerBlock(module, self._costs(device), self._policy, self._folder)
            self._units[key], self._coverage.has_a_graph = Layouts(block, None), True
        tensors = (each for each in leaves if isinstance(each, torch.Tensor) and not each.is_nested)
        inputs = [call, *tensors, *weights]
        return self._controller_for(device, weights).call(self._units[key], FqnRemap(), inputs)


def _code_of(module: nn.Module) -> Any:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


def _eager_modules(
    module: nn.Module, failed: set[CodeType], *, is_called_eagerly: bool = False
) -> Iterator[nn.Module]:
    """Yields the modules that Dynamo leaves alone. Of PyTorch's own it compiles none by itself."""
    if fallbacks.is_disabled(module):
        yield module
        yield from (each for each in module.modules() if has_children(each))
        return
    if not _is_pytorchs(module):
        is_called_eagerly = _code_of(module) in failed
        yield from [module] * is_called_eagerly
    elif is_called_eagerly and has_children(module) and all(map(_is_pytorchs, module.modules())):
        yield module
    for child in module.children():
        yield from _eager_modules(child, failed, is_called_eagerly=is_called_eagerly)


def _is_pytorchs(module: nn.Module) -> bool:
    code = _code_of(module)
    return code is None or code.co_filename.startswith(LIBRARIES)


def _outermost(
    module: nn.Module, eager: set[nn.Module], repeated: set[nn.Module], known: Any
) -> Iterator[nn.Module]:
    """Yields the eager modules with weights, but for those that hold blocks or compiled modules."""
    for child in (child for child in module.children() if child not in known):
        inner = list(child.modules())[1:]
        holds_units = any(m in repeated or m in known or fallbacks.is_compiled(m) for m in inner)
        weights = list(child.parameters())
        if child in eager and is_called(child) and weights and not holds_units:
            yield from () if any(map(nn.parameter.is_lazy, weights)) else [child]
        else:
            yield from _outermost(child, eager, repeated, known)
