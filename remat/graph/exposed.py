"""Finds the inputs that the caller may change before backward, and decides how each is guarded.

Eager autograd saves some of a graph's inputs, and never reads the others again. Those others are
*exposed*: a plan that recomputes from one has to see what forward saw. A small one is copied. A large
one is checked, since a copy would take the memory that recomputing is meant to save.
"""

from enum import Enum, auto

import torch
from torch import fx

from remat._torch import aot
from remat.graph import nodes

aten = torch.ops.aten

_ALWAYS_SMALL = 1024  # bytes, which a check would take too
_SHARE = 32  # the other copies together are this much smaller than the widest activation


class Guard(Enum):
    """What makes sure that a recomputation reads what forward read."""

    COPY = auto()
    COPY_FOR_REPLAYS = auto()  # backward's own ops read the input itself, as they do eagerly
    CHECK = auto()


def guards(graph: fx.Graph, forward: set[fx.Node]) -> dict[fx.Node, Guard]:
    """Returns a guard for each exposed input of a graph as it was traced."""
    computed = (n for n in forward if n.op == "call_function" and not nodes.is_view(n))
    room = max(map(nodes.nbytes, computed), default=0) // _SHARE
    found = {}
    for node in sorted(filter(_has_values, graph.find_nodes(op="placeholder")), key=nodes.nbytes):
        readers = [reader for reader in nodes.readers(node) if reader.op != "output"]
        is_saved = not forward.issuperset(readers)
        if node not in forward or (is_saved and not _is_running_statistic(node, readers)):
            continue
        size = nodes.nbytes(node)
        if is_saved:
            found[node] = Guard.COPY_FOR_REPLAYS
        elif size <= max(room, _ALWAYS_SMALL) and nodes.fills_its_storage(node.meta["val"]):
            found[node] = Guard.COPY
            room -= size
        else:
            found[node] = Guard.CHECK
    return found


def _has_values(node: fx.Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return False
    return value.device.type != "meta" and not value.is_quantized and nodes.numel(node) > 0


def _is_running_statistic(node: fx.Node, readers: list[fx.Node]) -> bool:
    """Returns whether a later call of a BatchNorm may update this input, though it is saved."""
    norms = (r for r in readers if "batch_norm" in str(r.meta.get("original_aten") or r.target))
    value = node.meta["val"]
    is_vector = value.dim() == 1 and nodes.fills_its_storage(value)
    return is_vector and not _has_gradient(node) and any(norms)


def _has_gradient(node: fx.Node) -> bool:
    primals = [n for n in node.graph.find_nodes(op="placeholder") if not aot.is_backward_input(n)]
    results = node.graph.output_node().args[0]
    assert isinstance(results, (list, tuple))
    return results[primals.index(node) - len(primals)] is not None
