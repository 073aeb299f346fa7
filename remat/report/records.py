"""The data in a report."""

from dataclasses import dataclass, field, is_dataclass
from types import UnionType
from typing import Any, Literal, TypeAlias, get_args, get_origin, get_type_hints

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
    memory: tuple[int, ...] = ()  # the most that is held in each equal part of its time
    baseline_memory: tuple[int, ...] = ()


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


@dataclass(frozen=True)
class Point:
    peak_bytes: int
    added_compute: float


@dataclass(frozen=True)
class Largest:
    """The largest batch or length that fits. It is 0 if none does."""

    dimension: str
    with_remat: int
    without_remat: int
    is_the_models_limit: bool  # and not the memory's


@dataclass(frozen=True)
class Outlook:
    """What `explain` adds to a report."""

    device: str
    weight_bytes: int
    optimizer_bytes: int
    curve: tuple[Point, ...]  # from the least peak to the fastest plan
    notes: tuple[str, ...]
    memory_bytes: int | None = None  # of the device, if that was given
    reserved_bytes: int = 0  # for the driver, the allocator's gaps and a dequantized weight
    line: str = ""  # of Python, which trains under this plan
    largest: Largest | None = None


def from_plain(kind: Any, data: Any) -> Any:
    """Undoes `asdict` and a trip through JSON. Raises TypeError for data of another shape."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if data is None else from_plain(arguments[0], data)
    if is_dataclass(kind) and isinstance(data, dict):
        hints = get_type_hints(kind)
        return kind(**{name: from_plain(hints[name], data[name]) for name in hints if name in data})  # type: ignore[operator]
    if origin is tuple and isinstance(data, list):
        return tuple(from_plain(arguments[0], item) for item in data)
    if origin is dict and isinstance(data, dict):
        return {key: from_plain(arguments[1], value) for key, value in data.items()}
    if type(data) in (int, float) and not abs(data) < 2**63:  # which is so of NaN too
        raise TypeError(f"found the number {data!r:.40}, which no report has")
    if (origin is Literal and data in arguments) or type(data) is kind:
        return data
    if kind is float and type(data) is int:
        return float(data)
    raise TypeError(f"expected {getattr(kind, '__name__', kind)}, found {data!r:.40}")
