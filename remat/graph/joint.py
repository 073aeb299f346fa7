"""The graph that the passes work on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import fx

from remat._torch import aot, tree_leaves
from remat.device.memory import main_device
from remat.graph import nodes
from remat.graph.annotations import Annotation, Annotations
from remat.graph.exposed import Guard
from remat.plan.problem import Ban
from remat.policy.answers import MUSTS, RECOMPUTES, RUNS_ONCE

PROTECTS_KEY = "remat_protects"  # on a clone that shields a tensor from the caller's writes


@dataclass
class JointGraph:
    """Forward and backward in one FX graph, with each node's pass and the policy's answer for it."""

    graph: fx.Graph
    annotations: Annotations
    num_fwd_outputs: int
    forward: set[fx.Node]
    needs_tangent: set[fx.Node]  # the nodes that depend on the gradient of an output
    static_inputs: Sequence[int] = ()  # such as weights, whose addresses do not change
    guards: dict[fx.Node, Guard] = field(default_factory=dict)  # of the exposed inputs

    @property
    def outputs(self) -> list[fx.Node]:
        """Returns forward's outputs, without any that stands for a mutation in backward."""
        results = tree_leaves(self.graph.output_node().args)[: self.num_fwd_outputs]
        return [r for r in results if isinstance(r, fx.Node) and r not in self.needs_tangent]

    @property
    def gradients(self) -> list[fx.Node | None]:
        """Returns the gradient of each input, or None where it has none."""
        return tree_leaves(self.graph.output_node().args)[self.num_fwd_outputs :]

    def copy(self) -> JointGraph:
        """Returns a copy that has all of forward before all of backward."""
        graph = fx.Graph(self.graph.owning_module)
        copies: dict[fx.Node, fx.Node] = {}
        by_pass = sorted(self.graph.nodes, key=lambda node: node not in self.forward)
        order = sorted(by_pass, key=lambda node: node.op != "placeholder")
        for node in order:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        annotations = defaultdict(Annotation, {copies[n]: self.annotations[n] for n in copies})
        forward, late = ({copies[n] for n in each} for each in (self.forward, self.needs_tangent))
        count, static = self.num_fwd_outputs, self.static_inputs
        guards = {copies[node]: guard for node, guard in self.guards.items()}
        return JointGraph(graph, annotations, count, forward, late, static, guards)

    def lint(self) -> None:
        """Raises if a pass has left the graph malformed, or forward reading from backward."""
        self.graph.lint()
        for node in self.forward:
            if node in self.needs_tangent or not self.forward.issuperset(node.all_input_nodes):
                raise AssertionError(f"{node.name} is in forward, and depends on backward")

    @cached_property
    def device(self) -> torch.device:
        return main_device([nodes.tensors(node) for node in self.graph.nodes])

    @cached_property
    def mutated_inputs(self) -> list[fx.Node]:
        """Returns the inputs that hold something else by the time backward runs."""
        writers = [n for n in self.graph.nodes if n in self.forward and aot.is_mutable(n.target)]
        written = [nodes.base_of(nodes.first_input(node)) for node in writers]
        written += aot.inputs_mutated_afterwards(self.graph)
        return [node for node in dict.fromkeys(written) if node.op == "placeholder"]

    def reads_as_it_was(self, leaf: fx.Node, kernel: Sequence[fx.Node]) -> bool:
        """Returns whether these fused nodes, when run in backward, need an input as forward saw it."""
        if self.guards.get(leaf) is not Guard.COPY_FOR_REPLAYS:
            return leaf in self.guards or (leaf.op == "placeholder" and leaf in self.mutated_inputs)
        readers = (node for node in nodes.readers(leaf) if node in kernel)
        return any(node in self.forward or nodes.is_loop(node) for node in readers)

    def recompute_ban(self, node: fx.Node) -> Ban:
        answer = self.annotations[node].answer
        if nodes.why_once(node):
            return Ban.HARD
        if PROTECTS_KEY in node.meta and answer not in RECOMPUTES:
            return Ban.HARD
        if nodes.makes_a_choice(node) and not (answer in RECOMPUTES and answer in MUSTS):
            return Ban.HARD
        return self._firmness(node) if answer in RUNS_ONCE else Ban.NONE

    def save_ban(self, node: fx.Node) -> Ban:
        recompute = self.annotations[node].answer in RECOMPUTES and node in self.forward
        if not recompute or self.recompute_ban(nodes.producer_of(node)) is Ban.HARD:
            return Ban.NONE
        return self._firmness(node)

    def _firmness(self, node: fx.Node) -> Ban:
        return Ban.HARD if self.annotations[node].answer in MUSTS else Ban.SOFT
