"""What the planner can be asked for, and the figures by which its answers are compared."""

from dataclasses import dataclass
from typing import TypeAlias

UNLIMITED = 2**62


@dataclass(frozen=True)
class RunOnce:
    """Run every op once, whatever the policy says. This is the baseline in reports."""


@dataclass(frozen=True)
class Fastest:
    """Recompute only what the policy asks for."""


@dataclass(frozen=True)
class MinPeak:
    """Reach the lowest peak."""


@dataclass(frozen=True)
class MinSaved:
    """Save as little as possible, and then reach the lowest peak. Such a plan is called lean."""

    unless_under: int = 0  # a graph whose fastest plan peaks no higher than this takes that
    may_slice: bool = True


@dataclass(frozen=True)
class PeakLimit:
    """Be fastest within a peak or, if no plan is within it, come as close as possible."""

    peak: int


@dataclass(frozen=True)
class PeakAndSavedLimit:
    """Be fastest within a peak and a number of saved bytes. There may be no such plan."""

    peak: int
    saved: int
    rough: bool = False  # search briefly


@dataclass(frozen=True)
class InMicroBatches:
    """Be fastest within a peak, in micro-batches of one pass. There may be no such plan."""

    peak: int | None  # None for the least
    is_last_resort: bool = False  # so that it need not have room to redo a wrong guess


Objective: TypeAlias = (
    RunOnce | Fastest | MinPeak | MinSaved | PeakLimit | PeakAndSavedLimit | InMicroBatches
)


@dataclass(frozen=True)
class Usage:
    """The bytes and the time that one call takes under one plan, beside its inputs."""

    forward: int  # the peak of forward, with its outputs
    saved: int  # held from one pass to the other, without the outputs
    backward: int  # the peak of backward, with what it is handed and the gradients that it returns
    price: float = 0.0  # the added seconds, and a penalty for each overruled preference
    outputs: int = 0

    @property
    def peak(self) -> int:
        """Returns the peak of a step that is only this call, and holds its outputs to the end."""
        return max(self.forward, self.outputs + self.backward)
