"""Replaces a chunk region with its loops."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from remat._torch import OpOverload, aot, tree_leaves
from remat.chunking.axis import FIRST, LAST, LENGTH, Axis, shape_of
from remat.chunking.gate import add_gate, gate_of
from remat.chunking.linear import EarlyGradients
from remat.chunking.loop import Loop, Port
from remat.chunking.regions import ChunkRegion, LoopGroup, index_of, is_free, op_of, results_of
from remat.chunking.rules import name_of, reduced_dims, sliced_arguments
from remat.chunking.totals import ADD_PRODUCT, ADD_TERM
from remat.cost.flops import is_heavy
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.ops import Trait, has
from remat.plan.problem import Ban
from remat.policy.answers import CheckpointPolicy

aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default

CHUNKED_KEY = "remat_chunked"

_ANSWERS = {Ban.HARD: CheckpointPolicy.MUST_SAVE, Ban.SOFT: CheckpointPolicy.PREFER_SAVE}


class Origin(NamedTuple):
    """What an op of a loop's body was in the joint graph."""

    annotation: Annotation
    is_backward: bool = False
    needs_tangent: bool = False


@dataclass(frozen=True)
class LoopInfo:
    """What is known of a loop beyond its text."""

    annotation: Annotation  # of the widest tensor that it keeps from existing whole
    bytes: int  # of that tensor
    takes_gradients: bool  # during forward
    origins: Mapping[str, Origin]  # by name, if the body is to be planned


def rewrite(
    region: ChunkRegion,
    loop_op: OpOverload,
    *,
    early: EarlyGradients | None = None,
    plans_bodies: bool = False,
) -> list[fx.Node]:
    """Changes the region's graph, and returns the new loops."""
    rewriter, joint = region.rewriter, region.rewriter.joint
    groups, follows = region.groups()
    writers = [_Writer(region, group, early) for group in groups]
    loops = [writer.loop() for writer in writers]
    scaled = early.scaled if early else joint.needs_tangent
    gates = [None if early and early.zeros else gate_of(region, group, scaled) for group in groups]
    runs = Counter(op for group in groups for op in group.ops if not is_free(op))
    rewriter.overrules |= any(count > 1 and joint.recompute_ban(op) for op, count in runs.items())
    whole = {tensor for group in groups for tensor in group.results}
    spans = {backward: region.span(backward=backward) for backward in (False, True)}
    ends = {backward: span[-1].next for backward, span in spans.items() if span}
    added: dict[tuple[bool, int], list[fx.Node]] = {}
    for group, loop, writer in zip(groups, loops, writers, strict=True):
        made = [t for op in group.ops if not is_free(op) for t in results_of(op)]
        widest = max(made, key=lambda t: (t not in whole, nodes.numel(t), t in joint.forward))
        origins = writer.origins if plans_bodies else {}
        info = LoopInfo(joint.annotations[widest], nodes.nbytes(widest), bool(early), origins)
        with rewriter.graph.inserting_before(ends[group.backward]):
            added[group.backward, group.level] = _insert(region, group, loop, loop_op, info)
    for backward, end in ends.items():
        turns = {node: (follows[node], False) for node in spans[backward]}
        for (own_pass, level), new in added.items():
            turns |= dict.fromkeys(new if own_pass == backward else (), (level, True))
        for node in sorted(turns, key=turns.__getitem__):
            end.prepend(node)
    rewriter.erase_unused(region.mappings)
    calls = [new[0] for new in added.values()]
    for call, loop, gate in zip(calls, loops, gates, strict=True):
        if gate:
            add_gate(rewriter, call, loop, gate)
    return calls


