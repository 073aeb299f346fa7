"""Reads Dynamo's graphs, and the state of the compile that it is in."""

import contextlib
import gc
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch
from torch import fx
from torch._dynamo import register_backend
from torch._dynamo.eval_frame import OptimizedModule, reset_code
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.source import RandomValueSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext, tracing
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from remat._torch import ambient, is_traceable_wrapper_subclass, tree_leaves
from remat._torch.aot import SYMBOLIC, size_hint


def cache_folder() -> Path:
    """Returns remat's folder in Inductor's cache."""
    return Path(cache_dir()) / "remat"


def raising(error: Exception) -> Callable[..., NoReturn]:
    """Returns a stand-in for a graph that raises, since Dynamo wraps or swallows a backend's error."""

    def fail(*args: Any) -> NoReturn:
        raise error

    return torch.compiler.disable(fail)


@contextlib.contextmanager
def once(function: Callable[..., Any]) -> Iterator[None]:
    """Keeps a compile that is never run again from counting towards the limit on recompiles."""
    try:
        with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
            yield
    finally:
        reset_code(function.__code__)


def export_quietly(model: torch.nn.Module, args: Any, kwargs: Any) -> torch.nn.Module:
    """Exports a model. If that fails it would print its graph, and before 2.13 leave a global hook.

    https://github.com/pytorch/pytorch/pull/184956
    """
    level = logging.root.manager.disable
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()), mock.patch.dict(hooks):
            return torch.export.export(model, args, kwargs, strict=False).module()
    finally:
        logging.disable(level)


def with_random_inputs_as_traced(gm: fx.GraphModule, compiled: Callable[..., Any]) -> Any:
    """Casts each draw from Python's `random`, which Dynamo traces as float32 and passes as float64.

    Generated kernels would read the wrong bytes: https://github.com/pytorch/pytorch/issues/198187
    """
    dtypes = {
        position: node.meta["example_value"].dtype
        for position, node in enumerate(gm.graph.find_nodes(op="placeholder"))
        if isinstance(getattr(node, "_dynamo_source", None), RandomValueSource)
        and isinstance(node.meta.get("example_value"), torch.Tensor)
    }

    def run(*args: Any) -> Any:
        return compiled(*(arg.to(dtypes[i]) if i in dtypes else arg for i, arg in enumerate(args)))

    return torch.compiler.disable(run) if dtypes else compiled


def example_tensors(gm: fx.GraphModule) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("example_value") for node in gm.graph.nodes])
    return [value for value in values if isinstance(value, torch.Tensor)]


def example_of(node: fx.Node) -> Any:
    """Returns the fake value that Dynamo traced a node with, if it has one."""
    return node.meta.get("example_value")


