"""Edits a copy of a joint graph, keeping its passes and annotations up to date."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from remat import ops
from remat._torch import aot, tree_leaves
from remat.chunking.axis import shape_of
from remat.chunking.body import call
from remat.chunking.sizes import node_for
from remat.cost.flops import flops
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.graph.joint import JointGraph
from remat.ops import Trait

aten = torch.ops.aten


class GraphRewriter:
    """A copy of a joint graph that slicing may rewrite. All of forward comes before all of backward."""

    def __init__(self, joint: JointGraph) -> None:
        self.joint = joint.copy()
        self.graph = self.joint.graph
        inputs = self.graph.find_nodes(op="placeholder")
        sizes = (node for node in inputs if isinstance(node.meta.get("val"), torch.SymInt))
        self.symbols = {aot.expression(node.meta["val"]): node for node in sizes}
        self.overrules = False  # whether it runs an op twice that a policy prefers to run once
        self.flops = sum(map(flops, self.graph.nodes))  # before any is in a loop
        self._mutated = set(self.joint.mutated_inputs)
        self._fake_mode = next(t.fake_mode for node in inputs for t in nodes.tensors(node))  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def fake_mode_scope(self) -> Iterator[None]:
        with aot.fake_mode_scope(self._fake_mode):
            yield

    def call(
        self, op: Any, *args: Any, annotation: Annotation, backward: bool, **kwargs: Any
    ) -> fx.Node:
        """Adds a node that calls `op`, at the graph's insertion point."""
        with self.fake_mode_scope():
            node = call(self.graph, op, *args, **kwargs)
        self.adopt(node, annotation, backward=backward)
        return node

    @contextlib.contextmanager
    def calls_before(self, node: fx.Node) -> Iterator[Callable[..., fx.Node]]:
        """Yields a function that adds calls just before a node, in its pass and with its annotation."""
        annotation, backward = self.joint.annotations[node], node not in self.joint.forward
        with self.graph.inserting_before(node):
            yield functools.partial(self.call, annotation=annotation, backward=backward)

    def adopt(self, node: fx.Node, annotation: Annotation, *, backward: bool) -> None:
        joint = self.joint
        joint.annotations[node] = annotation
        if not backward:
            joint.forward.add(node)
        elif not joint.needs_tangent.isdisjoint(node.all_input_nodes):
            joint.needs_tangent.add(node)

    def erase_unused(self, candidates: Iterable[fx.Node]) -> None:
        for node in sorted(candidates, reverse=True):
            for each in (*reversed(list(nodes.parts(node))), node):
                if not each.users:
                    self.graph.erase_node(each)
                    self.joint.forward.discard(each)
                    self.joint.needs_tangent.discard(each)

    def start_of_backward(self) -> fx.Node:
        calls = (node for node in self.graph.nodes if node.op != "placeholder")
        return next(node for node in calls if node not in self.joint.forward)

    def size(self, size: Any, *, backward: bool) -> fx.Node | int:
        """Returns a node that computes a size from the symbols, added at the insertion point."""
        pending = [result := node_for(size, self.symbols, self.graph)]
        while pending:
            node = pending.pop()
            if isinstance(node, fx.Node) and node.op != "placeholder":
                self.adopt(node, Annotation(), backward=backward)
                pending += node.all_input_nodes
        return result

    def detach_sizes(self) -> None:
        """Computes each size from the graph's symbols, so that no tensor is kept just for its size."""
        readers = (aten.sym_size.int, aten.sym_numel.default)
        for node in [node for node in self.graph.nodes if node.target in readers]:
            if self._is_known(value := node.meta["val"]):
                with self.graph.inserting_before(node):
                    size = self.size(aot.expression(value), backward=node not in self.joint.forward)
                node.replace_all_uses_with(size)
                self.erase_unused([node])

    def keeps_its_turn(self, node: fx.Node) -> bool:
        """Returns whether a node must keep its order, as effects and random draws must."""
        if node.op != "call_function" or nodes.is_view(node) or nodes.is_part(node):
            return False
        pinned = aot.must_be_in_backward(node) or nodes.has_effect(node)
        reads = map(nodes.base_of, node.all_input_nodes)
        return pinned or nodes.needs_rng_replay(node) or not self._mutated.isdisjoint(reads)

    def may_slice(self, op: fx.Node) -> bool:
        """Returns whether an op may run in a loop."""
        if op.op != "call_function" or self.keeps_its_turn(op):
            return False
        # A dropout mask is smaller than Inductor's random numbers, so it is what stays whole.
        drawn = (arg for arg in op.all_input_nodes if ops.has(arg.target, Trait.SEEDED))
        if any(shape_of(arg) and not ops.info(arg.target).rule for arg in drawn):
            return False
        return self.has_known_sizes(op)

    def has_known_sizes(self, op: fx.Node) -> bool:
        """Returns whether all of an op's tensors are plain, with sizes that the inputs give."""
        values = tree_leaves([node.meta.get("val") for node in (op, *op.all_input_nodes)])
        return all(value is None or self._is_known(value) for value in values)

    def _is_known(self, value: Any) -> bool:
        """Returns whether a value is a size that the inputs give, or a plain tensor of such sizes."""
        if isinstance(value, torch.Tensor):
            plain = value.layout is torch.strided and not value.is_conj()
            return plain and all(map(self._is_known, (*value.shape, *value.stride())))
        if not isinstance(value, torch.SymInt):
            return isinstance(value, int)
        return sympy.sympify(aot.expression(value)).free_symbols <= self.symbols.keys()
