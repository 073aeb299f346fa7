"""One of Dynamo's graphs as a chain of pieces: how it runs, and what is held between the pieces.

Each piece is an autograd node of its own. So its weights' gradients are accumulated, reduced or applied
as backward passes it, and equal pieces share their plans.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from remat._torch import aot, autograd, dynamo, storage_id
from remat.capture.remap import FqnRemap
from remat.device.allocator import allocator_of
from remat.device.model import DeviceModel
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.plan.allocate import Moment, Span, Trace
from remat.runtime.captured import CapturedGraph
from remat.runtime.footprint import gradient_bytes
from remat.runtime.shapes import Sizes
from remat.runtime.step import Event, Kind


class Gradients(NamedTuple):
    """What becomes of the weights' gradients in a step."""

    carried: int = 0  # bytes that an earlier pass has left, which this one adds to
    are_hooked: bool = False  # and so may be taken away as soon as they are made

    @classmethod
    def of(cls, weights: Sequence[torch.Tensor], model: DeviceModel) -> "Gradients":
        return cls(gradient_bytes(weights, model), any(map(autograd.has_optimizer_hook, weights)))

    @property
    def may_leave(self) -> bool:
        return bool(self.carried or self.are_hooked)


class PieceCall(NamedTuple):
    """One piece in the chain. What it reads and makes are nodes of the whole graph."""

    graph: CapturedGraph
    remap: FqnRemap  # from the first of the equal pieces to this one
    reads: list[fx.Node]
    makes: list[fx.Node]


@dataclass(eq=False)
class Split:
    """The pieces of a graph, in the order of forward."""

    pieces: list[PieceCall]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    annotations: dict[fx.Node, Annotation]  # of the values that are passed between pieces

    def __post_init__(self) -> None:
        self.readers: dict[fx.Node, list[int]] = defaultdict(list)
        for index, piece in enumerate(self.pieces):
            for node in piece.reads:
                self.readers[node].append(index)
        self._dying: list[list[fx.Node]] = [[] for _ in self.pieces]
        for node in self.annotations.keys() - set(self.outputs):
            self._dying[self.readers[node][-1]].append(node)

    def run(self, args: Sequence[Any], call: Callable[[PieceCall, list[Any]], Any]) -> Any:
        values = dict(zip(self.inputs, args, strict=True))
        for piece, dying in zip(self.pieces, self._dying, strict=True):
            operands = [values[node] for node in piece.reads]
            values.update(zip(piece.makes, call(piece, operands), strict=True))
            for node in dying:
                del values[node]
        return tuple(values[node] for node in self.outputs)

    @functools.cached_property
    def keys(self) -> list[tuple[CapturedGraph, int]]:
        """Returns each piece's graph, and how often that has run before it."""
        counts, keys = Counter[CapturedGraph](), []
        for piece in self.pieces:
            keys.append((piece.graph, counts[piece.graph]))
            counts[piece.graph] += 1
        return keys

    @property
    def events(self) -> tuple[Event, ...]:
        """Returns the events of a step that is only this graph."""
        calls = range(len(self.pieces))
        forward = (Event(Kind.FORWARD, call) for call in calls)
        backward = (Event(Kind.BACKWARD, call) for call in reversed(calls))
        return *forward, *backward, Event(Kind.END_OF_BACKWARD)

    def trace(self, bounds: Sizes, gradients: Gradients) -> Trace:
        """Returns what a step that is only this graph holds, whatever the plans of the pieces.

        A piece has three moments: its forward, its backward, and the handing on of its gradients.
        """
        count = len(self.pieces)
        backward = [3 * count - 2 - 2 * index for index in range(count)]
        seen, lasting = _Totals(3 * count), _Totals(3 * count)
        seen.add(allocator_of(self.pieces[0].graph.device).scalars, count)
        with aot.planning_for(bounds):
            self._add_results(seen, backward)
            self._add_input_gradients(seen, lasting, backward, gradients)
        pairs = zip(seen.totals(), lasting.totals(), strict=True)
        moments = tuple(Moment(*pair, carried=gradients.carried) for pair in pairs)
        return Trace(moments, tuple(Span(index, end) for index, end in enumerate(backward)))

    def size_of(self, node: fx.Node, *, of_storage: bool = True) -> int:
        """Returns the bytes of a value or, if not `of_storage`, of its gradient."""
        device = self.pieces[0].graph.device
        tensors = dynamo.tensors_of(node) if of_storage else _with_gradient(node)
        here = [tensor for tensor in dynamo.plain_parts(tensors) if tensor.device == device]
        sizes = (
            nodes.storage_bytes(t) if of_storage else t.numel() * t.element_size() for t in here
        )
        return sum(allocator_of(device).bound(aot.size_hint(size)) for size in sizes)

    def _add_results(self, seen: "_Totals", backward: list[int]) -> None:
        """Adds each piece's results, which its own plan may save, and the gradients that await it."""
        returned = {storage_id(t) for node in self.outputs for t in dynamo.tensors_of(node)}
        counted = {storage_id(t) for node in self.inputs for t in dynamo.tensors_of(node)}
        for index, piece in enumerate(self.pieces):
            for node in piece.makes:
                if keys := set(map(storage_id, dynamo.tensors_of(node))) - counted:
                    stop = None if keys & returned else backward[index] + 1
                    seen.add(self.size_of(node), index + 1, stop)
                    counted |= keys
                if node in self.annotations:
                    size = self.size_of(node, of_storage=False)
                    moments = [backward[reader] for reader in self.readers[node]]
                    _add_sum(seen, seen, size, moments, backward[index])

    def _add_input_gradients(
        self, seen: "_Totals", lasting: "_Totals", backward: list[int], gradients: Gradients
    ) -> None:
        sizes = {node: self.size_of(node, of_storage=False) for node in self.inputs}
        weights = {node for node in sizes if isinstance(dynamo.example_of(node), nn.Parameter)}
        leave = gradients.are_hooked or gradients.carried >= sum(sizes[node] for node in weights)
        added = {piece.reads[at] for piece in self.pieces for at in piece.graph.in_place}
        for node, size in sizes.items():
            moments = [backward[index] for index in self.readers.get(node, ())]
            if moments and node not in added:
                totals, is_gone = (lasting, leave) if node in weights else (seen, False)
                _add_sum(totals, seen, size, moments, max(moments) + 2 if is_gone else None)


class _Totals:
    """Sums of bytes that are each held over a range of moments."""

    def __init__(self, length: int) -> None:
        self._changes = [0] * (length + 1)

    def add(self, nbytes: int, start: int, stop: int | None = None) -> None:
        self._changes[start] += nbytes
        self._changes[-1 if stop is None else stop] -= nbytes

    def totals(self) -> list[int]:
        return list(accumulate(self._changes[:-1]))


def _add_sum(
    held: _Totals, passing: _Totals, size: int, terms: list[int], stop: int | None
) -> None:
    """Adds a gradient that autograd sums from the backwards at these moments, and holds until `stop`."""
    first, *others = sorted(terms)
    held.add(size, first + 1, stop)
    for moment in others:
        passing.add(2 * size, moment + 1, moment + 2)  # the new term, and the new sum


def _with_gradient(node: fx.Node) -> list[torch.Tensor]:
    return [tensor for tensor in dynamo.tensors_of(node) if tensor.requires_grad]
