"""Finds the cheapest set of values to hand from forward to backward, among ops that cost nothing."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TypeVar

import networkx
from networkx.algorithms.flow import boykov_kolmogorov, minimum_cut

T = TypeVar("T", bound=Hashable)


def min_cut(
    inputs: Mapping[T, Sequence[T]], weights: Mapping[T, int], needed: Collection[T]
) -> set[T]:
    """Returns the ops in `inputs` that backward should compute, so that the saved weight is least.

    Backward reads the `needed` values. A value with no entry in `inputs` is always made in forward.
    Of equal cuts, the one that computes least in backward wins. Each group of connected ops is solved
    alone, and groups stay small because matmuls and reductions separate them.
    """
    links = networkx.Graph()
    links.add_nodes_from(inputs)
    for op, args in inputs.items():
        links.add_edges_from((op, arg) for arg in args if arg in inputs or weights[arg])
    late: set[T] = set()
    for group in networkx.connected_components(links):
        if not any(value in needed for value in group if value in inputs):
            continue
        flow = networkx.DiGraph()
        flow.add_nodes_from(("forward", "backward"))
        for value in group:
            flow.add_edge((value, "made"), (value, "read"), capacity=weights[value])
            if value in needed:
                flow.add_edge((value, "read"), "backward")
            if value in inputs:
                args = [arg for arg in inputs[value] if arg in group]
                flow.add_edges_from(((arg, "read"), (value, "made")) for arg in args)
            else:
                flow.add_edge("forward", (value, "made"))
        _, (_, after) = minimum_cut(flow, "forward", "backward", flow_func=boykov_kolmogorov)
        late.update(value for value in group if value in inputs and (value, "made") in after)
    return late
