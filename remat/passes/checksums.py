"""The ops that notice when a large input changes between forward and its recomputation.

A write through `.data`, or a BatchNorm's to its statistics, leaves the version counter alone. So
`checksum` digests such inputs as forward starts, and `verify` does so again as backward starts.

A digest is made of a tensor's bits, which makes it exact. It holds the wrapping sums of a few segments,
which show a change to any one element, and a sample, for the changes that cancel out in such sums, as
negating an even number of elements does. It reads the tensor once, and copies none of it.
"""

from collections.abc import Sequence

import torch
from torch import fx

from remat.errors import RematError
from remat.passes.library import define

_SEGMENTS = 16
_DIGEST = 3 * _SEGMENTS  # the sums, the elements that they leave over, and the sample
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHANGED = (
    "{} changed between forward and backward, and backward recomputes activations from it, so the "
    "gradients would be wrong. Call backward before changing it, or replace it with a new tensor "
    "in place of writing to it."
)


def reserved_bytes(device: torch.device) -> int:
    """Returns the most that checking one input holds: two digests, and their temporaries."""
    return 1024 if device.type == "cpu" else 8192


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


def _checksum(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    digests = _fake_checksum(tensors)
    torch.cat([part for tensor in tensors for part in _parts(tensor)], out=digests.view(-1))
    return digests


def _verify(tensors: Sequence[torch.Tensor], before: torch.Tensor, names: str) -> None:
    """Raises if a digest has changed. An accelerator asserts instead, so that the host need not wait."""
    now = _checksum(tensors)
    if now.device.type != "cpu":
        which = names if len(tensors) == 1 else f"One of {names}"
        message = _CHANGED.format(f"{which:.80}")
        torch._assert_async((now == before).all(), f"remat: {message}"[:254])
    elif not torch.equal(now, before):
        rows = zip(names.split("; "), now, before, strict=True)
        changed = [name for name, new, old in rows if not torch.equal(new, old)]
        others = f", like {len(changed) - 1} more of the inputs," if changed[1:] else ""
        raise RematError(_CHANGED.format(changed[0] + others))


def _fake_checksum(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensors[0].new_empty((len(tensors), _DIGEST), dtype=torch.int64)


CHECKSUM = define(_checksum, "(Tensor[] tensors) -> Tensor", _fake_checksum)
VERIFY = define(_verify, "(Tensor[] tensors, Tensor before, str names) -> ()", lambda *args: None)
fx.node.has_side_effect(VERIFY)
