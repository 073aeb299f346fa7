"""Prints emitted graphs one op to a line, in text that is the same in every process."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from remat._torch import aot
from remat.graph import nodes

# These differ between runs of one program: a temporary folder, and indices into PyTorch's own tables.
_UNLISTED = {"folder", "kernel_idx", "constant_args_idx"}


def listing(**graphs: fx.GraphModule) -> str:
    """Lists each graph under its name, followed by the bodies of its control flow and its loops."""
    loops: dict[str, str] = {}
    lines = [line for name, gm in graphs.items() for line in _lines(name, gm, loops)]
    for description, name in loops.items():
        lines += [f"{name}:", *(f"  {line}" for line in description.split("; "))]
    return "\n".join(lines)


def _lines(title: str, gm: fx.GraphModule, loops: dict[str, str]) -> Iterator[str]:
    inputs = (f"{node.name}: {_type(node)}" for node in gm.graph.find_nodes(op="placeholder"))
    yield f"{title}({', '.join(inputs)}):"
    for node in gm.graph.nodes:
        if node.op == "call_function":
            yield f"  {node.name} = {_call(node, loops)}"
        elif node.op == "output":
            yield f"  return {_text(node.args[0]).strip('[]')}"
    for node in gm.graph.find_nodes(op="get_attr"):
        if isinstance(body := operator.attrgetter(node.target)(gm), fx.GraphModule):
            yield from _lines(node.name, body, loops)


def _call(node: fx.Node, loops: dict[str, str]) -> str:
    if nodes.is_loop(node):
        operands, sizes, description, longest, *check = node.args
        name = loops.setdefault(str(description), f"loop_{len(loops)}")
        call = f"{name}({_text(operands)}, {_text(sizes)}, slice_length={longest})"
        return f"redo({', '.join(map(_text, check))}) as {call}" if check else call
    args, named = node.args, node.kwargs
    if nodes.op_name(node).startswith("remat::"):
        args, named = (), aot.by_name(node.target, args, named)  # type: ignore[arg-type]
    keywords = (f"{key}={_text(value)}" for key, value in named.items() if key not in _UNLISTED)
    return f"{_text(node.target)}({', '.join((*map(_text, args), *keywords))})"


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_text, value))}]"
    if callable(value):
        return getattr(value, "overloadpacket", value).__name__
    return repr(value) if isinstance(value, str) else str(value).removeprefix("torch.")


def _type(node: fx.Node) -> str:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return f"{_text(value.dtype)}{_text(value.shape)}"
    return str(value) if isinstance(value, aot.SYMBOLIC) else type(value).__name__
