"""Traces a loop's body for one slice on fake tensors, so that it can be costed or compiled."""

import functools
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from remat._torch import aot, storage_id, tree_map, tree_map_only
from remat.chunking.loop import HALF_PRECISION_BLOCKS, Loop, Values
from remat.chunking.sizes import node_for
from remat.cost.scratch import scratch_bytes
from remat.device.model import DeviceModel
from remat.graph import nodes
from remat.passes.target import Scratch

aten = torch.ops.aten


def trace_body(loop: Loop, values: Values) -> fx.GraphModule:
    """Traces under the present fake mode. The graph takes the symbolic `values`, then the operands."""
    graph = fx.Graph()
    symbolic = {s: value for s, value in values.items() if isinstance(value, torch.SymInt)}
    symbols = {symbol: _input(graph, symbol.name, value) for symbol, value in symbolic.items()}
    fixed = {s: sympy.Integer(value) for s, value in values.items() if s not in symbols}
    made = {}
    for node, port in zip(loop.body.find_nodes(op="placeholder"), loop.operands, strict=True):
        view = port.cut(port.empty(values), 0, values)
        made[node] = _input(graph, node.name, view.new_empty_strided(view.shape, view.stride()))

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
    graph.output([made[part] for result in loop.results for part in result.parts])
    return aot.module_for(graph, {})


def products(loop: Loop, body: fx.Graph) -> Iterator[fx.Node]:
    """Yields the matmuls that the loop runs itself to add up its sums, under the body's fake mode."""
    parts, apart = iter(body.output_node().args[0]), fx.Graph()  # type: ignore[arg-type]
    for result in loop.results:
        factors = [_input(apart, "factor", next(parts).meta["val"]) for _ in result.parts]  # type: ignore[union-attr]
        if len(factors) == 2:
            yield call(apart, (aten.mm if len(result.shape) == 2 else aten.bmm).default, *factors)


def product_bytes(product: fx.Node, model: DeviceModel, scratch: Scratch = scratch_bytes) -> int:
    """Returns the bytes needed to add a product to its total, in blocks if it is in half precision."""
    value = product.meta["val"]
    rows = aot.size_hint(value.shape[-2])
    block = nodes.nbytes(product) // max(rows, 1) * -(-rows // HALF_PRECISION_BLOCKS)
    blocks = (block, 2 * block) if value.element_size() < 4 else ()
    return scratch(product, model) + sum(map(model.allocator.bound, blocks))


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
        return source
    return call(graph, aten.clone.default, source, memory_format=torch.contiguous_format)


_MAY_COPY: dict[Any, Any] = {aten.reshape.default: _reshape, aten.contiguous.default: _contiguous}
