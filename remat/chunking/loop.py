"""A loop over slices: its description, and running it as one op.

The description travels in the op's arguments, and so through every cache with the graph.
"""

from __future__ import annotations

import base64
import functools
import operator
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch

from remat._torch import OpOverload, aot, tree_leaves, tree_map, tree_map_only
from remat.chunking.axis import FIRST, LAST, LENGTH, Axis, Shape

Values: TypeAlias = Mapping[sympy.Symbol, Any]
Body: TypeAlias = Callable[[Values, list[torch.Tensor]], Sequence[torch.Tensor]]
"""From the sizes of one slice and its operands, to what it contributes to each result."""

HALF_PRECISION_BLOCKS = 8


@dataclass(frozen=True)
class Ref:
    """An operand of the body, or after those, the result of one of its instructions."""

    number: int


@dataclass(frozen=True)
class Instruction:
    name: str  # of the op, under torch.ops, or "" for `getitem`
    arguments: Any  # positional and keyword, with a `Ref` for a tensor and sympy for a size

    @property
    def op(self) -> Callable[..., Any]:
        return operator.attrgetter(self.name)(torch.ops) if self.name else operator.getitem


@dataclass(frozen=True)
class Port:
    """An operand or result of the loop, as a whole tensor."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    axis: Axis | None
    parts: tuple[
        Ref, ...
    ] = ()  # of a result: a slice of it, a term of it, or that term's two factors

    def empty(self, values: Values) -> torch.Tensor:
        shape, strides = bind((self.shape, self.strides), values)
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)

    def cut(self, whole: torch.Tensor, start: int, values: Values) -> torch.Tensor:
        """A view of the slice that begins at `start` on the axis."""
        if (axis := self.axis) is None:
            return whole
        dim, (outer, extent, inner) = axis.dim, bind((axis.outer, axis.extent, axis.inner), values)
        if axis.outer != 1:
            whole, dim = whole.unflatten(dim, (outer, whole.shape[dim] // outer)), dim + 1
        return whole.narrow(dim, max(start - axis.skip, 0) * inner, extent * inner)


class Slice(NamedTuple):
    start: int
    values: Values


@dataclass(frozen=True, eq=False)
class Loop:
    length: Any  # of the axis
    symbols: tuple[sympy.Symbol, ...]
    operands: tuple[Port, ...]
    body: tuple[Instruction, ...]
    results: tuple[Port, ...]
    margin: int  # the most positions that any tensor lacks at the ends of the axis

    def encode(self) -> str:
        return base64.b64encode(pickle.dumps(self)).decode()

    @property
    def outputs(self) -> list[Ref]:
        return [part for result in self.results for part in result.parts]

    def slices(self, sizes: Sequence[int], longest: int) -> Iterator[Slice]:
        """As few as there can be, and as even, the longer ones first."""
        values = dict(zip(self.symbols, sizes, strict=True))
        length = bind(self.length, values)
        count, start = -(-length // longest), 0
        for index in range(count):
            own = length // count + (index < length % count)
            first, last = (int(self.margin > 0 and index == end) for end in (0, count - 1))
            yield Slice(start, {**values, LENGTH: own, FIRST: first, LAST: last})
            start += own

    def interpret(self, values: Values, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        """A `Body` that runs op by op, and frees each tensor after its last use."""
        held: dict[Ref, Any] = {Ref(number): operand for number, operand in enumerate(operands)}
        for made, op, arguments, dead in _program(self, tuple(values.items())):
            args, kwargs = tree_map_only(Ref, held.__getitem__, arguments)
            held[made] = op(*args, **kwargs)
            del args, kwargs
            for ref in dead:
                del held[ref]
        return [held[ref] for ref in self.outputs]


@functools.lru_cache(maxsize=1024)
def _program(loop: Loop, values: tuple[tuple[sympy.Symbol, int], ...]) -> list[Any]:
    program, needed = [], set(loop.outputs)
    for number, instruction in reversed(list(enumerate(loop.body, len(loop.operands)))):
        read = {leaf for leaf in tree_leaves(instruction.arguments) if isinstance(leaf, Ref)}
        arguments = bind(instruction.arguments, dict(values))
        program.append((Ref(number), instruction.op, arguments, read - needed))
        needed |= read
    return program[::-1]


def bind(tree: Any, values: Values) -> Any:
    return tree_map(lambda x: aot.evaluate(x, values) if isinstance(x, sympy.Expr) else x, tree)


@functools.cache
def decode(description: str) -> Loop:
    return pickle.loads(base64.b64decode(description))


def define_loop_op(name: str, body_of: Callable[[Loop], Body]) -> OpOverload:
    """`remat::name(operands, sizes, description, longest)`, whose slices `body_of` runs."""

    def allocate(operands: Any, sizes: Any, description: str, longest: int) -> list[torch.Tensor]:
        loop = decode(description)
        return [port.empty(dict(zip(loop.symbols, sizes, strict=True))) for port in loop.results]

    def run(operands: Any, sizes: Any, description: str, longest: int) -> list[torch.Tensor]:
        loop, results = decode(description), allocate(operands, sizes, description, longest)
        for port, result in zip(loop.results, results, strict=True):
            if port.axis is None:
                result.zero_()
        for each in loop.slices(sizes, longest):
            _run_slice(loop, body_of(loop), each, operands, results)
        return results

    schema = "(Tensor[] operands, SymInt[] sizes, str description, int longest) -> Tensor[]"
    torch.library.define(f"remat::{name}", schema, tags=[torch.Tag.needs_exact_strides])
    torch.library.impl(f"remat::{name}", "default", run)
    torch.library.register_fake(f"remat::{name}", allocate)
    return getattr(torch.ops.remat, name).default


def _run_slice(
    loop: Loop, body: Body, each: Slice, operands: list[torch.Tensor], results: list[torch.Tensor]
) -> None:
    configs = [port.cut(whole, *each) for port, whole in zip(loop.operands, operands, strict=True)]
    parts = iter(body(each.values, configs))
    for port, result in zip(loop.results, results, strict=True):
        if port.axis is not None:
            port.cut(result, *each).copy_(next(parts))
        elif len(port.parts) == 1:
            result.add_(next(parts))
        else:
            _add_product(result, next(parts), next(parts))


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """The product is as large as a weight, so it is never made on its own."""
    if total.dtype == left.dtype:
        (total.addmm_ if total.dim() == 2 else total.baddbmm_)(left, right)
        return
    blocks = (tensor.chunk(HALF_PRECISION_BLOCKS, -2) for tensor in (total, left))
    for rows, factor in zip(*blocks, strict=True):
        rows.add_((torch.mm if total.dim() == 2 else torch.bmm)(factor, right))


INTERPRETED = define_loop_op("sliced", lambda loop: loop.interpret)
