"""Finds the memory that a kernel takes while it runs, beyond its results, as its allocator counts it.

In general no formula predicts this: it depends on the library, the strides, the number of threads,
and for a few ops on the values that `contents.py` chooses.
So each distinct built-in op runs once on stand-in tensors, while the allocator is watched. On a GPU,
matmuls and simple ops have formulas instead. Those are the ops that read whole weights and logits, and
their stand-ins could be larger than the budget.
"""

import functools
import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import fx

from remat import ops
from remat._torch import allocations, aot, cuda, tree_leaves, tree_map_only, triton
from remat.cost.probe import KernelProbe, TensorMeta, operands_of, probe_of
from remat.device.model import DeviceModel
from remat.graph import nodes
from remat.ops import Trait

SCRATCH_KEY = "remat_scratch"  # on a node whose scratch space is known

_SCALAR = 8  # bytes of a number that a kernel wraps in a tensor


def scratch_bytes(node: fx.Node, model: DeviceModel, operands: Any = None) -> int:
    """Returns a node's scratch space: measured where possible, and otherwise a high estimate."""
    if SCRATCH_KEY in node.meta:
        return node.meta[SCRATCH_KEY]
    blocks = _by_formula(node, operands) if model.is_gpu else None
    if blocks is None and (call := probe_of(node, model.device, operands)):
        blocks = _on_gpu(call) if model.is_gpu else _on_cpu(call, node)
    if blocks is not None:
        return sum(map(model.allocator.bound, blocks))
    if bodies := nodes.subgraphs(node):
        return max(_body_bytes(body, model) for body in bodies)
    if not nodes.tensors(node) or aot.is_mutable(node.target) or model.device.type == "meta":
        return 0
    return model.allocator.bound(max(map(nodes.nbytes, (node, *node.all_input_nodes))))


def rough_bytes(node: fx.Node, model: DeviceModel) -> int:
    """Estimates scratch space without running anything, for the common kernels that take much."""
    if not model.is_gpu:
        convolves = ops.has(node.target, Trait.CONVOLUTION)
        return max(map(nodes.nbytes, (node, *node.all_input_nodes))) // 2 if convolves else 0
    blocks = _by_formula(node, None) or []
    name = ops.name_of(node.target)
    if ops.has(node.target, Trait.ATTENTION) and name.endswith("attention_backward"):
        blocks = [4 * nodes.numel(node.all_input_nodes[1])]  # the queries' gradient, in float32
    elif name == "_softmax_backward_data":
        blocks = [nodes.nbytes(node)]
    return sum(map(model.allocator.bound, blocks))


def _by_formula(node: fx.Node, operands: Any) -> list[int] | None:
    """Returns the temporaries of an op on a GPU, if they are known without running it."""
    op, is_aten = node.target, nodes.op_name(node).startswith("aten::")
    if triton.is_launch(node):
        return []
    is_used_as_it_is: Callable[[TensorMeta], bool] | None
    if ops.has(op, Trait.MATMUL):
        is_used_as_it_is = _suits_blas
    elif ops.has(op, Trait.MAKES_DENSE):
        is_used_as_it_is = _is_contiguous
    elif ops.has(op, Trait.NO_SCRATCH) or (is_aten and ops.is_pointwise(op)):
        is_used_as_it_is = None
    else:
        return None
    given = tree_leaves(tree_map_only(torch.Tensor, TensorMeta.of, operands or operands_of(node)))
    specs = [spec for spec in given if isinstance(spec, TensorMeta)]
    copied = [spec for spec in specs if spec.is_conj or spec.is_neg]
    copied += [spec for spec in specs if is_used_as_it_is and not is_used_as_it_is(spec)]
    blocks = [math.prod(spec.size) * spec.dtype.itemsize for spec in copied]
    return blocks if is_used_as_it_is else [_SCALAR, *blocks]


def _suits_blas(spec: TensorMeta) -> bool:
    """Returns whether a matrix is stored by rows or by columns."""
    if len(spec.size) < 2:
        return True
    (rows, columns), (down, across) = spec.size[-2:], spec.stride[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    by_columns = (down == 1 or rows == 1) and (across >= rows or columns == 1)
    return by_rows or by_columns


def _is_contiguous(spec: TensorMeta) -> bool:
    steps = ((dim, step) for dim, step in enumerate(spec.stride) if spec.size[dim] > 1)
    return all(step == math.prod(spec.size[dim + 1 :]) for dim, step in steps)


def _on_gpu(call: KernelProbe) -> list[int] | None:
    """Measures an op's temporaries. Running out of memory is not cached, since the op may fit later."""
    try:
        return _temporaries(call) if cuda.has_native_allocator() else None
    except torch.OutOfMemoryError:
        return None


@functools.lru_cache(maxsize=4096)
def _temporaries(call: KernelProbe) -> list[int] | None:
    def watch(run: Callable[[], object]) -> list[int]:
        # A library may try out its algorithms the first time, and other threads may allocate too.
        return min((cuda.temporaries(run, call.device) for _ in range(2)), key=sum)

    return max(call.try_all_contents(watch), key=sum, default=None)


def _on_cpu(call: KernelProbe, node: fx.Node) -> list[int] | None:
    peak = _peak(call)
    results = 0 if aot.is_mutable(call.op) else nodes.nbytes(node)
    return None if peak is None else [max(peak - results, 0)]


@functools.lru_cache(maxsize=4096)
def _peak(call: KernelProbe) -> int | None:
    peaks = call.try_all_contents(lambda run: max(accumulate(allocations(run)), default=0))
    return max(peaks, default=None)


def _body_bytes(body: fx.Graph, model: DeviceModel) -> int:
    computed = [n for n in body.nodes if n.op == "call_function"]
    computed = [n for n in computed if not nodes.is_view(n) and not nodes.is_part(n)]
    largest = max((scratch_bytes(node, model) for node in computed), default=0)
    return sum(nodes.allocated_bytes(node, model.allocator) for node in computed) + largest
