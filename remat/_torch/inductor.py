"""Inductor's entry points, hooks and intermediate forms."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._dynamo.utils import get_metrics_context
from torch._inductor import config, custom_graph_pass, inductor_prims, ir, lowering, virtualized
from torch._inductor.codegen import wrapper
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch._inductor.exc import InvalidCxxCompiler
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from remat._torch.aot import FakeTensorMode, concrete_expression, planning_for

__all__ = [
    "CustomPartitionerFn",
    "InvalidCxxCompiler",
    "V",
    "compile_fx",
    "compile_fx_inner",
    "config",
    "get_cpp_compiler",
    "inductor_prims",
    "ir",
    "lowering",
    "wrapper",
]

T = TypeVar("T")

V: Any = virtualized.V  # the graph being compiled, whose scheduler remat adjusts


# Before 2.13, a scheduler's passes have no class of their own.
_SchedulerPass: Any = getattr(custom_graph_pass, "CustomSchedulerPass", object)


class CustomPass(CustomGraphPass, _SchedulerPass):
    """Inductor caches a compile only if its passes are of its own classes."""


def after_users_passes(ours: CustomPass) -> Any:
    """A value for `post_grad_custom_pre_pass` that keeps what the user has set."""
    theirs = config.post_grad_custom_pre_pass
    if hasattr(custom_graph_pass, "get_custom_graph_passes"):
        return [*custom_graph_pass.get_custom_graph_passes(theirs), ours]
    if theirs is None:
        return ours
    return lambda graph: (theirs(graph), ours(graph))  # type: ignore[operator]


def as_lowering(function: Any) -> Any:
    """Make Inductor call `function` on its own IR when it meets it in a graph. It has no result."""
    function._inductor_lowering_function = True
    function._inductor_lowering_output_metadata_fn = lambda *args: None  # needed from 2.14
    return function


@contextlib.contextmanager
def donating(positions: list[int]) -> Iterator[None]:
    """Let a backward compiled here overwrite these inputs, without AOTAutograd's runtime knowing.

    If it knew, it would refuse `retain_graph=True`.
    """
    metadata = torch._guards.TracingContext.get().fw_metadata
    assert metadata is not None
    metadata.bw_donated_idxs = positions
    try:
        yield
    finally:
        metadata.bw_donated_idxs = []


def copy_if_retained(name: str) -> str:
    """A line of generated code."""
    retained = "torch._C._autograd._get_current_graph_task_keep_graph()"
    return f"if {retained}: {name} = torch._inductor.utils.clone_preserve_strides({name})"


def concrete(expr: Any) -> int:
    """A size in the graph being compiled, at the bounds that it was planned for."""
    return concrete_expression(expr, V.graph.sizevars.shape_env)


def buffer_bytes(buffer: Any) -> int:
    return concrete(V.graph.get_allocation_storage_size(buffer)) * buffer.get_dtype().itemsize


def apart(action: Callable[[], T]) -> T:
    """Compile with the caller's settings, in a thread free of its compile, modes and profiler."""

    def work() -> T:
        torch.get_num_threads()  # makes this thread adopt the process's setting
        with planning_for({}), torch.no_grad(), get_metrics_context():
            return action()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, work).result()


class Sizes:
    """Symbols for a compile that Dynamo has no part in, and what that compile assumes of them."""

    def __init__(self, given: Mapping[sympy.Symbol, int], fixed: Collection[sympy.Symbol]) -> None:
        self._env = env = ShapeEnv()
        self.fake_mode = FakeTensorMode(shape_env=env)
        self.values: dict[sympy.Symbol, Any] = dict(given)
        self.free: dict[sympy.Symbol, Any] = {}
        for symbol, value in given.items():
            if symbol not in fixed and value > 1:
                own = env.create_symbol(value, ConstantSource(symbol.name), DimDynamic.DYNAMIC)
                self.free[symbol] = own
                self.values[symbol] = env.create_symintnode(own, hint=value)

    def admit(self, given: Mapping[sympy.Symbol, int]) -> bool:
        if any(n < 2 if s in self.free else n != self.values[s] for s, n in given.items()):
            return False
        own = {self.free[symbol]: sympy.Integer(given[symbol]) for symbol in self.free}
        return all(guard.expr.xreplace(own) is sympy.true for guard in self._env.guards)


def global_state() -> tuple[Any, ...]:
    """The settings outside a graph that change what Inductor makes of it."""
    devices = torch._C._autocast_supported_devices()
    return (
        torch.__version__,
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        [torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)],
        sorted(
            (key, value)
            for key, value in config.save_config_portable().items()
            if isinstance(value, (bool, int, float, str))
        ),
    )
