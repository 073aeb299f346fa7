"""Plans a step on fake tensors, without running it or allocating anything."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import torch
from torch import fx, nn

from remat._torch import absent_gpu, aot, dynamo, settings, staged, tree_leaves, tree_map_only
from remat.budget import Budget, Fit
from remat.capture.annotate import Annotator
from remat.capture.remap import FqnRemap
from remat.compile.describe import describe
from remat.compile.driver import joint_graph
from remat.compile.options import Options
from remat.compile.partitioner import plan_unaudited
from remat.compile.planner import Planner
from remat.cost import scratch
from remat.device import model as device_model
from remat.errors import AnswerTypeError, RematError
from remat.ops import Trait, ops_with
from remat.plan.solve import curve
from remat.policy.answers import Policy
from remat.report.records import GraphReport, Outlook, Point
from remat.report.report import Report
from remat.runtime.optimizers import STATES_PER_WEIGHT
from remat.runtime.resolver import BudgetResolver

Findings: TypeAlias = tuple[GraphReport, tuple[Point, ...]]
"""The plan that was asked for, and the curve of the others."""


@dataclass(frozen=True)
class ExplainOptions:
    """The checked arguments of `explain`."""

    policy: Policy | None
    budget: Budget
    options: Options
    device: torch.device
    optimizer: str
    progress: Callable[[str], None]

    @property
    def device_is_absent(self) -> bool:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return self.device.type not in ("cpu", accelerator and accelerator.type)


class _CancelledError(Exception):
    """Keeps a traced step from running, and so from having side effects."""


def held_before(model: nn.Module, optimizer: str) -> tuple[int, int]:
    """Returns the bytes of the model's own tensors, and of the optimizer's."""
    own = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return own, STATES_PER_WEIGHT[optimizer] * _trained_bytes(model)


def _trained_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)


def explain(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], question: ExplainOptions
) -> Report:
    if isinstance(question.budget, Fit):
        if question.device_is_absent:
            raise ValueError('budget="fit" needs the device itself. Pass a size such as "6GiB".')
        limit = BudgetResolver(question.budget, question.device, model.parameters())
        question = replace(question, budget=limit.resolve(_trained_bytes(model)))
    device, notes = question.device, []
    tracing: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if question.device_is_absent:
        device, notes = torch.device("cpu"), [_note_on_absent(device)]
        tracing = absent_gpu.tracing_as_on_cuda(ops_with(Trait.FLOAT32_ON_GPU))
    twin, args, kwargs = _faked((model, tuple(args), dict(kwargs)), device)
    twin.register_forward_hook(_tensors_only)

    question.progress("tracing the model")
    with tracing, settings.applied(settings.for_a_budget_on_a_gpu(chosen=())):
        try:
            graph, points = _traced(twin, args, kwargs, question)
        except dynamo.TorchDynamoException as broken:
            question.progress("tracing it again, across its graph breaks")
            graph, points = _traced(_exported(twin, args, kwargs, broken), args, kwargs, question)
            notes.append("the model has graph breaks, and is planned here as if it had none.")
    weights, states = held_before(model, question.optimizer)
    outlook = Outlook(str(question.device), weights, states, points, tuple(notes))
    return Report((graph,), outlook=outlook)


def _note_on_absent(device: torch.device) -> str:
    dtype = absent_gpu.autocast_dtype()
    autocast = f", under autocast to {dtype}" if dtype else ""
    return (
        f"this is an estimate: there is no {device.type} device here, so the step was traced with the "
        f"kernels that CUDA would choose{autocast}, and costed as on an H100."
    )


def _faked(given: tuple[nn.Module, Any, Any], device: torch.device) -> tuple[nn.Module, Any, Any]:
    """Returns a copy in which each tensor is a fake one on `device`."""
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
    """Exports the model, which runs its Python, and so gets past what Dynamo cannot follow."""
    try:
        return dynamo.export_quietly(model, args, kwargs)
    except Exception as error:
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise RematError(
            f"{type(model).__name__} cannot be traced without data: {reason}. Check the inputs. If its "
            "control flow depends on values, run a real step and read backend.report()."
        ) from broken


def _traced(model: nn.Module, args: Any, kwargs: Any, question: ExplainOptions) -> Findings:
    found: list[Findings] = []

    def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., NoReturn]:
        try:
            found.extend(filter(None, [_plan(gm, inputs, model, question)]))
        except (RematError, AnswerTypeError) as error:
            return dynamo.raising(error)
        return dynamo.raising(_CancelledError())

    def step() -> Any:
        return model(*args, **kwargs)

    with contextlib.suppress(_CancelledError), torch.enable_grad(), dynamo.once(step):
        torch.compile(step, backend=backend, fullgraph=True, dynamic=False)()
    if not found:
        raise ValueError(
            "no output of the model needs a gradient. Unfreeze some of its parameters."
        )
    return found[0]


def _plan(
    gm: fx.GraphModule, inputs: Sequence[Any], model: nn.Module, question: ExplainOptions
) -> Findings | None:
    """Takes a graph through the driver's stages as far as `solve`, with no kernel run or audited."""
    target, is_absent = question.options.target(), question.device_is_absent
    annotator = Annotator(gm, inputs, question.policy, model, draws_as_eager=target.is_exact)
    with absent_gpu.with_overrides() if is_absent else contextlib.nullcontext():
        sites = annotator.sites(FqnRemap())
    question.progress("tracing backward")
    trace = staged.trace(target.front_end, gm, inputs) if annotator.may_need_gradients else None
    if trace is None:
        return None
    question.progress("planning")
    model_of = device_model.absent_gpu if is_absent else device_model.model_of
    info = replace(target.info, scratch=scratch.rough_bytes, audit_loop=None, model_of=model_of)
    planner = Planner(joint_graph(trace, sites), info)
    assert not isinstance(question.budget, Fit)
    plan = plan_unaudited(planner, question.budget)
    question.progress("trying other budgets")
    solutions = curve(planner.candidates, plan.solution)
    return describe(plan), tuple(Point(s.peak, s.added_cost / plan.whole.cost) for s in solutions)
