"""The ops that run a loop over slices."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from remat._torch import OpOverload
from remat.chunking.axis import LENGTH
from remat.chunking.loop import Loop, Port, Slice, Values, parse
from remat.passes.library import define

Body: TypeAlias = Callable[[Values, list[torch.Tensor]], Sequence[torch.Tensor]]
"""From the sizes of one slice and its inputs, to what it contributes to each result."""

Tensors: TypeAlias = Sequence[torch.Tensor | None]

_ARGUMENTS = "Tensor?[] operands, SymInt[] sizes, str description, int longest"
_NO_BATCHES = (
    "this backward runs in slices, and so cannot take a batch of gradients, as from "
    "is_grads_batched=True. Take them one at a time, or pass slicing=False."
)

_overwritten = weakref.WeakSet[torch.UntypedStorage]()  # early gradients, by a backward of theirs
_redone = 0


def times_redone() -> int:
    """Returns how many backwards have found that the gradients from their forward would not do."""
    return _redone


def redo_op_of(loop_op: OpOverload) -> OpOverload:
    return getattr(torch.ops.remat, f"{loop_op.name().removeprefix('remat::')}_redo").default


def define_loop_op(name: str, body_of: Callable[[Loop], Body]) -> OpOverload:
    """Defines an op that runs a loop's slices with `body_of`, and one that redoes them if need be."""

    def run(operands: Tensors, sizes: Any, description: str, longest: int) -> list[torch.Tensor]:
        loop, results = parse(description), _allocate(operands, sizes, description, longest)
        _run(loop, body_of(loop), [*loop.slices(sizes, longest)], operands, results)
        return results

    def redo(operands: Tensors, sizes: Any, description: str, longest: int, *rest: Any) -> Any:
        """Returns what to scale the `early` gradients by. If no scale will do, it overwrites them."""
        global _redone
        early, scale, others = rest
        storages = [tensor.untyped_storage() for tensor in early if tensor is not None]
        # A retained graph may have its early gradients overwritten already.
        if _overwritten.isdisjoint(storages) and not any(map(_has_nonzero, others)):
            return scale.clone()
        _overwritten.update(storages)
        _redone += 1
        loop = parse(description)
        values = loop.values(sizes)
        results = [
            # Through `.data`, autograd does not take the write for a user's mistake.
            given.data if given is not None else None if port.axis else port.empty(values)
            for port, given in zip(loop.results, early, strict=True)
        ]
        _run(loop, body_of(loop), [*loop.slices(sizes, longest)], operands, results)
        return torch.ones_like(scale)

    options: dict[str, Any] = {"layout": torch.Tag.needs_exact_strides, "batch_error": _NO_BATCHES}
    schema = f"({_ARGUMENTS}, Tensor?[] early, Tensor scale, Tensor[] others) -> Tensor"
    define(redo, schema, lambda *args: torch.empty_like(args[5]), name=f"{name}_redo", **options)
    return define(run, f"({_ARGUMENTS}) -> Tensor[]", _allocate, name=name, **options)


def _has_nonzero(tensor: torch.Tensor) -> bool:
    """Reads a tensor with no temporary, which `any` would make."""
    return bool(tensor.numel()) and any(bool(extreme != 0) for extreme in tensor.aminmax())


def _allocate(operands: Tensors, sizes: Any, description: str, longest: int) -> list[torch.Tensor]:
    loop = parse(description)
    return [port.empty(loop.values(sizes)) for port in loop.results]


def _run(loop: Loop, body: Body, slices: list[Slice], operands: Tensors, results: Tensors) -> None:
    """Fills in the results. An operand that is None is zero, and a result that is None is dropped."""
    order = None
    if loop.is_gated:
        *operands, gate = operands
        slices, order = _those_that_matter(slices, gate)
    for port, result in zip(loop.results, results, strict=True):
        if result is not None and (port.axis is None or order is not None):
            result.fill_(-math.inf if port.is_log_sum else 0)
    for each in slices:
        places = None if order is None else order.narrow(0, each.start, each.values[LENGTH])
        _run_slice(loop, body, each, places, operands, results)


def _those_that_matter(slices: list[Slice], gate: Any) -> tuple[list[Slice], torch.Tensor | None]:
    """Returns fewer slices if those will do, and then the positions in the order that they take them.

    The last is filled up with positions that do not matter, so that no slice has a new length.
    """
    is_skipped = gate.logical_not()
    count = len(gate) - int(is_skipped.count_nonzero())
    needed = [each for each in slices if each.start < count]
    if len(needed) == len(slices):
        return slices, None
    return needed, is_skipped.argsort(stable=True)


def _run_slice(
    loop: Loop, body: Body, each: Slice, places: Any, operands: Tensors, results: Any
) -> None:
    """Runs the body on the positions from the slice's start, or on those at `places`."""

    def taken(port: Port, whole: torch.Tensor | None) -> torch.Tensor:
        if whole is None:
            return port.empty_slice(each.values).zero_()
        if places is None or port.axis is None:
            return port.cut(whole, *each)
        return port.empty_slice(each.values).copy_(port.along(whole).index_select(port.dim, places))

    inputs = [taken(*pair) for pair in zip(loop.operands, operands, strict=True)]
    inputs += [total for port, total in zip(loop.results, results, strict=True) if port.in_body]
    for port, result, part in zip(loop.results, results, body(each.values, inputs), strict=True):
        if result is None or port.in_body:
            continue
        if port.is_log_sum:
            torch.logaddexp(result, part, out=result)
        elif port.axis is None:
            result.add_(part)
        elif places is None:
            port.cut(result, *each).copy_(part)
        else:
            port.along(result).index_copy_(port.dim, places, part)


INTERPRETED = define_loop_op("sliced", lambda loop: loop.interpret)
