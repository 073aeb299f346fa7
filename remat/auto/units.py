"""Offers an eager block's plans as a graph offers its own, so that one solver divides a budget."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from remat._torch import autograd, tree_leaves
from remat.auto.block_plans import LEAN, WHOLE, BlockPlan, Way, plans_of
from remat.auto.describe import report_of
from remat.auto.kernels import Costs
from remat.auto.parts import with_parts
from remat.auto.recorder import Recorder
from remat.auto.run import Call, Planned, leaves_of, run_block
from remat.auto.timeline import Timeline
from remat.compile.driver import CompiledPlan
from remat.eager.switches import setting
from remat.passes.offload import link_to_files
from remat.plan.objective import (
    UNLIMITED,
    Fastest,
    MinSaved,
    Objective,
    PeakAndSavedLimit,
    RunOnce,
    Usage,
)
from remat.policy.answers import Policy
from remat.report.records import GraphReport
from remat.runtime import eager_estimate
from remat.runtime.captured import CapturedGraph, Extent
from remat.runtime.eager_estimate import Node
from remat.runtime.shapes import Sizes, covers

_UNKNOWN = Usage(0, 0, 0)
_NO_REPORT = GraphReport("eager", None, 0, 0, 0.0, 0.0, 0, (), (), ())


class EagerBlock(CapturedGraph):
    """A module that runs eagerly, in a graph's place. Its inputs are a `Call`, and then its tensors."""

    saves_in_python = True

    def __init__(
        self, module: nn.Module, costs: Costs, policy: Policy | None, folder: str | None
    ) -> None:
        self.costs, self.policy, self.folder = costs, policy, folder
        self.device, self.extent, self.large_weights = costs.model.device, Extent.PART, {}
        self.weight_bytes = sum(each.nbytes for each in module.parameters() if each.requires_grad)
        self.shapes: Any = _InputSizes()
        self._records: dict[tuple[int, ...], BlockUnit] = {}
        self.__post_init__()

    def at(self, bounds: Sizes) -> Any:
        return self._records.setdefault(tuple(bounds.values()), BlockUnit(self, bounds))

    @property
    def replay_safe_plan(self) -> CompiledPlan:
        return self.at({}).plan(BlockPlan(Way.PLAIN), _UNKNOWN, _NO_REPORT)

    def lean_covering(self, sizes: Sizes) -> CompiledPlan | None:
        units = (unit for unit in self._records.values() if unit.bounds and unit.is_recorded)
        return next((u.compile(MinSaved()) for u in units if covers(u.bounds, sizes)), None)

    def run(self, plan: CompiledPlan, args: Sequence[Any], *, is_profiled: bool) -> Any:
        return self.at(plan.bounds).record(*args) if is_profiled else plan.run(*args)

    def last_nodes(self, outputs: Any, first: int) -> list[Node]:
        return _last_nodes(outputs, first)

    def as_profiled(self, plan: CompiledPlan) -> CompiledPlan:
        return self.at(plan.bounds).compile(MinSaved())


class _InputSizes:
    """Every size of an eager block may vary. How its memory grows with them is not known."""

    are_declared = False

    def read(self, args: Sequence[Any]) -> Sizes:
        inputs = (each for each in args[1:] if not isinstance(each, nn.Parameter))
        return {
            f"{at}.{dim}": n for at, each in enumerate(inputs) for dim, n in enumerate(each.shape)
        }

    def widen(self, sizes: Sizes, headroom: float) -> Sizes:
        return sizes

    def growth(self, sizes: Sizes, bounds: Sizes) -> float:
        return 1.0


