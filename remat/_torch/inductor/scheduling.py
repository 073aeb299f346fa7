"""Keeps Inductor's scheduler to the order and the buffers of a plan.

Left alone, it fuses a recomputed op with its distant twin, and inlines an op into a distant reader,
which keeps the op's inputs alive in place of its output. Both are ruled out across library kernels,
and everything between two of those fuses as usual.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.codegen import wrapper
from torch._inductor.scheduler import NopKernelSchedulerNode

from remat._torch.inductor import V, buffer_bytes, size_hint
from remat._torch.inductor.patches import Patches

_COPY_IF_RETAINED = (
    "if torch._C._autograd._get_current_graph_task_keep_graph(): "
    "{0} = torch._inductor.utils.clone_preserve_strides({0})"
)


def give_a_buffer(node: fx.Node) -> None:
    """Makes Inductor store a value. The extra reader also keeps a matmul out of a distant `add`."""
    with node.graph.inserting_after(node):
        node.graph.call_function(_realize, (node,))


def _realize(value: Any) -> None:
    if value is not None:  # which the token of an op with effects is
        value.realize()


# Inductor calls such a function on its own IR. From 2.14 it also asks for the result's metadata.
vars(_realize).update(
    _inductor_lowering_function=True, _inductor_lowering_output_metadata_fn=lambda *args: None
)


def fuse_only_nearby(patches: Patches, scheduled: list[Any]) -> None:
    """Forbids fusion across library kernels. A Triton template is one, but may take in later ops.

    A scatter into a larger tensor runs alone, or that tensor would live beside its neighbours' inputs.
    """
    scheduler, count = V.graph.scheduler, len(scheduled)
    runs, run = {}, 0
    for node in scheduled:
        run += node.is_template()
        own = node if _scatters_into_more(node.node) else run
        runs.update(dict.fromkeys(node.get_operation_names(), own))
        run += node.is_extern()

    def can_fuse(stock: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        apart = runs.get(first.get_first_name()) != runs.get(second.get_first_name())
        return not apart and stock(first, second, *args, **kwargs)

    patches.replace(scheduler, "can_fuse", can_fuse, due=lambda: len(scheduler.nodes) < count)


def _scatters_into_more(buffer: Any) -> bool:
    if not isinstance(scatter := getattr(buffer, "data", None), ir.Scatter):
        return False
    return size_hint(scatter.get_numel()) < size_hint(buffer.layout.target.get_numel())


def free_promptly(patches: Patches, threshold: int, owned: Collection[str]) -> None:
    """Breaks up long groups of CPU kernels, which become one call that frees nothing until it returns.

    End the call once `threshold` bytes are waiting to be freed. Of the inputs, the `owned` ones count.
    """
    graph, cpu = V.graph, torch.device("cpu")
    scheduler = graph.scheduler
    kernels = (node for node in scheduler.nodes if not isinstance(node, NopKernelSchedulerNode))
    if all(node.get_device() != cpu for node in kernels):
        return

    def ready_to_flush(has_too_many_arguments: Any) -> bool:
        names = scheduler.buffer_names_to_free - graph.removed_buffers - graph.wrapper_code.freed
        freeable = (name for name in names if name in owned or name not in graph.graph_inputs)
        buffers = map(graph.try_get_buffer, freeable)
        waiting = sum(buffer_bytes(b) for b in buffers if b is not None and b.has_tensor_output())
        return waiting >= threshold or has_too_many_arguments()

    patches.replace(scheduler.get_backend(cpu), "ready_to_flush", ready_to_flush)


def protect_tensors_in_flight(patches: Patches, transfers: Collection[object]) -> None:
    """Keeps Inductor from reusing a transfer's first operand or its result, which it takes for dead."""
    protected: set[str] = set()
    for kernel in (node.node for node in V.graph.scheduler.nodes if node.is_extern()):
        if getattr(kernel, "op_overload", None) in transfers:
            protected.update(each.get_name() for each in (kernel.inputs[0], *kernel.outputs))
    code = V.graph.wrapper_code
    protected -= V.graph.graph_inputs.keys()
    V.graph.never_reuse_buffers.update(protected)

    def free_at_once(stock: Any, buffer: Any) -> None:
        """Frees a protected buffer, which Inductor would keep to the end since it may not reuse it."""
        if buffer.get_name() in protected and buffer.get_name() not in code.freed:
            code.freed.add(buffer.get_name())
            code.writeline(wrapper.FreeLine(code, buffer))
        else:
            stock(buffer)

    patches.replace(code, "codegen_free", free_at_once, due=lambda: bool(protected))


def protect_retained_inputs(patches: Patches) -> None:
    """Has a saved tensor copied before a kernel writes over it, under `retain_graph=True`."""
    graph, code = V.graph, V.graph.wrapper_code

    def copy_and_overwrite(stock: Any, source: Any, result: Any) -> None:
        if source.get_name() in graph.graph_inputs:
            code.writeline(_COPY_IF_RETAINED.format(source.get_name()))
        stock(source, result)

    def overwrites_an_input() -> bool:
        reuses = (line for line in code.lines if isinstance(line, wrapper.ReuseLine))
        return any(line.node.get_name() in graph.graph_inputs for line in reuses)

    patches.replace(code, "codegen_inplace_reuse", copy_and_overwrite, due=overwrites_an_input)


def refuse_batched_tangents() -> None:
    """Makes a backward say why it cannot run under vmap, where its kernels would find no memory."""
    if tangents := [name for name in V.graph.graph_inputs if name.startswith("tangents")]:
        V.graph.wrapper_code.header.writeline("from remat._torch.backward import refuse_batches")
        V.graph.wrapper_code.writeline(f"refuse_batches({', '.join(tangents)})")


def build_no_kernels() -> None:
    """Makes the generated module load at once, with no kernels, so that it cannot run."""
    header = V.graph.wrapper_code.header
    header.writeline("import unittest.mock; async_compile = unittest.mock.Mock()")
