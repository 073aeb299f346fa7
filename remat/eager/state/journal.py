"""Rewinds large tensors in place, from copies of only the parts that regions have overwritten.

Each storage has a chain of such writes, oldest first. A region holds on to the link at which it began,
and so to all later ones. Its replay undoes them, runs, and then does them again.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from remat._torch import SAC_IGNORED_OPS, autograd, is_view_op, reserve_storage_id, storage_id
from remat.device.digest import digests
from remat.eager.modes import Mode, tensors_in
from remat.eager.samples import differ
from remat.ops import name_of

aten = torch.ops.aten

_BY_INDEX = "index_copy_", "index_add_", "index_fill_", "index_reduce_"
_BY_SCATTER = "scatter_", "scatter_add_", "scatter_reduce_"


class _Part:
    """The elements that one op writes, and what they hold on the other side of that write."""

    def __init__(self, op: Any, args: Any, tensor: torch.Tensor) -> None:
        target, name = tensor.data, name_of(op) if tensor is args[0] else ""
        self._read: Callable[[], torch.Tensor] = target.clone
        self._write: Callable[[torch.Tensor], object] = target.copy_
        if name in _BY_INDEX or name in _BY_SCATTER:
            place = args[1], args[2].to(torch.int64, copy=True)
            read, write = (
                (target.index_select, target.index_copy_)
                if name in _BY_INDEX
                else (target.gather, target.scatter_)
            )
            self._read, self._write = lambda: read(*place), lambda old: write(*place, old)
        elif name in ("index_put_", "_index_put_impl_"):
            indices = [None if index is None else index.clone() for index in args[1]]
            self._read = lambda: aten.index(target, indices)
            self._write = lambda old: aten.index_put_(target, indices, old)
        self._other = self._read()

    def swap(self) -> None:
        present = self._read()
        self._write(self._other)
        self._other = present


@dataclass
class _Link:
    version: int  # of the tensor, when a region last left it
    part: _Part | None = None
    next: _Link | None = None
    follows_a_gap: bool = False  # a write that no region made


class Journal:
    """The writes to one large tensor, from the start of one region on."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage, self.writes = storage_id(tensor), 0
        self._reserved = reserve_storage_id(tensor)  # which may be freed before a replay
        self.alias: torch.Tensor | None = None  # of a tensor that the region has written
        self.reads: dict[Any, torch.Tensor] = {}  # digests, by what was read and when
        self._tensor, self._ends = weakref.ref(tensor), vars(tensor.untyped_storage())
        last = self._ends.get("remat_last_write", lambda: None)()
        self._first = self._append(_Link(autograd.version(tensor)), after=last)
        self._first.follows_a_gap = last is not None and last.version != self._first.version

    def add(self, part: _Part) -> None:
        last = self._last
        last.part = part
        self._append(_Link(last.version), after=last)

    def close(self) -> None:
        if (tensor := self._tensor()) is not None:
            self._last.version = autograd.version(tensor)
            self.alias = tensor.data if self.writes else None

    def is_complete(self) -> bool:
        """Returns whether regions have made every write since this one began."""
        links, tensor = list(self._links()), self._tensor()
        is_current = tensor is None or autograd.version(tensor) == links[-1].version
        return is_current and not any(link.follows_a_gap for link in links[1:])

    def parts(self) -> list[_Part]:
        return [link.part for link in self._links() if link.part]

    @property
    def _last(self) -> _Link:
        return self._ends["remat_last_write"]()

    def _append(self, link: _Link, after: _Link | None) -> _Link:
        if after is not None:
            after.next = link
        self._ends["remat_last_write"] = weakref.ref(link)
        return link

    def _links(self) -> Iterator[_Link]:
        link: _Link | None = self._first
        while link is not None:
            yield link
            link = link.next


class Recorder(Mode):
    """Copies what each op is about to overwrite, and takes digests of what it reads."""

    def __init__(self, journals: list[Journal], checked: list[Journal], *, is_replay: bool) -> None:
        super().__init__()
        self.parts: list[_Part] = []  # of a replay, whose writes are only to be undone
        self.reads: dict[Journal, dict[Any, torch.Tensor]] = {journal: {} for journal in checked}
        self.writes = dict.fromkeys(journals, 0)
        self._is_replay = is_replay
        self._by_storage: dict[int | None, list[Journal]] = {}
        for journal in journals:
            self._by_storage.setdefault(journal.storage, []).append(journal)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in SAC_IGNORED_OPS and not is_view_op(func):
            for tensor in tensors_in(args, kwargs):
                if type(tensor) is torch.Tensor and storage_id(tensor) in self._by_storage:
                    with autograd.Unobserved():
                        self._note(func, args, kwargs, tensor)
        return func(*args, **kwargs)

    def _note(self, op: Any, args: Any, kwargs: Any, tensor: torch.Tensor) -> None:
        journals = self._by_storage[storage_id(tensor)]
        if torch.Tag.inplace_view in getattr(op, "tags", ()):
            return
        is_statistic = "batch_norm" in name_of(op) and tensor.dim() == 1  # written undeclared
        if is_statistic or any(each is tensor for each in autograd.written_by(op, args, kwargs)):
            (self.parts.append if self._is_replay else journals[0].add)(_Part(op, args, tensor))
            for journal in journals:
                self.writes[journal] += 1
        elif (reads := self.reads.get(journals[0])) is not None:
            key = tensor.storage_offset(), tensor.shape, tensor.stride(), self.writes[journals[0]]
            has_plain_bits = not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
            if key not in reads and has_plain_bits:
                reads[key] = digests([tensor])

    def first_difference(self) -> Journal | None:
        """Returns a tensor of which this replay has read other values than forward did."""
        with autograd.Unobserved():
            for journal, reads in self.reads.items():
                shared = ((now, journal.reads.get(key, now)) for key, now in reads.items())
                if any(differ(now, then) for now, then in shared):
                    return journal
        return None


@contextlib.contextmanager
def undone(parts: list[_Part]) -> Iterator[None]:
    """Undoes some writes for the length of a block."""
    undo(parts)
    try:
        yield
    finally:
        undo(parts[::-1])


def undo(parts: list[_Part]) -> None:
    with autograd.Unobserved():
        for part in reversed(parts):
            part.swap()
