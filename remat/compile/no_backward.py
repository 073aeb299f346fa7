"""Plans a graph that needs no gradient, such as a reference model's, so that slicing makes it fit."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from remat._torch import aot, tree_leaves
from remat.compile.planner import Planner
from remat.compile.target import Target
from remat.cost.scratch import SCRATCH_KEY
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.passes.analyze import analyze
from remat.passes.emit import emit_as_one
from remat.plan.objective import Objective


def compile_sliced(
    target: Target, objective: Objective, gm: fx.GraphModule, inputs: Sequence[Any]
) -> tuple[Callable[..., Any], int]:
    """Returns the code for the plan that comes closest to an objective, and its peak."""
    simulated = []

    def rewrite(graph: fx.Graph) -> None:
        module, outputs = graph.owning_module, tree_leaves(graph.output_node().args)
        for node in graph.nodes:
            aot.pin_to_pass(node, backward=False)
        joint = analyze(graph, defaultdict(Annotation), len(outputs), [])
        joint.guards = {}  # no caller comes between an input's readers
        plan = Planner(joint, target.info).plan(objective)
        planned = emit_as_one(plan.lowered, plan.solution).graph
        for node in planned.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
            if not node.users:  # the copy of a written input, in case it were read again
                planned.erase_node(node)
        if audit := target.info.audit_loop:
            for node in filter(nodes.is_loop, planned.nodes):
                node.meta[SCRATCH_KEY] = audit(node, *node.args[2:4])
        assert module is not None
        module.graph = planned
        simulated.append(plan.solution.peak)

    code, audited = target.compile_rewritten(gm, inputs, rewrite)
    return code, audited or max(simulated)
