"""Dissolves the checkpointed regions of a Dynamo graph, noting which nodes were in them.

One flat graph lets each op be put to its policy once, and lets the planner see the whole graph.
"""

import itertools
import operator
from dataclasses import dataclass

import torch
from torch import fx

from remat._torch import dynamo
from remat.policy.answers import Policy

NESTED_KEY = "remat_nested"  # on a node, to say which call of a `nested_compile_region` it was in

_CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
_NESTED_COMPILE = torch.ops.higher_order.invoke_subgraph


@dataclass(frozen=True)
class Region:
    """One call of `checkpoint` in a Dynamo graph, with the policy that it was given."""

    number: int
    policy: Policy | None
    depth: int  # of the module stack at its call
    owner_type: type | None  # of the module that its paths start from
    folder: str | None  # as `Annotation.folder`


def dissolve_regions(gm: fx.GraphModule) -> dict[fx.Node, tuple[Region, ...]]:
    """Inlines each region in place. Returns the regions around each node, outermost first."""
    regions: dict[fx.Node, tuple[Region, ...]] = {}
    numbers = itertools.count()
    pending = list(reversed(gm.graph.nodes))
    while pending:
        node = pending.pop()
        if node.target not in (_CHECKPOINT, _NESTED_COMPILE):
            continue
        attribute = node.all_input_nodes[0]
        body = operator.attrgetter(str(attribute.target))(gm)
        around, operands = regions.get(node, ()), node.args[2:]
        if node.target is _CHECKPOINT:
            context_fn = dynamo.context_fn_of(body)
            mode = context_fn and context_fn()[0]
            policy = getattr(mode, "policy_fn", None)
            folder = getattr(mode, "folder", None)
            if context_fn and policy is None and folder is None:
                continue  # contexts that are not a policy stay with PyTorch, whose tags are honoured
            depth = len(node.meta.get("nn_module_stack") or ())
            owner_type = getattr(mode, "owner_type", None)
            region = Region(next(numbers), policy, depth, owner_type, folder)
            around, operands = (*around, region), node.args[1:]
        copies = _inline(gm, node, body, operands)
        for copy in copies if node.target is _NESTED_COMPILE or NESTED_KEY in node.meta else ():
            copy.meta[NESTED_KEY] = node.meta.get(NESTED_KEY, node.name)
        regions.update(dict.fromkeys(copies, around))
        pending += reversed(copies)
        if not attribute.users:
            gm.graph.erase_node(attribute)
    if regions:
        _drop_unused_bodies(gm)
        gm.recompile()
    return regions


def _inline(
    gm: fx.GraphModule, call: fx.Node, body: fx.GraphModule, operands: tuple[fx.node.Argument, ...]
) -> list[fx.Node]:
    copies: dict[fx.Node, fx.Node] = {}
    values = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    with gm.graph.inserting_before(call):
        for node in body.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            values[node] = copies[node] = gm.graph.node_copy(node, values.__getitem__)
            if node.op in ("get_attr", "call_module"):
                name = f"{call.name}_{node.target}".replace(".", "_")
                setattr(gm, name, operator.attrgetter(node.target)(body))
                copies[node].target = name
    results = fx.node.map_arg(body.graph.output_node().args[0], values.__getitem__)
    for user in list(call.users):
        user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index,arg-type]
        gm.graph.erase_node(user)
    gm.graph.erase_node(call)
    return list(copies.values())


def _drop_unused_bodies(gm: fx.GraphModule) -> None:
    """Deletes the inlined bodies. One with a policy attached keeps the graph out of PyTorch's cache."""
    used = {node.target for node in gm.graph.find_nodes(op="get_attr")}
    for name, _ in list(gm.named_children()):
        if name.startswith(("wrap_body", "subgraph", "tag_activation")) and name not in used:
            delattr(gm, name)
