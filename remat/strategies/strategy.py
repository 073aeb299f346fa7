"""Defines the rules that pick which layers to checkpoint."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from remat import pickling
from remat.strategies.arguments import positive_int, ratio


@dataclass(frozen=True)
class CheckpointStrategy:
    """A rule over layer numbers, which start at 0. Make one with the class methods."""

    kind: str
    parameter: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduced("CheckpointStrategy", self.kind, self.parameter)

    @classmethod
    def none(cls) -> CheckpointStrategy:
        return cls("none")

    @classmethod
    def all(cls) -> CheckpointStrategy:
        return cls.uniform(1)

    @classmethod
    def uniform(cls, interval: int) -> CheckpointStrategy:
        """Picks the layers whose number divides by `interval`."""
        return cls("uniform", positive_int("the interval", interval))

    @classmethod
    def logarithmic(cls, base: float = 2) -> CheckpointStrategy:
        """Picks layer 0, and those at the powers of `base`, rounded down."""
        if not 1 < base < math.inf:
            raise ValueError(f"the base must be greater than 1, not {base}")
        return cls("logarithmic", base)

    @classmethod
    def memory_aware(cls, threshold: float) -> CheckpointStrategy:
        """Picks any layer that starts with more than this fraction of memory in use."""
        return cls("memory_aware", ratio("the threshold", threshold))

    @classmethod
    def custom(cls, pattern: Iterable[bool]) -> CheckpointStrategy:
        """Picks layer `i` if `pattern[i]`, and none past the pattern's end."""
        return cls("custom", tuple(map(bool, pattern)))

    @classmethod
    def selective(cls) -> CheckpointStrategy:
        """Picks only the layers that a config lists in `checkpoint_layers`."""
        return cls("selective")

    def should_checkpoint(self, layer: int, usage: float = 0.0) -> bool:
        """Returns whether to checkpoint a layer, given the fraction of memory in use as `usage`."""
        if self.kind == "uniform":
            return layer % self.parameter == 0
        if self.kind == "logarithmic":
            power = round(math.log(max(layer, 1), self.parameter))
            return layer in (0, *(int(self.parameter**p) for p in (power, power + 1)))
        if self.kind == "custom":
            return layer < len(self.parameter) and self.parameter[layer]
        return self.kind == "memory_aware" and usage > self.parameter
