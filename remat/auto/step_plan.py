"""Divides a budget among the calls of a recorded step, and holds what that plan assumes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from remat._torch import tree_leaves
from remat.auto.block_plans import LEAN, WHOLE, BlockPlan, Way, plans_of
from remat.auto.describe import at_peak, report_of
from remat.auto.kernels import Costs
from remat.auto.recorder import Recorder
from remat.auto.timeline import Timeline
from remat.budget import Bytes, Least, Share
from remat.passes.offload import link_to_files
from remat.plan.allocate import Allocation
from remat.plan.objective import Usage
from remat.report.records import Holding
from remat.report.report import Report
from remat.runtime.step_plan import AIM_IF_SIZES_VARY

Key = tuple[str, int]
"""A block's path, and how often it has run before in the step."""


class Inputs(NamedTuple):
    """What can be told of a call before it runs."""

    kind: tuple[Any, ...]  # all but the sizes
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, module: torch.nn.Module, args: Any, kwargs: Any, device: torch.device) -> Inputs:
        leaves = tree_leaves((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor) and not each.is_nested]
        casts = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        kind = module.training, casts, *((t.dim(), t.dtype, t.requires_grad) for t in tensors)
        return cls(kind, tuple(size for tensor in tensors for size in tensor.shape))

    def cover(self, other: Inputs) -> bool:
        return self.kind == other.kind and all(map(int.__ge__, self.sizes, other.sizes))


@dataclass
class Seen:
    """Cheap measures of a step. While none has grown since it was recorded, the record holds."""

    inputs: Inputs  # of the model's first call
    trained: int  # bytes of weights
    carried: int  # bytes of gradients, as the step begins
    blocks: dict[Key, Inputs]
    graphs: dict[Key, tuple[int, int]]  # each call's autograd nodes, and the bytes of their results
    accumulated: int = 0  # bytes of gradients, as backward begins
    outside: int = 0  # bytes of the results of ops outside the model, such as the loss's
    has_hooks: bool = False


@dataclass
class StepPlan:
    seen: Seen
    plans: dict[Key, BlockPlan]
    usages: dict[Key, Usage]
    reads_data: set[Key]
    limit: int
    peak: int
    least: int  # the peak on the leanest plans
    certain: int  # that peak without what is only guessed
    report: Report
    at_least: list[Holding]  # what `least` is made of
    misses: int = 0  # steps in a row with calls of blocks that it has no plan for

    @property
    def slack(self) -> int:
        return max(self.limit - self.peak, 0)

    @property
    def costs_time(self) -> bool:
        return any(plan.way is not Way.PLAIN or plan.parts for plan in self.plans.values())

    def suits(self, step: Seen) -> bool:
        own = self.seen
        is_alike = own.trained == step.trained and own.has_hooks == step.has_hooks
        return is_alike and own.inputs.cover(step.inputs) and step.carried <= own.carried


def plan_step(
    recording: Recorder, seen: Seen, budget: Bytes | Share | Least, offloads: bool, reserve: int
) -> StepPlan:
    """Returns the fastest plan within the budget, or the leanest if none is."""
    timeline, keys = Timeline(recording, Costs(recording.model)), list(seen.blocks)
    link = link_to_files(recording.model) if offloads else None
    options = [plans_of(call, link) for call in timeline.calls]
    trace = timeline.trace().reserving(reserve)
    leans = [min((LEAN, WHOLE), key=lambda plan: each[plan].peak) for each in options]
    lean = [each[plan] for each, plan in zip(options, leans, strict=True)]
    plain = [call.plain() for call in timeline.calls]
    limit = least = max(trace.load(lean))
    if not isinstance(budget, Least):
        limit = budget.count if isinstance(budget, Bytes) else budget.of(max(trace.load(plain)))
    aim = int(AIM_IF_SIZES_VARY * limit) if recording.has_sizes_from_data else limit
    allocation = Allocation(trace, lean, aim)
    # A block that is not nested saves a whole replay, so that comes before what any could save.
    plans = [
        WHOLE if allocation.take(at, each[WHOLE]) else leans[at] for at, each in enumerate(options)
    ]
    for at, plan in allocation.spend(options).items():
        plans[at] = plan
    return StepPlan(
        seen,
        dict(zip(keys, plans, strict=True)),
        dict(zip(keys, allocation.usages, strict=True)),
        {key for key, call in zip(keys, recording.calls, strict=True) if call.reads_data},
        limit,
        peak=max(trace.load(allocation.usages)),
        least=least,
        certain=trace.certain_peak(lean),
        report=report_of(timeline, trace, plans, allocation.usages, plain, limit),
        at_least=at_peak(trace, lean),
    )
