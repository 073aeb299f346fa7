"""Estimates the peak of a graph that has no backward, and so no plan."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import fx

from remat._torch import aot, dynamo, storage_id, tree_leaves
from remat.device.allocator import allocator_of
from remat.device.memory import main_device
from remat.graph.annotations import source_line
from remat.graph.nodes import storage_bytes
from remat.runtime.shapes import Shapes


class UnplannedGraph:
    """One of Dynamo's graphs, taken to run op by op and to free each result after its last use."""

    def __init__(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._shapes, self._length = Shapes(gm, inputs), len(gm.graph.nodes)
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

    def peak(self, args: Sequence[Any]) -> int:
        sizes = self._shapes.read(args)
        if (key := tuple(sizes.values())) not in self._peaks:
            changes = [0] * (self._length + 1)
            with aot.planning_for(sizes):
                for born, last, size in self._lifetimes:
                    nbytes = self._allocator.bound(aot.size_hint(size))
                    changes[born] += nbytes
                    changes[last + 1] -= nbytes
            self._peaks[key] = max(accumulate(changes))
        return self._peaks[key]
