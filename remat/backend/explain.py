"""Plans a step on fake tensors, without running it or allocating anything."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import torch
from torch import fx, nn

from remat._torch import aot, dynamo, inductor, tree_leaves, tree_map_only
from remat.backend.inductor.attempt import INDUCTOR
from remat.backend.inductor.steer import Keyed
from remat.backend.placement import Placement
from remat.backend.request import Options, Request
from remat.backend.step.limit import STATES_PER_WEIGHT, Limit
from remat.backend.survey import Survey
from remat.errors import AnswerTypeError, RematError
from remat.graph import scratch
from remat.graph.compiler import ATEN
from remat.graph.costs import Estimates
from remat.graph.describe import describe_or_refuse
from remat.graph.origins import inherit
from remat.graph.partition import Planner
from remat.plan.budget import Budget, Fit
from remat.plan.forms import curve
from remat.policy.answers import Policy
from remat.report.records import GraphReport, Outlook, Point
from remat.report.report import Report

Findings: TypeAlias = tuple[GraphReport, tuple[Point, ...]]
"""The plan that was asked for, and the curve of the others."""


@dataclass(frozen=True)
class Question:
    policy: Policy | None
    budget: Budget
    compiler: str
    options: Options
    device: torch.device
    optimizer: str
    progress: Callable[[str], None]


class _AnsweredError(Exception):
    """Ends a compile as soon as there is a plan, or an error for the user."""

    def __init__(self, answer: Findings | Exception) -> None:
        self.answer = answer


def held_before(model: nn.Module, optimizer: str) -> tuple[int, int]:
    """The bytes of the model's own tensors, and of the optimizer's."""
    own = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return own, STATES_PER_WEIGHT[optimizer] * _trained_bytes(model)


def _trained_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)


def explain(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], question: Question
) -> Report:
    device, notes = question.device, []
    if not _is_present(device):
        # Autograd aborts the process on fake tensors of a device that this build lacks.
        device = torch.device("cpu")
        notes.append(
            f"this is an estimate: there is no {question.device.type} device here, so the step was "
            "traced with the CPU's kernels, and only the costs are that device's."
        )
    if isinstance(question.budget, Fit):
        if notes:
            raise ValueError('budget="fit" needs the device itself. Pass a size such as "6GiB".')
        budget = Limit(question.budget, device).target(_trained_bytes(model))
        question = replace(question, budget=budget)
    twin, args, kwargs = _faked((model, tuple(args), dict(kwargs)), device)
    twin.register_forward_hook(_tensors_only)

    question.progress("tracing the model")
    try:
        graph, points = _traced(twin, args, kwargs, question)
    except dynamo.TorchDynamoException as broken:
        question.progress("tracing it again, across its graph breaks")
        graph, points = _traced(_exported(twin, args, kwargs, broken), args, kwargs, question)
        notes.append("the model has graph breaks, and is planned here as if it had none.")
    weights, states = held_before(model, question.optimizer)
    outlook = Outlook(str(question.device), weights, states, points, tuple(notes))
    return Report((graph,), outlook=outlook)


def _is_present(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return device.type == "cpu" or (accelerator is not None and accelerator.type == device.type)


def _faked(given: tuple[nn.Module, Any, Any], device: torch.device) -> tuple[nn.Module, Any, Any]:
    """A copy in which each tensor is a fake one on `device`."""
    model, mode = given[0], aot.FakeTensorMode(allow_non_fake_inputs=True)
    attributes = [list(vars(module).values()) for module in model.modules()]
    fakes: dict[int, Any] = {}
    for tensor in tree_leaves((given[1:], attributes)):
        if isinstance(tensor, torch.Tensor) and id(tensor) not in fakes:
            with mode:
                like: dict[str, Any] = {"dtype": tensor.dtype, "device": device}
                fake = torch.empty_strided(tensor.shape, tensor.stride(), **like)
                is_weight = isinstance(tensor, nn.Parameter)
                fake = nn.Parameter(fake, False) if is_weight else fake
            fakes[id(tensor)] = fake.requires_grad_(tensor.requires_grad)
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fakes[id(tensor)], given[1:])
    return copy.deepcopy(model, fakes), args, kwargs


def _tensors_only(module: nn.Module, args: Any, output: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]


def _exported(model: nn.Module, args: Any, kwargs: Any, broken: Exception) -> nn.Module:
    """Export runs Python as it is, so it gets past what only Dynamo cannot follow, such as logging."""
    try:
        return dynamo.export_quietly(model, args, kwargs)
    except Exception as error:
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise RematError(
            f"{type(model).__name__} cannot be traced without data: {reason}. Check the inputs. If its "
            "control flow depends on values, run a real step and read backend.report()."
        ) from broken


def _traced(model: nn.Module, args: Any, kwargs: Any, question: Question) -> Findings:
    def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., NoReturn]:
        try:
            _plan(gm, inputs, model, question)
        except _AnsweredError as answered:
            return dynamo.raising(answered)
        except (RematError, AnswerTypeError) as error:
            return dynamo.raising(_AnsweredError(error))
        return dynamo.raising(_AnsweredError(_nothing_to_train()))

    def step() -> Any:
        return model(*args, **kwargs)

    try:
        with torch.enable_grad(), dynamo.once(step):
            torch.compile(step, backend=backend, fullgraph=True, dynamic=False)()
    except _AnsweredError as answered:
        if isinstance(answered.answer, tuple):
            return answered.answer
        raise answered.answer from answered.answer.__cause__
    raise _nothing_to_train()


def _nothing_to_train() -> ValueError:
    return ValueError("no output of the model needs a gradient. Unfreeze some of its parameters.")


def _plan(gm: fx.GraphModule, inputs: Sequence[Any], model: nn.Module, question: Question) -> None:
    survey = Survey(gm, inputs, question.policy, model)
    if not survey.may_need_gradients:
        return
    question.progress("tracing backward")
    partitioner = _Partitioner(Request(survey.sites(Placement()), None, question.options), question)
    if question.compiler == ATEN.name:
        dynamo.compile_to_aten(gm, inputs, partitioner)
        return
    with dynamo.functorch_config.patch(enable_autograd_cache=False):
        inductor.compile_fx(gm, inputs, config_patches={"custom_partitioner_fn": partitioner})


@dataclass
class _Partitioner(Keyed, inductor.CustomPartitionerFn):
    request: Request
    question: Question
    key = "remat.explain"

    def __call__(self, gm: fx.GraphModule, joint_inputs: Any, **kwargs: Any) -> NoReturn:
        question = self.question
        question.progress("planning")
        compiler = replace(
            ATEN if question.compiler == ATEN.name else INDUCTOR,
            scratch=functools.partial(scratch.rough_bytes, on=question.device),
            audit_loop=None,
            costs=Estimates(question.device),
        )
        origins = inherit(gm.graph, self.request.sites)
        planner = self.request.planner(gm, origins, kwargs["num_fwd_outputs"], compiler)
        raise _AnsweredError(_findings(planner, question))


def _findings(planner: Planner, question: Question) -> Findings:
    assert not isinstance(question.budget, Fit)
    plan = planner.plan(question.budget)
    graph = describe_or_refuse(plan, question.compiler)
    question.progress("trying other budgets")
    cost = plan.forms[0].cost
    choices = curve(planner.forms, plan.choice)
    points = tuple(Point(choice.peak, choice.added_cost / cost) for choice in choices)
    return graph, points
