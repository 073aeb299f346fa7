"""AOTAutograd's joint graph: its tags, its symbols, and splitting it in two."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import sympy
import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import partitioners
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.compile_utils import raise_getitems
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx._lazy_graph_module import _LazyGraphModule, _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.utils._ordered_set import OrderedSet
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy import functions
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from remat._torch import OpOverload, tree_leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
ASSUMED_DATA_DEPENDENT_SIZE = 1024
# Before 2.13, autograd holds a graph's tangents until its backward returns.
# https://github.com/pytorch/pytorch/pull/177837
HOLDS_TANGENTS = not hasattr(torch.autograd.Function, "boxed_grads_call")

_planned: ContextVar[Mapping[str, int] | None] = ContextVar("planned", default=None)

must_be_in_backward = partitioners._must_be_in_backward
must_be_in_forward = partitioners._must_be_in_forward
traced_in_forward = partitioners._has_tag_is_forward


def is_tangent(node: fx.Node) -> bool:
    return partitioners._is_tangent(node)


def is_backward_input(node: fx.Node) -> bool:
    others = partitioners._is_bwd_seed_offset(node) or partitioners._is_backward_state(node)
    return is_tangent(node) or others


def is_mutable(op: object) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def argument(node: fx.Node, name: str) -> Any:
    """Returns the value of an op's argument by its name in the schema, or None if there is none."""
    assert isinstance(node.target, OpOverload)
    for position, declared in enumerate(node.target._schema.arguments):
        if declared.name == name:
            given = position < len(node.args)
            return node.args[position] if given else node.kwargs.get(name, declared.default_value)
    return None


def with_arguments(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], changed: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Returns the arguments of a call, with some replaced by their names in the schema."""
    declared = [each for each in op._schema.arguments if not each.kwarg_only]
    names = [each.name for each in declared]
    needed = max((names.index(name) + 1 for name in changed if name in names), default=0)
    given = {**dict(zip(names, args, strict=False)), **kwargs, **changed}
    positional = [given.pop(d.name, d.default_value) for d in declared[: max(len(args), needed)]]
    return positional, given


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all arguments of a call by their names in the schema, with defaults filled in."""
    declared = op._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def written_arguments(op: OpOverload, named: Mapping[str, Any]) -> list[torch.Tensor]:
    written = (
        each for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
    )
    values = tree_leaves([named[each.name] for each in written])
    return [value for value in values if isinstance(value, torch.Tensor)]


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Lets ops make real tensors, unseen by any mode."""
    with _disable_current_modes(), unset_fake_temporarily():
        yield


def fix_operand_strides(node: fx.Node) -> None:
    """Makes Inductor hand the op its operands with the strides that they have now."""
    values = fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
    node.meta["eager_input_vals"] = values


@contextlib.contextmanager
def fake_mode_scope(mode: FakeTensorMode) -> Iterator[None]:
    """Runs ops on fake tensors, without the autocast or the gradients of the compile around them."""
    with (
        unset_fake_temporarily(),
        mode,
        enable_python_dispatcher(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield


def run_and_save_rng_state_on_device(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Saves the generator of the op's device, where PyTorch would save the current device's."""
    with _on_device_of(args, kwargs):
        return run_and_save_rng_state(op, *args, **kwargs)


def run_with_rng_state_on_device(
    state: torch.Tensor, op: OpOverload, *args: Any, **kwargs: Any
) -> Any:
    with _on_device_of(args, kwargs):
        return run_with_rng_state(state, op, *args, **kwargs)


