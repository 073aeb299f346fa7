"""The ops that notice when a large input changes between forward and its recomputation.

A write through `.data`, or a BatchNorm's to its statistics, leaves the version counter alone. So
`checksum` digests such inputs as forward starts, and `verify` does so again as backward starts.
"""

from collections.abc import Sequence

import torch
from torch import fx

from remat.device.digest import digests, empty_digests
from remat.errors import RematError
from remat.passes.library import define

_CHANGED = (
    "{} changed between forward and backward, and backward recomputes activations from it, so the "
    "gradients would be wrong. Call backward before changing it, or replace it with a new tensor "
    "in place of writing to it."
)


def reserved_bytes(device: torch.device) -> int:
    """Returns the most that checking one input holds: two digests, and their temporaries."""
    return 1024 if device.type == "cpu" else 8192


def _checksum(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return digests(tensors)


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


CHECKSUM = define(_checksum, "(Tensor[] tensors) -> Tensor", empty_digests)
VERIFY = define(_verify, "(Tensor[] tensors, Tensor before, str names) -> ()", lambda *args: None)
fx.node.has_side_effect(VERIFY)
