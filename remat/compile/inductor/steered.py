"""Inductor's compile of one flat graph, held to its order and audited."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from remat import ops
from remat._torch import inductor, tree_leaves
from remat._torch.inductor.watched import Steering, compile_watched
from remat._torch.settings import library_settings
from remat.compile import cache
from remat.compile.inductor.audit import Auditor, LiveIns, MemoryProfile
from remat.compile.inductor.kernels import kind
from remat.graph import nodes
from remat.ops import Trait
from remat.passes import offload
from remat.passes.fusion import ends_fusion_window


def compile_steered(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    live_ins: LiveIns,
    *,
    expected_peak: int,
    sizes: Mapping[str, int],
    found: Callable[[MemoryProfile], None] = lambda profile: None,
    builds: bool = True,
    **options: Any,
) -> tuple[Any, MemoryProfile]:
    """The footprint is for these `sizes`. Unless it is cached, it is `found` before any kernel is built.

    A compile that `builds` no kernels cannot run.
    """
    flush_bytes = expected_peak // 50
    key = f"{cache.source_digest()} {live_ins} {library_settings()} {flush_bytes} {sizes} {builds}"
    transfers = offload.OFFLOAD_START, offload.OFFLOAD_WAIT, offload.RELOAD_START
    steering = Steering(
        key, _far_reaching, flush_bytes, live_ins.owned, transfers, live_ins.model.is_gpu, builds
    )
    compiled, findings = compile_watched(gm, inputs, steering, Auditor(live_ins, found), **options)
    return compiled, MemoryProfile.parse(findings) if findings else MemoryProfile(
        live_ins.total, []
    )


def keep_saved_layouts(forward: fx.Graph) -> None:
    """In a graph with convolutions, Inductor would save each 4-D tensor with its second axis last.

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


def _far_reaching(graph: fx.Graph) -> list[fx.Node]:
    """Returns the values that are read beyond the next library kernel, and so must not be inlined."""
    starts, ends, run = {}, {}, 0
    for node in graph.nodes:
        starts[node] = run
        ends[node] = run = run + ends_fusion_window(node, kind(node))
    return [
        node
        for node in starts
        if node.op == "call_function" and not nodes.is_view(node)
        if isinstance(node.meta.get("val"), torch.Tensor)
        if any(starts[r] > ends[node] for r in nodes.readers(node) if r.op != "output")
    ]
