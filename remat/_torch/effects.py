"""Recognises the nodes of Dynamo's graph that do more than compute a value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import fx
from torch._dynamo.source import RandomValueSource
from torch._library.custom_ops import CustomOpDef
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

from remat._torch import OpOverload, OpOverloadPacket, aot, dynamo

_FOLLOWED = _enter_autocast, _exit_autocast, torch._C._set_grad_enabled
_HARMLESS = torch._C._log_api_usage_once


def enters_autocast(node: fx.Node) -> bool:
    return node.target is _enter_autocast


def exits_autocast(node: fx.Node) -> bool:
    return node.target is _exit_autocast


def exit_autocast(entered: fx.Node) -> None:
    entered.graph.call_function(_exit_autocast, (entered,))


def is_custom_op(node: fx.Node) -> bool:
    return isinstance(node.target, (OpOverload, OpOverloadPacket, CustomOpDef))


def has_been_written(tensor: torch.Tensor, node: fx.Node) -> bool:
    """Returns whether some call changes a tensor that this node gives, or its need of a gradient."""
    is_changed = node.op == "call_method" and node.target in ("requires_grad_", "detach_")
    return is_changed or (not tensor.is_inference() and tensor._version > 0)


def binds_the_graph(node: fx.Node) -> bool:
    """Returns whether a node has a meaning that holds only within one compile of the whole graph."""
    value = dynamo.example_of(node)
    if isinstance(getattr(node, "_dynamo_source", None), RandomValueSource):
        return True
    if isinstance(value, torch.SymFloat) or node.meta.get("unbacked_bindings"):
        return True
    if node.op != "call_function" or node.target in (*_FOLLOWED, _HARMLESS):
        return False
    is_setting = not (node.all_input_nodes or _gives_data(node) or _picks_attention(node))
    return is_setting or node.target is torch.autograd.grad


def unbroken_spans(calls: Sequence[fx.Node]) -> Iterator[range]:
    """Yields the positions at which gradients are off, or the attention kernel is overridden."""
    off_since, picks = None, defaultdict(list)
    for position, node in enumerate(calls):
        if node.target is torch._C._set_grad_enabled:
            if off_since is None and not node.args[0]:
                off_since = position
            elif off_since is not None and node.args[0]:
                yield range(off_since + 1, position + 1)
                off_since = None
        elif _picks_attention(node):
            picks[tuple(node.meta.get("nn_module_stack", ()))].append(position)
    if off_since is not None:
        yield range(off_since + 1, len(calls))
    yield from (range(each[0] + 1, each[-1] + 1) for each in picks.values())


def _gives_data(node: fx.Node) -> bool:
    return bool(dynamo.tensors_of(node)) or isinstance(dynamo.example_of(node), aot.SYMBOLIC)


def _picks_attention(node: fx.Node) -> bool:
    return getattr(node.target, "__module__", None) == torch.nn.attention.__name__
