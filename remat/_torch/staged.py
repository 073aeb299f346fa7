"""AOTAutograd in two separate stages: trace a joint graph once, and compile any number of its splits.

PyTorch offers the joint graph only to a callback in the middle of a compile. So the first stage is a
compile that is cancelled there. The second is another compile, whose tracing is replaced by a copy of
what the first one left. All the rest, such as its wrappers and its cache, is PyTorch's own.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch import aot_autograd as stages
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache, graph_compile
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext

from remat._torch import aot, backward, clones

FrontEnd: TypeAlias = Callable[..., Callable[..., Any]]
"""Runs AOTAutograd for one compiler, as `front_end(gm, inputs, partition_fn=None)`."""

_TRACED_FIELDS = "needs_autograd", "flat_args", "flat_args_descs", "fw_metadata"


class JointTrace(NamedTuple):
    """A joint graph as a partitioner would get it, and what AOTAutograd needs to go on from there."""

    module: fx.GraphModule
    num_fwd_outputs: int
    static_inputs: list[int]
    state: dict[str, Any]
    captured: Any


class _CancelledError(Exception):
    """Ends a compile that has gone as far as it is wanted to."""


def aten_front_end(gm: fx.GraphModule, inputs: Any, partition_fn: Any = None) -> Callable[..., Any]:
    """Compiles to boxed graphs, which own their inputs and so free each after its last use."""

    def forward(graph: fx.GraphModule, example_inputs: Any) -> Any:
        # These kernels never overwrite a saved tensor, so there is no need to refuse `retain_graph`,
        # as donated buffers do: https://github.com/pytorch/pytorch/pull/130580
        if (metadata := TracingContext.get().fw_metadata) is not None:
            metadata.bw_donated_idxs = []
        return boxed_nop(graph, example_inputs)

    compiler = aot_autograd(
        fw_compiler=forward,
        bw_compiler=lambda graph, inputs: boxed_nop(backward.batchable(graph), inputs),
        partition_fn=partition_fn or default_partition,
        keep_inference_input_mutations=True,
    )
    # FX reads Inductor's flag to decide whether a random op whose result is unused may be dropped.
    with torch._inductor.config.patch(fallback_random=True):
        return compiler(gm, inputs)


def trace(front_end: FrontEnd, gm: fx.GraphModule, inputs: Any) -> JointTrace | None:
    """Returns the joint graph after the compiler's own passes, or None if there is no backward."""
    traces: list[JointTrace] = []
    left: list[Any] = []

    def record(module: fx.GraphModule, joint_inputs: Any, **options: Any) -> Any:
        count = options["num_fwd_outputs"]
        if not joint_inputs:  # the body of a nested compile region, which stays one op
            return default_partition(module, joint_inputs, num_fwd_outputs=count)
        clones.reveal(module.graph)
        static_inputs = options.get("static_lifetime_input_indices") or []
        traces.append(JointTrace(module, count, static_inputs, *left))
        raise _CancelledError

    def compile_(stock: Any, state: Any, captured: Any, *compilers: Any) -> Any:
        left.extend(_copied([{name: getattr(state, name) for name in _TRACED_FIELDS}, captured]))
        if state.needs_autograd:
            clones.disguise(captured.graph_module.graph)
            with contextlib.suppress(_CancelledError):
                stock(state, captured, *compilers)
        return lambda args: None, None

    with config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):  # noqa: SIM117
        with _intercepted(contextlib.nullcontext(), aot_stage2_compile=compile_):
            front_end(gm, inputs, record)
    return traces[0] if traces else None


