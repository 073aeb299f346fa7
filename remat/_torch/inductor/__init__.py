"""Inductor's entry points. The modules here hold every change that remat makes to its compiles."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import sympy
import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._dynamo.utils import get_metrics_context
from torch._inductor import inductor_prims, lowering, virtualized
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.exc import InvalidCxxCompiler
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from remat._torch.aot import FakeTensorMode, expression_hint, planning_for

__all__ = ["CustomPartitionerFn", "compile_fx", "compile_fx_inner"]

T = TypeVar("T")

V: Any = virtualized.V  # the graph being compiled, whose scheduler remat adjusts


def has_cpp_compiler() -> bool:
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        return False
    return True


def has_lowering(op: object) -> bool:
    return op in lowering.lowerings


def calls_a_library_for(op: object) -> bool:
    """Returns whether an op that has a lowering still needs its operands in memory."""
    return op in lowering.fallbacks or op in lowering.needs_realized_inputs


def with_stride_order(tensor: fx.Node, graph: fx.Graph, strides: tuple[int, ...]) -> fx.Node:
    """Adds a node that has the tensor in memory, with its dimensions in the order of these strides."""
    fixed = graph.call_function(inductor_prims.force_stride_order, (tensor, strides))
    fixed.meta["val"] = tensor.meta["val"]
    return fixed


def keep_output_strides(graph: fx.Graph, positions: list[int]) -> None:
    """Inductor keeps the traced strides only of the outputs that it takes the user to see."""
    meta = graph.output_node().meta
    meta["user_visible_output_idxs"] = sorted(
        {*meta.get("user_visible_output_idxs", ()), *positions}
    )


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


def size_hint(expr: Any) -> int:
    """A size in the graph being compiled, at the bounds that it was planned for."""
    return expression_hint(expr, V.graph.sizevars.shape_env)


def buffer_bytes(buffer: Any) -> int:
    return size_hint(V.graph.get_allocation_storage_size(buffer)) * buffer.get_dtype().itemsize


def run_in_clean_thread(action: Callable[[], T]) -> T:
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
