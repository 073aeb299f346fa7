"""A loop over slices, which runs as one op.

The loop's body is an FX graph. It travels as text in the op's arguments, and so through every cache with
the graph around it. Each line of that text is a call, and `parse` reads it back.
"""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch import fx

from remat._torch import OpOverload, aot, tree_map
from remat.chunking.axis import FIRST, LAST, LENGTH, Axis, Shape
from remat.passes.library import define

Values: TypeAlias = Mapping[sympy.Symbol, Any]
Body: TypeAlias = Callable[[Values, list[torch.Tensor]], Sequence[torch.Tensor]]
"""From the sizes of one slice and its operands, to what it contributes to each result."""

HALF_PRECISION_BLOCKS = 8

_NO_BATCHES = (
    "this backward runs in slices, and so cannot take a batch of gradients, as from "
    "is_grads_batched=True. Take them one at a time, or pass slicing=False."
)


@dataclass(frozen=True)
class Port:
    """An operand or result of the loop, as a whole tensor."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    axis: Axis | None
    parts: Sequence[fx.Node] = ()  # of a result: a slice of it, a term of it, or two factors

    def empty(self, values: Values) -> torch.Tensor:
        shape, strides = bind((self.shape, self.strides), values)
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)

    def cut(self, whole: torch.Tensor, start: int, values: Values) -> torch.Tensor:
        """Returns a view of the slice that begins at `start` on the axis."""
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
    """What to compute for each slice of an axis, and how to put the slices' results together."""

    length: Any  # of the axis
    symbols: Sequence[sympy.Symbol]
    margin: int  # the most positions that any tensor lacks at the ends of the axis
    operands: Sequence[Port]
    body: fx.Graph  # from a slice of each operand to the `parts` of each result. Sizes are sympy's.
    results: Sequence[Port]

    def __str__(self) -> str:
        inputs = zip(self.body.find_nodes(op="placeholder"), self.operands, strict=True)
        lines = [f"{node} = {_text(port)}" for node, port in inputs]
        for node in (node for node in self.body.nodes if node.op == "call_function"):
            op = "getitem" if node.target is operator.getitem else node.target
            lines.append(f"{node} = {op}({_arguments(node.args, node.kwargs)})")
        lines += [f"result_{number} = {_text(port)}" for number, port in enumerate(self.results)]
        axis = {"length": self.length, "symbols": self.symbols, "margin": self.margin}
        return "; ".join([*lines, f"slices = Loop({_arguments((), axis)})"])

    def slices(self, sizes: Sequence[int], longest: int) -> Iterator[Slice]:
        """Yields as few slices as there can be, and as even, with the longer ones first."""
        values = dict(zip(self.symbols, sizes, strict=True))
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
        if name.startswith("operand_"):
            operands.append(Port(**kwargs))
            names[name] = body.placeholder(name)
        elif name.startswith("result_"):
            results.append(Port(**kwargs))
        elif callee != "Loop":
            op = operator.getitem if callee == "getitem" else operator.attrgetter(callee)(torch.ops)
            names[name] = body.create_node("call_function", op, args, kwargs, name)
    body.output([part for result in results for part in result.parts])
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


def define_loop_op(name: str, body_of: Callable[[Loop], Body]) -> OpOverload:
    """Defines `remat::name(operands, sizes, description, longest)`, whose slices `body_of` runs."""

    def allocate(operands: Any, sizes: Any, description: str, longest: int) -> list[torch.Tensor]:
        loop = parse(description)
        return [port.empty(dict(zip(loop.symbols, sizes, strict=True))) for port in loop.results]

    def run(operands: Any, sizes: Any, description: str, longest: int) -> list[torch.Tensor]:
        loop, results = parse(description), allocate(operands, sizes, description, longest)
        for port, result in zip(loop.results, results, strict=True):
            if port.axis is None:
                result.zero_()
        for each in loop.slices(sizes, longest):
            _run_slice(loop, body_of(loop), each, operands, results)
        return results

    schema = "(Tensor[] operands, SymInt[] sizes, str description, int longest) -> Tensor[]"
    layout = torch.Tag.needs_exact_strides
    return define(run, schema, allocate, name=name, layout=layout, batch_error=_NO_BATCHES)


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
    """Adds a matrix product to a total without making it, since it is as large as a weight."""
    if total.dtype == left.dtype:
        (total.addmm_ if total.dim() == 2 else total.baddbmm_)(left, right)
        return
    blocks = (tensor.chunk(HALF_PRECISION_BLOCKS, -2) for tensor in (total, left))
    for rows, factor in zip(*blocks, strict=True):
        rows.add_((torch.mm if total.dim() == 2 else torch.bmm)(factor, right))


INTERPRETED = define_loop_op("sliced", lambda loop: loop.interpret)
