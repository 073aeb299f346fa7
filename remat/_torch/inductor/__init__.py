"""Inductor's entry points. The modules here hold every change that remat makes to its compiles."""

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
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import default_partition
from torch._inductor import inductor_prims, lowering, virtualized
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.exc import InvalidCxxCompiler
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from remat._torch import dynamo
from remat._torch.aot import FakeTensorMode, expression_hint, planning_for
from remat._torch.inductor.patches import Keyed
from remat.errors import RematError

T = TypeVar("T")

V: Any = virtualized.V  # the graph being compiled, whose scheduler remat adjusts


def front_end(
    gm: fx.GraphModule,
    inputs: Any,
    partition_fn: Any = None,
    compile_pass: Callable[..., Any] = compile_fx_inner,
    cache_key: str = "remat",
    compiles_backward: bool = True,
) -> Callable[..., Any]:
    """Runs AOTAutograd as Inductor does, with `compile_pass` for each graph that comes of it."""
    if all(value.device.type == "cpu" for value in inputs if isinstance(value, torch.Tensor)):
        _require_cpp_compiler()
    patches = {"custom_partitioner_fn": _Partitioner(partition_fn or default_partition, cache_key)}
    # Backward has to be audited before forward runs. What it may overwrite is set by `donating`.
    with functorch_config.patch(
        force_non_lazy_backward_lowering=compiles_backward, donated_buffer=False
    ):
        compiled: Any = compile_fx(gm, inputs, compile_pass, patches)
    return dynamo.with_random_inputs_as_traced(gm, compiled)


class _Partitioner(Keyed, CustomPartitionerFn):
    def __init__(self, function: Callable[..., Any], key: str) -> None:
        self._function, self.key = function, key

    def __call__(self, gm: fx.GraphModule, joint_inputs: Any, **options: Any) -> Any:
        options.pop("compiler", None)
        return self._function(gm, joint_inputs, **options)


def _require_cpp_compiler() -> None:
    try:
        get_cpp_compiler()
    except InvalidCxxCompiler:
        raise RematError(
            "Inductor needs a C++ compiler on the CPU, and none was found. Install g++ or "
            'clang++ (or set CXX), or pass compiler="aten" to remat_backend.'
        ) from None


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
    """Makes Inductor keep the traced strides of these outputs, as it does of those the user sees."""
    meta = graph.output_node().meta
    visible = {*meta.get("user_visible_output_idxs", ()), *positions}
    meta["user_visible_output_idxs"] = sorted(visible)


@contextlib.contextmanager
def donating(positions: list[int]) -> Iterator[None]:
    """Lets a backward compiled here overwrite these inputs, without AOTAutograd's runtime knowing.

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
    """Returns a size in the graph being compiled, at the bounds that it was planned for."""
    return expression_hint(expr, V.graph.sizevars.shape_env)


def buffer_bytes(buffer: Any) -> int:
    return size_hint(V.graph.get_allocation_storage_size(buffer)) * buffer.get_dtype().itemsize


def run_in_clean_thread(action: Callable[[], T]) -> T:
    """Runs a compile with the caller's settings, in a thread free of its compile, modes and profiler."""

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
