"""The ops with which a loop's body adds a weight's gradient to its total, as soon as it has it.

Nothing else in a body reads a total, so these need not declare that they write to it. Each returns an
empty tensor, which the body returns in turn so that no compiler drops the op.
"""

from typing import Any

import torch
from torch import fx

from remat._torch import aot
from remat.device.model import DeviceModel
from remat.graph import nodes
from remat.passes.library import define
from remat.passes.target import Scratch

aten = torch.ops.aten

_HALF_PRECISION_BLOCKS = 8


def _nothing(first: torch.Tensor, *others: Any) -> torch.Tensor:
    return first.new_empty(0)


def _add_term(term: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    return _nothing(total.add_(term))


def _add_product(left: torch.Tensor, right: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """Adds a matrix product to a total without making it, since it is as large as a weight."""
    if total.dtype == left.dtype:
        (total.addmm_ if total.dim() == 2 else total.baddbmm_)(left, right)
    else:
        blocks = (tensor.chunk(_HALF_PRECISION_BLOCKS, -2) for tensor in (total, left))
        for rows, factor in zip(*blocks, strict=True):
            rows.add_((torch.mm if total.dim() == 2 else torch.bmm)(factor, right))
    return _nothing(total)


def _fake(*tensors: torch.Tensor) -> torch.Tensor:
    return _nothing(tensors[-1])


ADD_TERM = define(_add_term, "(Tensor term, Tensor total) -> Tensor", _fake)
ADD_PRODUCT = define(_add_product, "(Tensor left, Tensor right, Tensor total) -> Tensor", _fake)


def scratch_of_adding(node: fx.Node, model: DeviceModel, scratch: Scratch) -> int:
    """Returns the scratch space of one of these ops, under its graph's fake mode."""
    if node.target is ADD_TERM:
        return 0
    values = [arg.meta["val"] for arg in node.args[:2]]  # type: ignore[union-attr]
    graph, op = fx.Graph(), (aten.mm if values[0].dim() == 2 else aten.bmm).default
    factors = tuple(graph.placeholder(name) for name in ("left", "right"))
    product = graph.call_function(op, factors)
    for each, value in zip((*factors, product), (*values, op(*values)), strict=True):
        each.meta["val"] = value
    rows = aot.size_hint(values[0].shape[-2])
    block = nodes.nbytes(product) // max(rows, 1) * -(-rows // _HALF_PRECISION_BLOCKS)
    blocks = (block, 2 * block) if values[0].element_size() < 4 else ()
    return scratch(product, model) + sum(map(model.allocator.bound, blocks))