def _on_device_of(args: Any, kwargs: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
    devices = (kwargs.get("device"), *(tensor.device for tensor in tensors))
    indices = (each.index for each in devices if each is not None and each.type != "cpu")
    return torch.accelerator.device_index(next(indices, None))


def evaluate(size: sympy.Expr, values: Mapping[sympy.Symbol, Any]) -> Any:
    """Computes a size with Python's operators, so the values may be ints, SymInts or proxies."""
    return sympy_interp(PythonReferenceAnalysis, values, size)  # type: ignore[arg-type]


def size_function(name: str) -> Any:
    """Returns the function of sizes that has this name, such as `FloorDiv`, if there is one."""
    return getattr(functions, name, None) or getattr(sympy, name, None)


def pin_to_pass(node: fx.Node, *, backward: bool) -> None:
    node.meta["partitioner_tag"] = "must_be_in_backward" if backward else "must_be_in_forward"


def inputs_mutated_afterwards(graph: fx.Graph) -> list[fx.Node]:
    """Returns the inputs whose new contents forward returns, for the runtime to write back."""
    mutated = [
        description.mutated_input
        for description in tree_leaves(graph.output_node().meta.get("desc", []))
        if isinstance(description, InputMutationAOTOutput)
    ]
    return [node for node in graph.find_nodes(op="placeholder") if node.meta.get("desc") in mutated]


def is_surely_contiguous(tensor: torch.Tensor) -> bool:
    """Returns whether a traced tensor is contiguous, with no guard added."""
    return is_contiguous_or_false(tensor)


def are_surely_equal(first: int | torch.SymInt, second: int | torch.SymInt) -> bool:
    """Returns whether the graph's guards make two sizes equal, with no guard added."""
    return statically_known_true(first == second)


def expression(size: int | torch.SymInt) -> int | sympy.Expr:
    expr = size.node.expr if isinstance(size, torch.SymInt) else size
    return expr if getattr(expr, "free_symbols", None) else int(expr)


@contextlib.contextmanager
def planning_for(sizes: Mapping[str, int]) -> Iterator[None]:
    """Takes these symbols to have other values than they were traced with.

    A symbol with a `negated` entry too ranges between the two, and each size is at its largest.
    """
    token = _planned.set(sizes)
    try:
        yield
    finally:
        _planned.reset(token)


def negated(name: str) -> str:
    """Returns the name under which a symbol's negative is bounded, and so the symbol from below."""
    return f"-{name}"


def is_ranged(size: int | torch.SymInt) -> bool:
    """Returns whether a size has a symbol that is bounded from below too."""
    return any(negated(symbol.name) in planned() for symbol in bounds(size))


def planned() -> Mapping[str, int]:
    return _planned.get() or {}


def depends_on_data(symbol: sympy.Symbol) -> bool:
    return symbol_is_type(symbol, SymT.UNBACKED_INT)


def bounds(size: Any) -> dict[sympy.Symbol, Any]:
    """Returns each symbol's value: the one planned for or traced with, or else its upper bound."""
    return _bounds(size.node.expr, size.node.shape_env) if isinstance(size, SYMBOLIC) else {}


def _bounds(expr: sympy.Expr, env: Any) -> dict[sympy.Symbol, Any]:
    found, sizes = {}, planned()
    for symbol in expr.free_symbols:
        if symbol in env.backed_var_to_val:
            found[symbol] = sympy.sympify(sizes.get(symbol.name, env.backed_var_to_val[symbol]))
        else:
            known = env.var_to_range[symbol]
            guess = max(known.lower, sympy.Integer(ASSUMED_DATA_DEPENDENT_SIZE))
            found[symbol] = known.upper if known.upper < 2**40 else guess
    return found


def size_hint(value: Any) -> Any:
    """Returns a symbolic number at its `bounds`, with no guard added. Anything else is unchanged."""
    if not isinstance(value, SYMBOLIC):
        return value
    return value.node.pytype(_largest(value.node.expr, value.node.shape_env))


def expression_hint(expr: int | sympy.Expr, env: Any) -> int:
    return expr if isinstance(expr, int) else int(_largest(expr, env))


def _largest(expr: sympy.Expr, env: Any) -> Any:
    values, sizes = _bounds(expr, env), planned()
    lowest = {s: -sizes[name] for s in values if (name := negated(s.name)) in sizes}
    if all(values[symbol] == low for symbol, low in lowest.items()) or not expr.is_integer:
        return expr.xreplace(values)
    ranges = {symbol: ValueRanges(low, values.pop(symbol)) for symbol, low in lowest.items()}
    return bound_sympy(_factored(expr.xreplace(values)), ranges).upper


# Interval arithmetic is exact for a product of lengths, and far too high once that is multiplied out.
_factored = functools.lru_cache(maxsize=4096)(sympy.factor)


def module_for(graph: fx.Graph, root: Any) -> fx.GraphModule:
    """Wraps a graph, with copies of the subgraphs that it takes from `root`, which compiles change."""
    module = _LazyGraphModule(root, graph)
    for name, child in list(module.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(module, name, copy_module(child))
    return module


def copy_module(gm: fx.GraphModule) -> fx.GraphModule:
    """Copies a graph and its subgraphs, and shares their tensors."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in gm.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    (module := module_for(graph, gm)).meta.update(gm.meta)
    return module


@_use_lazy_graph_module(True)
def split(
    joint: fx.GraphModule, saved: list[fx.Node], num_fwd_outputs: int, static_inputs: Sequence[int]
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Cuts a joint graph at `saved`, in the calling convention that AOTAutograd's runtime expects."""
    symbols = [node for node in saved if partitioners.is_sym_node(node)]
    is_opaque = getattr(partitioners, "is_opaque_node", lambda node: False)  # not in 2.11
    opaque = list(filter(is_opaque, saved))
    others = {*symbols, *opaque}
    primals = [node for node in joint.graph.nodes if partitioners._is_primal(node)]
    static = set(static_inputs)
    forward, backward = partitioners._extract_fwd_bwd_modules(
        joint,
        [node for node in saved if node not in others],
        saved_sym_nodes=symbols,
        num_fwd_outputs=num_fwd_outputs,
        static_lifetime_input_nodes=OrderedSet(p for i, p in enumerate(primals) if i in static),
        **({"saved_opaque_nodes": opaque} if opaque else {}),  # type: ignore[arg-type]
    )
    return (
        partitioners.thread_graphsafe_rng_from_hops(raise_getitems(forward), is_backward=False),
        partitioners.thread_graphsafe_rng_from_hops(raise_getitems(backward), is_backward=True),
    )
