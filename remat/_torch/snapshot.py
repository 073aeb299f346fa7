"""Lets one of Dynamo's graphs be compiled again, after Dynamo has finished with it."""

import contextlib
import copy
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
import torch._inductor.config
from torch import _guards
from torch._dynamo import convert_frame, utils
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.frontend_utils import process_inputs
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from remat._torch import ambient
from remat.errors import BudgetWarning

_CONFIGS: tuple[Any, ...] = (torch._inductor.config, functorch_config)


class CompileSnapshot:
    """The inputs and settings that a backend was called with. It holds no real tensor."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        context = _guards.TracingContext.try_get()
        self._contexts = weakref.WeakSet([context] if context else [])  # in which all is in place
        self._dynamos = weakref.WeakSet(self._contexts)
        self._mode = _guards.detect_fake_mode(inputs) or FakeTensorMode(shape_env=ShapeEnv())
        self._env: Any = self._mode.shape_env
        options: Any = types.SimpleNamespace(is_export=False, num_params_buffers=0)
        faked: Any = process_inputs(list(inputs), options, self._mode, self._env)
        self.inputs, self.awaited = faked if type(faked) is tuple else (faked, ())  # as in 2.11
        self._compile_id = _guards.CompileContext.current_compile_id()
        self._settings = list(map(_settings_of, _CONFIGS))
        devices = (value.device for value in inputs if isinstance(value, torch.Tensor))
        self._ambient = ambient.StateSnapshot(ambient.settings(devices))
        self._has_grad = torch.is_grad_enabled()
        self._whole = self  # whose graph Dynamo compiled, if this is of a piece
        self._checked_by_dynamo: int | None = None  # how many of the guards on sizes
        self.first: Callable[..., Any] | None = None  # the code that Dynamo's own compile made

    def of_piece(self, inputs: Sequence[Any]) -> "CompileSnapshot":
        """Returns the same surroundings for a piece of the graph, which has these fake inputs."""
        piece = copy.copy(self)
        piece.inputs, piece.first = list(inputs), None
        return piece

    def fake_like(self, traced: torch.Tensor) -> torch.Tensor:
        """Returns a fake input with the layout of one of the graph's values."""
        with self._mode:
            like: dict[str, Any] = {"dtype": traced.dtype, "device": traced.device}
            fake = torch.empty_strided(traced.shape, traced.stride(), **like)
        return fake.requires_grad_(traced.requires_grad)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Puts back the surroundings of Dynamo's call, unless that call is still under way."""
        with contextlib.ExitStack() as stack:
            if _guards.TracingContext.try_get() not in self._contexts:
                self._restore(stack.enter_context)
            yield

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function(*args, inputs)`, and like Dynamo undoes what that does to global state."""
        with self.restored():
            if _guards.TracingContext.get() in self._dynamos:
                return function(*args, list(self.inputs))
            with utils.get_metrics_context(), utils.dynamo_timed("remat"):
                return convert_frame.preserve_global_state(function)(*args, list(self.inputs))

    def guarded(self, compiled: Callable[..., Any], gm: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps code made from `gm` to check what it assumes of sizes, where Dynamo cannot do that."""
        known = self._whole._checked_by_dynamo
        assumed = [] if known is None else [guard.expr for guard in self._env.guards[known:]]

        def run(*args: Any) -> Any:
            if unmet := self._unmet(assumed, args):
                warnings.warn(
                    f"remat: a plan was compiled assuming {unmet}. More general code runs in "
                    "its place, and may not fit. Call torch.compiler.reset() to start afresh.",
                    BudgetWarning,
                    stacklevel=2,
                )
                return (first or gm)(*args)
            return compiled(*args)

        first = self.first
        wrapped = torch.compiler.disable(run) if assumed else compiled
        self.first = first or wrapped
        return wrapped

    def _unmet(self, assumed: list[sympy.Basic], args: Sequence[Any]) -> str | None:
        sizes = {}
        for fake, real in zip(self.inputs, args, strict=True):
            traced, given = (fake.shape, real.shape) if torch.is_tensor(fake) else ([fake], [real])
            for size, value in zip(traced, given, strict=True):
                if isinstance(size, torch.SymInt):
                    sizes[size.node.expr] = sympy.Integer(value)
        unmet = (each for each in assumed if each.xreplace(sizes) is sympy.false)
        return next((f"{each} with {sizes}" for each in unmet), None)

    def _restore(self, enter: Callable[[Any], object]) -> None:
        if self._whole._checked_by_dynamo is None:
            self._whole._checked_by_dynamo = len(self._env.guards)
        enter(convert_frame.compile_lock)
        for config, settings in zip(_CONFIGS, self._settings, strict=True):
            enter(config.patch({k: v for k, v in settings.items() if getattr(config, k) is not v}))
        enter(torch.set_grad_enabled(self._has_grad))
        enter(self._ambient.revisited())
        enter(_disable_current_modes())
        enter(utils._disable_saved_tensors_hooks_during_tracing())
        enter(getattr(torch.compiler, "_compile_session_context", contextlib.nullcontext)())
        enter(_guards.compile_context(_guards.CompileContext(self._compile_id)))
        self._contexts.add(context := _guards.TracingContext(self._mode))
        enter(_guards.tracing(context))


def _settings_of(config: Any) -> dict[str, Any]:
    """Reads all of a config but its deprecated settings, which warn and are unused or aliases."""
    current = (k for k, entry in config._config.items() if not getattr(entry, "deprecated", False))
    return {key: getattr(config, key) for key in current}
