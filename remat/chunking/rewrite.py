"""Replaces a chunk region with its loops."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx

from remat._torch import OpOverload, aot, tree_leaves
from remat.chunking.axis import FIRST, LAST, LENGTH, Axis, shape_of
from remat.chunking.loop import Loop, Port
from remat.chunking.regions import ChunkRegion, LoopGroup, index_of, is_free, op_of, results_of
from remat.chunking.rules import name_of, sliced_arguments
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.ops import Trait, has
from remat.plan.problem import Ban
from remat.policy.answers import CheckpointPolicy

aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default

CHUNKED_KEY = "remat_chunked"

_ANSWERS = {Ban.HARD: CheckpointPolicy.MUST_SAVE, Ban.SOFT: CheckpointPolicy.PREFER_SAVE}


@dataclass(frozen=True)
class ChunkedTensorInfo:
    """The widest tensor that a loop keeps from existing whole."""

    annotation: Annotation
    bytes: int
    takes_gradients: bool  # during forward


def rewrite(region: ChunkRegion, loop_op: OpOverload, *, takes_gradients: bool) -> None:
    rewriter, joint = region.rewriter, region.rewriter.joint
    groups, follows = region.groups()
    loops = [_Writer(region, group).loop() for group in groups]
    ops = [op for group in groups for op in group.ops if not is_free(op)]
    rewriter.overrules |= any(ops.count(op) > 1 and joint.recompute_ban(op) for op in ops)
    whole = {tensor for group in groups for tensor in group.results}
    spans = {backward: region.span(backward=backward) for backward in (False, True)}
    ends = {backward: span[-1].next for backward, span in spans.items() if span}
    added: dict[tuple[bool, int], list[fx.Node]] = {}
    for group, loop in zip(groups, loops, strict=True):
        made = [t for op in group.ops if not is_free(op) for t in results_of(op)]
        widest = max(made, key=lambda t: (t not in whole, nodes.numel(t), t in joint.forward))
        size = nodes.nbytes(widest)
        chunked = ChunkedTensorInfo(joint.annotations[widest], size, takes_gradients)
        with rewriter.graph.inserting_before(ends[group.backward]):
            added[group.backward, group.level] = _insert(region, group, loop, loop_op, chunked)
    for backward, end in ends.items():
        turns = {node: (follows[node], False) for node in spans[backward]}
        for (own_pass, level), new in added.items():
            turns |= dict.fromkeys(new if own_pass == backward else (), (level, True))
        for node in sorted(turns, key=turns.__getitem__):
            end.prepend(node)
    rewriter.erase_unused(region.mappings)


def _insert(
    region: ChunkRegion, group: LoopGroup, loop: Loop, op: OpOverload, chunked: ChunkedTensorInfo
) -> list[fx.Node]:
    rewriter, backward = region.rewriter, group.backward
    ban = max(map(rewriter.joint.recompute_ban, group.ops))
    operands = [tensor for tensor, _ in group.operands]
    sizes = [rewriter.symbols[symbol] for symbol in loop.symbols]
    annotation = replace(chunked.annotation, answer=_ANSWERS.get(ban), name=None)
    place: dict[str, Any] = {"annotation": annotation, "backward": backward}
    node = rewriter.call(op, operands, sizes, str(loop), 0, **place)
    node.meta[CHUNKED_KEY] = chunked
    aot.fix_operand_strides(node)
    added = [node]
    for index, tensor in enumerate(group.results):
        place["annotation"] = rewriter.joint.annotations[tensor]
        added.append(rewriter.call(operator.getitem, node, index, **place))
        if loop.results[index].dtype != (dtype := tensor.meta["val"].dtype):
            added.append(rewriter.call(convert, added[-1], dtype, **place))
        tensor.replace_all_uses_with(added[-1])
    return added


class _Writer:
    """Describes a loop group as a `Loop`."""

    def __init__(self, region: ChunkRegion, group: LoopGroup) -> None:
        self._region, self._group = region, group
        self._body = fx.Graph()
        self._made: dict[fx.Node, fx.Node] = {}
        self._operands: dict[tuple[fx.Node, Axis | None], fx.Node] = {}

    def loop(self) -> Loop:
        region, group = self._region, self._group
        inputs = [self._body.placeholder(f"operand_{n}") for n in range(len(group.operands))]
        for copy, (tensor, axis) in zip(inputs, group.operands, strict=True):
            if axis and axis.outer != 1:
                copy = self._add(aten.reshape.default, copy, list(axis.sliced(shape_of(tensor))))
            self._operands[tensor, axis] = copy
        for op in group.ops:
            if not self._is_summed_product(op):
                self._write(op)
        operands = tuple(_port(tensor, axis) for tensor, axis in group.operands)
        results = tuple(map(self._result, group.results))

        ports = operands + results
        mappings = (region.mappings[op] for op in group.ops)
        axes = [axis for each in mappings for axis in each.operands + each.results if axis]
        sliced = next(port for port in ports if port.axis)
        length = sliced.axis.length_in(sliced.shape)  # type: ignore[union-attr]
        arguments = [(node.args, node.kwargs) for node in self._body.nodes]
        sizes = [(port.shape, port.strides) for port in ports], arguments, length
        used = (leaf.free_symbols for leaf in tree_leaves(sizes) if isinstance(leaf, sympy.Expr))
        factors = (sympy.sympify(axis.outer * axis.inner).free_symbols for axis in axes)
        symbols = sorted(set().union(*used, *factors) - {LENGTH, FIRST, LAST}, key=str)
        margin = max(axis.skip + axis.trim for axis in axes)
        return Loop(length, symbols, margin, operands, self._body, results)

    def _add(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        name = getattr(op, "overloadpacket", op).__name__
        return self._body.create_node("call_function", op, args, kwargs, name)

    def _arguments(self, op: fx.Node) -> tuple[list[Any], dict[str, Any]]:
        operands = self._region.operands(op)

        def convert_argument(arg: fx.Node) -> Any:
            if not isinstance(arg.meta["val"], torch.Tensor):
                return aot.expression(arg.meta["val"])
            copy = self._operands.get(next(operands)) or self._made[arg]
            needs_dense = has(op.target, Trait.IGNORES_STRIDES)
            return self._add(aten.contiguous.default, copy) if needs_dense else copy

        args, kwargs = fx.node.map_arg((op.args, op.kwargs), convert_argument)
        return [list(arg) if isinstance(arg, list) else arg for arg in args], dict(kwargs)

    def _write(self, op: fx.Node) -> None:
        mapping, (args, kwargs) = self._region.mappings[op], self._arguments(op)
        changed = sliced_arguments(op, mapping)
        if has(op.target, Trait.RESHAPE):
            self._made[op] = self._add(aten.reshape.default, args[0], changed["size"])
            return
        if name_of(op) == "sum" and mapping.results[0] is None:
            changed["dtype"] = _total_dtype(op)
        args, kwargs = aot.with_arguments(op.target, args, kwargs, changed)
        self._made[op] = self._add(op.target, *args, **kwargs)
        for part in results_of(op) if nodes.is_tuple(op) else ():
            if part in self._group.results or any(user in self._group.ops for user in part.users):
                self._made[part] = self._add(operator.getitem, self._made[op], index_of(part))

    def _is_summed_product(self, op: fx.Node) -> bool:
        return name_of(op) in ("mm", "bmm") and self._region.axis_of(op) is None

    def _result(self, tensor: fx.Node) -> Port:
        axis, total = self._region.axis_of(tensor), _total_dtype(tensor)
        port = _port(tensor, axis)
        if self._is_summed_product(op_of(tensor)):
            return replace(port, dtype=total, parts=tuple(self._arguments(tensor)[0]))
        part = self._made[tensor]
        if axis is None and name_of(tensor) != "sum" and total != port.dtype:
            part = self._add(convert, part, total)
        elif axis and axis.outer != 1:
            part = self._add(aten.reshape.default, part, list(axis.unfolded(port.shape)))
        return replace(port, dtype=port.dtype if axis else total, parts=(part,))


def _total_dtype(tensor: fx.Node) -> torch.dtype:
    dtype = tensor.meta["val"].dtype
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _port(tensor: fx.Node, axis: Axis | None) -> Port:
    value = tensor.meta["val"]
    strides = tuple(map(aot.expression, value.stride()))
    return Port(shape_of(value), strides, value.dtype, value.device, axis)
