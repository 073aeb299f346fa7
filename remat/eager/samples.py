"""Takes a few of a tensor's values, cheaply enough to do so for every activation."""

from __future__ import annotations

import ctypes
import zlib
from typing import TypeAlias

import torch

from remat._torch import autograd

Sample: TypeAlias = torch.Tensor | tuple[bytes, torch.dtype]
"""A few values. A CPU tensor's are bytes read straight from memory, which is faster than an op."""

COUNT = 64
# Kernels save workspaces as bytes, and leave parts of them unset.
_COMPARED = {torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.int64}
_WORDS = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}
_MEMORY = {size: word * (2**56 // size) for size, word in _WORDS.items()}


def take(tensor: torch.Tensor) -> Sample | None:
    """Returns a sample of a tensor, or None if it has no values to compare."""
    dtype, count = tensor.dtype, tensor.numel()
    if dtype not in _COMPARED or not count or tensor.layout is not torch.strided or tensor.is_meta:
        return None
    storage = tensor.untyped_storage()
    stored = storage.nbytes() // dtype.itemsize
    # FSDP frees a gathered weight's memory as soon as its module returns.
    if not stored or autograd.is_implicit_zero(tensor):
        return None
    if count == stored:
        length, offset = min(count, COUNT), 0
        step = max(count // COUNT - 1, 1) | 1  # odd, so as not to stay in one column
    else:
        # Along the diagonal from the first corner of a view towards the last.
        length, offset = min(COUNT, max(tensor.shape, default=1)), int(tensor.storage_offset())
        strides = zip(tensor.shape, tensor.stride(), strict=True)
        step = sum((size - 1) // max(length - 1, 1) * stride for size, stride in strides)
    if count != stored and count <= COUNT:
        with autograd.Unobserved():
            return tensor.flatten().clone()
    end = offset + (length - 1) * step + 1
    if tensor.is_cpu and step and end <= stored and (address := storage.data_ptr()):
        words = memoryview(_MEMORY[dtype.itemsize].from_address(address))
        return words[offset:end:step].tobytes(), dtype
    with autograd.Unobserved():
        return tensor.as_strided((length,), (step,), offset).clone()


def checksum(tensor: torch.Tensor) -> int:
    with autograd.Unobserved():
        flat = tensor.cpu().contiguous()
        return zlib.crc32(ctypes.string_at(flat.data_ptr(), flat.nbytes))


def all_equal(pairs: list[tuple[Sample, Sample]]) -> bool:
    """Returns whether all pairs are equal, with one comparison per device, as each makes it wait."""
    tensors: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for before, after in pairs:
        if isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor):
            tensors.setdefault(before.device, []).append((before, after))
        elif type(before) is not type(after) or before != after:
            return False
    with autograd.Unobserved():
        sides = (map(torch.cat, zip(*group, strict=True)) for group in tensors.values())
        return not any(differ(*both) for both in sides)


def differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Returns whether any elements differ. It is False on the dry GPU, whose kernels write nothing."""
    return bool(torch.any(first != second, out=torch.tensor(False, device=first.device)))


def agree(first: Sample, second: Sample) -> bool:
    """Returns whether two samples are close. Kernels that add in any order vary from run to run."""
    with autograd.Unobserved():
        before, after = _as_tensor(first), _as_tensor(second)
        if before.shape != after.shape:  # laid out differently, and so sampled elsewhere
            return True
        if not before.is_floating_point():
            return before.equal(after)
        tolerance = 3e-2 if before.element_size() == 2 else 1e-4
        scale = before.nan_to_num(0, 0, 0).abs().max().item()
        return torch.allclose(before, after, tolerance, tolerance * scale, equal_nan=True)


def _as_tensor(sample: Sample) -> torch.Tensor:
    if isinstance(sample, torch.Tensor):
        return sample
    return torch.frombuffer(bytearray(sample[0]), dtype=sample[1])
