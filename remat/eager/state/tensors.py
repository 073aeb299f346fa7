"""Lets a replay see the contents that tensors had in forward, and keeps it from changing them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import ref

import torch
from torch import nn

from remat._torch import autograd, storage_id
from remat.eager.state import journal
from remat.eager.state.history import History
from remat.eager.state.journal import Journal, Recorder
from remat.eager.state.reachable import ReachableState
from remat.eager.switches import local

_SMALL_BYTES = 64 * 1024
_Lazy = nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]


class Watched:
    """A tensor that a region may read or write. A small one is copied, and a large one journaled."""

    copy: torch.Tensor | None = None
    journal: Journal | None = None
    written = is_small = is_large = False

    def __init__(self, name: object, tensor: torch.Tensor, *, is_fixed: bool = False) -> None:
        self.name, self.ref, self.is_lazy = name, ref(tensor), isinstance(tensor, _Lazy)
        self.version = 0 if self.is_lazy else autograd.version(tensor)
        self.requires_grad = tensor.requires_grad
        if type(tensor) is torch.Tensor and not is_fixed and _has_data(tensor):
            self.is_small = tensor.nbytes <= _SMALL_BYTES
            self.is_large = not self.is_small
            self.copy = tensor.clone() if self.is_small else None

    def has_new_version(self) -> bool:
        tensor = self.ref()
        return tensor is not None and autograd.version(tensor) != self.version

    def differs(self) -> bool:
        """Returns whether the tensor has changed. BatchNorm and `.data` write with no new version."""
        tensor = self.ref()
        changed = tensor is not None and autograd.version(tensor) != self.version
        changed |= self.has_seen_writes
        if tensor is None or self.copy is None or changed:
            return changed
        if not tensor.is_cpu:  # comparing would stall the accelerator
            return self.is_small and not tensor.requires_grad
        return not torch.equal(tensor, self.copy)

    @property
    def has_seen_writes(self) -> bool:
        """Returns whether its journal has writes that the region made."""
        return bool(self.journal and self.journal.writes)

    @property
    def can_be_rewound(self) -> bool:
        return self.copy is not None or self.has_seen_writes

    def stand_in(self, *, as_it_is_now: bool = False) -> torch.Tensor:
        """Returns a tensor that the replay may write to in place of this one. It is no leaf."""
        if self.copy is None and self.journal and self.journal.alias is not None:
            return autograd.writable_alias(self.journal.alias, self.requires_grad)
        source = self.ref() if as_it_is_now or self.copy is None else None
        source = self.copy if source is None else source
        assert source is not None
        with autograd.Unobserved():
            copy = source.clone()
        return autograd.writable_alias(copy, True) if self.requires_grad else copy


class Tensors:
    """The tensors that one call of a region can reach. Weights are watched, but never rewound."""

    def __init__(
        self, inputs: list[torch.Tensor], reachable: ReachableState, history: History
    ) -> None:
        self._history, fixed = history, reachable.fixed
        with autograd.Unobserved():
            self.inputs = [Watched("an input", tensor) for tensor in inputs]
            self._state = [Watched(n, t, is_fixed=id(t) in fixed) for n, t in reachable.tensors]
            large = [watched for watched in self._state if watched.is_large]
            copied = [watched for watched in self.inputs if watched.is_large]
            if history.writes_unseen or (reachable.has_compiled_code and not history.is_learnt):
                copied += large
            else:
                # Compiled code may overwrite an activation. Its gradient will take as much as a copy.
                is_unknown = not (history.is_learnt or history.changes_large)
                copied = [watched for watched in copied if is_unknown and watched.requires_grad]
            for watched in copied:
                watched.copy = watched.ref().clone()  # type: ignore[union-attr]
        # A write through `.data` leaves no trace, so code that may make one is always watched.
        is_wary = history.changes_large or not history.is_learnt
        large = large if is_wary or "data" in reachable.names else []
        journaled = [*large, *(watched for watched in self.inputs if watched.is_large and is_wary)]
        self._journals: dict[Journal, Watched] = {}
        for watched in journaled if not local.recomputing else ():
            watched.journal = Journal(watched.ref())  # type: ignore[arg-type]
            self._journals[watched.journal] = watched
        self._checked = [watched.journal for watched in large if watched.journal and is_wary]
        self.recorder: Recorder | None = None
        self._undone: set[int | None] = set()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Runs around forward, and then drops all copies but of what it wrote, and of small state."""
        if self._journals:
            with Recorder([*self._journals], self._checked, is_replay=False) as recorder:
                yield
            for each in self._journals:
                each.writes, each.reads = recorder.writes[each], recorder.reads.get(each, {})
                each.close()
        else:
            yield
        with autograd.Unobserved():
            self._state = [each for each in map(_once_made, self._state) if not each.is_lazy]
            for watched in (*self.inputs, *self._state):
                watched.written |= watched.differs()
                if watched.written and watched.is_large:
                    is_seen = watched.has_seen_writes
                    self._history.changes_large = True
                    self._history.writes_unseen |= watched.journal is not None and not is_seen
                    watched.copy = (
                        None if is_seen and not self._history.writes_unseen else watched.copy
                    )
        for watched in self.inputs:
            watched.copy = watched.copy if watched.written else None
        for watched in self._state:
            watched.copy = watched.copy if watched.written or watched.is_small else None

    @property
    def were_written(self) -> bool:
        return any(watched.written for watched in self._state)

    def lost(self) -> dict[int | None, Watched]:
        """Returns the tensors that others have overwritten, and that cannot be checked, by storage."""
        suspect = (
            w for w in self._state if w.copy is None and not w.is_lazy and w.has_new_version()
        )
        found = [
            w for w in suspect if not (w.is_large and (w.written or w.journal in self._checked))
        ]
        return {storage_id(t): w for w in found if (t := w.ref()) is not None}

    def stand_ins(self, *, as_they_are_now: bool) -> dict[int, torch.Tensor]:
        """Returns what the replay is to use in place of some tensors, by their ids."""
        with autograd.Unobserved():
            copied = (w for w in self._state if w.copy is not None or (w.is_large and w.written))
            stale = [w for w in copied if w.written or (not as_they_are_now and w.differs())]
        pairs = ((watched.ref(), watched) for watched in stale)
        return {id(t): w.stand_in(as_it_is_now=as_they_are_now) for t, w in pairs if t is not None}

    @contextlib.contextmanager
    def revisited(self, *, as_they_are_now: bool) -> Iterator[None]:
        """Rewinds the large tensors, and weights that have been frozen or thawed."""
        held = ((w.ref(), w.requires_grad) for w in self._state)
        toggled = [t for t, was in held if type(t) is nn.Parameter and t.requires_grad != was]
        _toggle(toggled)
        try:
            with (
                self._journals_undone(as_they_are_now)
                if self._journals
                else contextlib.nullcontext()
            ):
                yield
        finally:
            _toggle(toggled)

    def detached(self, saved: torch.Tensor) -> torch.Tensor:
        """Returns a tensor that the replay saved, as a copy if its memory is about to change."""
        if not self._undone or storage_id(saved) not in self._undone:
            return saved
        with autograd.Unobserved():
            return saved.clone()

    def misread(self) -> Watched | None:
        """Returns a tensor that was overwritten outside any region, just where the replay read it."""
        found = self.recorder and self.recorder.first_difference()
        return self._journals[found] if found else None

    @contextlib.contextmanager
    def _journals_undone(self, only_inputs: bool) -> Iterator[None]:
        chosen = [j for j, w in self._journals.items() if not only_inputs or w in self.inputs]
        parts = {each.storage: each.parts() for each in reversed(chosen)}
        doubtful = [each for each in self._checked if not each.is_complete()]
        self._undone = {each.storage for each in self._journals if each.writes or each.parts()}
        self._history.changes_large |= bool(doubtful or self._undone)
        self.recorder = recorder = Recorder([*self._journals], doubtful, is_replay=True)
        with journal.undone([part for each in parts.values() for part in each]):
            try:
                with recorder:
                    yield
            finally:
                journal.undo(recorder.parts)
                recorder.parts.clear()


def is_copied(tensor: torch.Tensor) -> bool:
    """Returns whether each region that can reach a tensor takes a copy of it."""
    return type(tensor) is torch.Tensor and _has_data(tensor) and tensor.nbytes <= _SMALL_BYTES


def _once_made(watched: Watched) -> Watched:
    """Begins to watch a lazy module's tensor anew, now that forward may have made it."""
    if not watched.is_lazy or (tensor := watched.ref()) is None:
        return watched
    made = Watched(watched.name, tensor)
    made.written = made.copy is not None
    return made


def _toggle(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(not parameter.requires_grad)


def _has_data(tensor: Any) -> bool:
    """Returns whether a tensor is dense, and has memory now. FSDP frees that of its views."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_dense and autograd.has_memory(tensor)
