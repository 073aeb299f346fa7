"""The user's budget, in bytes."""

from __future__ import annotations

from collections.abc import Callable

import torch

from remat.devices import free_bytes
from remat.plan.allot import UNLIMITED
from remat.plan.budget import Bytes, Fit, Least, Share

STATES_PER_WEIGHT = {"adam": 2, "momentum": 1, "sgd": 0}

_MARGIN = 0.1  # of the free memory, for fragmentation, libraries' workspaces and the compiler
_NEGLIGIBLE = 64


class Limit:
    """Made before the first step has allocated anything of its own, or of its optimizer's."""

    def __init__(self, budget: Bytes | Share | Least | Fit, device: torch.device) -> None:
        self._budget = budget
        self._free = free_bytes(device) if isinstance(budget, Fit) else 0

    @property
    def is_given(self) -> bool:
        """As against "min", which is whatever can be reached."""
        return not isinstance(self._budget, Least)

    @property
    def negligible(self) -> int:
        """A peak that leaves nearly all of the budget to the rest of the step."""
        target = self.target(0)
        return target.count // _NEGLIGIBLE if isinstance(target, Bytes) else 0

    def target(self, weight_bytes: int) -> Bytes | Share | Least:
        """For a graph that is the whole step."""
        if not isinstance(self._budget, Fit):
            return self._budget
        states = STATES_PER_WEIGHT["adam"] * weight_bytes
        room = max(int((1 - _MARGIN) * self._free) - states, 1)
        # Rounded down to five bits, so that a later run is likely to find its plan in the cache.
        dropped = max(room.bit_length() - 5, 0)
        return Bytes(room >> dropped << dropped)

    def resolve(self, least: int, baseline: Callable[[], int], weight_bytes: int) -> int:
        target = self.target(weight_bytes)
        if isinstance(target, Share):
            # The whole is the peak with no budget, however much eager code adds to it.
            return int(target.fraction * baseline()) if target.fraction < 1 else UNLIMITED
        return target.count if isinstance(target, Bytes) else least
