"""Recomputes regions in a graph that has its backward inside it, as under `trace_autograd_ops`.

Such a graph never reaches a partitioner. So each op of a traced `autograd.grad` is pointed at a new
copy of every value that a region or a policy wants recomputed, made just before its first reader.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from remat._torch import aot
from remat.graph import nodes
from remat.graph.annotations import SITE_KEY, Annotations, Site, propagate_annotations
from remat.policy.answers import RECOMPUTES

aten = torch.ops.aten


def recompute_regions(graph: fx.Graph, sites: Sequence[Site]) -> None:
    """Rewrites the graph in place. Each call of `autograd.grad` recomputes what it needs."""
    calls = {node: node.meta.get("custom", {}).get(SITE_KEY) for node in graph.nodes}
    backward = {
        n: site for n, site in calls.items() if site is not None and sites[site].is_backward
    }
    annotations = propagate_annotations(graph, sites, lambda node: node not in backward)
    dropped: set[fx.Node] = set()
    for node in graph.nodes:
        if node not in backward and _is_dropped(node, dropped, annotations, backward):
            dropped.add(node)
    copies: dict[int, dict[fx.Node, fx.Node]] = {}
    for reader, site in backward.items():
        made = copies.setdefault(site, {})
        for node in _missing(reader, dropped, made):
            with graph.inserting_before(reader):
                made[node] = _again(node, made)
        for arg in reader.all_input_nodes:
            if arg in made:
                reader.replace_input_with(arg, made[arg])
    for node in sorted(dropped, reverse=True):
        if not node.users:
            graph.erase_node(node)
    graph.lint()


def _is_dropped(
    node: fx.Node, dropped: set[fx.Node], annotations: Annotations, backward: dict[fx.Node, int]
) -> bool:
    """Returns whether backward is to make a value again, in place of keeping it."""
    if node.op != "call_function" or not nodes.tensors(node) or "recompute" in node.meta:
        return False  # PyTorch's own pass sees to the regions that it has tagged
    if nodes.is_view(node):
        return nodes.first_input(node) in dropped
    own = annotations[node]
    readers = (reader for reader in nodes.readers(node) if reader not in backward)
    leaves = own.region is not None and any(annotations[r].region != own.region for r in readers)
    if own.answer not in RECOMPUTES or leaves:
        return False
    if nodes.is_part(node):
        return nodes.first_input(node) in dropped or _dropout_mask(node) is not None
    if nodes.why_once(node) or nodes.needs_rng_replay(node) or nodes.makes_a_choice(node):
        return False
    # A mask is smaller than the random numbers that it is made from.
    drawn = filter(nodes.is_random, node.all_input_nodes)
    return all(nodes.nbytes(node) >= nodes.nbytes(numbers) for numbers in drawn)


def _dropout_mask(node: fx.Node) -> fx.Node | None:
    """Returns the mask of a dropout's result, from which that can be made again without a draw."""
    dropout = nodes.first_input(node) if nodes.is_part(node) and node.args[1] == 0 else None
    if dropout is None or dropout.target is not aten.native_dropout.default:
        return None
    is_active = aot.argument(dropout, "train") is not False and aot.argument(dropout, "p") < 1
    return next((part for part in nodes.parts(dropout) if is_active and part.args[1] == 1), None)


def _missing(reader: fx.Node, dropped: set[fx.Node], made: dict[fx.Node, fx.Node]) -> list[fx.Node]:
    """Returns the dropped values that a reader needs and that have no copy yet, in order."""
    found: set[fx.Node] = set()
    pending = list(reader.all_input_nodes)
    while pending:
        if (node := pending.pop()) in dropped and node not in made and node not in found:
            found.add(node)
            pending += (nodes.first_input(node) if _dropout_mask(node) else node).all_input_nodes
    return sorted(found)


def _again(node: fx.Node, made: dict[fx.Node, fx.Node]) -> fx.Node:
    if (mask := _dropout_mask(node)) is None:
        return node.graph.node_copy(node, lambda arg: made.get(arg, arg))
    dropout = nodes.first_input(node)
    source, scale = nodes.first_input(dropout), 1 / (1 - aot.argument(dropout, "p"))
    args: Any = made.get(source, source), mask, scale
    copy = node.graph.call_function(aten.native_dropout_backward.default, args)
    copy.meta["val"] = node.meta["val"]
    return copy
