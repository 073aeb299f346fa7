"""Works out how many bytes an allocator may count for a tensor.

CUDA's caching allocator rounds each request up to 512 bytes, and serves it from the smallest free block
that holds it. Above 1 MiB it splits that block only if more than 1 MiB would be left, and otherwise
counts all of it as allocated. Which blocks are free depends on all that the process has done before, so
the only figure that always holds is the worst one. With expandable segments it always splits.
"""

import math
from dataclasses import dataclass

import torch

from remat._torch import cuda

MIB = 2**20

_SMALL = MIB  # requests up to this have a pool of their own, in which blocks are always split
_OVERSIZE_SLACK = 20 * MIB  # by which a block that may not be split can exceed its request


@dataclass(frozen=True)
class Allocator:
    """The rules by which an allocator rounds. With the defaults it counts just what is asked for."""

    granule: int = 1
    unsplit: int = 0  # the largest remainder that stays in a large block
    max_split_size: float = math.inf  # blocks of this size or more are never split
    divisions: int = 0  # if not 0, requests round up to one of so many steps between powers of two

    def bound(self, nbytes: int) -> int:
        """Returns the most that a tensor of this size can add to the allocated bytes."""
        step = self.granule
        if self.divisions and nbytes:
            step = max(step, 2 ** (nbytes.bit_length() - 1) // self.divisions)
        size = -(-nbytes // step) * step
        if size >= self.max_split_size:
            return size + _OVERSIZE_SLACK
        return size + self.unsplit if size > _SMALL else size

    @property
    def scalars(self) -> int:
        """The bytes of a loss and of the gradient that backward starts from, which the caller makes."""
        return 4 * self.bound(4)


EXACT = Allocator()
CACHING = Allocator(granule=512, unsplit=MIB)


def allocator_of(device: torch.device) -> Allocator:
    """Returns the rules of a device's allocator, as this process has configured it."""
    if device.type in ("cpu", "meta"):
        return EXACT
    settings = cuda.allocator_settings() if device.type == "cuda" else None
    if settings is None:
        return CACHING
    divisions = max(settings.divisions, default=0) and min(filter(None, settings.divisions))
    if settings.expandable_segments:
        return Allocator(CACHING.granule, divisions=divisions)
    limit = settings.max_split_size if settings.max_split_size > 0 else math.inf
    return Allocator(CACHING.granule, CACHING.unsplit, limit, divisions)