def set_example(node: fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    """Returns the fake tensors among a node's results."""
    if isinstance(value := example_of(node), torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def plain_parts(tensors: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yields these fake tensors, with the parts of each wrapper, such as a DTensor, in its place."""
    for tensor in tensors:
        if is_traceable_wrapper_subclass(tensor):
            parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            yield from plain_parts(filter(torch.is_tensor, parts))
        else:
            yield tensor


def run_on_fakes(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    """Runs a call again under the present fake mode, on these values and otherwise on its examples."""
    if isinstance(example_of(node), SYMBOLIC):
        return example_of(node)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: values.get(n, example_of(n)))
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def has_another_version(node: fx.Node, value: Any) -> bool:
    """Returns whether a node's example has been written to more or less often than `value`."""
    pairs = zip(tree_leaves(example_of(node)), tree_leaves(value), strict=True)
    return any(a._version != b._version for a, b in pairs if isinstance(a, torch.Tensor))


def context_fn_of(body: fx.GraphModule) -> Callable[[], tuple[Any, Any]] | None:
    return body.meta.get("_checkpoint_context_fn")


def ends_in_graph_break(gm: fx.GraphModule) -> bool:
    return bool(getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", False))


def is_cut_by_graph_break(gm: fx.GraphModule) -> bool:
    """Returns whether a graph break comes just before or just after this graph."""
    name = ""
    with contextlib.suppress(AttributeError):
        name = InstructionTranslator.current_tx().f_code.co_name
    return ends_in_graph_break(gm) or name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)


def is_compiling() -> bool:
    """Returns whether a compile is under way, as when DDP runs each part on fake tensors."""
    return TracingContext.try_get() is not None


def encloses_compiled_code(callers: Sequence[torch.nn.Module]) -> bool:
    """Returns whether any of these modules, which are being called, is not itself the compiled one."""
    wrappers = [module for module in callers if isinstance(module, OptimizedModule)]
    compiled = {*wrappers, *(wrapper._orig_mod for wrapper in wrappers)}
    compiled.update(module for module in callers if getattr(module.forward, "is_compiled", False))
    return any(module not in compiled and not module._compiled_call_impl for module in callers)


def times_attached(backend: object) -> int:
    """Returns how many modules and functions torch.compile has wrapped with this backend."""
    wrappers = gc.get_referrers(torch._TorchCompileWrapper)
    return sum(getattr(wrapper, "compiler_fn", None) is backend for wrapper in wrappers)


class InputSymbol(NamedTuple):
    name: str
    label: str  # where it comes from, in the user's terms
    hint: int  # its value when traced
    least: int
    limit: int


def input_symbol(size: object) -> InputSymbol | None:
    if not isinstance(size, torch.SymInt) or not size.node.expr.is_Symbol or size.node.hint is None:
        return None
    symbol, env = size.node.expr, size.node.shape_env
    source = next(iter(env.var_to_sources.get(symbol, ())), None)
    label = re.sub(r"L\['(\w+)'\]", r"\1", source.name) if source else symbol.name
    limit = int(min(env.var_to_range[symbol].upper, 2**62))
    least = int(max(env.var_to_range[symbol].lower, -(2**62)))
    return InputSymbol(symbol.name, label, int(size.node.hint), least, limit)


def has_declared_limit(tensor: object, dim: int) -> bool:
    ranges = getattr(tensor, "_dynamo_dynamic_range", ())
    return any(each.dim == dim and each.max is not None for each in ranges)


def marked_dims(tensor: torch.Tensor) -> dict[int, int | None]:
    """Returns the dimensions that `mark_dynamic` has been given, each with its limit if it has one."""
    return {each.dim: each.max for each in getattr(tensor, "_dynamo_dynamic_range", ())}


def maybe_mark_dynamic(tensor: torch.Tensor, dims: list[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dims)


def mark_dynamic(tensor: torch.Tensor, dim: int, most: int | None) -> None:
    torch._dynamo.mark_dynamic(tensor, dim, min=most and 1, max=most)


def needs_data(error: Exception) -> bool:
    """Returns whether tracing has failed for want of a tensor's values."""
    name = type(error).__name__
    is_read = "DataDependent" in name or "DynamicOutputShape" in name
    return is_read or "data-dependent" in str(error) or ".numpy()" in str(error)


def traced_number(node: fx.Node) -> int | float | None:
    """Returns what a symbolic number was when Dynamo traced it, unless that depends on data."""
    value = node.meta.get("example_value")
    return value.node.hint if node.op != "placeholder" and isinstance(value, SYMBOLIC) else None


def concrete_inputs(gm: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Returns the inputs with each symbolic size read off the tensor that has it."""
    sizes: dict[str, int] = {}
    for node, real in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=False):
        traced = node.meta.get("example_value")
        if (
            isinstance(real, torch.Tensor)
            and isinstance(traced, torch.Tensor)
            and not real.is_nested
        ):
            sizes.update(zip(map(str, traced.shape), real.shape, strict=True))
    return [size_hint(sizes.get(str(v), v)) if isinstance(v, SYMBOLIC) else v for v in inputs]


def frame_variable(scope: str, name: str) -> Any:
    """Returns a local ("L") or global ("G") of the frame that Dynamo is compiling, or None."""
    try:
        output = InstructionTranslator.current_tx().output
    except AttributeError:
        return None
    return (output.local_scope if scope == "L" else output.global_scope).get(name)


@contextlib.contextmanager
def scratch_fake_mode() -> Iterator[Callable[[Any], Any]]:
    """Runs code on fake tensors, leaving no guard, symbol or grad or autocast state behind.

    Yields the function that makes an input fake.
    """
    with tracing(None):
        mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())

        def fake(value: Any) -> Any:
            if isinstance(value, torch.ScriptObject):
                return torch._library.fake_class_registry.maybe_to_fake_obj(mode, value)
            if isinstance(value, torch.Tensor):
                return mode.from_tensor(value, static_shapes=True)
            return value

        with contextlib.ExitStack() as stack:
            stack.callback(torch._C._set_grad_enabled, torch.is_grad_enabled())
            stack.callback(ambient.StateSnapshot(ambient.settings(())).restore)
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            stack.callback(_restore_autocast_nesting, torch.autocast_increment_nesting() - 1)
            stack.callback(torch.clear_autocast_cache)
            with mode:
                yield fake


def _restore_autocast_nesting(depth: int) -> None:
    while torch.autocast_decrement_nesting() > depth:
        pass
