"""Counts the memory that a step's tensors hold, without touching the allocator or a profiler.

PyTorch keeps no count on the CPU, and on an accelerator its peak counter belongs to the user.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from remat._torch import autograd, inner_tensors
from remat.device.model import DeviceModel


@dataclass(eq=False)
class _Entry:
    ref: weakref.ref[torch.UntypedStorage]
    bytes_before: int  # the most that it may have had as the step began
    is_planned: bool = False  # a graph saved it, and so it is counted with that graph's plan
    is_gradient: bool = False
    is_left_over: bool = False  # from an earlier step, though this one may free it
    weight: weakref.ref[torch.Tensor] | None = None  # whose gradient it was as the step began

    def nbytes(self) -> int:
        storage = self.ref()
        return 0 if storage is None else storage.nbytes()


@dataclass(frozen=True)
class Sample:
    """The storages that were alive at one moment, with their sizes."""

    sizes: dict[_Entry, int]
    gradient_bytes: int

    def beyond(self, other: Sample) -> int:
        """Returns the bytes of the storages that the other sample lacks."""
        lacking = (entry for entry in self.sizes if entry not in other.sizes)
        return sum(self.sizes[entry] for entry in lacking if not entry.is_left_over)


class StorageTracker:
    """Follows storages by weak reference. One that outlives the step was there before it, unless
    the step is known to have made it."""

    def __init__(self, model: DeviceModel) -> None:
        self._device, self._bound = model.device, model.allocator.bound
        self._entries: dict[int, _Entry] = {}

    def begin(self, is_of_this_step: Callable[[Any], bool]) -> None:
        """Takes stock as the first graph is called. The function is asked about autograd nodes."""
        tensors = _tensors_in_python()
        self.note(tensors)
        results = (t for t in tensors if _is_computed(t) and not is_of_this_step(_root(t).grad_fn))
        for storage in self._storages(results):
            self._entry(storage, is_new=False).is_left_over = True
        for weight in (t for t in tensors if type(t) is nn.Parameter and t.is_leaf):
            for storage in self._storages([weight.grad]):
                entry = self._entry(storage, is_new=False)
                entry.is_left_over, entry.weight = True, weakref.ref(weight)

    def search(self) -> None:
        """Finds what Python code has made and holds. This walks the heap, so it takes a while."""
        self.note(_tensors_in_python(), are_new=True)

    def note(self, tensors: Iterable[object], *, are_new: bool = False) -> None:
        for storage in self._storages(tensors):
            self._entry(storage, are_new)

    def note_operands(self, tensors: Iterable[object]) -> None:
        """Notes the operands of this step's ops. One that has a history was made by the step."""
        for tensor in tensors:
            for storage in self._storages([tensor]):
                entry = self._entry(storage, is_new=False)
                if _is_computed(tensor):
                    entry.bytes_before, entry.is_left_over = 0, False

    def note_saved_by_graph(self, tensors: Iterable[object]) -> None:
        for storage in self._storages(tensors):
            if self._find(storage) is None:
                self._entry(storage, is_new=True).is_planned = True

    def note_gradients(self, tensors: Iterable[object]) -> None:
        """Notes gradients. They count even if they existed, since the next step may start with none."""
        for storage in self._storages(tensors):
            self._entry(storage, is_new=True).is_gradient = True

    def sample(self, *, without: Iterable[object] = ()) -> Sample:
        left_out = {self._find(storage) for storage in self._storages(without)}
        self._entries = {key: e for key, e in self._entries.items() if e.ref() is not None}
        entries = [e for e in self._entries.values() if not (e.is_planned or e in left_out)]
        sizes = {entry: entry.nbytes() for entry in entries if not entry.is_gradient}
        return Sample(sizes, sum(self._bound(e.nbytes()) for e in entries if e.is_gradient))

    def held(self, sample: Sample) -> int:
        """Returns a sample's bytes above what was held before the step, which must have ended."""
        return sum(
            self._bound(max(size - min(entry.bytes_before, entry.nbytes()), 0))
            for entry, size in sample.sizes.items()
            if not entry.is_left_over
        )

    def carried(self, sample: Sample, weights: Collection[int]) -> int:
        """Returns a sample's bytes of earlier steps' gradients, for the weights with these ids."""
        owned = ((entry.weight(), size) for entry, size in sample.sizes.items() if entry.weight)
        return sum(self._bound(size) for weight, size in owned if id(weight) in weights)

    def unknown(self, tensors: Iterable[object]) -> dict[int, int]:
        """Returns the sizes of those storages that are not counted so far, by their ids."""
        found = ((storage, self._find(storage)) for storage in self._storages(tensors))
        return {id(s): self._bound(s.nbytes()) for s, e in found if e is None or e.is_left_over}

    def _find(self, storage: torch.UntypedStorage) -> _Entry | None:
        entry = self._entries.get(id(storage))
        return entry if entry is not None and entry.ref() is storage else None

    def _entry(self, storage: torch.UntypedStorage, is_new: bool) -> _Entry:
        bytes_before = 0 if is_new else storage.nbytes()
        entry = self._find(storage) or _Entry(weakref.ref(storage), bytes_before)
        self._entries[id(storage)] = entry
        return entry

    def _storages(self, tensors: Iterable[object]) -> Iterator[torch.UntypedStorage]:
        for tensor in inner_tensors(tensors):
            if tensor.device == self._device:
                yield tensor.untyped_storage()


def _tensors_in_python() -> list[torch.Tensor]:
    """Finds every live tensor by scanning the Python heap, which takes time in proportion to it."""
    kinds = torch.Tensor, nn.Parameter
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]


def _is_computed(tensor: object) -> bool:
    """Returns whether an op made the tensor's memory, as none did for a view of a weight."""
    if not isinstance(tensor, torch.Tensor):
        return False
    return _root(tensor).grad_fn is not None


def _root(tensor: torch.Tensor) -> torch.Tensor:
    base = autograd.base_of(tensor)
    return tensor if base is None else base
