"""Teaches Inductor to draw random numbers at positions that are given as tensors."""

import functools
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops

from remat._torch import OpOverload


def lower_as_a_draw(op: OpOverload) -> None:
    """Has `op(seed, offsets, mode)` generate what Inductor's own random op does at those offsets."""

    @lowering.register_lowering(op, type_promotion_kind=None)
    def draw(seed: Any, offsets: list[Any], mode: str) -> Any:
        offsets = lowering.broadcast_tensors(*offsets)
        load_seed, loaders = seed.make_loader(), [offset.make_loader() for offset in offsets]

        def at(index: Any) -> Any:
            position = functools.reduce(ops.add, (load(index) for load in loaders))
            return getattr(ops, mode)(load_seed([]), position)

        device, size = seed.get_device(), offsets[0].get_size()
        return ir.Pointwise.create(device=device, dtype=torch.float32, inner_fn=at, ranges=[*size])
