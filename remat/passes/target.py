"""What the pass has to know of whatever runs its graphs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import fx

from remat._torch import OpOverload
from remat.chunking.loop import INTERPRETED
from remat.cost.estimates import Costs, Estimates
from remat.cost.scratch import scratch_bytes
from remat.device.model import DeviceModel, model_of
from remat.graph.joint import JointGraph
from remat.passes.emit import FixLayout
from remat.passes.fusion import Fusion, Kind, fuse
from remat.passes.lower import Lowered, Scratch, lower
from remat.passes.offload import OffloadConfig
from remat.plan.problem import ChunkConfig


@dataclass(frozen=True)
class TargetInfo:
    name: str
    loop_op: OpOverload  # runs a loop over slices
    kind: Callable[[fx.Node], Kind] | None = None  # None if it fuses nothing
    scratch: Scratch = scratch_bytes
    fix_layout: FixLayout | None = None
    costs: Costs = field(default_factory=Estimates)
    audit_loop: Callable[[fx.Node, ChunkConfig], int] | None = (
        None  # None if the simulation is exact
    )
    offload_config: OffloadConfig = field(default_factory=OffloadConfig)
    model_of: Callable[[torch.device], DeviceModel] = model_of

    def lower(self, joint: JointGraph) -> Lowered:
        """This may move ops of `joint` from backward to forward."""
        fusion = fuse(joint, self.kind) if self.kind else Fusion()
        model = self.model_of(joint.device)
        return lower(joint, fusion, self.scratch, self.costs, self.offload_config, model)


ATEN = TargetInfo("aten", INTERPRETED)
