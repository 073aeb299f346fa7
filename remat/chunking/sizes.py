"""Turns symbolic sizes into nodes of a graph."""

from collections.abc import Mapping
from typing import Any

import sympy
from torch import fx

from remat._torch import aot


def node_for(size: Any, symbols: Mapping[sympy.Symbol, fx.Node], graph: fx.Graph) -> fx.Node | int:
    """Returns a node that computes `size`, adding its arithmetic at the graph's insertion point."""
    if isinstance(size, int) or size.is_number:
        return int(size)
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(symbols[symbol], tracer) for symbol in size.free_symbols}
    node = aot.evaluate(size, proxies).node
    _fill_in(node)
    return node


def _fill_in(node: fx.Node) -> Any:
    if "val" not in node.meta:
        node.meta["val"] = node.target(*fx.node.map_arg(node.args, _fill_in))  # type: ignore[operator]
    return node.meta["val"]
