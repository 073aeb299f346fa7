"""Reads the lines of Inductor's generated wrapper as plain events: allocations, kernels and frees.

A line that is not known here may allocate, so it is an error. Sizes are read as expressions, so that one
piece of code can be audited for any bounds on its symbols.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch import fx
from torch._inductor import ir
from torch._inductor.codegen import wrapper

from remat._torch import tree_leaves, tree_map_only
from remat._torch.aot import expression_hint
from remat._torch.inductor import V
from remat._torch.inductor.patches import cannot_audit


class Layout(NamedTuple):
    """The layout in which a kernel gets a tensor, which need not be the one that was traced."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Allocate(NamedTuple):
    """A variable gets new memory."""

    name: str
    nbytes: int
    device: torch.device | None


class Alias(NamedTuple):
    """A variable starts to keep the memory of other variables alive."""

    name: str
    sources: tuple[str, ...]


class Free(NamedTuple):
    """A variable is deleted."""

    name: str


class Launch(NamedTuple):
    """A generated kernel runs, with its operands and results allocated."""


class LibraryCall(NamedTuple):
    """A library's kernel runs. It allocates those of its results that are not variables yet."""

    name: str | None  # of the variable that holds all of its results
    node: fx.Node | None
    inputs: tuple[str | None, ...]
    layouts: tuple[Layout, ...]
    results: tuple[Allocate | Alias, ...]


class ColumnSum(NamedTuple):
    """ATen adds up the partial results that a generated kernel has left in a workspace."""

    result: Allocate
    partials: Layout


Event: TypeAlias = Allocate | Alias | Free | Launch | LibraryCall | ColumnSum


@dataclass
class Ran(wrapper.WrapperLine):
    """Marks the point in the code at which a kernel has run and nothing is freed yet."""

    library_kernel: Any = None
    is_repeat: bool = False  # a `cond` gets a mark in each branch, and the first one stands for it

    def codegen(self, code: Any) -> None:
        pass


# By name, since releases differ in which they have. A library kernel's line is accounted for at `Ran`.
_LINES_THAT_HOLD_NOTHING = re.compile(
    r"(Null|Comment|DynamicScalar|SymbolicCallArg|UnbackedSymbolDefs|KernelDefinition|MultiOutput"
    r"|\w*Assert\w*|ExternKernel(Alloc|Out|MultiOut)|(IndexPut|Scatter)Fallback|Conditional|Switch"
    r"|(Enter|Exit)(Subgraph|DeviceContextManager(WithStreamInfo)?|Cuda(Stream|MemPool)Context))Line"
    r"|(ProfilerMarker|(Enter|Exit)KernelProfileScope)Line|LineContext"
)
_CALLS_THAT_HOLD_NOTHING = re.compile(
    r"assert\w*|get_raw_stream|reinterpret_tensor|zero_|item|synchronize|_device_range_\w+|TensorDescriptor"
    r"|from_tensor|min|max|abs|int|float|round|floor|ceil|trunc|sqrt|sym_\w+|RuntimeError"
    r"|if|else|not|and|or|isnan|isinf|any|refuse_batches"
    # These copy only a graph's input that is misaligned, or under `retain_graph=True`.
    r"|copy_(if_)?misaligned|_get_current_graph_task_keep_graph|clone_preserve_strides"
)
_COLUMN_SUM = re.compile(r"(\w+) = (\w+)\[.*\]\.view\(.*\)\.\w+\(dim=0\)")


@dataclass(frozen=True)
class Code:
    """The generated code of one graph."""

    by_line: list[list[Event]]
    outputs: list[str | None]  # the variable that holds each
    shape_env: Any

    @classmethod
    def of(cls, lines: Sequence[Any]) -> "Code":
        outputs = [_name(output) for output in V.graph.graph_outputs]
        return cls(_read(lines), outputs, V.graph.sizevars.shape_env)

    def events(self) -> list[Event]:
        """Returns the events, with their sizes at the bounds that are being planned for."""
        planned = functools.cache(lambda size: expression_hint(size, self.shape_env))
        return tree_map_only(sympy.Expr, planned, list(chain.from_iterable(self.by_line)))


