"""Finds the clones that shield a tensor from the caller's writes, and keeps Inductor from them."""

import torch
from torch import fx

from remat._torch import aot, storage_id, tree_leaves

_CLONE, _DISGUISED = torch.ops.aten.clone.default, torch.ops.prims.clone.default


def protective(joint: fx.Graph) -> list[fx.Node]:
    """Returns forward's clones of its outputs, and those of its inputs that backward reads.

    A clone that changes the layout is not one, and nor is what tracing makes of an idle dropout.
    """
    inputs = set(map(_storage, joint.find_nodes(op="placeholder")))
    results = joint.output_node().all_input_nodes
    outputs = {_storage(node) for node in results if aot.traced_in_forward(node)} - inputs
    calls = (node for node in joint.nodes if node.op == "call_function")
    late = (node for node in calls if not aot.traced_in_forward(node))
    saved = {_storage(arg) for node in late for arg in node.all_input_nodes}

    def protects(node: fx.Node) -> bool:
        source = node.all_input_nodes[0]
        if _storage(node) is None or repr(_strides(node)) != repr(_strides(source)):
            return False
        if "dropout" in str((node.meta.get("source_fn_stack") or [""])[-1]).lower():
            return False
        is_saved = _storage(source) in inputs and _storage(node) in saved
        return is_saved or _storage(source) in outputs

    found = joint.find_nodes(op="call_function", target=_CLONE)
    return [node for node in found if aot.traced_in_forward(node) and protects(node)]


def disguise(joint: fx.Graph) -> None:
    """Gives protective clones another op, since Inductor's passes drop every `aten.clone` as idle."""
    for node in protective(joint):
        _retarget(node, _DISGUISED)


def reveal(joint: fx.Graph) -> None:
    for node in joint.find_nodes(op="call_function", target=_DISGUISED):
        _retarget(node, _CLONE)


def _retarget(node: fx.Node, op: fx.node.Target) -> None:
    """Changes a node's op, under which its graph also files it."""
    table = node.graph._find_nodes_lookup_table
    table.remove(node)
    node.target = op
    table.insert(node)


def _storage(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    is_plain = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return storage_id(tree_leaves(value)[0]) if is_plain else None


def _strides(node: fx.Node) -> tuple[int, ...]:
    return node.meta["val"].stride()
