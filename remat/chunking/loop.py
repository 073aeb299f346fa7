"""Describes a loop over slices, which runs as one op.

The loop's body is an FX graph. It travels as text in the op's arguments, and so through every cache with
the graph around it. Each line of that text is a call, and `parse` reads it back.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch import fx

from remat._torch import aot, tree_map
from remat.chunking.axis import FIRST, LAST, LENGTH, Axis, Shape

Values: TypeAlias = Mapping[sympy.Symbol, Any]


@dataclass(frozen=True)
class Port:
    """An operand or result of the loop, as a whole tensor."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    axis: Axis | None
    part: fx.Node | None = None  # of a result: a slice of it, or a term of its sum
    in_body: bool = False  # whether the body is given this result, and adds its term itself
    may_be_absent: bool = False  # whether this operand can be None, for all zeros
    is_log_sum: bool = False  # whether this result is the log-sum-exp of its terms, not their sum

    def empty(self, values: Values) -> torch.Tensor:
        layout = self.shape, self.strides
        shape, strides = bind(layout, values) if values else layout
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)

    def empty_slice(self, values: Values) -> torch.Tensor:
        """Returns a tensor with the layout of one slice, without making the whole."""
        view = self.cut(replace(self, device=torch.device("meta")).empty(values), 0, values)
        return torch.empty_strided(view.shape, view.stride(), dtype=self.dtype, device=self.device)

    def cut(self, whole: torch.Tensor, start: int, values: Values) -> torch.Tensor:
        """Returns a view of the slice that begins at `start` on the axis."""
        if (axis := self.axis) is None:
            return whole
        outer, extent, inner = bind((axis.outer, axis.extent, axis.inner), values)
        return self.along(whole, outer).narrow(
            self.dim, max(start - axis.skip, 0) * inner, extent * inner
        )

    def along(self, whole: torch.Tensor, outer: int = 1) -> torch.Tensor:
        """Returns a view in which the axis runs along `dim` alone."""
        assert self.axis is not None
        if self.dim == (first := self.axis.dim):
            return whole
        flat = whole.flatten(first, self.axis.dims[-1])
        return flat.unflatten(first, (outer, flat.shape[first] // outer))

    @property
    def dim(self) -> int:
        assert self.axis is not None
        return self.axis.dim + (self.axis.folded or self.axis.outer != 1)


class Slice(NamedTuple):
    start: int
    values: Values


@dataclass(frozen=True, eq=False)
class Loop:
    """What to compute for each slice of an axis, and how to put the slices' results together."""

    length: Any  # of the axis
    symbols: Sequence[sympy.Symbol]
    margin: int  # the most positions that any tensor lacks at the ends of the axis
    operands: Sequence[Port]
    body: fx.Graph  # from a slice of each input to the `part` of each result. Sizes are sympy's.
    results: Sequence[Port]
    is_gated: bool = False  # whether one more operand says which positions need be computed

    @property
    def inputs(self) -> list[Port]:
        """Returns what the body takes: the operands, and then the totals that it adds to."""
        return [*self.operands, *(port for port in self.results if port.in_body)]

    def values(self, sizes: Sequence[int]) -> dict[sympy.Symbol, int]:
        return dict(zip(self.symbols, sizes, strict=True))

    def __str__(self) -> str:
        texts = [*map(_text, self.operands), *["Total()"] * len(self.results)]
        inputs = zip(self.body.find_nodes(op="placeholder"), texts, strict=False)
        lines = [f"{node} = {text}" for node, text in inputs]
        for node in (node for node in self.body.nodes if node.op == "call_function"):
            op = "getitem" if node.target is operator.getitem else node.target
            lines.append(f"{node} = {op}({_arguments(node.args, node.kwargs)})")
        lines += [f"result_{number} = {_text(port)}" for number, port in enumerate(self.results)]
        axis = {"length": self.length, "symbols": self.symbols, "margin": self.margin}
        axis |= {"is_gated": True} if self.is_gated else {}
        return "; ".join([*lines, f"slices = Loop({_arguments((), axis)})"])

    def slices(self, sizes: Sequence[int], longest: int) -> Iterator[Slice]:
        """Yields as few slices as there can be, and as even, with the longer ones first."""
        values = self.values(sizes)
        length = bind(self.length, values)
        count, start = -(-length // longest), 0
        for index in range(count):
            own = length // count + (index < length % count)
            first, last = (int(self.margin > 0 and index == end) for end in (0, count - 1))
            yield Slice(start, {**values, LENGTH: own, FIRST: first, LAST: last})
            start += own

    def interpret(self, values: Values, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        """Runs the body op by op, and frees each tensor after its last use."""
        return _specialized(self, tuple(values.items()))(*operands)


@functools.lru_cache(maxsize=1024)
def _specialized(loop: Loop, values: tuple[tuple[sympy.Symbol, int], ...]) -> Callable[..., Any]:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in loop.body.nodes:
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.args, copy.kwargs = bind((copy.args, copy.kwargs), dict(values))
    return fx.GraphModule({}, graph).forward


def bind(tree: Any, values: Values) -> Any:
    return tree_map(lambda x: aot.evaluate(x, values) if isinstance(x, sympy.Expr) else x, tree)


@functools.cache
def parse(description: str) -> Loop:
    """Returns the loop whose `str` this is."""
    body, operands, results = fx.Graph(), list[Port](), list[Port]()
    names = _Names(torch=torch, Axis=Axis, inf=math.inf, nan=math.nan, given=lambda *a, **k: (a, k))
    names.update({str(symbol): symbol for symbol in (LENGTH, FIRST, LAST)})
    for name, callee, arguments in re.findall(r"(\w+) = ([\w.]+)(\(.*?\))(?:; |$)", description):
        args, kwargs = eval(f"given{arguments}", {}, names)
        if name.startswith(("operand_", "total_")):
            operands += [Port(**kwargs)] if callee == "Port" else []
            names[name] = body.placeholder(name)
        elif name.startswith("result_"):
            results.append(Port(**kwargs))
        elif callee != "Loop":
            op = operator.getitem if callee == "getitem" else operator.attrgetter(callee)(torch.ops)
            names[name] = body.create_node("call_function", op, args, kwargs, name)
    body.output([result.part for result in results])
    body.lint()
    return Loop(**kwargs, operands=operands, body=body, results=results)


class _Names(dict[str, Any]):
    """The scope of a description, in which an unknown name is a size or a function of sizes."""

    def __missing__(self, name: str) -> Any:
        return aot.size_function(name) or sympy.Symbol(name, integer=True)


class _SizePrinter(sympy.StrPrinter):
    printmethod = None  # so `FloorDiv(a, b)`, since `a//b` would be read back as another function


def _arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    return ", ".join([*map(_text, args), *(f"{key}={_text(each)}" for key, each in kwargs.items())])


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{_arguments(value, {})}]"
    if isinstance(value, (Port, Axis)):
        given = {f.name: v for f in fields(value) if (v := getattr(value, f.name)) != f.default}
        return f"{type(value).__name__}({_arguments((), given)})"
    if isinstance(value, sympy.Expr):
        return _SizePrinter().doprint(value)
    return f"torch.device('{value}')" if isinstance(value, torch.device) else repr(value)
