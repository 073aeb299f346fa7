"""Describes what a graph's code leaves out, in terms that are the same in every process."""

import hashlib
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._subclasses.fake_tensor import is_fake

from remat._torch import aot, dynamo, inner_tensors, is_traceable_wrapper_subclass, storage_id


def of_inputs(gm: fx.GraphModule, inputs: Sequence[Any]) -> object:
    """Describes the inputs as given and as traced, and which of them share memory."""
    traced = map(dynamo.example_of, gm.graph.find_nodes(op="placeholder"))
    return of_values(inputs), list(map(_described, traced))


def of_values(values: Sequence[Any]) -> object:
    """Describes some real or fake values, and which of them share memory."""
    numbers: dict[int | None, int] = {}
    tensors = dynamo.plain_parts(filter(torch.is_tensor, values))
    sharing = [numbers.setdefault(storage_id(tensor), len(numbers)) for tensor in tensors]
    return list(map(_described, values)), sharing


def of_constants(gm: fx.GraphModule) -> object:
    """Describes the tensors that a graph and its subgraphs hold, with their values."""
    held = (
        operator.attrgetter(node.target)(module)
        for module in gm.modules()
        if isinstance(module, fx.GraphModule)
        for node in module.graph.find_nodes(op="get_attr")
    )
    return [(_described(t), *map(_digest, inner_tensors([t]))) for t in held if torch.is_tensor(t)]


def input_name(node: fx.Node) -> str:
    """Returns what the user's code calls an input of Dynamo's graph, such as `self.fc.bias`."""
    source = getattr(node, "_dynamo_source", None)
    name = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", source.name if source else node.name)
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", name)


def input_position(node: fx.Node) -> int | None:
    """Returns which input of Dynamo's graph an input of a traced graph is, or is a part of."""
    description = node.meta.get("desc")
    while hasattr(description, "base"):
        description = description.base  # type: ignore[union-attr]
    return description.idx if isinstance(description, PlainAOTInput) else None


def differentiated_inputs(joint: fx.Graph) -> tuple[int, ...]:
    """Returns the positions of the inputs of Dynamo's graph that a joint graph gives gradients for."""
    primals = [n for n in joint.find_nodes(op="placeholder") if not aot.is_backward_input(n)]
    results: Any = joint.output_node().args[0]
    pairs = zip(reversed(primals), reversed(results), strict=False)
    positions = (input_position(primal) for primal, gradient in pairs if gradient is not None)
    return tuple(sorted({position for position in positions if position is not None}))


def _described(value: Any) -> object:
    if isinstance(value, aot.SYMBOLIC):
        expr, ranges = value.node.expr, value.node.shape_env.var_to_range
        limits = sorted(f"{symbol} in {ranges.get(symbol)}" for symbol in expr.free_symbols)
        return str(expr), aot.size_hint(value), limits
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, (int, float)) else type(value)
    kind = type(value), value.dtype, value.device, value.layout, value.requires_grad
    sizes: list[Any] = [*value.shape]
    if is_traceable_wrapper_subclass(value):
        sizes += [getattr(value, name) for name in value.__tensor_flatten__()[0]]
        sizes += map(str, getattr(value, "placements", ()))
    elif value.layout is torch.strided and storage_id(value) is not None:
        sizes += [*value.stride(), value.storage_offset(), value.untyped_storage().nbytes()]
    described = [size if isinstance(size, str) else _described(size) for size in sizes]
    return kind, value.is_conj(), value.is_neg(), described


def _digest(tensor: torch.Tensor) -> str:
    """Returns a digest of a constant's values, which Inductor may fold into its code."""
    if is_fake(tensor) or tensor.is_meta or isinstance(tensor, torch.nn.Parameter):
        return ""
    with aot.outside_tracing():
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().flatten().contiguous()
        return hashlib.sha256(bytes(flat.view(torch.uint8).tolist())).hexdigest()
