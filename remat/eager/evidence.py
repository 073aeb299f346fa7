"""Checks that a replay saved what forward saved.

Backward runs forward's own graph and takes only the saved tensors from the replay. So if those agree
the gradients are right, whatever else has changed.
"""

from __future__ import annotations

import ctypes
import zlib
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from remat._torch import autograd
from remat.policy.source import user_line

Check = Literal["none", "metadata", "samples", "values"]

_SAMPLES = 64
# Kernels save workspaces as bytes, and leave parts of them unset.
_COMPARED = {torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.int64}


@dataclass
class Exhibit:
    """What is known of one saved tensor."""

    metadata: tuple[torch.Size, torch.dtype, torch.device] | None
    source: str = ""
    sample: torch.Tensor | None = None
    checksum: int | None = None
    overwritten: bool = False  # after it was saved, which plain autograd refuses too


@dataclass(frozen=True)
class Difference:
    text: str
    in_values: bool = False


class Evidence:
    """A tensor is examined once nothing else can write to it, since some are filled after saving."""

    def __init__(self, check: Check, *, locate: bool = False) -> None:
        self.exhibits: list[Exhibit] = []
        self._check, self._locate = check, locate
        self._open: list[tuple[Exhibit, torch.Tensor, int]] = []

    def add(self, tensor: torch.Tensor) -> None:
        known = self._check != "none" and not tensor.is_nested
        exhibit = Exhibit((tensor.shape, tensor.dtype, tensor.device) if known else None)
        self.exhibits.append(exhibit)
        if self._locate:
            exhibit.source = user_line()
        if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided:
            return
        with autograd.Unobserved():
            if not self._locate:  # a replay holds its tensors to the end anyway
                self._close(everything=False)
            self._open.append((exhibit, autograd.detach(tensor), autograd.version(tensor)))

    def close(self) -> None:
        with autograd.Unobserved():
            self._close(everything=True)

    def _close(self, *, everything: bool) -> None:
        holders: dict[int, int] = {}
        storages = [tensor.untyped_storage() for _, tensor, _ in self._open]
        for storage in storages:
            holders[id(storage)] = holders.get(id(storage), 0) + 1
        still_open = []
        for entry, storage in zip(self._open, storages, strict=True):
            if not everything and autograd.tensors_using(storage) > holders[id(storage)]:
                still_open.append(entry)
            else:
                self._examine(*entry)
        self._open = still_open

    def _examine(self, exhibit: Exhibit, tensor: torch.Tensor, version: int) -> None:
        exhibit.overwritten = autograd.version(tensor) != version
        if self._check in ("none", "metadata") or tensor.dtype not in _COMPARED or tensor.is_nested:
            return
        # FSDP frees a weight's memory as soon as its module returns.
        if tensor.is_meta or not tensor.numel() or not tensor.untyped_storage().nbytes():
            return
        exhibit.sample = _sample(tensor)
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
            identical = _all_equal([(old.sample, new.sample) for old, new in pairs])
            for old, new in pairs:
                if not _agree(old, new, identical):
                    text = f"a tensor saved at {new.source} has other values than in forward"
                    return Difference(text, in_values=True)
        return None


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.numel()
    if count <= _SAMPLES:
        return tensor.flatten().clone()
    if tensor.nbytes == tensor.untyped_storage().nbytes():
        step = (count // _SAMPLES - 1) | 1  # odd, so as not to stay in one column
        return tensor.as_strided((_SAMPLES,), (step,), 0).clone()
    # Along the diagonal from the first corner of a view towards the last.
    length = min(_SAMPLES, max(tensor.shape))
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    step = sum((size - 1) // (length - 1) * stride for size, stride in strides)
    return tensor.as_strided((length,), (step,)).clone()


def _all_equal(pairs: list[tuple[torch.Tensor | None, torch.Tensor | None]]) -> bool:
    """One comparison per device, since each makes an accelerator wait."""
    samples = [(old, new) for old, new in pairs if old is not None and new is not None]
    for device in {old.device for old, _ in samples}:
        olds, news = zip(*(pair for pair in samples if pair[0].device == device), strict=True)
        if [len(old) for old in olds] != [len(new) for new in news]:
            return False
        if not torch.equal(torch.cat(olds), torch.cat(news)):
            return False
    return True


def _agree(old: Exhibit, new: Exhibit, identical: bool) -> bool:
    if old.sample is None or new.sample is None:
        return True
    if old.checksum != new.checksum:
        return False
    if identical or old.sample.shape != new.sample.shape:
        return True
    if not old.sample.is_floating_point():
        return torch.equal(old.sample, new.sample)
    # Kernels that add in any order give slightly different results on each run.
    tolerance = 3e-2 if old.sample.element_size() == 2 else 1e-4
    scale = old.sample.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(old.sample, new.sample, tolerance, tolerance * scale, equal_nan=True)


def _describe(exhibit: Exhibit) -> str:
    if exhibit.metadata is None:
        return "a nested tensor"
    shape, dtype, device = exhibit.metadata
    return f"{dtype} of shape {list(shape)} on {device}"
