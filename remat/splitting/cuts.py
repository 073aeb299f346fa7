"""Finds where Dynamo's graph can be cut without changing what it computes, or what a policy asks.

Position `i` is the gap before the graph's `i`-th call. A value *crosses* each position between the call
that makes it and the last that reads it. Sizes and loose views do not cross: each piece makes its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import fx, nn

from remat._torch import HigherOrderOperator, aot, dynamo, effects, is_plain_fake, storage_id
from remat.graph import nodes
from remat.graph.annotations import Site
from remat.policy.answers import OFFLOADS, CheckpointPolicy

_NOT_TO_BE_SAVED = OFFLOADS | {CheckpointPolicy.MUST_RECOMPUTE}


def calls_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op.startswith("call_")]


def can_be_split(graph: fx.Graph) -> bool:
    """Returns whether nothing binds all of a graph together, as a size that depends on data does."""
    inputs = map(dynamo.example_of, graph.find_nodes(op="placeholder"))
    return (
        all(isinstance(value, (torch.Tensor, torch.SymInt)) for value in inputs)
        and all(isinstance(result, fx.Node) for result in graph.output_node().args[0])  # type: ignore[union-attr]
        and not any(map(effects.binds_the_graph, graph.nodes))
    )


class Cuts:
    """The positions at which a graph can be cut, and the bytes that cross each."""

    def __init__(self, graph: fx.Graph, sites: Sequence[Site]) -> None:
        self.calls, self._sites = calls_of(graph), dict(zip(graph.nodes, sites, strict=True))
        self._position = {node: index for index, node in enumerate(self.calls)}
        inputs = {node: dynamo.example_of(node) for node in graph.find_nodes(op="placeholder")}
        self.symbols = {aot.expression(v): n for n, v in inputs.items() if not torch.is_tensor(v)}
        self.weights = {n: v for n, v in inputs.items() if _is_trained(v)}
        self._given = {key for node in inputs for key in _storages(node)}
        self._unsaved = {key for n in self.calls if self._is_unsaved(n) for key in _storages(n)}
        self._written = {
            storage_id(tensor)
            for node in graph.nodes
            for tensor in dynamo.tensors_of(node)
            if effects.has_been_written(tensor, node)
        }
        crossings = list(self._crossings())
        barred = [span for node, span in crossings if not self._may_cross(node)]
        barred += [*self._writes(), *self._regions(), *effects.unbroken_spans(self.calls)]
        self.is_legal = [not count for count in self._totals((span, 1) for span in barred)]
        self.widths = self._totals((span, _nbytes(node)) for node, span in crossings)

    def is_remade(self, node: fx.Node) -> bool:
        """Returns whether a later piece that reads this value makes it again, at no cost."""
        value = dynamo.example_of(node)
        if isinstance(value, torch.SymInt):
            return aot.bounds(value).keys() <= self.symbols.keys()
        if node.op == "get_attr" or effects.enters_autocast(node):
            return True
        base = dynamo.example_of(node.all_input_nodes[0]) if node.all_input_nodes else None
        if not (is_plain_fake(value) and is_plain_fake(base)):
            return False
        key = storage_id(value)
        is_view = key == storage_id(base) and key not in self._written
        is_loose = key in self._given or not nodes.fills_its_storage(value)
        return is_view and is_loose and value.requires_grad == base.requires_grad

    def _crossings(self) -> Iterator[tuple[fx.Node, range]]:
        reach: dict[fx.Node, int] = {}  # for a remade value, its last reader; otherwise itself
        for node in reversed(self.calls):
            own = self._position[node]
            last = max((reach[user] for user in node.users if user in reach), default=own)
            is_remade = self.is_remade(node)
            reach[node] = last if is_remade and dynamo.tensors_of(node) else own
            if not is_remade and last > own:
                yield node, range(own + 1, last + 1)

    def _may_cross(self, node: fx.Node) -> bool:
        value = dynamo.example_of(node)
        if not is_plain_fake(value) or not nodes.fills_its_storage(value):
            return False
        key, readers = storage_id(value), (self._sites[user].annotation for user in node.users)
        is_offloaded = any(reader.folder is not None for reader in readers)
        return not (key in self._given or key in self._unsaved or is_offloaded)

    def _is_unsaved(self, node: fx.Node) -> bool:
        return any(op.answer in _NOT_TO_BE_SAVED for op in self._sites[node].ops[-1:])

    def _writes(self) -> Iterator[range]:
        """Keeps a value in one piece until its last write, and a written input for all of its uses."""
        uses, writes = defaultdict(list), {}
        for position, node in enumerate(self.calls):
            made, read = set(_storages(node)), set(_storages(*node.all_input_nodes))
            is_opaque = isinstance(node.target, HigherOrderOperator) or effects.is_custom_op(node)
            for key in (made | read) & self._written:
                uses[key].append(position)
                if key in made or not made or is_opaque or key in self._given:
                    writes[key] = position
        return (range(uses[key][0] + 1, last + 1) for key, last in writes.items())

    def _regions(self) -> Iterator[range]:
        members = defaultdict(list)
        for position, node in enumerate(self.calls):
            members[self._sites[node].annotation.region].append(position)
        members.pop(None, None)
        return (range(each[0] + 1, each[-1] + 1) for each in members.values())

    def _totals(self, amounts: Iterable[tuple[range, int]]) -> list[int]:
        """Returns, for each position, the sum of the amounts whose spans hold it."""
        changes = [0] * (len(self.calls) + 2)
        for span, amount in amounts:
            changes[span.start] += amount
            changes[span.stop] -= amount
        return list(accumulate(changes))[: len(self.calls)]


def _is_trained(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and value.requires_grad


def _storages(*values: fx.Node) -> Iterator[int | None]:
    return (storage_id(tensor) for node in values for tensor in dynamo.tensors_of(node))


def _nbytes(node: fx.Node) -> int:
    return sum(aot.size_hint(nodes.storage_bytes(tensor)) for tensor in dynamo.tensors_of(node))
