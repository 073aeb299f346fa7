"""Works out what `budget="fit"` comes to on a device."""

from collections.abc import Iterable

import torch

from remat.budget import Bytes, Fit, Least, Share
from remat.device.allocator import allocator_of
from remat.device.memory import free_bytes
from remat.device.model import model_of
from remat.runtime.footprint import gradient_bytes
from remat.runtime.optimizers import OptimizerState

# Of the free memory, for fragmentation and for what libraries and the compiler take. An allocator that
# cannot join its segments loses more to the gaps between tensors.
_MARGIN, _MARGIN_WITH_FIXED_SEGMENTS = 0.1, 0.15
_NEGLIGIBLE = 64


class BudgetResolver:
    """Holds the user's budget. It is made before the first step has allocated anything."""

    def __init__(
        self,
        budget: Bytes | Share | Least | Fit,
        device: torch.device,
        weights: Iterable[torch.Tensor],
    ) -> None:
        self._budget, self._usable, self._optimizer = budget, 0, OptimizerState()
        self.granted = 0  # the most bytes that a fraction has come to, for any sizes
        if isinstance(budget, Fit):
            margin = _MARGIN_WITH_FIXED_SEGMENTS if allocator_of(device).unsplit else _MARGIN
            weights = list(weights)
            gradients = gradient_bytes(weights, model_of(device))  # which are within the budget
            self._usable = int((1 - margin) * free_bytes(device)) + gradients
            self._optimizer = OptimizerState.of(weights)

    @property
    def binds(self) -> bool:
        """Returns whether the budget is a limit. "min" and 100% are whatever the step comes to."""
        return self._budget not in (Least(), Share(1))

    @property
    def negligible(self) -> int:
        """Returns a peak that leaves nearly all of the budget to the rest of the step."""
        budget = self.resolve(0)
        return budget.count // _NEGLIGIBLE if isinstance(budget, Bytes) else 0

    def resolve(self, weight_bytes: int) -> Bytes | Share | Least:
        """Returns the budget for a step that trains this many bytes, with "fit" turned into bytes."""
        if not isinstance(self._budget, Fit):
            return self._budget
        room = max(self._usable - self._optimizer.to_come(weight_bytes), 1)
        # Rounded down to five bits, so that a later run is likely to find its plan in the cache.
        dropped = max(room.bit_length() - 5, 0)
        return Bytes(room >> dropped << dropped)
