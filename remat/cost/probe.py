"""Runs one of a graph's ops on stand-in tensors, to measure it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import fx

from remat._torch import OpOverload, aot, tree_leaves, tree_map, tree_map_only
from remat._torch.autograd import with_flags
from remat._torch.settings import library_settings
from remat.cost.contents import Contents, demanding, depends_on_contents
from remat.graph import nodes

T = TypeVar("T")


@dataclass(frozen=True)
class TensorMeta:
    """A tensor's layout, dtype and device, which are enough to make another like it."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    # A kernel copies an operand to resolve these flags. Stored timings are named without them.
    is_conj: bool = field(default=False, repr=False)
    is_neg: bool = field(default=False, repr=False)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorMeta:
        size, stride = (tuple(map(aot.size_hint, s)) for s in (tensor.shape, tensor.stride()))
        return cls(size, stride, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())

    @property
    def elements(self) -> int:
        if 0 in self.size:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize


class KernelProbe:
    """A call of an op with each tensor replaced by its metadata. Equal probes use equal resources."""

    def __init__(self, op: OpOverload, operands: Any, device: torch.device) -> None:
        self.op, self.device = op, device
        hinted = tree_map(aot.size_hint, operands)
        self.operands = tree_map_only(torch.Tensor, TensorMeta.of, hinted)
        settings = device, torch.get_num_threads(), library_settings()
        self._key = op, repr(self.operands), tuple(self.specs), settings

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KernelProbe) and self._key == other._key

    def describe(self) -> str:
        """Returns a key for the call that omits the device's index, so that all ranks agree on it."""
        return re.sub(r", index=\d+", "", f"{self.op}{self.operands}")

    @property
    def specs(self) -> list[TensorMeta]:
        return [leaf for leaf in tree_leaves(self.operands) if isinstance(leaf, TensorMeta)]

    def try_all_contents(self, watch: Callable[[Callable[[], object]], T]) -> list[T]:
        """Returns what `try_out` gives for plain stand-ins, and for any that may take more memory."""
        trials = {}, *demanding(self.op, aot.by_name(self.op, *self.operands))
        outcomes = (self.try_out(watch, contents) for contents in trials)
        return [outcome for outcome in outcomes if outcome is not None]

    def try_out(
        self, watch: Callable[[Callable[[], object]], T], contents: Contents | None = None
    ) -> T | None:
        """Returns `watch(run)` for a `run` that calls the op, or None if stand-ins do not suit it.

        A thread of its own is free of the tracing modes, autocast and profiler of the caller's. Running
        out of memory says nothing about the op, so that error is raised.
        """

        def work() -> T:
            torch.get_num_threads()  # makes this thread adopt the process's setting
            args, kwargs = self._stand_ins(contents or {})
            devices = [] if self.device.type == "cpu" else [self.device]
            with torch.random.fork_rng(devices), torch.no_grad():
                return watch(lambda: self.op(*args, **kwargs))

        with ThreadPoolExecutor(1) as thread:
            error = (outcome := thread.submit(work)).exception()
        if isinstance(error, torch.OutOfMemoryError):
            raise torch.OutOfMemoryError(str(error))  # a new one, whose frames hold no stand-in
        is_unsuited = isinstance(error, (RuntimeError, IndexError, ValueError, TypeError))
        return None if is_unsuited else outcome.result()

    def _stand_ins(self, contents: Contents) -> Any:
        """Makes the operands. On a GPU, read-only ones share memory, to take less than the real op."""
        is_shared = self.device.type != "cpu" and not aot.is_mutable(self.op)
        by_size = sorted(self.specs, key=lambda spec: spec.elements) if is_shared else []
        largest = {(spec.dtype, spec.device): spec for spec in by_size}
        shared = {kind: _memory_for(spec) for kind, spec in largest.items()}

        def stand_in(spec: TensorMeta) -> torch.Tensor:
            if id(spec) in contents:
                memory = contents[id(spec)].make(spec.elements, spec.dtype, spec.device)
            else:
                memory = shared[spec.dtype, spec.device] if is_shared else _memory_for(spec)
            return with_flags(memory.as_strided(spec.size, spec.stride), spec.is_conj, spec.is_neg)

        return tree_map_only(TensorMeta, stand_in, self.operands)


def _memory_for(spec: TensorMeta) -> torch.Tensor:
    """Allocates zeros, which are valid indices, or for floats ones: valid probabilities and divisors."""
    fill = 1 if spec.dtype.is_floating_point or spec.dtype.is_complex else 0
    return torch.full((spec.elements,), fill, dtype=spec.dtype, device=spec.device)


def operands_of(node: fx.Node) -> Any:
    """Returns a node's positional and keyword arguments, as they were traced."""
    return fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))


def probe_of(node: fx.Node, device: torch.device, operands: Any = None) -> KernelProbe | None:
    """Returns a probe for a node that is safe to run. A user's own op is not: it may count calls."""
    op = node.target
    is_aten = isinstance(op, OpOverload) and op.namespace == "aten"
    if not is_aten or device.type not in ("cpu", "cuda") or not nodes.tensors(node):
        return None
    if node.meta.get("unbacked_bindings") and not depends_on_contents(op):
        return None
    if nodes.has_effect(node) and not aot.is_mutable(op):
        return None
    operands = operands or operands_of(node)
    given = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)]
    if any(tensor.layout is not torch.strided for tensor in given):
        return None
    assert isinstance(op, OpOverload)
    call = KernelProbe(op, operands, device)
    needed = sum(spec.nbytes for spec in call.specs) + nodes.nbytes(node)
    return None if device.type == "cpu" and needed > _physical_bytes() // 4 else call


def _physical_bytes() -> int:
    """Returns the machine's total memory. Free memory would tie plans to whatever else is running."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
