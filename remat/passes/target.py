"""What the passes have to know of whatever runs their graphs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import fx

from remat._torch import OpOverload
from remat.cost.estimates import Costs, Estimates
from remat.cost.scratch import scratch_bytes
from remat.device.model import DeviceModel, model_of
from remat.passes.fusion import Kind
from remat.passes.offload import OffloadConfig

Scratch = Callable[[fx.Node, DeviceModel], int]


@dataclass(frozen=True)
class TargetInfo:
    """How a compiler treats ops, and what the planner may do for it."""

    name: str
    loop_op: OpOverload  # runs a loop over slices
    kind: Callable[[fx.Node], Kind] | None = None  # None if it fuses nothing
    scratch: Scratch = scratch_bytes
    fix_layout: Callable[[fx.Graph, fx.Node], fx.Node] | None = None  # pins the traced strides
    audit_loop: Callable[[fx.Node, str, int], int] | None = None  # by text and slice length
    costs: Costs = field(default_factory=Estimates)
    model_of: Callable[[torch.device], DeviceModel] = model_of
    slicing: bool = False
    is_hasty: bool = False  # and so tries only a few numbers of slices for each loop
    may_guess: bool = True  # that of several outputs, only the loss will get a gradient
    in_place: tuple[int, ...] = ()  # the inputs whose gradients backward adds to their `.grad`
    offload: OffloadConfig = field(default_factory=OffloadConfig)
