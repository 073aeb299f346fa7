"""Begins and ends each eager step. One with no plan is recorded, and any other is checked."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from remat import pickling
from remat._torch import autograd
from remat.auto.block_plans import WHOLE
from remat.auto.eager_step import EagerStep
from remat.auto.run import Call, Planned, run_block
from remat.auto.step_plan import Inputs, Seen, StepPlan, plan_step
from remat.auto.timeline import held_at
from remat.budget import Bytes, Fit, Least, Share, format_bytes
from remat.compile.advice import out_of_reach
from remat.device.memory import main_device
from remat.device.model import model_of
from remat.errors import BudgetWarning
from remat.policy.answers import Policy
from remat.policy.rules import warn_unmatched
from remat.report.report import Report
from remat.runtime import summary
from remat.runtime.footprint import gradient_bytes
from remat.runtime.resolver import BudgetResolver
from remat.runtime.step import DECLARED, State, Step
from remat.runtime.step_plan import Overrun

_MAX_PLANS, _MAX_REFINEMENTS = 64, 12
_OUTSIDE_THE_MODEL = (
    "remat: {} was called outside a call of the model, so the budget cannot be divided or checked. It "
    "saves as little as it can. Call auto_checkpoint on the module that the step calls."
)


class Controller:
    """Holds the plans of one model's steps."""

    def __init__(
        self, budget: Bytes | Share | Least | Fit, policy: Policy | None, folder: str | None
    ) -> None:
        self._budget, self._policy, self._folder = budget, policy, folder
        self._resolver: BudgetResolver | None = None
        self._step: EagerStep | None = None
        self._recorded: EagerStep | None = None  # whose plan is yet to be made
        self._plans: list[StepPlan] = []
        self._latest: StepPlan | None = None
        self._is_in_model = False
        self._declared = self._refinements = 0
        self._reserve = 0  # for what the allocator has counted, and no record explains
        self._warned_of = 0  # the highest peak

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the arguments, so a copy has recorded nothing."""
        budget = pickling.plain_budget(self._budget)
        return pickling.reduced("eager_controller", budget, self._policy, self._folder)

    def call_model(
        self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if self._is_in_model or autograd.backward_id() != -1:
            return forward(*args, **kwargs)
        if self._step is None or not self._step.takes_a_call:
            self._end()
            self._step = self._begin(model, args, kwargs)
        self._is_in_model = True
        try:
            return self._step.run_model(forward, args, kwargs)
        except BaseException:
            self._abandon()
            raise
        finally:
            self._is_in_model = False

    def call_block(
        self, block: nn.Module, path: str, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        call = Call(block, path, forward, args, kwargs)
        if self._is_in_model and self._step:
            return self._step.run_block(call, self._policy, self._folder)
        if autograd.backward_id() == -1:
            warnings.warn(_OUTSIDE_THE_MODEL.format(call.path), BudgetWarning, stacklevel=1)
        policy = self._policy and Planned(WHOLE, self._policy, call.path)
        return run_block(call, WHOLE, policy, self._folder)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if not self._declared:
            self._end()
        self._declared += 1
        try:
            yield
        except BaseException:
            self._abandon()
            raise
        finally:
            self._declared -= 1
        if not self._declared:
            self._end()

    def report(self) -> Report:
        self._plan_recorded()
        return self._latest.report if self._latest else Report(())

    def _begin(self, model: nn.Module, args: Any, kwargs: Any) -> EagerStep:
        parameters = list(model.parameters())
        device = model_of(main_device(parameters[:1] or (args, kwargs)))
        weights: list[torch.Tensor] = [each for each in parameters if each.requires_grad]
        made = [weight for weight in weights if not nn.parameter.is_lazy(weight)]
        self._resolver = self._resolver or BudgetResolver(self._budget, device.device, made)
        inputs, carried = (
            Inputs.of(model, args, kwargs, device.device),
            gradient_bytes(made, device),
        )
        seen = Seen(inputs, sum(weight.nbytes for weight in made), carried, {}, {})
        seen.has_hooks = any(map(autograd.has_optimizer_hook, made))
        self._plan_recorded()
        machine = Step(DECLARED if self._declared else 1)
        return EagerStep(machine, seen, self._plan_for(seen), device, weights, self._backward_ended)

    def _plan_for(self, seen: Seen) -> StepPlan | None:
        """Returns the tightest plan that suits a step, unless the step is worth a record of its own."""
        suited = (plan for plan in self._plans if plan.suits(seen))
        plan = min(
            suited, key=lambda each: (each.seen.inputs.sizes, each.seen.carried), default=None
        )
        repeats = self._step is not None and self._step.seen.inputs == seen.inputs
        is_loose = plan is not None and plan.costs_time and plan.seen.inputs != seen.inputs
        if repeats and is_loose and self._take_a_refinement():
            return None
        self._latest = plan or self._latest
        return plan

    def _take_a_refinement(self) -> bool:
        """Returns whether one more step may be recorded just to get a faster plan, and counts it."""
        self._refinements += 1
        return self._refinements <= _MAX_REFINEMENTS

    def _backward_ended(self, step: EagerStep) -> None:
        if step.machine.state is State.OVER:
            self._review(step)

    def _end(self) -> None:
        """Ends a step that no backward has ended."""
        if self._step and self._step.machine.state is State.WAITING:
            self._review(self._step)
        self._abandon()

    def _abandon(self) -> None:
        if self._step and self._step.machine.state is not State.OVER:
            self._step.close()

    def _review(self, step: EagerStep) -> None:
        step.close()
        if step.plan:
            self._check(step, step.plan)
            return
        self._recorded, recorder = step, step.recorder
        warn_unmatched(self._policy)
        assert recorder is not None and self._resolver is not None
        # Planning tries out kernels, which takes memory, so it waits unless the step has not fitted.
        budget = self._resolver.resolve(step.seen.trained)
        held = max(held_at(recorder.storages, range(len(recorder.ticks))))
        if isinstance(budget, Bytes) and held > budget.count:
            self._plan_recorded()

    def _plan_recorded(self) -> None:
        step, self._recorded = self._recorded, None
        if step is None:
            return
        assert step.recorder is not None and self._resolver is not None
        budget = self._resolver.resolve(step.seen.trained)
        plan = plan_step(step.recorder, step.seen, budget, bool(self._folder), self._reserve)
        measured, step.recorder = step.meter.reading.peak if step.meter else 0, None
        if plan.certain > plan.limit and not step.seen.carried:
            raise out_of_reach(plan.limit, plan.least, plan.at_least, plan.report.graphs)
        self._plans, self._latest = [*self._plans[1 - _MAX_PLANS :], plan], plan
        peak = max(plan.least, measured)
        if self._resolver.binds and peak > max(plan.limit, self._warned_of):
            self._warned_of = peak
            warnings.warn(_too_large(plan, peak), BudgetWarning, stacklevel=1)

    def _check(self, step: EagerStep, plan: StepPlan) -> None:
        """Warns if a step may have exceeded its budget, and then has the next one recorded."""
        causes, seen = step.excess, step.seen
        causes["code outside the model, such as the loss"] = 2 * (seen.outside - plan.seen.outside)
        causes["gradients from an earlier backward"] = seen.accumulated - plan.seen.accumulated
        causes, measured = +causes, step.meter.reading.peak if step.meter else 0
        if measured > plan.peak + plan.slack:
            unexplained = max(measured - plan.peak - causes.total(), 0)
            causes["memory that only the allocator saw"] = unexplained
            self._reserve += unexplained
            overrun = Overrun(measured, plan.limit, +causes, is_measured=True)
        elif causes.total() > plan.slack:
            overrun = Overrun(plan.peak + causes.total(), plan.limit, causes)
        else:
            plan.misses = plan.misses + 1 if step.has_unplanned_calls else 0
            if plan.misses > 1 and self._take_a_refinement():  # it fits, but is slow
                self._plans = [other for other in self._plans if other is not plan]
            return
        self._plans.clear()
        if self._resolver and self._resolver.binds:
            warnings.warn(summary.overran(overrun), BudgetWarning, stacklevel=1)


def _too_large(plan: StepPlan, peak: int) -> str:
    parts = (f"{format_bytes(part.bytes):>12}  {part.what}" for part in plan.at_least)
    figures = f"may yet take {format_bytes(peak)}, over its budget of {format_bytes(plan.limit)}"
    return "\n".join([f"remat: the step saves as little as it can, and {figures}:", *parts])
