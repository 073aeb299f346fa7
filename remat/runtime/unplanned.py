"""Counts a graph that has no backward against the budget, and slices it if it would not fit."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import fx

from remat._torch import aot, dynamo, storage_id, tree_leaves
from remat._torch.snapshot import CompileSnapshot
from remat.compile.driver import Code
from remat.compile.no_backward import compile_sliced
from remat.compile.target import Target
from remat.device.allocator import allocator_of
from remat.device.memory import main_device
from remat.graph.annotations import source_line
from remat.graph.nodes import storage_bytes
from remat.plan.objective import PeakLimit
from remat.runtime.shapes import FULL_HEADROOM, Shapes, Sizes, covers


class _Sliced(NamedTuple):
    code: Code
    bounds: Sizes  # up to which its peak holds
    peak: int
    is_least: bool  # that these sizes can have


class UnplannedGraph:
    """One of Dynamo's graphs, taken to run op by op and to free each result after its last use."""

    def __init__(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.shapes, self._length = Shapes(gm, inputs), len(gm.graph.nodes)
        device = main_device(dynamo.example_tensors(gm))
        self._allocator, self._peaks = allocator_of(device), dict[tuple[int, ...], int]()
        self.line = next(filter(None, map(source_line, gm.graph.nodes)), "an unknown line")
        self.holds_backward = any(n.target is torch.autograd.grad for n in gm.graph.nodes)
        first: dict[int | None, tuple[int, Any]] = {}
        last: dict[int | None, int] = {}
        for position, node in enumerate(gm.graph.nodes):
            values = tree_leaves([dynamo.example_of(n) for n in (node, *node.all_input_nodes)])
            for tensor in (value for value in values if isinstance(value, torch.Tensor)):
                key = storage_id(tensor)
                is_made = node.op.startswith("call_") and tensor.device == device and key
                first.setdefault(key, (position, storage_bytes(tensor) if is_made else 0))
                last[key] = position
        self._lifetimes = [(born, last[key], size) for key, (born, size) in first.items()]

    def peak(self, sizes: Sizes) -> int:
        if (key := tuple(sizes.values())) not in self._peaks:
            changes = [0] * (self._length + 1)
            with aot.planning_for(sizes):
                for born, last, size in self._lifetimes:
                    nbytes = self._allocator.bound(aot.size_hint(size))
                    changes[born] += nbytes
                    changes[last + 1] -= nbytes
            self._peaks[key] = max(accumulate(changes))
        return self._peaks[key]


class SlicedToFit:
    """Runs a graph that needs no gradient whole where there is room, and otherwise in slices."""

    def __init__(
        self, gm: fx.GraphModule, inputs: Sequence[Any], graph: UnplannedGraph, target: Target
    ) -> None:
        self._graph, self._target = graph, target
        self._gm, self._snapshot = gm, CompileSnapshot(inputs)
        self._sliced: list[_Sliced] = []

    def code_for(self, sizes: Sizes, room: int) -> tuple[Code, int]:
        """Returns the code for a call that has so many bytes left of the budget, and its peak."""
        if (peak := self._graph.peak(sizes)) <= room:
            return self._whole, peak
        shapes = self._graph.shapes
        for bounds in (shapes.widen(sizes, FULL_HEADROOM), sizes):
            known = self._leanest(sizes)
            if known and known.peak <= room:
                break
            # Only smaller bounds could improve on a least peak, and at most in proportion.
            growth = shapes.growth(sizes, known.bounds) if known else 1
            if not (known and known.is_least) or (bounds is sizes and known.peak / growth <= room):
                self._sliced.append(self._compile_sliced(bounds, room))
        known = self._leanest(sizes)
        assert known is not None
        return known.code, known.peak

    def _leanest(self, sizes: Sizes) -> _Sliced | None:
        suited = (each for each in self._sliced if covers(each.bounds, sizes))
        return min(suited, key=lambda each: (each.peak, not each.is_least), default=None)

    @functools.cached_property
    def _whole(self) -> Code:
        code = self._snapshot.call(self._target.front_end, aot.copy_module(self._gm))
        return self._snapshot.guarded(code, self._gm)

    def _compile_sliced(self, bounds: Sizes, room: int) -> _Sliced:
        """Aims at half of the room. That costs little, and leaves the rest to other graphs."""
        objective = PeakLimit(max(room // 2, 1))
        with aot.planning_for(bounds):
            copy = aot.copy_module(self._gm)
            code, peak = self._snapshot.call(compile_sliced, self._target, objective, copy)
        return _Sliced(self._snapshot.guarded(code, self._gm), bounds, peak, peak > room)
