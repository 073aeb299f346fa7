"""Replaces a run with its loops."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx

from remat._torch import OpOverload, aot, tree_leaves
from remat.chunking.axis import FIRST, LAST, LENGTH, Axis, shape_of
from remat.chunking.loop import Instruction, Loop, Port, Ref
from remat.chunking.regions import Run, Stage, index_of, is_free, op_of, results_of
from remat.chunking.rules import name_of, sliced_arguments
from remat.graph import nodes
from remat.graph.annotations import Origin
from remat.ops import Trait, has
from remat.plan.problem import Ban
from remat.policy.answers import CheckpointPolicy

aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default

HIDDEN_KEY = "remat_hidden"

_ANSWERS = {Ban.HARD: CheckpointPolicy.MUST_SAVE, Ban.SOFT: CheckpointPolicy.PREFER_SAVE}


@dataclass(frozen=True)
class Hidden:
    """The widest tensor that a loop keeps from existing whole."""

    origin: Origin
    bytes: int
    takes_gradients: bool  # during forward


def rewrite(run: Run, loop_op: OpOverload, *, takes_gradients: bool) -> None:
    draft, step = run.draft, run.draft.step
    stages, follows = run.stages()
    loops = [_Writer(run, stage).loop() for stage in stages]
    ops = [op for stage in stages for op in stage.ops if not is_free(op)]
    draft.overrules |= any(ops.count(op) > 1 and step.repeat_ban(op) for op in ops)
    whole = {tensor for stage in stages for tensor in stage.results}
    spans = {backward: run.span(backward=backward) for backward in (False, True)}
    ends = {backward: span[-1].next for backward, span in spans.items() if span}
    added: dict[tuple[bool, int], list[fx.Node]] = {}
    for stage, loop in zip(stages, loops, strict=True):
        made = [t for op in stage.ops if not is_free(op) for t in results_of(op)]
        widest = max(made, key=lambda t: (t not in whole, nodes.numel(t), t in step.forward))
        hidden = Hidden(step.origins[widest], nodes.nbytes(widest), takes_gradients)
        with draft.graph.inserting_before(ends[stage.backward]):
            added[stage.backward, stage.level] = _insert(run, stage, loop, loop_op, hidden)
    for backward, end in ends.items():
        turns = {node: (follows[node], False) for node in spans[backward]}
        for (own_pass, level), new in added.items():
            turns |= dict.fromkeys(new if own_pass == backward else (), (level, True))
        for node in sorted(turns, key=turns.__getitem__):
            end.prepend(node)
    draft.erase_unused(run.ways)


def _insert(run: Run, stage: Stage, loop: Loop, op: OpOverload, hidden: Hidden) -> list[fx.Node]:
    draft, backward = run.draft, stage.backward
    ban = max(map(draft.step.repeat_ban, stage.ops))
    operands = [tensor for tensor, _ in stage.operands]
    sizes = [draft.symbols[symbol] for symbol in loop.symbols]
    origin = replace(hidden.origin, answer=_ANSWERS.get(ban), name=None)
    node = draft.call(op, operands, sizes, loop.encode(), 0, origin=origin, backward=backward)
    node.meta[HIDDEN_KEY] = hidden
    aot.fix_operand_strides(node)
    added = [node]
    for index, tensor in enumerate(stage.results):
        place = {"origin": draft.step.origins[tensor], "backward": backward}
        added.append(draft.call(operator.getitem, node, index, **place))  # type: ignore[arg-type]
        if loop.results[index].dtype != (dtype := tensor.meta["val"].dtype):
            added.append(draft.call(convert, added[-1], dtype, **place))  # type: ignore[arg-type]
        tensor.replace_all_uses_with(added[-1])
    return added


class _Writer:
    """Describes a stage as a `Loop`."""

    def __init__(self, run: Run, stage: Stage) -> None:
        self._run, self._stage = run, stage
        self._body: list[Instruction] = []
        self._made: dict[fx.Node, Ref] = {}
        self._operands: dict[tuple[fx.Node, Axis | None], Ref] = {}

    def loop(self) -> Loop:
        run, stage = self._run, self._stage
        for number, (tensor, axis) in enumerate(stage.operands):
            ref = Ref(number)
            if axis and axis.outer != 1:
                ref = self._add(aten.reshape.default, ref, list(axis.sliced(shape_of(tensor))))
            self._operands[tensor, axis] = ref
        for op in stage.ops:
            if not self._is_summed_product(op):
                self._write(op)
        operands = tuple(_port(tensor, axis) for tensor, axis in stage.operands)
        results = tuple(map(self._result, stage.results))

        ports = operands + results
        axes = [a for op in stage.ops for a in run.ways[op].operands + run.ways[op].results if a]
        sliced = next(port for port in ports if port.axis)
        length = sliced.axis.length_in(sliced.shape)  # type: ignore[union-attr]
        sizes = [(p.shape, p.strides) for p in ports], [i.arguments for i in self._body], length
        used = (leaf.free_symbols for leaf in tree_leaves(sizes) if isinstance(leaf, sympy.Expr))
        factors = (sympy.sympify(axis.outer * axis.inner).free_symbols for axis in axes)
        symbols = sorted(set().union(*used, *factors) - {LENGTH, FIRST, LAST}, key=str)
        margin = max(axis.skip + axis.trim for axis in axes)
        return Loop(length, tuple(symbols), operands, tuple(self._body), results, margin)

    def _add(self, op: Any, *args: Any, **kwargs: Any) -> Ref:
        name = "" if op is operator.getitem else str(op)
        self._body.append(Instruction(name, (args, kwargs)))
        return Ref(len(self._stage.operands) + len(self._body) - 1)

    def _arguments(self, op: fx.Node) -> tuple[list[Any], dict[str, Any]]:
        operands = self._run.operands(op)

        def convert_argument(arg: fx.Node) -> Any:
            if not isinstance(arg.meta["val"], torch.Tensor):
                return aot.expression(arg.meta["val"])
            ref = self._operands.get(next(operands)) or self._made[arg]
            return (
                self._add(aten.contiguous.default, ref)
                if has(op.target, Trait.IGNORES_STRIDES)
                else ref
            )

        args, kwargs = fx.node.map_arg((op.args, op.kwargs), convert_argument)
        return [list(arg) if isinstance(arg, list) else arg for arg in args], dict(kwargs)

    def _write(self, op: fx.Node) -> None:
        way, (args, kwargs) = self._run.ways[op], self._arguments(op)
        changed = sliced_arguments(op, way)
        if has(op.target, Trait.RESHAPE):
            self._made[op] = self._add(aten.reshape.default, args[0], changed["size"])
            return
        if name_of(op) == "sum" and way.results[0] is None:
            changed["dtype"] = _total_dtype(op)
        args, kwargs = aot.with_arguments(op.target, args, kwargs, changed)
        self._made[op] = self._add(op.target, *args, **kwargs)
        for part in results_of(op) if nodes.is_tuple(op) else ():
            if part in self._stage.results or any(user in self._stage.ops for user in part.users):
                self._made[part] = self._add(operator.getitem, self._made[op], index_of(part))

    def _is_summed_product(self, op: fx.Node) -> bool:
        return name_of(op) in ("mm", "bmm") and self._run.axis_of(op) is None

    def _result(self, tensor: fx.Node) -> Port:
        axis, total = self._run.axis_of(tensor), _total_dtype(tensor)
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
