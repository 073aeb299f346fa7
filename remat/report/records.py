"""The data in a report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Action: TypeAlias = Literal["saved", "recomputed", "offloaded"]


@dataclass(frozen=True)
class TensorReport:
    """A tensor of forward that backward needs."""

    name: str
    op: str
    module: str
    source: str
    bytes: int
    action: Action
    recomputes: int  # a saved one may be freed after its first use, and made again for a later one
    reason: str


@dataclass(frozen=True)
class SliceReport:
    """A loop over slices, named after the widest tensor that it keeps from existing whole."""

    op: str
    module: str
    source: str
    bytes: int  # of that tensor, whole
    slices: int
    when: Literal["forward", "backward", "forward, with its gradients"]


@dataclass(frozen=True)
class Holding:
    what: str
    bytes: int


@dataclass(frozen=True)
class GraphReport:
    compiler: str
    budget_bytes: int | None
    peak_bytes: int
    baseline_peak_bytes: int
    added_compute: float  # as a share of the step
    planning_seconds: float
    loss_room_bytes: int  # of the budget, left for a loss that is computed outside the graph
    tensors: tuple[TensorReport, ...]
    at_peak: tuple[Holding, ...]
    caveats: tuple[str, ...]  # ways in which the step may yet exceed its budget
    calls: int = 1  # in a step
    sizes: dict[str, int] = field(default_factory=dict)  # the largest planned for, where they vary
    sliced: tuple[SliceReport, ...] = ()
    advice: tuple[str, ...] = ()  # on what would lower the peak

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> GraphReport:
        nested = {
            "tensors": tuple(TensorReport(**tensor) for tensor in fields["tensors"]),
            "at_peak": tuple(Holding(**holding) for holding in fields["at_peak"]),
            "caveats": tuple(fields["caveats"]),
            "sliced": tuple(SliceReport(**loop) for loop in fields.get("sliced", ())),
            "advice": tuple(fields.get("advice", ())),
        }
        return cls(**{**fields, **nested})


@dataclass(frozen=True)
class StepReport:
    """A step that is more than one graph: several, or one and the eager code around it."""

    budget_bytes: int
    peak_bytes: int
    baseline_peak_bytes: int
    outside_bytes: int  # the most that is held between graphs and by eager code
    caveats: tuple[str, ...]


@dataclass(frozen=True)
class EagerReport:
    """A function that Dynamo gave up on."""

    function: str
    source: str
    reason: str
