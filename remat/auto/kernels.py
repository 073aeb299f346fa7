"""Puts an op that has run eagerly to the cost model, which knows ops as nodes of a graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from remat._torch import OpOverload, aot, tree_leaves, tree_map, tree_map_only
from remat.cost.estimates import seconds
from remat.cost.probe import TensorMeta
from remat.cost.scratch import scratch_bytes
from remat.device.model import DeviceModel


class Cost(NamedTuple):
    seconds: float = 0.0
    scratch: int = 0


@dataclass(frozen=True)
class Kernel:
    """A call of an op, with metadata in place of its tensors."""

    op: Any
    text: str
    values: Any = field(compare=False)  # its arguments, its keywords and its result

    @classmethod
    def of(cls, op: Any, args: Any, kwargs: Any, result: Any) -> Kernel | None:
        """Returns None for an op whose tensors or arguments the cost model could not stand in for."""
        leaves = tree_leaves((args, kwargs, result))
        if not isinstance(op, OpOverload) or any(map(_is_exotic, leaves)):
            return None
        values = tree_map(_described, (args, kwargs, result))
        return cls(op, repr(values[:2]), values)

    def cost(self, model: DeviceModel) -> Cost:
        graph = fx.Graph()
        with aot.fake_mode_scope(aot.FakeTensorMode()):
            args, kwargs, result = tree_map_only(TensorMeta, _like, self.values)

        def placeholder(tensor: torch.Tensor) -> fx.Node:
            node = graph.placeholder("operand")
            node.meta["val"] = tensor
            return node

        node = graph.call_function(
            self.op, *tree_map_only(torch.Tensor, placeholder, (args, kwargs))
        )
        node.meta["val"] = result
        return Cost(seconds([node], node.all_input_nodes, model.rates), scratch_bytes(node, model))


class Costs(dict[Kernel, Cost]):
    """The cost of each kernel on one device, which is worked out when it is first asked for."""

    def __init__(self, model: DeviceModel) -> None:
        self.model = model

    def __missing__(self, kernel: Kernel) -> Cost:
        return self.setdefault(kernel, kernel.cost(self.model))


def _is_exotic(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return isinstance(value, (torch.ScriptObject, torch.UntypedStorage))
    return value.layout is not torch.strided or value.is_nested or value.is_quantized


def _described(value: Any) -> Any:
    """Describes a tensor. A generator is left out, so that a trial run does not draw from it."""
    if isinstance(value, torch.Tensor):
        return TensorMeta.of(value)
    return None if isinstance(value, torch.Generator) else value


def _like(meta: TensorMeta) -> torch.Tensor:
    return torch.empty_strided(meta.size, meta.stride, dtype=meta.dtype, device=meta.device)
