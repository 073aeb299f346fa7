"""Reads what a step really holds, without resetting a counter or starting a profiler.

An accelerator's allocator counts what is allocated, and the most that has been. That peak belongs to the
user, so it tells of a step only if it moves during the step, as it does when a step sets a new record.

PyTorch counts nothing on the CPU. There, the tensors that a step has made are looked for among the
garbage collector's youngest objects, which are few. That finds most of what Python code holds.
"""

import gc
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from remat._torch import autograd, cuda, inner_tensors


class Reading(NamedTuple):
    """Lower bounds on the bytes that a step held."""

    held: int = 0  # as the first backward gets to a graph, without that graph's tangents
    peak: int = 0


class AllocatorMeter:
    """Reads a step on an accelerator. Of what is allocated already, `counted` bytes are the step's."""

    def __init__(self, device: torch.device, counted: int) -> None:
        self._device = device
        allocated, self._peak_before = cuda.allocated_and_peak(device)
        self._base, self.reading = allocated - counted, Reading()

    def before_first_backward(self, known: int, tangents: Sequence[Any]) -> None:
        handed = sum(tensor.untyped_storage().nbytes() for tensor in inner_tensors(tangents))
        self.reading = Reading(cuda.allocated_and_peak(self._device)[0] - self._base - handed)

    def after_backward(self) -> None:
        peak = cuda.allocated_and_peak(self._device)[1]
        if peak != self._peak_before:
            self.reading = self.reading._replace(peak=peak - self._base)


class HeapMeter:
    """Reads a step on the CPU."""

    def __init__(self) -> None:
        self._before = [weakref.ref(tensor.untyped_storage()) for tensor in _young_tensors()]
        self.reading = Reading()

    def before_first_backward(self, known: int, tangents: Sequence[Any]) -> None:
        """Adds the new tensors that Python alone holds to the bytes that are `known` to be held."""
        old = {id(ref()) for ref in self._before}
        storages = (t.untyped_storage() for t in _young_tensors() if autograd.is_unshared(t))
        self.reading = Reading(known + sum(s.nbytes() for s in storages if id(s) not in old))

    def after_backward(self) -> None:
        """Does nothing, since no peak is kept on the CPU."""


def _young_tensors() -> list[torch.Tensor]:
    """Returns the CPU tensors that have been made since the last garbage collection."""
    tensors = [each for each in gc.get_objects(0) if type(each) is torch.Tensor]
    return [tensor for tensor in inner_tensors(tensors) if tensor.is_cpu]
