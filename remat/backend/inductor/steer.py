"""Keeps Inductor to the order and the buffers of a plan.

Left alone, it fuses a recomputed op with its distant twin, and inlines an op into a distant reader,
which keeps the op's inputs alive in place of its output. Both are ruled out across library kernels,
and everything between two of those fuses as usual.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from remat._torch import tree_leaves
from remat._torch.inductor import (
    CustomPass,
    V,
    as_lowering,
    buffer_bytes,
    copy_if_retained,
    wrapper,
)
from remat.backend.inductor.kernels import kind
from remat.graph import nodes, offload
from remat.graph.fusion import ends_a_run

_RESHAPES = {"aten::view", "aten::_unsafe_view", "aten::reshape"}


class Keyed:
    """An object in Inductor's config. That is copied and pickled for cache keys: here, as `key`."""

    key: str

    def uuid(self) -> str:
        return self.key

    def __deepcopy__(self, memo: Any) -> Keyed:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.key,)


class Hook(Keyed, CustomPass):
    def __init__(self, function: Callable[[Any], Any], key: str) -> None:
        self.function, self.key = function, key

    def __call__(self, graph: Any) -> Any:
        return self.function(graph)


def keep_saved_layouts(forward: fx.Graph) -> None:
    """In a graph with convolutions, Inductor would save each 4-D tensor with its second axis last.

    That makes a copy of an input, and turns each reshape of any other tensor into one.
    """
    output = forward.output_node()
    kept = [
        position
        for position, node in enumerate(tree_leaves(output.args))
        if isinstance(node, fx.Node) and (node.op == "placeholder" or _is_reshaped(node))
    ]
    visible = {*output.meta.get("user_visible_output_idxs", ()), *kept}
    output.meta["user_visible_output_idxs"] = sorted(visible)


def _is_reshaped(node: fx.Node) -> bool:
    value = node.meta.get("val")
    is_image = isinstance(value, torch.Tensor) and value.dim() == 4
    return is_image and any(nodes.op_name(user) in _RESHAPES for user in node.users)


def store_far_reaching_values(graph: fx.Graph) -> None:
    """The extra reader also stops a matmul from being folded into a distant `add`."""
    starts, ends, run = {}, {}, 0
    for node in graph.nodes:
        starts[node] = run
        ends[node] = run = run + ends_a_run(node, kind(node))
    for node in starts:
        computed = node.op == "call_function" and not nodes.is_view(node)
        if not computed or not isinstance(node.meta.get("val"), torch.Tensor):
            continue
        if any(starts[r] > ends[node] for r in nodes.readers(node) if r.op != "output"):
            with graph.inserting_after(node):
                graph.call_function(_store, (node,))


@as_lowering
def _store(value: Any) -> None:
    value.realize()


def fuse_only_nearby(scheduled: list[Any]) -> list[Any]:
    runs, run = {}, 0
    for node in scheduled:
        runs.update(dict.fromkeys(node.get_operation_names(), run))
        run += node.is_extern()
    scheduler = V.graph.scheduler
    can_fuse = scheduler.can_fuse

    def can_fuse_nearby(first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        apart = runs.get(first.get_first_name()) != runs.get(second.get_first_name())
        return not apart and can_fuse(first, second, *args, **kwargs)

    scheduler.can_fuse = can_fuse_nearby
    return scheduled


def free_promptly(threshold: int, owned: Collection[str]) -> None:
    """On the CPU, consecutive kernels become one call, which frees nothing until it returns.

    End the call once `threshold` bytes are waiting to be freed. Of the inputs, the `owned` ones count.
    """
    graph = V.graph
    scheduler = graph.scheduler
    if "cpu" not in graph.device_types:
        return
    backend = scheduler.get_backend(torch.device("cpu"))
    has_too_many_arguments = backend.ready_to_flush

    def ready_to_flush() -> bool:
        names = scheduler.buffer_names_to_free - graph.removed_buffers - graph.wrapper_code.freed
        buffers = [
            graph.try_get_buffer(n) for n in names if n in owned or n not in graph.graph_inputs
        ]
        waiting = sum(buffer_bytes(b) for b in buffers if b is not None and b.has_tensor_output())
        return waiting >= threshold or has_too_many_arguments()

    backend.ready_to_flush = ready_to_flush


def protect_tensors_in_flight(scheduled: list[Any]) -> None:
    """Inductor must not reuse a ticket, or a copy that it made to be sent and takes to be dead."""
    protected: set[str] = set()
    for kernel in (node.node for node in scheduled if node.is_extern()):
        if getattr(kernel, "op_overload", None) in (offload.SEND, offload.RELEASE, offload.FETCH):
            protected.update(each.get_name() for each in (kernel.inputs[0], *kernel.outputs))
    code = V.graph.wrapper_code
    protected -= V.graph.graph_inputs.keys()
    V.graph.never_reuse_buffers.update(protected)
    free = code.codegen_free

    def free_at_once(buffer: Any) -> None:
        """Inductor would keep to the end what it may not reuse."""
        if buffer.get_name() in protected and buffer.get_name() not in code.freed:
            code.freed.add(buffer.get_name())
            code.writeline(wrapper.FreeLine(code, buffer))
        else:
            free(buffer)

    code.codegen_free = free_at_once


def build_no_kernels() -> None:
    """The generated module will load at once, and cannot run."""
    V.graph.wrapper_code.header.writeline(
        "import unittest.mock; async_compile = unittest.mock.Mock()"
    )


def protect_retained_inputs() -> None:
    """Under `retain_graph=True`, a saved tensor is copied before a kernel writes over it."""
    code = V.graph.wrapper_code
    overwrite = code.codegen_inplace_reuse

    def copy_and_overwrite(source: Any, result: Any) -> None:
        if source.get_name() in V.graph.graph_inputs:
            code.writeline(copy_if_retained(source.get_name()))
        overwrite(source, result)

    code.codegen_inplace_reuse = copy_and_overwrite
