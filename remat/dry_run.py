"""Plans a step on fake tensors, without running it or allocating anything."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NoReturn

import torch
from torch import fx, nn

from remat._torch import absent_gpu, aot, dynamo, settings, tree_leaves, tree_map_only
from remat._torch.snapshot import CompileSnapshot
from remat.budget import Budget, Fit
from remat.capture.annotate import Annotator
from remat.capture.remap import FqnRemap
from remat.compile.driver import Source
from remat.compile.options import Options, Simulating
from remat.errors import AnswerTypeError, RematError
from remat.ops import Trait, ops_with
from remat.policy.answers import Policy
from remat.report.records import Outlook
from remat.report.report import Report
from remat.runtime.captured import CapturedGraph
from remat.runtime.forecast import Forecast, forecast, gradients_of
from remat.runtime.layouts import Layouts
from remat.runtime.optimizers import STATES_PER_WEIGHT
from remat.runtime.resolver import BudgetResolver
from remat.runtime.split import Gradients

_ACCUMULATES = "the weights have gradients, so this is a later pass of a step that accumulates."
_HOOKED = (
    "the weights have hooks, which are taken to apply and clear each gradient. Their own temporaries "
    "are not in the peak."
)


@dataclass(frozen=True)
class ExplainOptions:
    """The checked arguments of `explain`."""

    policy: Policy | None
    budget: Budget
    options: Options
    device: torch.device
    optimizer: str
    progress: Callable[[str], None]
    gradients: Gradients = Gradients()  # noqa: RUF009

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
    question = replace(question, gradients=(gradients := gradients_of(model)))
    device, notes = question.device, [_ACCUMULATES] * bool(gradients.carried)
    notes += [_HOOKED] * gradients.are_hooked
    tracing: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if question.device_is_absent:
        device, notes = torch.device("cpu"), [_note_on_absent(device), *notes]
        tracing = absent_gpu.tracing_as_on_cuda(ops_with(Trait.FLOAT32_ON_GPU))
    twin, args, kwargs = _faked((model, tuple(args), dict(kwargs)), device)
    twin.register_forward_hook(_tensors_only)

    question.progress("tracing the model")
    with tracing, settings.applied(settings.for_a_budget_on_a_gpu(chosen=())):
        try:
            found = _traced(twin, args, kwargs, question)
        except dynamo.TorchDynamoException as broken:
            question.progress("tracing it again, across its graph breaks")
            found = _traced(_exported(twin, args, kwargs, broken), args, kwargs, question)
            notes.append("the model has graph breaks, and is planned here as if it had none.")
    weights, states = held_before(model, question.optimizer)
    outlook = Outlook(str(question.device), weights, states, found.curve, tuple(notes))
    return Report((found.graph,), found.step, outlook=outlook)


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
    return _tensors_in(output)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    """Returns the tensors in containers and in dataclasses, which need not be registered pytrees."""
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif is_dataclass(leaf):
            found += _tensors_in([getattr(leaf, field.name) for field in fields(leaf)])
    return found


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


def _traced(model: nn.Module, args: Any, kwargs: Any, question: ExplainOptions) -> Forecast:
    found: list[Forecast] = []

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
) -> Forecast | None:
    """Takes a graph through the driver's stages, with no kernel run or audited."""
    is_absent, draws_as_eager = question.device_is_absent, question.options.compiler == "aten"
    annotator = Annotator(gm, inputs, question.policy, model, draws_as_eager=draws_as_eager)
    with absent_gpu.with_overrides() if is_absent else contextlib.nullcontext():
        sites = annotator.sites(FqnRemap())
    if not annotator.may_need_gradients:
        return None
    question.progress("tracing backward")
    options = Simulating(**vars(question.options), device_is_absent=is_absent)
    source = Source(gm, inputs, options, CompileSnapshot(inputs))
    graph = Layouts(CapturedGraph.of(gm, inputs, source, sites), aot.copy_module(gm))
    if not graph.first(question.gradients) and source.differentiated is None:
        return None
    assert not isinstance(question.budget, Fit)
    return forecast(graph, question.budget, question.gradients, question.progress)
