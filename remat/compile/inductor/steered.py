"""Compiles one flat graph with Inductor, held to the graph's order and audited."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from remat import ops
from remat._torch import aot, inductor, tree_leaves
from remat._torch.inductor.watched import Steering, compile_watched
from remat._torch.settings import library_settings
from remat.compile import cache
from remat.compile.inductor.audit import Auditor, LiveIns, MemoryProfile
from remat.compile.inductor.kernels import kind
from remat.graph import nodes
from remat.ops import Trait
from remat.passes import offload
from remat.passes.fusion import ends_fusion_window
from remat.passes.in_place import embedding_backward


def compile_steered(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    live_ins: LiveIns,
    expected_peak: int,
    builds: Callable[[MemoryProfile], bool],
    builds_key: str,
    **options: Any,
) -> tuple[Any, MemoryProfile]:
    """Returns the compiled graph and its audit, for the sizes that are being planned for.

    It can run only if `builds` says so of the audit. `builds_key` stands for that function in caches.
    """
    flush_bytes = expected_peak // 50
    settings = cache.source_digest(), library_settings(), aot.planned()
    key = settings, live_ins, flush_bytes, builds_key
    transfers = offload.OFFLOAD_START, offload.OFFLOAD_WAIT, offload.RELOAD_START
    is_gpu = live_ins.model.is_gpu
    steering = Steering(repr(key), _stored, flush_bytes, live_ins.owned, transfers, is_gpu)
    auditor = Auditor(live_ins, builds)
    compiled, found = compile_watched(gm, inputs, steering, auditor, **options)
    if not found:
        return compiled, MemoryProfile(live_ins.total, [])
    return compiled, auditor.profile or MemoryProfile.parse(found)


def keep_saved_layouts(forward: fx.Graph) -> None:
    """Keeps Inductor from saving 4-D tensors channels-last, as it would beside convolutions.

    That makes a copy of an input, and turns each reshape of any other tensor into one.
    """
    kept = [
        position
        for position, node in enumerate(tree_leaves(forward.output_node().args))
        if isinstance(node, fx.Node) and (node.op == "placeholder" or _is_reshaped(node))
    ]
    inductor.keep_output_strides(forward, kept)


def _is_reshaped(node: fx.Node) -> bool:
    value = node.meta.get("val")
    is_image = isinstance(value, torch.Tensor) and value.dim() == 4
    return is_image and any(ops.has(user.target, Trait.MAY_COPY) for user in node.users)


def _stored(graph: fx.Graph) -> list[fx.Node]:
    """Returns the values that Inductor is to keep in memory, and not compute inside their readers."""
    return list(dict.fromkeys([*_far_reaching(graph), *_rows_for_larger_tables(graph)]))


def _rows_for_larger_tables(graph: fx.Graph) -> Iterator[fx.Node]:
    """Yields the rows of embeddings' gradients. Inlined, their inputs would live beside the table."""
    for node in graph.nodes:
        if operands := embedding_backward(node):
            rows = nodes.base_of(operands[0])
            if rows.op == "call_function" and nodes.nbytes(rows) < nodes.nbytes(node):
                yield rows


def _far_reaching(graph: fx.Graph) -> list[fx.Node]:
    """Returns the values that are read beyond the next library kernel, and so must not be inlined."""
    starts, ends, window = {}, {}, 0
    for node in graph.nodes:
        starts[node] = window
        ends[node] = window = window + ends_fusion_window(node, kind(node))
    return [
        node
        for node in starts
        if node.op == "call_function" and not nodes.is_view(node)
        if isinstance(node.meta.get("val"), torch.Tensor)
        if any(starts[r] > ends[node] for r in nodes.readers(node) if r.op != "output")
    ]
