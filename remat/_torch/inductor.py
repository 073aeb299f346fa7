"""Inductor's entry points, hooks and intermediate forms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import config, inductor_prims, ir, lowering, virtualized
from torch._inductor.codegen import wrapper
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import (
    CustomGraphPass,
    CustomPartitionerFn,
    CustomSchedulerPass,
    get_custom_graph_passes,
)
from torch._inductor.exc import InvalidCxxCompiler

from remat._torch.aot import concrete_expression

__all__ = [
    "CustomGraphPass",
    "CustomPartitionerFn",
    "CustomSchedulerPass",
    "InvalidCxxCompiler",
    "V",
    "compile_fx",
    "compile_fx_inner",
    "config",
    "get_cpp_compiler",
    "get_custom_graph_passes",
    "inductor_prims",
    "ir",
    "lowering",
    "wrapper",
]

V: Any = virtualized.V  # the graph being compiled, whose scheduler remat adjusts


def as_lowering(function: Any) -> Any:
    """Make Inductor call `function` on its own IR when it meets it in a graph."""
    function._inductor_lowering_function = True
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
