"""Answers questions about an FX node: its tensors, its sizes, and whether it may run twice."""

import operator
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from remat import ops
from remat._torch import (
    HigherOrderOperator,
    OpOverload,
    aot,
    is_builtin,
    is_view_op,
    tree_leaves,
    triton,
)
from remat.device.allocator import Allocator
from remat.ops import Trait
from remat.policy.safety import why_op_runs_once

ONCE_KEY = "remat_once"  # on a node: why its results can neither be made again nor be moved


def op_name(node: fx.Node) -> str:
    return node.target.name() if isinstance(node.target, OpOverload) else ""


def packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def tensors(node: fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def storage_bytes(tensor: torch.Tensor) -> int | torch.SymInt:
    if tensor.layout is not torch.strided:
        return tensor.numel() * tensor.element_size()
    return tensor.untyped_storage().nbytes()


def fills_its_storage(tensor: torch.Tensor) -> bool:
    """Returns whether a clone has the same layout, so that every view of it means the same."""
    expected = 1
    dims = zip(map(aot.size_hint, tensor.stride()), map(aot.size_hint, tensor.shape), strict=True)
    for stride, size in sorted(dims):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return aot.size_hint(storage_bytes(tensor)) == expected * tensor.element_size()


def nbytes(node: fx.Node) -> int:
    return sum(aot.size_hint(storage_bytes(tensor)) for tensor in tensors(node))


def allocated_bytes(node: fx.Node, allocator: Allocator) -> int:
    """Returns the most that an allocator may count for a node's results."""
    return sum(allocator.bound(aot.size_hint(storage_bytes(tensor))) for tensor in tensors(node))


def numel(node: fx.Node) -> int:
    return max((aot.size_hint(tensor.numel()) for tensor in tensors(node)), default=0)


def is_tuple(node: fx.Node) -> bool:
    """Returns whether the op has several results, which other nodes pick by position or by name."""
    return isinstance(node.meta.get("val"), (tuple, list, dict))


def is_view(node: fx.Node) -> bool:
    """Returns whether the node only re-describes its first argument's memory."""
    if node.target is operator.getitem:
        return is_view(first_input(node))
    return is_view_op(node.target) and not aot.is_mutable(node.target)


def is_part(node: fx.Node) -> bool:
    """Returns whether the node picks one result of an op that has several."""
    return node.target is operator.getitem and not is_view(node)


def is_arithmetic(node: fx.Node) -> bool:
    """Returns whether the node computes one symbolic number from others."""
    return (
        node.op == "call_function"
        and isinstance(node.meta.get("val"), aot.SYMBOLIC)
        and all(isinstance(arg.meta.get("val"), aot.SYMBOLIC) for arg in node.all_input_nodes)
    )


def first_input(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = first_input(node)
    return node


def producer_of(node: fx.Node) -> fx.Node:
    while is_part(node):
        node = first_input(node)
    return node


def parts(node: fx.Node) -> Iterator[fx.Node]:
    """Yields the `getitem` nodes that unpack a node's results, outermost first."""
    for user in node.users:
        if user.target is operator.getitem:
            yield user
            yield from parts(user)


def readers(node: fx.Node) -> list[fx.Node]:
    """Returns the nodes that read a node's memory, directly or through views."""
    found: list[fx.Node] = []
    pending = [node]
    while pending:
        for user in pending.pop().users:
            (pending if is_view(user) else found).append(user)
    return list(dict.fromkeys(found))


def descendants(roots: Iterable[fx.Node], within: Container[fx.Node] | None = None) -> set[fx.Node]:
    """Returns these nodes, and all that depend on them by way of nodes `within` some set."""
    return _reachable(roots, lambda node: (n for n in node.users if within is None or n in within))


def ancestors(roots: Iterable[fx.Node], without: Container[fx.Node]) -> set[fx.Node]:
    """Returns these nodes, and all that they depend on by way of nodes outside some set."""
    return _reachable(roots, lambda node: (n for n in node.all_input_nodes if n not in without))


def _reachable(
    roots: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]
) -> set[fx.Node]:
    found = set(roots)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def subgraphs(node: fx.Node) -> list[fx.Graph]:
    module = node.graph.owning_module
    attributes = [arg for arg in node.all_input_nodes if arg.op == "get_attr"]
    found = [operator.attrgetter(str(arg.target))(module) for arg in attributes]
    return [each.graph for each in found if isinstance(each, fx.GraphModule)]


def is_random(node: fx.Node) -> bool:
    """Returns whether the op advances a random number generator."""
    op = node.target
    if not isinstance(op, OpOverload) or ops.has(op, Trait.SEEDED):
        return False
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return is_seed(node)
    return aot.argument(node, "dropout_p") != 0  # attention has the tag even without dropout


def needs_rng_replay(node: fx.Node) -> bool:
    """Returns whether recomputing needs the RNG state. A custom op may draw without saying so."""
    is_custom = isinstance(node.target, OpOverload) and not is_builtin(node.target)
    return is_random(node) or (is_custom and not op_name(node).startswith("remat::"))


def is_loop(node: fx.Node) -> bool:
    """Returns whether the node runs other ops a slice at a time."""
    return op_name(node).startswith("remat::sliced")


def is_seed(node: fx.Node) -> bool:
    return ops.has(node.target, Trait.SEEDS)


def makes_a_choice(node: fx.Node) -> bool:
    """Returns whether a rounding difference in the op's input could change its output entirely."""
    is_only_a_value = ops.name_of(node.target) in ("max", "min") and not is_tuple(node)
    return ops.has(node.target, Trait.CHOOSES) and not is_only_a_value


def has_effect(node: fx.Node) -> bool:
    """Returns whether the op must run even if nothing reads its result."""
    if node.op != "call_function":
        return False
    return node.is_impure(impure_random=False) or aot.is_mutable(node.target)


def why_once(node: fx.Node) -> str | None:
    """Returns why running this op a second time would be wrong, or None if it is safe."""
    op = node.target
    if reason := node.meta.get(ONCE_KEY) or why_op_runs_once(op):
        return reason
    if has_effect(node) or op is torch.ops.higher_order.with_effects:
        return "it has a side effect"
    if node.meta.get("unbacked_bindings") or isinstance(node.meta.get("val"), aot.SYMBOLIC):
        return "it yields a size that depends on data"
    if isinstance(op, HigherOrderOperator):
        return _why_higher_order_once(node, op)
    if not isinstance(op, OpOverload):
        return "it is not a PyTorch op"
    if is_seed(node):
        return "it draws the seeds that random ops are replayed from"
    if is_random(node) and aot.argument(node, "generator") is not None:
        return "it draws from a generator of its own"
    if not tensors(node):
        return "it returns no tensor"
    return None


def _why_higher_order_once(node: fx.Node, op: HigherOrderOperator) -> str | None:
    if triton.is_kernel_call(node):
        impurity = triton.impurity(node)
        return impurity and f"its Triton kernel uses {impurity}"
    if not ops.has(op, Trait.PURE):
        return f"{op.name()} may have side effects"
    for inner in (n for graph in subgraphs(node) for n in graph.nodes if n.op == "call_function"):
        if inner.target is operator.getitem or not tensors(inner):
            if has_effect(inner):
                return "its body has a side effect"
        elif needs_rng_replay(inner) or why_once(inner):
            return f"its body holds {inner.target}, which cannot be replayed there"
    return None
