"""Finds the chunk region of ops around a wide tensor, and divides it into loop groups.

A wide tensor is never stored. Each loop that needs it computes its slices again, from narrow ones.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from torch import fx

from remat._torch import aot
from remat.chunking.axis import Axis, difference, operands_of, shape_of
from remat.chunking.rewriter import GraphRewriter
from remat.chunking.rules import AxisMapping, map_axis, name_of
from remat.cost.flops import flops
from remat.graph import nodes
from remat.ops import Trait, has
from remat.plan.problem import Ban
from remat.policy.answers import CheckpointPolicy

Operand = tuple[fx.Node, Axis | None]

MAX_REGION_OPS = 2000  # beyond which a loop's body would take minutes to trace and compile
_MAX_OPS, _MAX_FLOPS = 4, 1.7  # as multiples of the unsliced region's


def op_of(tensor: fx.Node) -> fx.Node:
    return nodes.first_input(tensor) if tensor.target is operator.getitem else tensor


def index_of(tensor: fx.Node) -> int:
    return tensor.args[1] if tensor.target is operator.getitem else 0  # type: ignore[return-value]


def results_of(op: fx.Node) -> list[fx.Node]:
    return list(op.users) if nodes.is_tuple(op) else [op]


def is_free(op: fx.Node) -> bool:
    """Returns whether an op is a view or a constant, which is copied into each loop that reads it."""
    return nodes.is_view(op) or has(op.target, Trait.FILL)


def _unfolds(tensor: fx.Node, axis: Axis) -> bool:
    """Returns whether a view of the tensor has the axis in one dimension."""
    if not axis.folded:
        return True
    first, second = (aot.expression(tensor.meta["val"].stride(dim)) for dim in axis.dims)
    return difference(first, second * shape_of(tensor)[axis.dim + 1]) == 0


@dataclass
class LoopGroup:
    """The ops of a chunk region that run together in one loop."""

    backward: bool
    level: int  # how many loops of its pass come before it
    results: list[fx.Node]
    ops: list[fx.Node] = field(default_factory=list)
    operands: dict[Operand, None] = field(default_factory=dict)


class ChunkRegion:
    """The ops that one axis leads to from `seed`, through tensors of at least `width` elements."""

    def __init__(
        self, rewriter: GraphRewriter, seed: fx.Node, axis: Axis, width: int, most_ops: int = 0
    ) -> None:
        self.rewriter, self.width, self._most_ops = rewriter, width, most_ops or MAX_REGION_OPS
        self.mappings: dict[fx.Node, AxisMapping] = {}
        self._pending, seen = [(seed, axis)], set()
        if seed.op == "placeholder":
            self._admit_readers(seed, axis)
        while self._pending and not self.is_too_long:
            tensor, axis = self._pending.pop()
            if tensor not in seen:
                seen.add(tensor)
                op = op_of(tensor)
                self._admit(op, len(operands_of(op)) + index_of(tensor), axis)
                if op in self.mappings and not is_free(op):
                    self._admit_readers(tensor, self.axis_of(tensor))
        self._start_at_zero()

    @property
    def is_too_long(self) -> bool:
        """Returns whether the region was given up before it was complete."""
        return len(self.mappings) > self._most_ops

    @property
    def _axes(self) -> list[Axis]:
        sides = (mapping.operands + mapping.results for mapping in self.mappings.values())
        return [axis for axes in sides for axis in axes if axis]

    @property
    def margin(self) -> int:
        return max((axis.skip + axis.trim for axis in self._axes), default=0)

    def is_wide(self, tensor: fx.Node) -> bool:
        return max(nodes.numel(tensor), nodes.numel(nodes.base_of(tensor))) >= self.width

    def axis_of(self, tensor: fx.Node) -> Axis | None:
        mapping = self.mappings.get(op_of(tensor))
        return mapping.results[index_of(tensor)] if mapping else None

    def is_inner(self, tensor: fx.Node, wanted: Axis | None) -> bool:
        """Returns whether a reader can take the tensor slice by slice, as it is made."""
        return wanted is not None and self.axis_of(tensor) == wanted

    def operands(self, op: fx.Node) -> Iterator[Operand]:
        return zip(operands_of(op), self.mappings[op].operands, strict=True)

    def reads(self, tensor: fx.Node, axis: Axis) -> bool:
        """Returns whether some op of the region takes a tensor slice by slice, along this axis."""
        users = (user for user in tensor.users if user in self.mappings)
        return any((tensor, axis) in self.operands(user) for user in users)

    def leave_out_escaping(self, may_leave: Callable[[fx.Node], bool]) -> None:
        """Drops those of some ops whose results are read whole, and so too what they are made from."""
        for op in sorted(filter(may_leave, self.mappings), reverse=True):
            if any(map(self._escapes, results_of(op))):
                del self.mappings[op]

    def allows(self, groups: list[LoopGroup]) -> bool:
        """Returns whether these loops obey the policy, and do not recompute too much.

        On a wide residual stream, each loop would redo all earlier layers.
        """
        runs = Counter(op for group in groups for op in group.ops)
        if runs.total() > _MAX_OPS * len(runs) or not all(map(self._obeys, groups)):
            return False
        return sum(flops(op) * (count - _MAX_FLOPS) for op, count in runs.items()) <= 0

    def _obeys(self, group: LoopGroup) -> bool:
        joint = self.rewriter.joint
        answers = (joint.annotations[tensor].answer for tensor in group.results)
        runs_once = any(joint.recompute_ban(op) is Ban.HARD for op in group.ops)
        axes = [axis for _, axis in group.operands]
        has_length = any(axes) or any(map(self.axis_of, group.results))
        return has_length and not (runs_once and CheckpointPolicy.MUST_RECOMPUTE in answers)

    def span(self, *, backward: bool) -> list[fx.Node]:
        """Returns all nodes of one pass from the region's first op to its last."""
        forward = self.rewriter.joint.forward
        ops = [op for op in self.mappings if not is_free(op) and (op not in forward) == backward]
        found = [min(ops)] if ops else []
        last = max(ops, default=None)
        while found and found[-1] is not last:
            found.append(found[-1].next)
        return found

    def escaping(self) -> dict[fx.Node, None]:
        """Returns the region's tensors that something reads whole."""
        made = (tensor for op in self.mappings if not is_free(op) for tensor in results_of(op))
        return dict.fromkeys(filter(self._escapes, made))

    def groups(self) -> tuple[list[LoopGroup], dict[fx.Node, int]]:
        """Returns the loop groups, last first, and how many of its pass's each node must follow."""
        homes: dict[fx.Node, tuple[bool, int]] = {}
        follows: dict[fx.Node, int] = {}
        for backward in (False, True):
            span = self.span(backward=backward)
            self._admit_between(span)
            self._start_at_zero()
            levels, own = self._levels(span)
            follows |= own
            looped = (op for op in span if op in self.mappings and not is_free(op))
            homes |= {op: (backward, levels[op]) for op in looped}
        whole, groups = self.escaping() | self._compared(homes), []
        for home in sorted(set(homes.values()), reverse=True):
            if results := sorted(tensor for tensor in whole if homes[op_of(tensor)] == home):
                groups.append(LoopGroup(*home, results))
                self._fill(groups[-1], homes, whole)
        return groups, follows

    def _start_at_zero(self) -> None:
        """Renumbers positions, which began at the seed's. Other tensors may extend past its ends."""
        skip = min((axis.skip for axis in self._axes), default=0)
        trim = min((axis.trim for axis in self._axes), default=0)
        if not (skip or trim):
            return

        def shifted(axes: tuple[Axis | None, ...]) -> tuple[Axis | None, ...]:
            return tuple(a and replace(a, skip=a.skip - skip, trim=a.trim - trim) for a in axes)

        for op, mapping in self.mappings.items():
            self.mappings[op] = AxisMapping(shifted(mapping.operands), shifted(mapping.results))

    def _admit(self, op: fx.Node, place: int, axis: Axis) -> None:
        if op in self.mappings or not self.rewriter.may_slice(op):
            return
        if (mapping := map_axis(op, place, axis)) is None:
            return
        tensors = [*zip(operands_of(op), mapping.operands, strict=True)]
        tensors += [(tensor, mapping.results[index_of(tensor)]) for tensor in results_of(op)]
        if all(_unfolds(tensor, along) for tensor, along in tensors if along):
            self.mappings[op] = mapping
            self._pending += [(t, along) for t, along in tensors if along and self.is_wide(t)]

    def _admit_readers(self, tensor: fx.Node, axis: Axis | None) -> None:
        for user in tensor.users if axis else ():
            self._admit(user, operands_of(user).index(tensor), axis)  # type: ignore[arg-type]
            if user in self.mappings and nodes.is_view(user):
                for view in results_of(user):
                    self._admit_readers(view, self.axis_of(view))

    def _admit_between(self, span: list[fx.Node]) -> None:
        """Adds the narrow ops that lead from the region back into it, like a softmax's logarithm."""
        leads_in: set[fx.Node] = set()
        for node in reversed(span):
            if node in self.mappings or node in leads_in:
                leads_in.update(node.all_input_nodes)
        for node in span:
            for place, operand in enumerate(operands_of(node) if node in leads_in else ()):
                if axis := self.axis_of(operand):
                    self._admit(node, place, axis)

    def _escapes(self, tensor: fx.Node) -> bool:
        return any(
            user not in self.mappings
            or any(t is tensor and not self.is_inner(t, axis) for t, axis in self.operands(user))
            or (nodes.is_view(user) and any(map(self._escapes, results_of(user))))
            for user in tensor.users
        )

    def _compared(self, homes: dict[fx.Node, tuple[bool, int]]) -> dict[fx.Node, None]:
        """Returns what a later loop tests for equality, as `amax`'s backward does.

        Such a tensor cannot be recomputed, since slices of another length may round differently.
        """
        tests = (op for op in homes if name_of(op) in ("eq", "ne") and len(operands_of(op)) == 2)
        return {
            tensor: None
            for op in tests
            for tensor in map(nodes.base_of, operands_of(op))
            if tensor.meta["val"].is_floating_point()
            if homes.get(op_of(tensor), homes[op]) != homes[op]
        }

    def _levels(self, span: list[fx.Node]) -> tuple[dict[fx.Node, int], dict[fx.Node, int]]:
        """Returns the first loop that can compute each op, and the loops before each node is whole."""
        levels: dict[fx.Node, int] = {}
        follows: dict[fx.Node, int] = {}
        in_order = 0
        for node in span:
            follows[node] = max((follows.get(arg, 0) for arg in node.all_input_nodes), default=0)
            if node in self.mappings:
                waits = (
                    levels.get(op_of(tensor), 0)
                    if self.is_inner(tensor, axis)
                    else follows.get(tensor, 0)
                    for tensor, axis in self.operands(node)
                )
                levels[node] = max(waits, default=0)
                if not is_free(node):
                    follows[node] = levels[node] + 1
            elif self.rewriter.keeps_its_turn(node):
                follows[node] = in_order = max(follows[node], in_order)
        return levels, follows

    def _fill(
        self, group: LoopGroup, homes: dict[fx.Node, tuple[bool, int]], whole: dict[fx.Node, None]
    ) -> None:
        """Gathers a group's ops and operands. What it takes from earlier groups joins `whole`."""

        def belongs(tensor: fx.Node) -> bool:
            op = op_of(tensor)
            if is_free(op) or homes[op] == (group.backward, group.level):
                return True
            may_repeat = self.rewriter.joint.recompute_ban(op) is not Ban.HARD
            return may_repeat and self.is_wide(tensor) and tensor not in whole

        ops = dict.fromkeys(map(op_of, group.results))
        pending = list(ops)
        while pending:
            for tensor, axis in self.operands(pending.pop()):
                if not (self.is_inner(tensor, axis) and belongs(tensor)):
                    group.operands[tensor, axis] = None
                    if op_of(tensor) in homes:
                        whole[tensor] = None
                elif op_of(tensor) not in ops:
                    ops[op_of(tensor)] = None
                    pending.append(op_of(tensor))
        group.ops = sorted(ops)
