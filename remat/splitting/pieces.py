"""Copies the stretch of a graph between two cuts into a graph of its own."""

import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import fx

from remat._torch import aot, dynamo, effects
from remat.capture.annotate import tag
from remat.graph.annotations import SITE_KEY
from remat.splitting.cuts import Cuts


@dataclass(frozen=True)
class Piece:
    """A graph, and the nodes of the whole that it stands for."""

    graph: fx.Graph
    reads: list[fx.Node]  # one for each of its inputs
    makes: list[fx.Node]  # one for each of its outputs
    originals: list[fx.Node | None]  # one for each of its nodes

    def module(self, root: fx.GraphModule) -> fx.GraphModule:
        """Returns the graph ready to compile, with each node numbered as a site of its own."""
        module = aot.module_for(self.graph, root)
        for site, node in enumerate(module.graph.nodes):
            tag(node, site)
        return module


def pieces_between(cuts: Cuts, positions: Sequence[int]) -> list[Piece]:
    """Cuts a graph. A stretch that leads to no gradient joins the next, so that each has a backward."""
    bounds = [0]
    for stop in (*positions, len(cuts.calls)):
        passed_on = _passed_on(cuts, cuts.calls[bounds[-1] : stop])
        if any(t.requires_grad for node in passed_on for t in dynamo.tensors_of(node)):
            bounds.append(stop)
    bounds[max(len(bounds) - 1, 1) :] = [len(cuts.calls)]
    pieces, open_autocasts = [], list[fx.Node]()
    for start, stop in pairwise(bounds):
        pieces.append(_Copier(cuts, cuts.calls[start:stop]).piece(open_autocasts))
    return pieces


def structure(graph: fx.Graph, root: fx.GraphModule) -> Hashable:
    """Returns a value that is equal for graphs that run the same calls, whatever their names."""
    numbers = {node: _Number(index) for index, node in enumerate(graph.nodes)}

    def target_of(node: fx.Node) -> Hashable:
        if node.op not in ("get_attr", "call_module"):
            return None if node.op == "placeholder" else node.target
        held = operator.attrgetter(str(node.target))(root)
        if isinstance(held, fx.GraphModule):
            return structure(held.graph, held), id(dynamo.context_fn_of(held))
        return id(held)

    def details_of(node: fx.Node) -> str:
        custom = {k: v for k, v in node.meta.get("custom", {}).items() if k != SITE_KEY}
        return repr((fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__), custom))

    return tuple((node.op, target_of(node), details_of(node)) for node in graph.nodes)


class _Number(NamedTuple):
    """Stands for a node among the arguments of another."""

    node: int


def _passed_on(cuts: Cuts, calls: Sequence[fx.Node]) -> Iterator[fx.Node]:
    """Yields those of a stretch's values that the graph returns, or that a later piece reads."""
    inside, needed = set(calls), set[fx.Node]()  # by later pieces, directly or through a view
    for node in reversed(calls):
        later = (user for user in node.users if user.op != "output")
        is_read = any(user not in inside or user in needed for user in later)
        is_remade = is_read and cuts.is_remade(node)
        if is_remade and dynamo.tensors_of(node):
            needed.add(node)
        if (is_read and not is_remade) or any(user.op == "output" for user in node.users):
            yield node


class _Copier:
    def __init__(self, cuts: Cuts, calls: Sequence[fx.Node]) -> None:
        self._cuts, self._calls, self._graph = cuts, calls, fx.Graph()
        self._copies: dict[fx.Node, Any] = {}
        self._inputs: dict[fx.Node, fx.Node] = {}

    def piece(self, open_autocasts: list[fx.Node]) -> Piece:
        """Returns the piece, which enters and leaves the autocasts around it. It updates that list."""
        for node in (*self._cuts.symbols.values(), *open_autocasts):
            self._lookup(node)
        for node in self._calls:
            self._copies[node] = self._graph.node_copy(node, self._lookup)
            if effects.enters_autocast(node):
                open_autocasts.append(node)
            elif effects.exits_autocast(node):
                open_autocasts.remove(node.all_input_nodes[0])
        for node in reversed(open_autocasts):
            effects.exit_autocast(self._copies[node])
        makes = list(_passed_on(self._cuts, self._calls))[::-1]
        self._graph.output(tuple(self._copies[node] for node in makes))
        origins = {copy: node for node, copy in reversed(self._copies.items())}
        originals = [origins.get(node) for node in self._graph.nodes]
        return Piece(self._graph, list(self._inputs), makes, originals)

    def _lookup(self, node: fx.Node) -> Any:
        """Returns what stands for a node in the piece. One from before it is made again, or an input."""
        if node in self._copies:
            return self._copies[node]
        value = dynamo.example_of(node)
        if node.op == "placeholder" or not self._cuts.is_remade(node):
            self._copies[node] = self._new_input(node)
        elif isinstance(value, torch.SymInt):
            self._copies[node] = self._size(value)
        else:
            self._copies[node] = self._graph.node_copy(node, self._lookup)
        return self._copies[node]

    def _new_input(self, node: fx.Node) -> fx.Node:
        previous = next(reversed(self._inputs.values()), None)
        after = self._graph.inserting_after if previous else self._graph.inserting_before
        with after(previous):
            copy = self._inputs[node] = self._graph.placeholder(f"input_{len(self._inputs)}")
        dynamo.set_example(copy, dynamo.example_of(node))
        return copy

    def _size(self, value: torch.SymInt) -> Any:
        """Computes a size from the symbols, which are inputs of every piece."""
        if isinstance(expression := aot.expression(value), int):
            return expression
        tracer = fx.proxy.GraphAppendingTracer(self._graph)
        inputs = {s: fx.Proxy(self._copies[n], tracer) for s, n in self._cuts.symbols.items()}
        return aot.evaluate(expression, inputs).node
