"""Inductor's compile of one flat graph, held to its order and audited."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from remat._torch import inductor, philox
from remat.backend.inductor import steer, store
from remat.backend.inductor.audit import Footprint, Holdings, watch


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
    threshold = expected_peak // 50

    def audit(scheduled: list[Any]) -> list[Any]:
        if inductor.V.graph.module is gm:  # and not the body of a `cond`
            steer.free_promptly(threshold, holdings.owned)
            steer.protect_retained_inputs()
            steer.protect_tensors_in_flight(scheduled)
            watch(holdings, found)
            if not builds:
                steer.build_no_kernels()
        return scheduled

    key = f"{store.source_digest()} {holdings} {threshold} {sizes} {builds}"
    storing = steer.Hook(steer.store_far_reaching_values, key)
    with (
        philox.vectorised(),
        inductor.config.patch(
            custom_partitioner_fn=None,  # graphs that come out equal share a cache entry
            post_grad_custom_pre_pass=inductor.after_users_passes(storing),
            _pre_fusion_custom_pass=steer.Hook(steer.fuse_only_nearby, key),
            _post_fusion_custom_pass=steer.Hook(audit, key),
            reorder_for_peak_memory=False,
            graph_partition=False,
        ),
    ):
        compiled = inductor.compile_fx_inner(gm, inputs, **options)
    # A graph with no op in it is not compiled at all.
    footprint = Footprint.read(getattr(compiled, "source_code", ""))
    return compiled, footprint or Footprint(holdings.total, [])