def _insert(
    region: ChunkRegion, group: LoopGroup, loop: Loop, op: OpOverload, info: LoopInfo
) -> list[fx.Node]:
    rewriter, backward = region.rewriter, group.backward
    ban = max(map(rewriter.joint.recompute_ban, group.ops))
    operands = [tensor for tensor, _ in group.operands]
    sizes = [rewriter.symbols[symbol] for symbol in loop.symbols]
    annotation = replace(info.annotation, answer=_ANSWERS.get(ban), name=None)
    place: dict[str, Any] = {"annotation": annotation, "backward": backward}
    node = rewriter.call(op, operands, sizes, str(loop), 0, **place)
    node.meta[CHUNKED_KEY] = info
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

    def __init__(self, region: ChunkRegion, group: LoopGroup, early: EarlyGradients | None) -> None:
        self._region, self._group, self._early = region, group, early
        self._body = fx.Graph()
        self._made: dict[fx.Node, fx.Node] = {}
        self._operands: dict[tuple[fx.Node, Axis | None], fx.Node] = {}
        self._origin = Origin(Annotation())  # of the op that is being written
        self.origins: dict[str, Origin] = {}

    def loop(self) -> Loop:
        region, group = self._region, self._group
        inputs = [self._body.placeholder(f"operand_{n}") for n in range(len(group.operands))]
        totals = {
            tensor: self._body.placeholder(f"total_{number}")
            for number, tensor in enumerate(group.results)
            if region.axis_of(tensor) is None and is_heavy(op_of(tensor))
        }
        for copy, (tensor, axis) in zip(inputs, group.operands, strict=True):
            if axis and axis.outer != 1:
                copy = self._add(aten.reshape.default, copy, list(axis.sliced(shape_of(tensor))))
            self._operands[tensor, axis] = copy
        written: dict[fx.Node, Port] = {}
        inside, wanted = set(group.ops), set(group.results)
        for op in group.ops:
            self._origin = self._origin_of(op)
            if not self._is_summed_product(op):
                self._write(op, lambda part: part in wanted or not inside.isdisjoint(part.users))
            written |= {t: self._result(t, totals.get(t)) for t in results_of(op) if t in wanted}
        operands = tuple(_port(tensor, axis) for tensor, axis in group.operands)
        results = tuple(written[tensor] for tensor in group.results)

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
        node = self._body.create_node("call_function", op, args, kwargs, name)
        self.origins[node.name] = self._origin
        return node

    def _origin_of(self, op: fx.Node) -> Origin:
        joint, early = self._region.rewriter.joint, self._early
        if early and op in early.moved:
            return Origin(joint.annotations[op], True, op in early.scaled)
        return Origin(joint.annotations[op], op not in joint.forward, op in joint.needs_tangent)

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

    def _write(self, op: fx.Node, is_read: Callable[[fx.Node], bool]) -> None:
        mapping, (args, kwargs) = self._region.mappings[op], self._arguments(op)
        changed = sliced_arguments(op, mapping)
        if has(op.target, Trait.RESHAPE):
            self._made[op] = self._add(aten.reshape.default, args[0], changed["size"])
            return
        if self._is_log_sum(op):
            self._made[op] = self._log_sum(op, args[0])
            return
        if name_of(op) == "sum" and mapping.results[0] is None:
            changed["dtype"] = _total_dtype(op)
        args, kwargs = aot.with_arguments(op.target, args, kwargs, changed)
        self._made[op] = self._add(op.target, *args, **kwargs)
        for part in filter(is_read, results_of(op)) if nodes.is_tuple(op) else ():
            self._made[part] = self._add(operator.getitem, self._made[op], index_of(part))

    def _is_log_sum(self, op: fx.Node) -> bool:
        return name_of(op) == "logsumexp" and self._region.axis_of(op) is None

    def _log_sum(self, op: fx.Node, terms: fx.Node) -> fx.Node:
        """Writes one slice's log-sum-exp, in ops that Inductor can fuse."""
        dims, dtype = sorted(reduced_dims(op, len(shape_of(op.args[0])))), _total_dtype(op)
        if nodes.first_input(op).meta["val"].dtype != dtype:
            terms = self._add(convert, terms, dtype)
        top = self._add(aten.amax.default, terms, dims, True)
        top = self._add(aten.clamp_min.default, top, torch.finfo(dtype).min)
        top = self._add(aten.clamp_max.default, top, torch.finfo(dtype).max)
        powers = self._add(aten.exp.default, self._add(aten.sub.Tensor, terms, top))
        log = self._add(aten.log.default, self._add(aten.sum.dim_IntList, powers, dims, True))
        return self._add(
            aten.reshape.default, self._add(aten.add.Tensor, log, top), [*shape_of(op)]
        )

    def _is_summed_product(self, op: fx.Node) -> bool:
        return name_of(op) in ("mm", "bmm") and self._region.axis_of(op) is None

    def _result(self, tensor: fx.Node, total: fx.Node | None) -> Port:
        axis, dtype = self._region.axis_of(tensor), _total_dtype(tensor)
        port = _port(tensor, axis)
        if self._is_summed_product(op_of(tensor)):
            part = self._add(ADD_PRODUCT, *self._arguments(tensor)[0], total)
            return replace(port, dtype=dtype, part=part, in_body=True)
        part = self._made[tensor]
        if self._is_log_sum(tensor):
            return replace(port, dtype=dtype, part=part, is_log_sum=True)
        if axis is None and name_of(tensor) != "sum" and dtype != port.dtype:
            part = self._add(convert, part, dtype)
        elif axis and axis.outer != 1:
            part = self._add(aten.reshape.default, part, list(axis.unfolded(port.shape)))
        part = self._add(ADD_TERM, part, total) if total else part
        return replace(port, dtype=port.dtype if axis else dtype, part=part, in_body=bool(total))


def _total_dtype(tensor: fx.Node) -> torch.dtype:
    dtype = tensor.meta["val"].dtype
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _port(tensor: fx.Node, axis: Axis | None) -> Port:
    value = tensor.meta["val"]
    strides = tuple(map(aot.expression, value.stride()))
    return Port(shape_of(value), strides, value.dtype, value.device, axis)
