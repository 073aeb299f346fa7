"""Compiling one of Dynamo's graphs again, after Dynamo has finished with it."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import sympy
import torch
import torch._inductor.config
from torch import _guards
from torch._dynamo import convert_frame, utils
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.frontend_utils import process_inputs
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from remat._torch import autograd

T = TypeVar("T")

_CONFIGS: tuple[Any, ...] = (torch._inductor.config, functorch_config)


class UnmetAssumptionError(Exception):
    """Raised before a graph runs on sizes that its compiler took to be impossible."""


class CompileSnapshot:
    """The inputs and settings that a backend was called with. It holds no real tensor."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        context = _guards.TracingContext.try_get()
        traced = context and context.fake_mode and context.fake_mode.shape_env
        self._env: Any = traced or None
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        options: Any = types.SimpleNamespace(is_export=False, num_params_buffers=0)
        faked: Any = process_inputs(list(inputs), options, self._mode, self._env)
        self._inputs, self._awaited = faked if type(faked) is tuple else (faked, ())  # as in 2.11
        self._compile_id = _guards.CompileContext.current_compile_id()
        self._settings = list(map(_settings_of, _CONFIGS))
        self._autocast = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in ("cpu", *(v.device.type for v in inputs if isinstance(v, torch.Tensor)))
            if torch.amp.is_autocast_available(kind)
        }
        self._guards_known: int | None = None  # how many Dynamo checks

    def replay(
        self, compile_graph: Callable[[list[Any]], tuple[Callable[..., Any], T]]
    ) -> tuple[Callable[..., Any], T]:
        """Call `compile_graph(inputs)` as Dynamo would have."""
        if self._guards_known is None:
            self._guards_known = len(self._env.guards) if self._env else 0
        with convert_frame.compile_lock, self._surroundings():
            compiled, result = convert_frame.preserve_global_state(compile_graph)(
                list(self._inputs)
            )
        assumed = (
            [guard.expr for guard in self._env.guards[self._guards_known :]] if self._env else []
        )

        def run(*args: Any) -> Any:
            self._check(assumed, args)
            # It was compiled for results of collectives that have arrived.
            return compiled(*(_arrived(a) if i in self._awaited else a for i, a in enumerate(args)))

        return run if assumed or self._awaited else compiled, result

    def _check(self, assumed: list[sympy.Basic], args: Sequence[Any]) -> None:
        """Dynamo checks only what its own compile assumed of the sizes."""
        sizes = {}
        for fake, real in zip(self._inputs, args, strict=True) if assumed else ():
            pairs = (
                zip(fake.shape, real.shape, strict=True)
                if torch.is_tensor(fake)
                else [(fake, real)]
            )
            sizes.update(
                {s.node.expr: sympy.Integer(n) for s, n in pairs if isinstance(s, torch.SymInt)}
            )
        for condition in assumed:
            if condition.xreplace(sizes) is sympy.false:
                raise UnmetAssumptionError(f"{condition} with {sizes}")

    @contextlib.contextmanager
    def _surroundings(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            enter = stack.enter_context
            for config, settings in zip(_CONFIGS, self._settings, strict=True):
                enter(
                    config.patch({k: v for k, v in settings.items() if getattr(config, k) is not v})
                )
            enter(torch.enable_grad())
            for kind, (enabled, dtype) in self._autocast.items():
                enter(torch.autocast(kind, dtype, enabled))
            stack.callback(autograd.set_function_modes, autograd.function_modes())
            autograd.set_function_modes([])
            enter(_disable_current_modes())
            enter(utils._disable_saved_tensors_hooks_during_tracing())
            enter(getattr(torch.compiler, "_compile_session_context", contextlib.nullcontext)())
            enter(_guards.compile_context(_guards.CompileContext(self._compile_id)))
            enter(_guards.tracing(_guards.TracingContext(self._mode)))
            enter(utils.get_metrics_context())
            enter(utils.dynamo_timed("remat", log_pt2_compile_event=True))
            yield


def _settings_of(config: Any) -> dict[str, Any]:
    """A deprecated setting warns when read, and is either unused or an alias of another."""
    current = (k for k, entry in config._config.items() if not getattr(entry, "deprecated", False))
    return {key: getattr(config, key) for key in current}


def _arrived(value: Any) -> Any:
    return value.trigger_wait() if hasattr(value, "trigger_wait") else value
