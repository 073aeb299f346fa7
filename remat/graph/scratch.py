"""The memory that a kernel takes while it runs, beyond its results.

No formula predicts this: it depends on the library, the strides and the number of threads. So each
distinct built-in op runs once on stand-in tensors, while the allocator is watched.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import fx

from remat._torch import OpOverload, allocations, aot, tree_leaves, tree_map, tree_map_only
from remat.graph import nodes

T = TypeVar("T")

SCRATCH_KEY = "remat_scratch"  # on a node whose scratch space is known


@dataclass(frozen=True)
class Spec:
    """Enough of a tensor to make another like it."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Spec:
        size, stride = (tuple(map(aot.concrete, s)) for s in (tensor.shape, tensor.stride()))
        return cls(size, stride, tensor.dtype, tensor.device)

    @property
    def elements(self) -> int:
        if 0 in self.size:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    def make(self) -> torch.Tensor:
        """Zero is a valid index, and one is a valid probability and divisor."""
        fill = 1 if self.dtype.is_floating_point else 0
        flat = torch.full((self.elements,), fill, dtype=self.dtype, device=self.device)
        return flat.as_strided(self.size, self.stride)


class Call:
    """An op with its tensors replaced by specs. Equal calls need the same resources."""

    def __init__(self, op: OpOverload, operands: Any, device: torch.device) -> None:
        self.op, self.device = op, device
        self.operands = tree_map_only(torch.Tensor, Spec.of, tree_map(aot.concrete, operands))
        self._key = op, repr(self.operands), device, torch.get_num_threads()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key == other._key

    def describe(self) -> str:
        """The same on every rank, whichever of its machine's devices that has."""
        return re.sub(r", index=\d+", "", f"{self.op}{self.operands}")

    @property
    def operand_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves(self.operands) if isinstance(leaf, Spec))

    def try_out(self, watch: Callable[[Callable[[], object]], T]) -> T | None:
        """`watch(run)` for a `run` that calls the op, or None if it cannot run on stand-ins.

        A thread of its own is free of the tracing modes, autocast and profiler of the caller's.
        """

        def work() -> T:
            torch.get_num_threads()  # makes this thread adopt the process's setting
            args, kwargs = tree_map_only(Spec, Spec.make, self.operands)
            devices = [] if self.device.type == "cpu" else [self.device]
            with torch.random.fork_rng(devices), torch.no_grad():
                return watch(lambda: self.op(*args, **kwargs))

        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(work).result()
            except (RuntimeError, IndexError, ValueError, TypeError):
                return None


def call_of(node: fx.Node, device: torch.device, operands: Any = None) -> Call | None:
    """The node as a call that is safe to try out. Users' own ops never are: they may count calls."""
    op = node.target
    if (
        not isinstance(op, OpOverload)
        or op.namespace != "aten"
        or device.type not in ("cpu", "cuda")
    ):
        return None
    if nodes.has_effect(node) or node.meta.get("unbacked_bindings") or not nodes.tensors(node):
        return None
    operands = operands or fx.node.map_arg(
        (node.args, node.kwargs), lambda arg: arg.meta.get("val")
    )
    given = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)]
    if any(tensor.layout is not torch.strided for tensor in given):
        return None
    call = Call(op, operands, device)
    return call if call.operand_bytes + nodes.nbytes(node) < _free_bytes(device) // 2 else None


def scratch_bytes(node: fx.Node, device: torch.device, operands: Any = None) -> int:
    """Measured where that is possible, and otherwise estimated on the high side."""
    if SCRATCH_KEY in node.meta:
        return node.meta[SCRATCH_KEY]
    call = call_of(node, device, operands)
    peak = None if call is None else _measured_peak(call)
    if peak is not None:
        return max(peak - nodes.nbytes(node), 0)
    if bodies := nodes.subgraphs(node):
        return max(_body_bytes(body, device) for body in bodies)
    if not nodes.tensors(node) or aot.is_mutable(node.target) or device.type == "meta":
        return 0
    return max(map(nodes.nbytes, (node, *node.all_input_nodes)))


def rough_bytes(node: fx.Node, device: torch.device, on: torch.device) -> int:
    """Without running anything. Of the common kernels, only the CPU's convolutions take much."""
    convolves = nodes.packet(node) in (
        torch.ops.aten.convolution,
        torch.ops.aten.convolution_backward,
    )
    if convolves and on.type == "cpu":
        return max(map(nodes.nbytes, (node, *node.all_input_nodes))) // 2
    return 0


def _body_bytes(body: fx.Graph, device: torch.device) -> int:
    ops = [n for n in body.nodes if n.op == "call_function"]
    ops = [n for n in ops if not nodes.is_view(n) and not nodes.is_part(n)]
    largest = max((scratch_bytes(op, device) for op in ops), default=0)
    return sum(map(nodes.nbytes, ops)) + largest


@functools.lru_cache(maxsize=4096)
def _measured_peak(call: Call) -> int | None:
    return call.try_out(lambda run: max(accumulate(allocations(run, call.device)), default=0))


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    # Physical memory, not free memory: that would make plans depend on what else is running.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
