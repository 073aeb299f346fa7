"""Closes the gap between a plan's simulated figures and those of the code that was made from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from remat.plan.objective import UNLIMITED, MinPeak, Objective, PeakAndSavedLimit, PeakLimit, Usage

_AIM = 0.99  # of the budget, so that a small error does not cost another compile
_WELL_USED, _WORTH_ANOTHER_ROUND = 0.9, 0.03  # of the budget
_MAX_CORRECTIONS, _MAX_TRIES_FOR_ROOM = 4, 3


@dataclass(frozen=True)
class Round:
    """What to plan for in one round of the driver's loop, and which results will do."""

    objective: Objective
    limit: int = UNLIMITED  # on the audited peak
    may_waste: bool = True  # whether a plan will do that recomputes, and yet leaves much unused

    def acceptable_peaks(self, estimate: Usage) -> range:
        overestimated = int(estimate.peak - _WORTH_ANOTHER_ROUND * self.limit)
        least = min(int(_WELL_USED * self.limit), overestimated)
        return range(0 if self.may_waste or not estimate.price else least, self.limit + 1)


class Corrector:
    """Yields rounds until one is accepted, or until even the smallest plan has been too large.

    No audit over a `PeakLimit` is accepted. One over a `room` is in the end, for the step to weigh.
    """

    def __init__(
        self, objective: Objective, room: Usage | None = None, exact: bool = False
    ) -> None:
        self._room, self._overruns = room, 0
        self._fallback: Round | None = None  # a round that fitted, though with room to spare
        self._round: Round | None = Round(objective)
        if isinstance(objective, PeakLimit):
            aim = objective if exact else PeakLimit(int(_AIM * objective.peak))
            self._round = Round(aim, objective.peak, may_waste=False)

    def __iter__(self) -> Iterator[Round]:
        while self._round is not None:
            yield self._round

    def accepts(self, estimate: Usage, audited: Usage) -> bool:
        """Returns whether the present round's result will do. If not, chooses the next round."""
        assert self._round is not None
        if self._room is not None:
            return self._fits_room(estimate, audited, self._room)
        if audited.peak in self._round.acceptable_peaks(estimate):
            return True
        self._round = self._after(self._round, estimate.peak, audited.peak)
        return False

    def _after(self, last: Round, simulated: int, audited: int) -> Round | None:
        corrected = max(int(_AIM * last.limit) + simulated - audited, 1)
        if audited <= last.limit:  # once, the planner gets the room that it overestimated
            self._fallback = replace(last, may_waste=True)
            return Round(PeakLimit(corrected), last.limit)
        if self._fallback is not None:
            fallback, self._fallback = self._fallback, None
            return fallback
        if not isinstance(last.objective, PeakLimit) or simulated > last.objective.peak:
            return None
        # Each miss widens the margin, since the error evidently moves with the plan.
        lower = PeakLimit(int(corrected * (1 - 0.01 * self._overruns**2)))
        self._overruns += 1
        return Round(MinPeak() if self._overruns > _MAX_CORRECTIONS else lower, last.limit)

    def _fits_room(self, estimate: Usage, audited: Usage, room: Usage) -> bool:
        over = max(audited.forward - room.forward, audited.backward - room.backward, 0)
        oversaved = max(audited.saved - room.saved, 0)
        self._round = Round(PeakAndSavedLimit(estimate.peak - over, estimate.saved - oversaved))
        self._overruns += 1
        return not (over or oversaved) or self._overruns == _MAX_TRIES_FOR_ROOM
