"""Rewrites a backward to add large weights' gradients to their `.grad`, in place of returning them."""

from typing import Any, NamedTuple

import torch
from torch import fx

from remat import ops
from remat._torch import aot, signature
from remat.cost.scratch import SCRATCH_KEY
from remat.graph import nodes
from remat.graph.joint import JointGraph
from remat.ops import Trait
from remat.passes import grad_ops
from remat.passes.target import TargetInfo

aten = torch.ops.aten

# Summing an embedding's rows may hold this many copies of them in float32, and of their indices.
_ROW_COPIES, _INDEX_COPIES = 4, 16


class _Addition(NamedTuple):
    """One of the ops in `grad_ops`, with the operands that make up a gradient."""

    op: Any
    operands: tuple[Any, ...]
    scratch: int


def add_gradients_in_place(joint: JointGraph, target: TargetInfo) -> None:
    """Changes the graph in place, for the weights that `target` names."""
    if not target.in_place:
        return
    graph, output = joint.graph, joint.graph.output_node()
    primals = [n for n in graph.find_nodes(op="placeholder") if not aot.is_backward_input(n)]
    results: Any = output.args[0]
    for slot, weight in enumerate(primals, len(results) - len(primals)):
        position, gradient = signature.input_position(weight), results[slot]
        if position not in target.in_place or gradient not in joint.needs_tangent:
            continue
        if gradient.op == "placeholder" or gradient.meta["val"].layout is not torch.strided:
            continue
        with graph.inserting_after(gradient):
            op, operands, scratch = _Matcher(joint, target, weight).addition(gradient)
            value = weight.meta["val"]
            marker = graph.call_function(op, (*operands, position, list(value.shape), value.dtype))
        with aot.fake_mode_scope(value.fake_mode):
            marker.meta["val"] = op(*fx.node.map_arg(marker.args, lambda arg: arg.meta["val"]))
        marker.meta[SCRATCH_KEY] = scratch
        joint.annotations[marker] = joint.annotations[nodes.base_of(gradient)]
        joint.needs_tangent.add(marker)
        output.args = (results := [*results[:slot], marker, *results[slot + 1 :]],)
        _erase_unused(joint, gradient)


def is_marker(node: fx.Node) -> bool:
    """Returns whether a node only stands for a gradient, which it has added in place."""
    return node.target in (grad_ops.add_to_grad, grad_ops.addmm_to_grad, grad_ops.add_rows_to_grad)


class _Matcher:
    """Finds the cheapest way to add one weight's gradient."""

    def __init__(self, joint: JointGraph, target: TargetInfo, weight: fx.Node) -> None:
        self._target, self._weight = target, weight
        self._model = target.model_of(joint.device)

    def addition(self, gradient: fx.Node) -> _Addition:
        if found := self._product(gradient) or self._rows(gradient):
            return found
        scratch = self._scratch_of(aten.add_.Tensor, self._weight.meta["val"], gradient)
        return _Addition(grad_ops.add_to_grad, (gradient,), scratch)

    def _product(self, node: fx.Node) -> _Addition | None:
        transposed, weight = False, self._weight.meta["val"]
        while len(node.users) == 1 and _is_transpose(node):
            node, transposed = nodes.first_input(node), not transposed
        if len(node.users) > 1 or node.target is not aten.mm.default:
            return None
        with aot.fake_mode_scope(weight.fake_mode):
            total = weight.t() if transposed else weight
        scratch = self._scratch_of(aten.addmm_.default, total, *node.args)
        return _Addition(grad_ops.addmm_to_grad, (*node.args, transposed), scratch)

    def _rows(self, node: fx.Node) -> _Addition | None:
        if ops.name_of(node.target) == "prims::convert_element_type" and len(node.users) == 1:
            node = nodes.first_input(node)
        if len(node.users) > 1 or not (operands := embedding_backward(node)):
            return None
        (rows, indices, *_), bound = operands, self._model.allocator.bound
        width = max(4, rows.meta["val"].itemsize)
        scratch = _ROW_COPIES * bound(width * nodes.numel(rows))
        scratch += _INDEX_COPIES * bound(8 * nodes.numel(indices))
        is_smaller = scratch < nodes.nbytes(node)
        return _Addition(grad_ops.add_rows_to_grad, operands, scratch) if is_smaller else None

    def _scratch_of(self, op: Any, total: torch.Tensor, *operands: Any) -> int:
        """Returns the scratch space of the op that does the adding."""
        graph = fx.Graph()
        inputs = [graph.placeholder(f"input_{number}") for number in range(1 + len(operands))]
        for node, value in zip(inputs, (total, *(o.meta["val"] for o in operands)), strict=True):
            node.meta["val"] = value
        (call := graph.call_function(op, tuple(inputs))).meta["val"] = total
        return self._target.scratch(call, self._model)


def _is_transpose(node: fx.Node) -> bool:
    is_swap = node.target is aten.permute.default and list(node.args[1]) == [1, 0]  # type: ignore[arg-type]
    return is_swap or node.target is aten.t.default


def embedding_backward(node: fx.Node) -> tuple[Any, ...] | None:
    """Returns the operands of `add_rows_to_grad`, if this is ATen's op or one of Inductor's forms."""
    args: Any = node.args
    if node.target is aten.embedding_dense_backward.default:
        rows, indices, _, padding, scales_by_frequency = args
        return None if scales_by_frequency else (rows, indices, padding, None)
    if ops.name_of(node.target) == "_unsafe_masked_index_put_accumulate":
        table, mask, (indices, *others), rows = args
    elif node.target is aten.index_put.default and aot.argument(node, "accumulate"):
        mask, (table, (indices, *others), rows) = None, args[:3]
    else:
        return None
    is_zero = ops.has(table.target, Trait.CONSTANT) and aot.argument(table, "fill_value") == 0
    if others or not is_zero or indices.meta["val"].dtype not in (torch.int32, torch.int64):
        return None
    by_row = _shape(rows) == [*_shape(indices), *_shape(table)[1:]] and len(_shape(table)) == 2
    by_row &= mask is None or _shape(mask) == [*_shape(indices), 1]
    return (rows, indices, -1, mask) if by_row else None


def _shape(node: fx.Node) -> list[Any]:
    return list(map(aot.expression, node.meta["val"].shape))


def _erase_unused(joint: JointGraph, root: fx.Node) -> None:
    """Erases a node of backward that nothing reads, and those that only it has read."""
    pending = {root}
    while pending:
        pending.remove(node := max(pending))
        if node.op == "call_function" and not (node.users or node in joint.forward):
            pending.update(node.all_input_nodes)
            joint.graph.erase_node(node)
            joint.needs_tangent.discard(node)
