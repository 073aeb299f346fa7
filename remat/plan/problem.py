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
class Op:
    name: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    cost: float = 0.0
    scratch: int = 0  # bytes held only while it runs
    repeat_ban: Ban = Ban.NONE
    replay_inputs: tuple[int, ...] = ()  # read by later occurrences only, such as an RNG state
    in_place: int = 0  # bytes of its outputs that may overwrite inputs that die with it

    def reads(self, *, again: bool) -> tuple[int, ...]:
        return self.inputs + self.replay_inputs if again else self.inputs


@dataclass(frozen=True)
class Problem:
    """One training step, with its ops in a valid order.

    The op at `boundary` stands for the caller, who turns outputs into tangents. What comes before it
    is forward and what comes after it is backward.
    """

    ops: tuple[Op, ...]
    values: tuple[Value, ...]
    boundary: int

    @cached_property
    def producers(self) -> dict[int, int]:
        return {value: index for index, op in enumerate(self.ops) for value in op.outputs}

    @cached_property
    def sizes(self) -> list[int]:
        """The size of each value. Symbolic sizes need `bind` first."""
        return [int(value.size) for value in self.values]

    @cached_property
    def forward_cost(self) -> float:
        return sum(op.cost for op in self.ops[: self.boundary])

    def bind(self, bounds: Mapping[Any, int]) -> Problem:
        """The same problem with every symbol replaced by its bound."""
        values = tuple(
            value
            if isinstance(value.size, int)
            else replace(value, size=int(value.size.xreplace(bounds)))
            for value in self.values
        )
        return replace(self, values=values)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Problem:
        """The inverse of `dataclasses.asdict` and a trip through JSON, for bound sizes."""
        ops = (
            {name: tuple(v) if isinstance(v, list) else v for name, v in op.items()}
            for op in fields["ops"]
        )
        return cls(
            tuple(Op(**{**op, "repeat_ban": Ban(op["repeat_ban"])}) for op in ops),  # type: ignore[arg-type]
            tuple(Value(**{**v, "save_ban": Ban(v["save_ban"])}) for v in fields["values"]),
            fields["boundary"],
        )

    def without_soft_save_bans(self) -> Problem:
        values = tuple(
            replace(value, save_ban=Ban.NONE) if value.save_ban is Ban.SOFT else value
            for value in self.values
        )
        return replace(self, values=values)