class BlockUnit:
    """The plans of a block for inputs up to some sizes, from the latest record of such a call."""

    def __init__(self, block: EagerBlock, bounds: Sizes) -> None:
        self._block, self.bounds = block, bounds
        self._recorder: Recorder | None = None
        self._timeline: Timeline | None = None
        self._options: dict[Objective, tuple[BlockPlan, Usage]] = {}
        self._plans: dict[Objective, CompiledPlan] = {}
        self._beside_backward = 0  # bytes that a graph's backward counts, and a record does not

    @property
    def is_recorded(self) -> bool:
        return self._timeline is not None

    def record(self, call: Call, *tensors: torch.Tensor) -> Any:
        """Runs a call lean, and records its ops in both passes."""
        block, first = self._block, autograd.next_node_number()
        self._recorder = recorder = Recorder(block.costs.model)
        recorder.note(tensor for tensor in tensors if tensor.grad_fn)
        planned = block.policy and Planned(LEAN, block.policy, call.path)
        recorded = recorder.begin_block(
            call.module, call.path, tree_leaves((call.args, call.kwargs))
        )
        recorded.answers = planned.answers if planned else {}
        with recorder, setting("on_save", recorder.note_saved):
            outputs = run_block(with_parts(call), LEAN, planned, block.folder, recorder)
        recorder.end_block(numbers := range(first, autograd.next_node_number()))
        block.has_sizes_from_data |= recorder.has_sizes_from_data
        last = _last_nodes(outputs, first)
        for node in eager_estimate.ancestors(last, lambda n: autograd.node_number(n) in numbers):
            node.register_prehook(recorder.before_node)
        tangents = sum(sum(autograd.result_bytes(node, block.device)) for node in last)
        # A later step may start with no gradients, and then holds them all at the end of the block.
        has_gradients = any(weight.grad is not None for weight in call.module.parameters())
        self._beside_backward = tangents + block.weight_bytes * has_gradients
        return outputs

    @property
    def prepared(self) -> dict[Objective, Usage]:
        return {objective: usage for objective, (_, usage) in self._options.items()}

    def estimate(self, objective: Objective) -> Usage | None:
        if objective == RunOnce() and self._timeline:
            return self._as_a_graphs(self._timeline.calls[0].plain())
        return self.prepared.get(objective)

    def prepare(self, objective: Objective, room: Usage) -> Objective:
        return objective

    def compile(self, objective: Objective) -> CompiledPlan:
        """Returns a prepared plan. Until a call has been recorded, there is only a lean one."""
        self._study()
        if self._timeline is None:
            return self.plan(LEAN, _UNKNOWN, _NO_REPORT)
        objective = MinSaved() if isinstance(objective, MinSaved) else objective
        if objective not in self._plans:
            plan, usage = self._options[objective]
            plain, timeline = self.estimate(RunOnce()) or usage, self._timeline
            report = report_of(timeline, timeline.trace(), [plan], [usage], [plain], UNLIMITED)
            figures = {"peak_bytes": usage.peak, "baseline_peak_bytes": plain.peak}
            graph = replace(report.graphs[0], budget_bytes=None, **figures)  # type: ignore[arg-type]
            self._plans[objective] = self.plan(plan, usage, graph)
        return self._plans[objective]

    audit = preview = compile

    def plan(self, plan: BlockPlan, usage: Usage, report: GraphReport) -> CompiledPlan:
        code: Callable[..., Any] = functools.partial(self._run, plan)
        return CompiledPlan(usage, usage, report, "", self.bounds, math.nan, code=code)

    def _run(self, plan: BlockPlan, call: Call, *tensors: torch.Tensor) -> Any:
        policy = self._block.policy
        planned = Planned(plan, policy, call.path) if policy or plan.saves else None
        has_parts = plan.parts or plan.way is Way.NESTED
        return run_block(with_parts(call) if has_parts else call, plan, planned, self._block.folder)

    def _study(self) -> None:
        """Works out the plans, once the recorded call has had its backward."""
        recorder = self._recorder
        if recorder is None or not recorder.stretches[-1].is_backward:
            return
        # The step takes stock after the recorder's hook has run, and may collect garbage first.
        turn = recorder.stretches[-1].start
        for storage in (each for each in recorder.storages if each.born < turn == each.died - 1):
            storage.died = turn
        recorder.end_backward()
        self._timeline = Timeline(recorder, self._block.costs)
        link = link_to_files(recorder.model) if self._block.folder else None
        found = plans_of(self._timeline.calls[0], link)
        options = [(plan, self._as_a_graphs(usage)) for plan, usage in found.items()]
        options.sort(key=lambda each: -each[1].price)  # of those with equal bytes, the last is kept
        self._options = {PeakAndSavedLimit(each[1].peak, each[1].saved): each for each in options}
        leans = (each for each in options if each[0] in (LEAN, WHOLE))
        self._options[MinSaved()] = min(leans, key=lambda each: (each[1].peak, each[1].price))
        self._options[Fastest()] = options[-1]
        self._plans = {}

    def _as_a_graphs(self, usage: Usage) -> Usage:
        return replace(usage, backward=usage.backward + self._beside_backward)


def _last_nodes(outputs: Any, first: int) -> list[Node]:
    """Returns the nodes that made a call's outputs, among those from number `first` on."""
    nodes = dict.fromkeys(filter(None, eager_estimate.makers(leaves_of(outputs))))
    return [node for node in nodes if autograd.node_number(node) >= first]
