"""Inductor's entry points, hooks and intermediate forms."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import config, inductor_prims, ir, list_mode_options, lowering
from torch._inductor.codegen import wrapper
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.cpp_builder import get_cpp_compiler
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch._inductor.exc import InvalidCxxCompiler
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._inductor.virtualized import V

__all__ = [
    "CustomGraphPass",
    "CustomPartitionerFn",
    "InvalidCxxCompiler",
    "V",
    "cache_dir",
    "compile_fx",
    "compile_fx_inner",
    "config",
    "get_cpp_compiler",
    "inductor_prims",
    "ir",
    "list_mode_options",
    "lowering",
    "wrapper",
]


def as_lowering(function: Any) -> Any:
    """Make Inductor call `function` on its own IR when it meets it in a graph."""
    function._inductor_lowering_function = True
    return function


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
