"""Finds the largest batch or length whose step fits."""

import functools
import itertools
import math
from collections.abc import Callable

from torch import nn

from remat.dry_run.inputs import Inputs
from remat.dry_run.question import Question
from remat.dry_run.tracing import traced
from remat.runtime.layouts import Layouts
from remat.runtime.shapes import Sizes

_SIGNIFICANT_BITS = 6  # of an answer, so that it is round and at most 3% short
_TRIES_BY_LINE = 6
_SURE_SHARE = 0.97  # of the limit, since these peaks are simulated and a real plan's are audited


class Search:
    """Gives a step's peaks at any size. One trace serves for all, unless the model fixes the size."""

    def __init__(self, model: nn.Module, inputs: Inputs, question: Question) -> None:
        self._model, self._inputs, self._question = model, inputs, question
        self._gradients = question.training.gradients(model)
        self._start = max(inputs.size, 2)  # since a size of 1 is never symbolic
        self._symbolic, self.notes = traced(
            model, inputs.at(self._start), question, is_dynamic=True
        )
        self.at = functools.cache(self._at)

    def with_remat(self, limit: int) -> int:
        """Returns the largest size that fits under the leanest plan, or 0 if none does."""
        return self._largest(Layouts.least_peak, limit)

    def without_remat(self, limit: int) -> int:
        return self._largest(Layouts.plain_peak, limit)

    def _largest(self, peak_of: Callable[..., int], limit: int) -> int:
        def held(size: int) -> int:
            return peak_of(*self.at(size), self._gradients) + self._inputs.at(size).nbytes

        return largest(held, int(_SURE_SHARE * limit), self._start, self._inputs.most)

    def _at(self, size: int) -> tuple[Layouts, Sizes]:
        """Returns a graph that holds for a size, and the bounds to plan it for."""
        if bounds := self._symbolic.whole.shapes.all_at(size):
            return self._symbolic, bounds
        if size == self._start and not self._symbolic.whole.shapes.traced:
            return self._symbolic, {}
        return traced(self._model, self._inputs.at(size), self._question)[0], {}


def largest(peak_at: Callable[[int], int], limit: int, start: int, most: int) -> int:
    """Returns the largest round size up to `most` whose peak is within a limit, or 0 if there is none.

    Peaks are dear to find and nearly linear in the size, so it follows the line through the last two.
    Where that leads astray or is slow, it bisects.
    """
    fitting, too_large = 0, most + 1
    size, last_size, last_peak = min(start, most), 0, 0
    for tries in itertools.count(1):
        peak = peak_at(size)
        fitting, too_large = (size, too_large) if peak <= limit else (fitting, size)
        if (following := min(_next_round(fitting), most)) >= too_large or fitting == most:
            break
        slope = (peak - last_peak) / (size - last_size)
        guess = min(size + int((limit - peak) // slope), most) if slope > 0 else most
        if guess >= too_large or tries > _TRIES_BY_LINE:
            guess = math.isqrt(max(fitting, 1) * too_large)
        last_size, last_peak = size, peak
        size = max(guess if guess == most else _rounded(max(guess, 0)), following)
    return fitting


def _rounded(size: int) -> int:
    dropped = max(size.bit_length() - _SIGNIFICANT_BITS, 0)
    return size >> dropped << dropped


def _next_round(size: int) -> int:
    return _rounded(size + (1 << max(size.bit_length() - _SIGNIFICANT_BITS, 0)))
