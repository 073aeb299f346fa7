"""What the planner is asked, and the form of its answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import sympy

Size: TypeAlias = "int | sympy.Expr"

Schedule: TypeAlias = tuple[int, ...]
"""Indices into `Problem.ops`. An op may occur several times; a use reads its latest occurrence."""


class Ban(IntEnum):
    """How firmly something is ruled out. Only a budget lifts a soft ban."""

    NONE = 0
    SOFT = 1
    HARD = 2


@dataclass(frozen=True)
class Value:
    """A storage that the step allocates. Weights and other inputs are not values."""

    name: str
    size: Size
    returned: bool = False  # the caller holds its first occurrence until the step ends
    save_ban: Ban = Ban.NONE  # on holding it from forward to backward


@dataclass(frozen=True)
class ChunkConfig:
    """One way to divide a loop into slices."""

    count: int
    longest: int  # positions in a slice
    scratch: int
    cost: float
    schedule: Schedule = ()  # of the body, if that is planned too
    uncounted: int = 0  # scratch that the plan has no room for, since the loop should never run


@dataclass(frozen=True)
class Link:
    """The connection over which tensors leave the device, and come back."""

    bandwidth: float  # bytes a second
    latency: float
    drag: float  # the share of a transfer's time that slows compute even if they overlap

    def seconds(self, size: int) -> float:
        return self.latency + size / self.bandwidth


@dataclass(frozen=True)
class Op:
    """One kernel, with the values that it reads and makes."""

    name: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    cost: float = 0.0
    scratch: int = 0  # bytes held only while it runs
    recompute_ban: Ban = Ban.NONE
    replay_inputs: tuple[int, ...] = ()  # read by later occurrences only, such as an RNG state
    in_place: int = 0  # bytes of its outputs that may overwrite inputs that die with it
    fuses: bool = (
        False  # whether it is elementwise code, which joins a neighbour with the same input
    )
    configs: tuple[ChunkConfig, ...] = ()  # of a loop, from the fewest slices to the most
    config: ChunkConfig | None = None  # the one that its cost and scratch are for
    offload_ban: Ban = Ban.HARD
    reload: float | None = None  # the price of a repeat, if that reads its outputs back instead

    @property
    def replay_cost(self) -> float:
        return self.cost if self.reload is None else 0.0

    def reloading(self, price: float) -> Op:
        return replace(self, reload=price, recompute_ban=self.offload_ban)

    def with_config(self, config: ChunkConfig) -> Op:
        return replace(self, config=config, cost=config.cost, scratch=config.scratch)

    def reads(self, *, again: bool) -> tuple[int, ...]:
        if not again:
            return self.inputs
        return self.inputs + self.replay_inputs if self.reload is None else ()


@dataclass(frozen=True)
class Problem:
    """A joint graph as plain data, with its ops in a valid order.

    The op at `boundary` stands for the caller, who turns outputs into tangents. What comes before it
    is forward and what comes after it is backward.
    """

    ops: tuple[Op, ...]
    values: tuple[Value, ...]
    boundary: int
    whole_cost: float = 0.0  # of the graph as it was before slicing, if it has loops
    whole_forward_cost: float = 0.0
    overrules: bool = False  # whether its loops repeat an op against a soft ban
    link: Link | None = None  # if any op may be offloaded
    loss_room: int = 0  # what a loss outside the graph may need, beyond the tangents
    candidate: int = 0  # which form of the graph it stands for, where there are several

    @cached_property
    def cost(self) -> float:
        return sum(op.cost for op in self.ops)

    @property
    def least_surcharge(self) -> float:
        """Returns what slicing has to gain, since it reorders sums and takes longer to compile."""
        return 0.01 * (self.whole_cost or self.cost)

    @property
    def surcharge(self) -> float:
        """Returns what slicing adds to the cost of running each op once."""
        return max(self.cost - self.whole_cost, self.least_surcharge) if self.whole_cost else 0.0

    @cached_property
    def producers(self) -> dict[int, int]:
        return {value: index for index, op in enumerate(self.ops) for value in op.outputs}

    @cached_property
    def sizes(self) -> list[int]:
        """Returns the size of each value. Symbolic sizes need `bind` first."""
        return [int(value.size) for value in self.values]

    @cached_property
    def forward_cost(self) -> float:
        return self.whole_forward_cost or sum(op.cost for op in self.ops[: self.boundary])

    def bind(self, bounds: Mapping[Any, int]) -> Problem:
        """Returns the same problem with every symbol replaced by its bound."""
        values = tuple(
            value
            if isinstance(value.size, int)
            else replace(value, size=int(value.size.xreplace(bounds)))
            for value in self.values
        )
        return replace(self, values=values)

    def without_soft_save_bans(self) -> Problem:
        values = tuple(
            replace(value, save_ban=Ban.NONE) if value.save_ban is Ban.SOFT else value
            for value in self.values
        )
        return replace(self, values=values)
