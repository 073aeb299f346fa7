"""Traces a step on fake tensors, as far as the graph that the run time would be given."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NoReturn

import torch
from torch import fx, nn

from remat._torch import absent_gpu, aot, dynamo, settings, tree_leaves, tree_map_only
from remat._torch.snapshot import CompileSnapshot
from remat.capture.annotate import Annotator
from remat.capture.lookups import tie_indices_to_rows
from remat.capture.remap import FqnRemap
from remat.compile.driver import Source
from remat.compile.options import Simulating
from remat.dry_run.inputs import Inputs
from remat.dry_run.question import Question
from remat.errors import AnswerTypeError, RematError, in_one_line
from remat.ops import Trait, ops_with
from remat.runtime.captured import CapturedGraph
from remat.runtime.layouts import Layouts


class _CancelledError(Exception):
    """Keeps a traced step from running, and so from having side effects."""


@contextlib.contextmanager
def surroundings(question: Question) -> Iterator[None]:
    """Applies the settings under which a step is traced and planned."""
    with contextlib.ExitStack() as stack:
        if dtype := question.training.autocast:
            stack.enter_context(torch.autocast(_fake_device(question).type, dtype))
        if question.device_is_absent:
            stack.enter_context(absent_gpu.tracing_as_on_cuda(ops_with(Trait.FLOAT32_ON_GPU)))
        stack.enter_context(settings.applied(settings.for_a_budget_on_a_gpu(chosen=())))
        yield


def traced(
    model: nn.Module, inputs: Inputs, question: Question, *, is_dynamic: bool = False
) -> tuple[Layouts, list[str]]:
    """Returns a step's graph, and notes on how it differs from a real one.

    If it `is_dynamic`, the dimensions that grow are symbolic, where the model allows that.
    """
    notes = [_note_on_absent(question.device)] * question.device_is_absent
    twin, args, kwargs = _faked(model, inputs, _fake_device(question), is_dynamic)
    question.progress("tracing the model")
    try:
        return _traced(twin, args, kwargs, question), notes
    except dynamo.TorchDynamoException as broken:
        question.progress("tracing it again, across its graph breaks")
        notes.append("the model has graph breaks, and is planned here as if it had none.")
        twin, args, kwargs = _faked(model, inputs, _fake_device(question), is_dynamic=False)
        return _traced(_exported(twin, args, kwargs, broken), args, kwargs, question), notes


def _fake_device(question: Question) -> torch.device:
    return torch.device("cpu") if question.device_is_absent else question.device


def _note_on_absent(device: torch.device) -> str:
    dtype = absent_gpu.autocast_dtype()
    autocast = f", under autocast to {dtype}" if dtype else ""
    return (
        f"this is an estimate: there is no {device.type} device here, so the step was traced with the "
        f"kernels that CUDA would choose{autocast}, and costed as on an H100."
    )


def _faked(
    model: nn.Module, inputs: Inputs, device: torch.device, is_dynamic: bool
) -> tuple[nn.Module, Any, Any]:
    """Returns copies of a model and its arguments in which each tensor is a fake one on `device`."""
    given, mode = (inputs.args, inputs.kwargs), aot.FakeTensorMode(allow_non_fake_inputs=True)
    attributes = [list(vars(module).values()) for module in model.modules()]
    fakes: dict[int, Any] = {}
    for tensor in tree_leaves((given, attributes)):
        if isinstance(tensor, torch.Tensor) and id(tensor) not in fakes:
            with mode:
                like: dict[str, Any] = {"dtype": tensor.dtype, "device": device}
                fake = torch.empty_strided(tensor.shape, tensor.stride(), **like)
                is_weight = isinstance(tensor, nn.Parameter)
                fake = nn.Parameter(fake, False) if is_weight else fake
            fakes[id(tensor)] = fake.requires_grad_(tensor.requires_grad)
    for tensor, dims in inputs.dims.items() if is_dynamic else ():
        dynamo.maybe_mark_dynamic(fakes[id(tensor)], dims)
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fakes[id(tensor)], given)
    twin = copy.deepcopy(model, fakes)
    twin.register_forward_hook(_tensors_only)
    return twin, args, kwargs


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
        name, reason = type(model).__name__, in_one_line(error)
        if dynamo.needs_data(error):
            raise RematError(
                f"{name} cannot be traced without data, since its control flow or sizes depend on "
                "values. Run a real step and read backend.report()."
            ) from error
        raise RematError(f"{name} fails on these inputs: {reason} Check the inputs.") from broken


def _traced(model: nn.Module, args: Any, kwargs: Any, question: Question) -> Layouts:
    found: list[Layouts] = []

    def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., NoReturn]:
        try:
            found.extend(filter(None, [_captured(gm, inputs, model, question)]))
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


def _captured(
    gm: fx.GraphModule, inputs: Sequence[Any], model: nn.Module, question: Question
) -> Layouts | None:
    """Returns a graph whose plans are only simulated, or None if it has no backward."""
    if question.options.slicing:
        tie_indices_to_rows(gm)
    is_absent, draws_as_eager = question.device_is_absent, question.options.compiler == "aten"
    annotator = Annotator(gm, inputs, question.policy, model, draws_as_eager=draws_as_eager)
    with absent_gpu.with_overrides() if is_absent else contextlib.nullcontext():
        sites = annotator.sites(FqnRemap())
    if not annotator.may_need_gradients:
        return None
    question.progress("tracing backward")
    is_hasty = question.largest is not None
    options = Simulating(**vars(question.options), device_is_absent=is_absent, is_hasty=is_hasty)
    source = Source(gm, inputs, options, CompileSnapshot(inputs))
    graph = Layouts(CapturedGraph.of(gm, inputs, source, sites), aot.copy_module(gm))
    is_trained = (
        graph.first(question.training.gradients(model)) or source.differentiated is not None
    )
    return graph if is_trained else None
