"""The ops with which a backward adds to a weight's `.grad` itself, so that no second copy is made.

Each op returns a marker, which has the weight's shape and takes no memory, as that weight's gradient.
A hook on the backward then withholds the markers from autograd. If anything could tell the difference,
as `autograd.grad` or a hook on the weight could, the op makes the gradient after all, and the hook puts
it in the marker's place.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from remat._torch import autograd, is_plain_fake, tree_leaves
from remat.passes.library import define

_LEAST_BYTES = 2**18  # of a weight. Below it, the op's own overhead would show.

_ACCUMULATORS = "remat_accumulators"  # in a backward's metadata, by the position of their weight
_NO_BATCHES = (
    "this backward adds to the weights' existing gradients, and so cannot take a batch of gradients, "
    "as from is_grads_batched=True. Set them to None before forward, or take them one at a time."
)

_lock = threading.Lock()  # autograd has one for each weight
_meanings = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor | None]()  # of markers
_returned_bytes = 0


def is_large(value: object) -> bool:
    """Returns whether a value is a plain weight whose gradient is worth adding in place."""
    if not (isinstance(value, nn.Parameter) and value.requires_grad):
        return False
    is_plain = type(value) is nn.Parameter or is_plain_fake(value)
    is_static = is_plain and value.layout is torch.strided and isinstance(value.numel(), int)
    return is_static and value.nbytes >= _LEAST_BYTES


def is_open(weight: torch.Tensor) -> bool:
    """Returns whether a weight has a gradient that can be added to, with no hook to see it done."""
    grad = weight.grad
    if type(grad) is not torch.Tensor or grad.requires_grad or grad.layout is not torch.strided:
        return False
    return (grad.dtype, grad.stride()) == (weight.dtype, weight.stride()) and _is_unwatched(weight)


def returned_bytes() -> int:
    """Returns a running total of the gradients that were made after all."""
    return _returned_bytes


def connected(code: Callable[..., Any], positions: Collection[int]) -> Callable[..., Any]:
    """Wraps a compiled forward, to tell its backward of the weights at these positions."""

    def run(*args: Any) -> Any:
        first, outputs = autograd.next_node_number(), code(*args)
        if node := autograd.compiled_node_behind([*tree_leaves(outputs), *args], first):
            leaves = {id(p.variable): p for p, _ in node.next_functions if autograd.is_leaf(p)}
            node.metadata[_ACCUMULATORS] = {at: leaves.get(id(args[at])) for at in positions}
            node.register_hook(_without_markers)
        return outputs

    return run


def _is_unwatched(weight: torch.Tensor) -> bool:
    # Autograd would order additions from several streams.
    is_ordered = not weight.is_cuda or (
        torch.cuda.current_stream(weight.device) == torch.cuda.default_stream(weight.device)
    )
    return is_ordered and not autograd.has_gradient_hook(weight)


@torch.compiler.disable
def _without_markers(gradients: Sequence[Any], tangents: object) -> tuple[Any, ...]:
    def meaning(gradient: Any) -> Any:
        is_dense = type(gradient) is torch.Tensor and gradient.layout is torch.strided
        return _meanings.pop(gradient.untyped_storage(), gradient) if is_dense else gradient

    return tuple(map(meaning, gradients))


def _accumulator(position: int) -> Any:
    """Returns the node that stores the gradient of the running backward's input at this position."""
    node: Any = autograd.current_node()
    return node and node.metadata.get(_ACCUMULATORS, {}).get(position)


def _target(accumulator: Any) -> torch.Tensor | None:
    """Returns the `.grad` that the running backward may add to, in this node's place."""
    if not accumulator or not autograd.will_run_unhooked(accumulator):
        return None
    weight = accumulator.variable
    if weight.grad is None and _is_unwatched(weight):  # it was cleared after forward
        weight.grad = torch.zeros_like(weight)
    return weight.grad if is_open(weight) else None


def _marker(first: torch.Tensor, *others: Any) -> torch.Tensor:
    *_, size, dtype = others
    return torch.empty_strided(size, [0] * len(size), dtype=dtype, device=first.device)


def _adder(operands: str) -> Callable[[Callable[..., Any]], Any]:
    """Makes an op of a function that adds a term to the gradient that it is given."""

    def decorate(add: Callable[..., Any]) -> Any:
        @functools.wraps(add)
        def run(*args: Any) -> torch.Tensor:
            global _returned_bytes
            (*term, position, _, _), marker = args, _marker(*args)
            accumulator, made = _accumulator(position), None
            with _lock:
                if (target := _target(accumulator)) is not None:
                    add(target, *term)
                elif not (accumulator and autograd.is_passed_by(accumulator)):
                    add(made := marker.new_zeros(marker.shape), *term)
                    _returned_bytes += made.nbytes
                _meanings[marker.untyped_storage()] = made
            marker.as_strided((), ()).fill_(0 if made is None else torch.nan)
            return marker

        schema = f"({operands}, int position, int[] size, ScalarType dtype) -> Tensor"
        return define(run, schema, _marker, batch_error=_NO_BATCHES)

    return decorate


@_adder("Tensor term")
def add_to_grad(grad: torch.Tensor, term: torch.Tensor) -> None:
    grad.add_(term)


@_adder("Tensor left, Tensor right, bool transposed")
def addmm_to_grad(
    grad: torch.Tensor, left: torch.Tensor, right: torch.Tensor, transposed: bool
) -> None:
    (grad.t() if transposed else grad).addmm_(left, right)


@_adder("Tensor rows, Tensor indices, int padding, Tensor? mask")
def add_rows_to_grad(
    grad: torch.Tensor, rows: torch.Tensor, indices: torch.Tensor, padding: int, mask: Any
) -> None:
    """Adds an embedding's gradient. Rows with one index are summed first, to round as eager does."""
    indices, count = indices.flatten() % len(grad), indices.numel()
    ordered, rows = indices.sort().values, rows.reshape(count, grad.shape[1])
    is_skipped = indices == padding if mask is None else ~mask.flatten()
    slots = torch.searchsorted(ordered, indices).masked_fill_(is_skipped, count)
    sums = torch.ops.aten.embedding_dense_backward(rows, slots, count + 1, count, False)
    grad.index_add_(0, ordered, sums[:count].to(grad.dtype))
