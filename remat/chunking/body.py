"""Traces a loop's body for one slice on fake tensors, so that it can be planned or compiled."""

import functools
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from remat._torch import aot, storage_id, tree_leaves, tree_map, tree_map_only
from remat.chunking import totals
from remat.chunking.loop import Loop, Values, bind
from remat.chunking.sizes import node_for
from remat.cost.scratch import SCRATCH_KEY, scratch_bytes
from remat.device.model import DeviceModel
from remat.graph import nodes
from remat.passes.target import Scratch

aten = torch.ops.aten

ORIGIN_KEY = "remat_origin"  # on a traced node: the node of the loop's body that it stands for
_ORDERS = 4  # lists of all positions, that sorting them may hold at once


def trace_body(
    loop: Loop, values: Values, model: DeviceModel, scratch: Scratch = scratch_bytes
) -> fx.GraphModule:
    """Traces under the present fake mode. The graph takes the symbolic `values`, then the inputs."""
    graph = fx.Graph()
    symbolic = {s: value for s, value in values.items() if isinstance(value, torch.SymInt)}
    symbols = {symbol: _input(graph, symbol.name, value) for symbol, value in symbolic.items()}
    fixed = {s: sympy.Integer(value) for s, value in values.items() if s not in symbols}
    made = {}
    for node, port in zip(loop.body.find_nodes(op="placeholder"), loop.inputs, strict=True):
        made[node] = _input(graph, node.name, port.empty_slice(values))

    @functools.cache
    def size(expr: sympy.Expr) -> fx.Node | int:
        return node_for(expr.xreplace(fixed), symbols, graph)

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, fx.Node):
            return made[leaf]
        return size(leaf) if isinstance(leaf, sympy.Expr) else leaf

    for node in (node for node in loop.body.nodes if node.op == "call_function"):
        args, kwargs = tree_map(resolve, (node.args, node.kwargs))
        write = _MAY_COPY.get(node.target)
        made[node] = write(graph, *args) if write else call(graph, node.target, *args, **kwargs)
        if node.target in (totals.ADD_TERM, totals.ADD_PRODUCT):
            made[node].meta[SCRATCH_KEY] = totals.scratch_of_adding(made[node], model, scratch)
    for node, traced in made.items():
        traced.meta[ORIGIN_KEY] = node
    graph.output([made[result.part] for result in loop.results])
    return aot.module_for(graph, {})


def reordered(loop: Loop, traced: fx.Graph) -> Loop:
    """Returns the loop with its ops in the order of a trace of fixed sizes, which may repeat some."""
    body, made = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in traced.nodes:
        if node.op == "output":
            parts = [made[part] for part in node.args[0][: len(loop.results)]]
        elif origin := node.meta.get(ORIGIN_KEY):
            given = (
                arg for arg in tree_leaves((node.args, node.kwargs)) if isinstance(arg, fx.Node)
            )
            made[node] = body.node_copy(origin, lambda _: made[next(given)])  # noqa: B023
        else:
            made[node] = body.call_function(aten.contiguous.default, (made[node.args[0]],))
    results = [replace(port, part=part) for port, part in zip(loop.results, parts, strict=True)]
    return replace(loop, body=body, results=results)


def bytes_beside(loop: Loop, values: Values, traced: fx.Graph, model: DeviceModel) -> int:
    """Returns what a loop holds beside its body: slices of its inputs that it makes, and their order."""
    inputs = zip(traced.find_nodes(op="placeholder")[-len(loop.inputs) :], loop.inputs, strict=True)
    made = [node for node, port in inputs if port.may_be_absent or (loop.is_gated and port.axis)]
    sizes = [nodes.allocated_bytes(node, model.allocator) for node in made]
    if loop.is_gated:
        order = model.allocator.bound(8 * bind(loop.length, values))
        sizes += [max(sizes, default=0), _ORDERS * order]
    return sum(sizes)


def call(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a node, and computes its value under the present fake mode."""
    node = graph.call_function(op, args, kwargs)
    args, kwargs = tree_map_only(fx.Node, lambda arg: arg.meta["val"], (args, kwargs))
    node.meta["val"] = op(*args, **kwargs)
    return node


def _input(graph: fx.Graph, name: str, value: Any) -> fx.Node:
    node = graph.placeholder(name)
    node.meta["val"] = value
    return node


def _reshape(graph: fx.Graph, source: fx.Node, size: list[Any]) -> fx.Node:
    """Adds a reshape. What was a view of the whole tensor may have to be a copy of a slice."""
    value = source.meta["val"]
    reshaped = value.reshape(tree_map_only(fx.Node, lambda arg: arg.meta["val"], list(size)))
    if storage_id(reshaped) != storage_id(value):
        source = _contiguous(graph, source)
    return call(graph, aten.view.default, source, size)


def _contiguous(graph: fx.Graph, source: fx.Node) -> fx.Node:
    if source.meta["val"].is_contiguous():
        return call(graph, aten.alias.default, source)
    return call(graph, aten.clone.default, source, memory_format=torch.contiguous_format)


_MAY_COPY: dict[Any, Any] = {aten.reshape.default: _reshape, aten.contiguous.default: _contiguous}
