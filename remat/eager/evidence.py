"""Checks that a replay saved what forward saved.

Backward runs forward's own graph and takes only the saved tensors from the replay. So if those agree
the gradients are right, whatever else has changed.
"""

from __future__ import annotations

import ctypes
import zlib
from dataclasses import dataclass
from itertools import compress
from typing import Literal

import torch
from torch import nn

from remat._torch import autograd

Check = Literal["none", "metadata", "samples", "values"]

_SAMPLES = 64
_SMALL_BYTES = 16 * 1024
# Kernels save workspaces as bytes, and leave parts of them unset.
_COMPARED = {torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.int64}


@dataclass(slots=True)
class Exhibit:
    """What is known of one saved tensor."""

    metadata: tuple[torch.Size, torch.dtype, torch.device] | None
    source: str = ""
    sample: torch.Tensor | None = None  # until it joins the others
    place: slice | None = None  # among the samples of its device
    checksum: int | None = None
    overwritten: bool = False  # after it was saved, which plain autograd refuses too


@dataclass(frozen=True)
class Difference:
    text: str
    in_values: bool = False


_Open = tuple[Exhibit, torch.Tensor, int]  # with the tensor's version when it was saved


class Evidence:
    """A tensor is examined once nothing else can write to it, since some are filled after saving."""

    def __init__(self, check: Check) -> None:
        self.exhibits: list[Exhibit] = []
        self._check = check
        self._samples: dict[torch.device, torch.Tensor] = {}
        self._held: list[_Open] = []
        self._large: list[_Open] = []  # let go of as soon as possible

    def add(self, tensor: torch.Tensor, source: str | None = None) -> None:
        """Only a replay gives the `source` line. It holds all its tensors to the end anyway."""
        known = self._check != "none" and not tensor.is_nested
        exhibit = Exhibit(
            (tensor.shape, tensor.dtype, tensor.device) if known else None, source or ""
        )
        self.exhibits.append(exhibit)
        if not _is_activation(tensor):
            return
        if source is not None:
            self._held.append((exhibit, tensor.detach(), autograd.version(tensor)))
            return
        with autograd.Unobserved():
            entry = exhibit, tensor.detach(), autograd.version(tensor)
            if tensor.nbytes <= _SMALL_BYTES:
                self._held.append(entry)
            else:
                self._let_go()
                self._large.append(entry)

    def _let_go(self) -> None:
        storages = [tensor.untyped_storage() for _, tensor, _ in self._large]
        ours = list(map(id, storages))
        shared = [autograd.tensors_using(storage) > ours.count(id(storage)) for storage in storages]
        for entry, in_use in zip(self._large, shared, strict=True):
            if not in_use:
                self._examine(*entry, copy=True)
        self._large = list(compress(self._large, shared))

    def close(self) -> None:
        """Join the samples, so that one comparison, and one wait for an accelerator, covers them."""
        entries, self._held, self._large = self._held + self._large, [], []
        if not entries:
            return
        with autograd.Unobserved():
            for entry in entries:
                self._examine(*entry, copy=False)
            pieces = {device: [joined] for device, joined in self._samples.items()}
            ends = {device: len(joined) for device, joined in self._samples.items()}
            for exhibit in self.exhibits:
                if (sample := exhibit.sample) is not None:
                    device, start = sample.device, ends.get(sample.device, 0)
                    pieces.setdefault(device, []).append(sample)
                    ends[device] = start + sample.shape[0]
                    exhibit.sample, exhibit.place = None, slice(start, ends[device])
            self._samples = {device: torch.cat(samples) for device, samples in pieces.items()}

    def _examine(self, exhibit: Exhibit, tensor: torch.Tensor, version: int, *, copy: bool) -> None:
        exhibit.overwritten = autograd.version(tensor) != version
        if self._check in ("none", "metadata") or tensor.dtype not in _COMPARED or tensor.is_meta:
            return
        # FSDP frees a gathered weight's memory as soon as its module returns.
        stored = tensor.untyped_storage().nbytes()
        if not stored or not tensor.numel():
            return
        sample = _sample(tensor, stored)
        exhibit.sample = sample.clone() if copy else sample
        if self._check == "values":
            flat = tensor.cpu().contiguous()
            exhibit.checksum = zlib.crc32(ctypes.string_at(flat.data_ptr(), flat.nbytes))

    def first_difference(self, replay: Evidence) -> Difference | None:
        counts = len(replay.exhibits), len(self.exhibits)
        if counts[0] != counts[1]:
            return Difference("it saved {} tensors, and forward saved {}".format(*counts))
        pairs = list(zip(self.exhibits, replay.exhibits, strict=True))
        for old, new in pairs:
            if old.metadata != new.metadata:
                change = f"was {_describe(old)} in forward, and is {_describe(new)} now"
                return Difference(f"a tensor saved at {new.source} {change}")
        with autograd.Unobserved():
            theirs = replay._samples
            same = all(d in theirs and s.equal(theirs[d]) for d, s in self._samples.items())
            for old, new in pairs if not same or self._check == "values" else ():
                if old.metadata is None or old.place is None or new.place is None:
                    continue
                _, dtype, device = old.metadata
                before, after = self._samples[device][old.place], theirs[device][new.place]
                if old.checksum != new.checksum or not _agree(before, after, dtype):
                    text = f"a tensor saved at {new.source} has other values than in forward"
                    return Difference(text, in_values=True)
        return None


def _is_activation(tensor: torch.Tensor) -> bool:
    """A weight, or a view of one, is watched by its version instead."""
    plain = type(tensor) is torch.Tensor and type(autograd.base_of(tensor)) is not nn.Parameter
    return plain and tensor.layout is torch.strided and not tensor.is_nested


def _sample(tensor: torch.Tensor, stored_bytes: int) -> torch.Tensor:
    count = tensor.numel()
    if count <= _SAMPLES:
        return tensor.flatten()
    if tensor.nbytes == stored_bytes:
        step = (count // _SAMPLES - 1) | 1  # odd, so as not to stay in one column
        return tensor.as_strided((_SAMPLES,), (step,), 0)
    # Along the diagonal from the first corner of a view towards the last.
    length = min(_SAMPLES, max(tensor.shape))
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    step = sum((size - 1) // (length - 1) * stride for size, stride in strides)
    return tensor.as_strided((length,), (step,))


def _agree(before: torch.Tensor, after: torch.Tensor, dtype: torch.dtype) -> bool:
    """Kernels that add in any order give slightly different results on each run."""
    before, after = before.cpu().double(), after.cpu().double()
    tolerance = 0 if not dtype.is_floating_point else 3e-2 if dtype.itemsize == 2 else 1e-4
    scale = before.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(before, after, tolerance, tolerance * scale, equal_nan=True)


def _describe(exhibit: Exhibit) -> str:
    if exhibit.metadata is None:
        return "a nested tensor"
    shape, dtype, device = exhibit.metadata
    return f"{dtype} of shape {list(shape)} on {device}"
