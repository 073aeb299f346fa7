"""Finds the largest batch or length whose step fits."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable

from torch import nn

from remat.dry_run.depth import deepened, shortened
from remat.dry_run.inputs import Inputs
from remat.dry_run.question import Question
from remat.dry_run.sized import SizedStep
from remat.dry_run.tracing import traced
from remat.errors import RematError
from remat.runtime.layouts import Layouts
from remat.runtime.split import Split

_SIGNIFICANT_BITS = 6  # of an answer, so that it is round and at most 3% short
_CLOSE_ENOUGH = 1.04  # times a size that fits, which is not worth another try
_TRIES_BY_LINE = 6
_SURE_SHARE = 0.97  # of the limit, since these peaks are simulated and a real plan's are audited
_FIRST_TRY = 4  # times the size that fits without remat


class Search:
    """Gives a step's peaks at any size. One trace serves for all, unless the model fixes the size."""

    def __init__(self, model: nn.Module, inputs: Inputs, question: Question) -> None:
        self._model, self._inputs, self._question = model, inputs, question
        self._gradients = question.training.gradients(model)
        self._start = max(inputs.size, 2)  # since a size of 1 is never symbolic
        self._short, self._lengths = shortened(model)
        self._first = self._traced(self._start, is_dynamic=True)
        self.at = functools.cache(self._at)

    def within(self, limit: int) -> tuple[int, int]:
        """Returns the largest size that fits with remat and without, each 0 if there is none."""
        most, limit = self._inputs.most, int(_SURE_SHARE * limit)
        plain = largest(self._held(SizedStep.plain_peak), limit, self._start, most)
        first_try = _rounded(_FIRST_TRY * plain) or self._start
        return max(largest(self._held(SizedStep.least_peak), limit, first_try, most), plain), plain

    def _held(self, peak_of: Callable[[SizedStep], int]) -> Callable[[int], int]:
        return lambda size: peak_of(self.at(size)) + self._inputs.at(size).nbytes

    def _at(self, size: int) -> SizedStep:
        shapes = self._first[0].whole.shapes
        if (bounds := shapes.all_at(size)) or (size == self._start and not shapes.traced):
            return SizedStep(*self._first, bounds, self._gradients)
        return SizedStep(*self._traced(size, is_dynamic=False), {}, self._gradients)

    def _traced(self, size: int, *, is_dynamic: bool) -> tuple[Layouts, Split | None]:
        """Returns the graph and its layout, from the model's first blocks if they show the pattern."""
        trace = functools.partial(
            traced, inputs=self._inputs.at(size), question=self._question, is_dynamic=is_dynamic
        )
        if self._lengths:
            with contextlib.suppress(RematError):  # as from a model that counts its own layers
                graph, self.notes = trace(self._short)
                split = graph.by_block()
                for path, length in self._lengths.items():
                    if any(site.annotation.module.startswith(path) for site in graph.whole.sites):
                        split = split and deepened(split, path, length)
                if split:
                    return graph, split
            self._lengths = {}
        graph, self.notes = trace(self._model)
        return graph, graph.first(self._gradients)


def largest(peak_at: Callable[[int], int], limit: int, start: int, most: int) -> int:
    """Returns about the largest size up to `most` whose peak is within a limit, or 0 if there is none.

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
        if last_size and size == fitting and guess < min(_CLOSE_ENOUGH * size, most):
            break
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
