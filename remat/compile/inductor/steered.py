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
from remat.compile.inductor.audit import Auditor, Footprint, Holdings
from remat.compile.inductor.kernels import kind
from remat.graph import nodes
from remat.ops import Trait
from remat.passes import offload
from remat.passes.fusion import ends_a_run


def compile_steered(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    holdings: Holdings,
    *,
    expected_peak: int,
    sizes: Mapping[str, int],
    found: Callable[[Footprint], None] = lambda footprint: None,
    builds: bool = True,
    **options: Any,
) -> tuple[Any, Footprint]:
    """The footprint is for these `sizes`. Unless it is cached, it is `found` before any kernel is built.

    A compile that `builds` no kernels cannot run.
    """
    flush_bytes = expected_peak // 50
    key = f"{cache.source_digest()} {holdings} {library_settings()} {flush_bytes} {sizes} {builds}"
    transfers = offload.SEND, offload.RELEASE, offload.FETCH
    steering = Steering(
        key, _far_reaching, flush_bytes, holdings.owned, transfers, holdings.model.is_gpu, builds
    )
    compiled, findings = compile_watched(gm, inputs, steering, Auditor(holdings, found), **options)
    return compiled, Footprint.parse(findings) if findings else Footprint(holdings.total, [])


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
        ends[node] = run = run + ends_a_run(node, kind(node))
    return [
        node
        for node in starts
        if node.op == "call_function" and not nodes.is_view(node)
        if isinstance(node.meta.get("val"), torch.Tensor)
        if any(starts[r] > ends[node] for r in nodes.readers(node) if r.op != "output")
    ]
