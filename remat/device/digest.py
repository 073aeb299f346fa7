"""Digests of tensors, which show whether they have changed.

A digest is made of a tensor's bits, which makes it exact. It holds the wrapping sums of a few segments,
which show a change to any one element, and a sample, for the changes that cancel out in such sums, as
negating an even number of elements does. It reads the tensor once, and copies none of it.
"""

from collections.abc import Sequence

import torch

_SEGMENTS = 16
_DIGEST = 3 * _SEGMENTS  # the sums, the elements that they leave over, and the sample
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digests(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns a row of integers for each tensor."""
    rows = empty_digests(tensors)
    torch.cat([part for tensor in tensors for part in _parts(tensor)], out=rows.view(-1))
    return rows


def empty_digests(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensors[0].new_empty((len(tensors), _DIGEST), dtype=torch.int64)


def _parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the three parts of a digest, each with one integer for each segment."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
    if not bits.numel():
        return [bits.new_zeros(_DIGEST)]
    if bits.is_contiguous():
        dims = [(bits.numel(), 1)]
    else:
        spanned = (dim for dim in zip(bits.shape, bits.stride(), strict=True) if dim[1])
        dims = sorted(spanned, reverse=True) or [(1, 1)]
    (length, step), *others = dims
    sizes, strides = [size for size, _ in others], [stride for _, stride in others]
    each, inner = length // _SEGMENTS, list(range(1, len(dims) + 1))
    segments = bits.as_strided((_SEGMENTS, each, *sizes), (each * step, step, *strides))
    count = min(length, _SEGMENTS)
    start = bits.storage_offset() + (length - count) * step
    rest = bits.as_strided((count, 1, *sizes), (step, step, *strides), start)
    rest = rest.sum(inner, dtype=bits.dtype) if others else rest[:, 0]
    padding = [bits.new_zeros(_SEGMENTS - count)] if count < _SEGMENTS else []
    diagonal = sum((size - 1) // (_SEGMENTS - 1) * stride for size, stride in dims)
    sample = bits.as_strided((_SEGMENTS,), (diagonal,))
    return [segments.sum(inner, dtype=bits.dtype), rest, *padding, sample]
