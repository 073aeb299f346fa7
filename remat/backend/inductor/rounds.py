"""Closes the gap between a plan's simulated peak and the peak of the code that Inductor made."""

from __future__ import annotations

from dataclasses import dataclass

from remat.plan.budget import Budget, Bytes, Least, Share

_WELL_USED = 0.9
_AIM = 0.99  # of the budget, so that a small error does not cost another compile
_MAX_CORRECTIONS = 4


@dataclass(frozen=True)
class Outcome:
    simulated: int
    real: int
    costs_time: bool  # whether a larger budget would buy anything


class Rounds:
    """Chooses the budget to give the planner next, until the real peak suits the user's."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.limit = budget.count if isinstance(budget, Bytes) else None
        # A share is of the real peak with no budget, so that plan is compiled first.
        self.target: Budget = None if isinstance(budget, Share) else budget
        if self.limit is not None:
            self.target = Bytes(int(_AIM * self.limit))
        self._overruns = 0
        self._fallback: Budget = None  # a target that fitted, though with room to spare
        self._settled = False

    def accepts(self, outcome: Outcome) -> bool:
        """Whether to keep this compile. If not, `target` has changed, unless `is_hopeless`."""
        if isinstance(self._budget, Share) and self.limit is None:
            self.limit = int(self._budget.fraction * outcome.real)
            self.target = Bytes(int(_AIM * self.limit))
            return outcome.real <= self.limit
        if self.limit is None:
            return True
        corrected = Bytes(max(int(_AIM * self.limit) + outcome.simulated - outcome.real, 1))
        if outcome.real <= self.limit:
            return self._settled or not self._try_more(outcome, corrected)
        self._overruns += 1
        if self._fallback is not None:
            self.target, self._fallback = self._fallback, None
        elif self._overruns > _MAX_CORRECTIONS:
            self.target = Least()
        elif not self.is_hopeless(outcome):
            # Each miss widens the margin, since the error evidently moves with the plan.
            self.target = Bytes(int(corrected.count * (1 - 0.01 * (self._overruns - 1) ** 2)))
        return False

    def is_hopeless(self, outcome: Outcome) -> bool:
        """Whether even the planner's smallest plan was too large."""
        smallest = not isinstance(self.target, Bytes) or outcome.simulated > self.target.count
        return self.limit is not None and outcome.real > self.limit and smallest

    def _try_more(self, outcome: Outcome, corrected: Bytes) -> bool:
        """Once, give the planner the room that its simulation overestimated."""
        assert self.limit is not None
        wasteful = outcome.costs_time and outcome.real < _WELL_USED * self.limit
        if not wasteful or outcome.simulated - outcome.real < 0.03 * self.limit or self._overruns:
            return False
        self._fallback, self.target, self._settled = self.target, corrected, True
        return True
