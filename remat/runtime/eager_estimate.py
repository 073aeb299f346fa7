"""What the autograd graph tells of the eager code around compiled graphs."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from remat import ops
from remat._torch import autograd
from remat.device.model import DeviceModel
from remat.ops import Trait

Node: TypeAlias = Any

# An op's gradient in, its gradient out, and one temporary.
TEMPORARIES = 3


def makers(values: Iterable[object]) -> list[Node]:
    return [value.grad_fn for value in values if isinstance(value, torch.Tensor)]


def backward_order(roots: Iterable[Node]) -> list[Node]:
    """Returns nodes in the engine's order: the latest op first, and each gradient once complete."""
    ops = sorted(ancestors(roots, lambda node: True), key=autograd.node_number)
    order: dict[Node, None] = {}
    for op in ops:
        order.update((p, None) for p, _ in op.next_functions if leaf_of(p) is not None)
        order[op] = None
    return list(reversed(order))


def ancestors(roots: Iterable[Node], wanted: Callable[[Node], bool]) -> Iterator[Node]:
    """Yields these nodes and the ops behind them, as far back as they are `wanted`."""
    pending = [root for root in roots if not autograd.is_leaf(root)]
    seen = {None}
    while pending:
        node = pending.pop()
        if node not in seen and wanted(node):
            seen.add(node)
            yield node
            pending += [p for p, _ in node.next_functions if not autograd.is_leaf(p)]


def leaf_of(node: Node) -> torch.Tensor | None:
    """Returns the weight or input whose gradient this node stores, if it is such a node."""
    return getattr(node, "variable", None)


def leaves_of(nodes: Iterable[Node]) -> list[torch.Tensor]:
    return [leaf for node in nodes if (leaf := leaf_of(node)) is not None]


def temporaries(nodes: Sequence[Node], model: DeviceModel) -> int:
    """Estimates what these eager ops take for a moment, in either pass, beyond what they keep."""
    sizes = [(leaf_of(node) is not None, _result_bytes(node, model)) for node in nodes]
    activation = max((size for is_leaf, size in sizes if not is_leaf), default=0)
    return TEMPORARIES * activation + max((size for is_leaf, size in sizes if is_leaf), default=0)


def loss_peak(nodes: Sequence[Node], model: DeviceModel) -> int:
    """Estimates the peak of the ops after the last graph, which are seen only once they have run.

    They come in backward's order. What an op of their kind may save is taken to have been saved.
    """
    kept: set[Node] = set()
    for node in nodes:
        saves = autograd.saved_names(node)
        if any("result" not in name for name in saves) or (is_view(node) and node in kept):
            kept.update(parent for parent, _ in node.next_functions)
        if any("result" in name for name in saves):
            kept.add(node)
    held, peak, waiting = 0, 0, _waiting_beside(nodes, model)
    for node in reversed(nodes):
        if leaf_of(node) is not None:
            continue
        result = _result_bytes(node, model)
        handed_on = sum(edge_bytes(edge, model) for edge in node.next_functions)
        if is_view(node):  # whose gradient is a view too, unless it is of a part of its base
            peak = max(peak, held + waiting[node] + (result + handed_on) * (handed_on > result))
            continue
        # An op that is not known to need no temporary is taken to need two.
        temporary = 0 if _has(node, Trait.PLAIN_BACKWARD) else 2 * max(result, handed_on)
        held += result * (node in kept) + _extras(node, result)
        peak = max(peak, held + waiting[node] + result + handed_on + temporary)
    return peak


def _waiting_beside(nodes: Sequence[Node], model: DeviceModel) -> dict[Node, int]:
    """Returns the bytes of the gradients that wait for other ops, as each of these runs in turn."""
    waiting: dict[Node, dict[int, int]] = defaultdict(dict)
    total, found = 0, {}
    for node in nodes:
        found[node] = total = total - sum(waiting.pop(node, {}).values())
        for parent, slot in node.next_functions:
            if parent is not None and leaf_of(parent) is None and slot not in waiting[parent]:
                waiting[parent][slot] = size = edge_bytes((parent, slot), model)
                total += size
    return found


def describe(node: Node) -> str:
    """Names the op that a node differentiates, with the shape of its first result."""
    return f"{_op_name(node.name())}{next(iter(autograd.result_shapes(node)), '')}"


def is_view(node: Node) -> bool:
    return _has(node, Trait.VIEW)


@functools.lru_cache(maxsize=1024)
def _op_name(node_name: str) -> str:
    return re.sub(r"Backward\d*$", "", node_name)


def _has(node: Node, trait: Trait) -> bool:
    """Returns whether the op that a node differentiates has a trait."""
    return _op_name(node.name()).lower() in _names_with(trait)


@functools.cache
def _names_with(trait: Trait) -> set[str]:
    """Returns op names as autograd spells them, in which `_log_softmax` gives LogSoftmaxBackward0."""
    return {name.replace("_", "") for name in ops.names_with(trait)}


def _extras(node: Node, result: int) -> int:
    """Estimates what an op saved that has no gradient, and so no node, such as a mask."""
    saves = autograd.saved_names(node)
    if not saves or _has(node, Trait.PLAIN_BACKWARD):
        return 0
    has_constant = any(parent is None for parent, _ in node.next_functions)
    return result if has_constant else result // 2 * ("_raw_saved_result1" in saves)


def edge_bytes(edge: tuple[Node, int], model: DeviceModel) -> int:
    """Returns the size of the gradient that goes along an edge."""
    node, slot = edge
    return 0 if node is None else _results(node, model)[slot]


def _result_bytes(node: Node, model: DeviceModel) -> int:
    return sum(_results(node, model))


def _results(node: Node, model: DeviceModel) -> list[int]:
    return [*map(model.allocator.bound, autograd.result_bytes(node, model.device))]
