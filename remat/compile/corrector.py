"""Closes the gap between a plan's simulated peak and the peak of the code that Inductor made."""

from __future__ import annotations

from dataclasses import dataclass

from remat.budget import Bytes, Least, Share
from remat.compile.plan import Target

_WELL_USED = 0.9
_AIM = 0.99  # of the budget, so that a small error does not cost another compile
_MAX_CORRECTIONS = 4


@dataclass(frozen=True)
class Peaks:
    simulated: int
    real: int
    costs_time: bool  # whether a larger budget would buy anything


class Corrector:
    """Chooses the budget to give the planner next, until the real peak suits the user's."""

    def __init__(self, budget: Target) -> None:
        self._budget = budget
        self.limit = budget.count if isinstance(budget, Bytes) else None
        # A share is of the real peak with no budget, which has to be found first.
        self.target: Target = None if isinstance(budget, Share) else budget
        if self.limit is not None:
            self.target = Bytes(int(_AIM * self.limit))
        self._overruns = 0
        self._fallback: Target = None  # a target that fitted, though with room to spare
        self._settled = False
        self.is_hopeless = False  # even the planner's smallest plan was too large

    @property
    def is_trial(self) -> bool:
        """Whether the next compile serves only to read the peak that a share is of."""
        return isinstance(self._budget, Share) and self._budget.fraction < 1 and self.limit is None

    def accepts(self, peaks: Peaks) -> bool:
        """Whether to keep this compile. If not, `target` has changed, unless `is_hopeless`."""
        if isinstance(self._budget, Share) and self.limit is None:
            self.limit = int(self._budget.fraction * peaks.real)
            self.target = Bytes(int(_AIM * self.limit))
            return peaks.real <= self.limit
        if self.limit is None:
            return True
        corrected = Bytes(max(int(_AIM * self.limit) + peaks.simulated - peaks.real, 1))
        if peaks.real <= self.limit:
            return self._settled or not self._try_more(peaks, corrected)
        self._overruns += 1
        if self._fallback is not None:
            self.target, self._fallback = self._fallback, None
        elif not isinstance(self.target, Bytes) or peaks.simulated > self.target.count:
            self.is_hopeless = True
        elif self._overruns > _MAX_CORRECTIONS:
            self.target = Least()
        else:
            # Each miss widens the margin, since the error evidently moves with the plan.
            self.target = Bytes(int(corrected.count * (1 - 0.01 * (self._overruns - 1) ** 2)))
        return False

    def _try_more(self, peaks: Peaks, corrected: Bytes) -> bool:
        """Once, give the planner the room that its simulation overestimated."""
        assert self.limit is not None
        wasteful = peaks.costs_time and peaks.real < _WELL_USED * self.limit
        if not wasteful or peaks.simulated - peaks.real < 0.03 * self.limit or self._overruns:
            return False
        self._fallback, self.target, self._settled = self.target, corrected, True
        return True