def _read(lines: Sequence[Any]) -> list[list[Event]]:
    sums = [match for line in lines if isinstance(line, str) and (match := _COLUMN_SUM.match(line))]
    sharers = Counter(match[2] for match in sums)
    allocated = (line.node for line in lines if isinstance(line, wrapper.AllocateLine))
    workspaces = {each.get_name(): each for each in allocated if each.get_name() in sharers}
    workspaces |= {
        line.reused_as.get_name(): line.reused_as
        for line in lines
        if isinstance(line, wrapper.ReuseLine) and line.reused_as.get_name() in sharers
    }
    events: list[list[Event]] = []
    is_library_code = False
    for line in reversed(lines):
        if isinstance(line, Ran):
            is_library_code = line.library_kernel is not None
        if not isinstance(line, str):
            events.append(list(_of_line(line)))
        elif match := _COLUMN_SUM.match(line):
            events.append([_column_sum(match[1], workspaces[match[2]], sharers[match[2]])])
        else:
            if not is_library_code:
                _check_text(line)
            events.append([])
    return events[::-1]


def _of_line(line: Any) -> Iterator[Event]:
    if isinstance(line, Ran):
        is_call = line.library_kernel is not None and not line.is_repeat
        yield from _library_call(line.library_kernel) if is_call else [Launch()]
    elif isinstance(line, wrapper.KernelCallLine):
        yield Launch()  # its workspace is freed before `Ran`
    elif isinstance(line, wrapper.AllocateLine):
        if line.node.get_name() not in V.graph.removed_buffers:
            yield _allocation(line.node)
    elif isinstance(line, (wrapper.ReuseLine, wrapper.ReinterpretLine)):
        yield Alias(line.reused_as.get_name(), (line.node.get_name(),))
        if isinstance(line, wrapper.ReuseLine) and line.delete_old:
            yield Free(line.node.get_name())
    elif isinstance(line, wrapper.FreeIfNotReusedLine):
        if not line.is_reused:
            yield Free(line.node.get_name())
    elif isinstance(line, wrapper.FreeLine):
        yield Free(line.node.get_name())
    elif not _LINES_THAT_HOLD_NOTHING.fullmatch(type(line).__name__):
        raise cannot_audit(f"its wrapper has a line of an unknown kind, {type(line).__name__}")


def _check_text(text: str) -> None:
    code = re.sub(r"""'[^']*'|"[^"]*"|#.*""", "", text)
    if not all(map(_CALLS_THAT_HOLD_NOTHING.fullmatch, re.findall(r"(\w+)\s*\(", code))):
        raise cannot_audit(f"its wrapper has an unknown line, {text.strip()!r}")


def _library_call(kernel: Any) -> Iterator[Event]:
    if isinstance(kernel, ir.MultiOutput):
        yield Launch()
        return
    aliased = (*kernel.get_inputs_that_alias_output(), *kernel.get_mutation_names())
    # An op that mutates an argument may still return tensors of its own.
    mutates = kernel.get_mutation_names() or getattr(kernel, "mutation_names", ())
    are_new = not aliased or (isinstance(kernel, ir.FallbackKernel) and mutates)
    outputs = tree_leaves(getattr(kernel, "outputs", None) or kernel)
    buffers = [each for each in outputs if isinstance(each, ir.Buffer) and each.has_tensor_output()]
    operands = [each for each in kernel.inputs if isinstance(each, ir.IRNode)]
    node = getattr(kernel, "fx_node", None)
    yield LibraryCall(
        kernel.get_name() if isinstance(kernel.layout, ir.MultiOutputLayout) else None,
        node if isinstance(node, fx.Node) else None,
        tuple(map(_name, operands)),
        tuple(_layout(each) for each in operands if each.has_tensor_output()),
        tuple(_allocation(b) if are_new else Alias(b.get_name(), aliased) for b in buffers),
    )
    for each in buffers:
        if isinstance(each, ir.MultiOutput) and each.get_name() in V.graph.removed_buffers:
            yield Free(each.get_name())


def _column_sum(name: str, workspace: Any, sharers: int) -> ColumnSum:
    """Describes a sum that ends a mix-order reduction, which has one per result in its workspace."""
    result = V.graph.get_buffer(name)
    columns = result.get_numel()
    rows = workspace.count // (sharers * columns)
    partials = Layout((rows, columns), (columns, 1), workspace.dtype, workspace.device)
    return ColumnSum(_allocation(result), partials)


def _allocation(buffer: Any) -> Allocate:
    nbytes = V.graph.get_allocation_storage_size(buffer) * buffer.get_dtype().itemsize
    return Allocate(buffer.get_name(), nbytes, buffer.get_device())


def _name(value: Any) -> str | None:
    return value.maybe_get_name() if isinstance(value, ir.IRNode) else None


def _layout(value: Any) -> Layout:
    size, stride = tuple(value.get_size()), tuple(value.get_stride())
    return Layout(size, stride, value.get_dtype(), value.get_device())