def finish(
    front_end: FrontEnd,
    gm: fx.GraphModule,
    traced: JointTrace,
    graphs: tuple[fx.GraphModule, fx.GraphModule],
    awaited: Any,
    inputs: Any,
) -> Callable[..., Any]:
    """Compiles a forward and a backward graph that were made from a trace, without tracing again."""
    fields, captured = _copied([traced.state, traced.captured])
    # Fake inputs do not show which real ones are results of collectives, and have to be waited for.
    for name in vars(fields["fw_metadata"]).keys() & {"act_input_indices", "act_input_paths"}:
        setattr(fields["fw_metadata"], name, list(awaited))

    def capture(stock: Any, state: Any, function: Any) -> Any:
        vars(state).update(fields)
        empty = fx.Graph()  # stands in for the joint graph, of which only the inputs are still read
        inputs = traced.module.graph.find_nodes(op="placeholder", sort=True)
        empty.output([empty.node_copy(node) for node in inputs])
        return dataclasses.replace(captured, graph_module=aot.module_for(empty, {}))

    def compile_(stock: Any, state: Any, captured: Any, partition_fn: Any, *compilers: Any) -> Any:
        # The passes over the joint graph have run, and this one would ask Dynamo to start again.
        done = mock.patch.object(graph_compile, "tensorify_python_scalars", lambda *args: None)
        with done, config.patch(joint_custom_pass=None):
            return stock(state, captured, lambda *args, **kwargs: graphs, *compilers)

    known = mock.Mock(return_value=lambda *args: _copied(fields["fw_metadata"]))
    analysis = mock.patch.object(stages, "run_functionalized_fw_and_collect_metadata", known)
    with _intercepted(analysis, aot_stage1_graph_capture=capture, aot_stage2_compile=compile_):
        return front_end(gm, inputs)


def compile_rewritten(
    front_end: FrontEnd, gm: fx.GraphModule, inputs: Any, rewrite: Callable[[fx.Graph], None]
) -> Callable[..., Any]:
    """Compiles a graph that needs no gradient, with a pass of the caller's before the compiler's."""

    def compile_(stock: Any, state: Any, captured: Any, *compilers: Any) -> Any:
        rewrite(captured.graph_module.graph)
        captured.graph_module.recompile()
        return stock(state, captured, *compilers)

    # AOTAutograd's key knows nothing of the pass. Inductor's is of the graph that comes of it.
    with config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):  # noqa: SIM117
        with _intercepted(contextlib.nullcontext(), aot_stage2_compile=compile_):
            return front_end(gm, inputs)


def is_cacheable(gm: fx.GraphModule) -> bool:
    """Returns whether caches are on, and the graph calls no function that its code does not pin down."""
    with contextlib.suppress(autograd_cache.BypassAOTAutogradCache):
        for module in (each for each in gm.modules() if isinstance(each, fx.GraphModule)):
            autograd_cache.check_cacheable(module)
        return autograd_cache.should_use_local_autograd_cache()
    return False


def load(front_end: FrontEnd, gm: fx.GraphModule, inputs: Any) -> Callable[..., Any] | None:
    """Returns the compiled graph if AOTAutograd's cache has it, and otherwise None."""
    tracing = mock.patch.object(stages, "create_aot_state", side_effect=_CancelledError)
    with contextlib.suppress(_CancelledError), tracing:
        return front_end(gm, inputs)
    return None


@contextlib.contextmanager
def _intercepted(while_starting: Any, **replacements: Callable[..., Any]) -> Iterator[None]:
    """Replaces stages of the next compile, and not of those that Inductor's passes nest inside it."""
    states: list[Any] = []

    def start(stock: Any, *args: Any) -> Any:
        if states:
            return stock(*args)
        states.append(None)
        with while_starting:
            states[0] = stock(*args)
        return states[0]

    def stage(ours: Any, stock: Any, state: Any, *args: Any) -> Any:
        return ours(stock, state, *args) if state is states[0] else stock(state, *args)

    wrappers: dict[str, Any] = {
        name: functools.partial(stage, f) for name, f in replacements.items()
    }
    wrappers["create_aot_state"] = start
    bound = {name: functools.partial(f, getattr(stages, name)) for name, f in wrappers.items()}
    with mock.patch.multiple(stages, **bound):  # type: ignore[call-overload]
        yield


def _copied(value: Any) -> Any:
    """Copies the records and containers that a compile changes, but no tensor, symbol or graph."""
    if hasattr(type(value), "__dataclass_fields__") and hasattr(value, "__dict__"):
        vars(value := copy.copy(value)).update(_copied(vars(value)))
    elif type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
