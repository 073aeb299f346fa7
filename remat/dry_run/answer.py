"""Says whether a step fits and at what cost or, if it does not, what would."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from remat.budget import Budget, Bytes, Fit, Least, Share, format_bytes
from remat.dry_run.adapters import on_meta, with_lora
from remat.dry_run.inputs import Inputs
from remat.dry_run.largest import Search
from remat.dry_run.question import Question
from remat.dry_run.tracing import surroundings, traced
from remat.dry_run.training import trained_bytes
from remat.errors import BudgetError
from remat.report.records import Largest, Outlook
from remat.report.report import Report
from remat.runtime.forecast import Forecast, forecast
from remat.runtime.resolver import BudgetResolver

_CONTEXT_BYTES = 2**29  # that an accelerator's driver and libraries take
_GAPS = 0.1  # of what is left for the step, which is lost between the allocator's blocks
_TRIED_LORA = 16
_SEGMENTS = (
    "train with PYTORCH_ALLOC_CONF=expandable_segments:True in the environment. The default "
    "allocator can lose more than the margin between large tensors, and run out of memory."
)
_GROUPS = (
    "this keeps each block's input. A larger size may fit at more cost, by recomputing some of those "
    "too: ask for that size to see."
)


def explain(model: nn.Module, inputs: Inputs, question: Question) -> Report:
    training = question.training
    model = model if training.lora is None else with_lora(model, training.lora)
    if training.quantize and not training.dequantized_bytes(model):
        raise ValueError(
            "only frozen linear layers are quantized, and there are none. Add lora=16."
        )
    budget = _budget(model, question)
    with surroundings(question):
        if question.largest:
            found, largest, notes = _at_the_largest(model, inputs, question, budget)
        else:
            (graph, notes), largest = traced(model, inputs, question), None
            try:
                found = forecast(graph, budget, training.gradients(model), question.progress)
            except BudgetError as error:
                raise _with_what_would_fit(error, model, question) from None
    report = Report((found.graph,), found.step)
    fills_a_card = question.device_memory is not None and question.device.type == "cuda"
    outlook = Outlook(
        str(question.device),
        training.weight_bytes(model),
        training.optimizer_bytes(model),
        found.curve,
        (*[_SEGMENTS] * fills_a_card, *notes, *training.notes(model)),
        question.device_memory,
        _reserved(model, question),
        _line(budget, report.peak_bytes, question),
        largest,
    )
    return replace(report, outlook=outlook)


def _budget(model: nn.Module, question: Question) -> Bytes | Share | Least | None:
    if isinstance(question.budget, Fit):
        if question.device_is_absent:
            raise ValueError('budget="fit" needs the device itself. Pass a size such as "6GiB".')
        limit = BudgetResolver(question.budget, question.device, model.parameters())
        return limit.resolve(trained_bytes(model))
    if question.device_memory is None:
        return question.budget
    if (room := _room(model, question)) > 0:
        return Bytes(room)
    weights, states = (
        question.training.weight_bytes(model),
        question.training.optimizer_bytes(model),
    )
    held = f"weights ({format_bytes(weights)}) and optimizer state ({format_bytes(states)})"
    first = f"{held} leave nothing of {format_bytes(question.device_memory)} for the step."
    options = [f"  {what} leaves {format_bytes(room)}" for what, room in _roomier(model, question)]
    raise BudgetError("\n".join([first, *options]) if options else f"{first} Use a larger device.")


def _room(model: nn.Module, question: Question) -> int:
    """Returns the budget that a device's memory allows."""
    return _unused(model, question) - _reserved(model, question)


def _unused(model: nn.Module, question: Question) -> int:
    assert question.device_memory is not None
    training = question.training
    return question.device_memory - training.weight_bytes(model) - training.optimizer_bytes(model)


def _reserved(model: nn.Module, question: Question) -> int:
    """Returns what is neither the model's nor the optimizer's, and yet not the step's to use."""
    reserved = question.training.dequantized_bytes(model)
    if question.device_memory is None or question.device.type == "cpu":
        return reserved
    reserved += min(_CONTEXT_BYTES, question.device_memory // 16)
    return reserved + int(_GAPS * max(_unused(model, question) - reserved, 0))


def _at_the_largest(
    model: nn.Module, inputs: Inputs, question: Question, budget: Budget
) -> tuple[Forecast, Largest, list[str]]:
    assert question.largest
    assert isinstance(budget, Bytes)
    inputs = inputs.growing_in(question.largest)
    search = Search(model, inputs, question)
    question.progress(f"looking for the largest {question.largest}")
    size, plain = search.within(budget.count)
    step = search.at(size or 1)
    least = step.least_peak()
    if not size:
        message = (
            f"not even a {question.largest} of 1 fits in {budget}: it takes {format_bytes(least)}."
        )
        raise _with_what_would_fit(BudgetError(message, least), model, question)
    question.progress("planning")
    largest = Largest(question.largest, size, plain, size == inputs.most)
    may_group = step.split is not None and not largest.is_the_models_limit
    return step.forecast(budget.count), largest, search.notes + [_GROUPS] * may_group


def _with_what_would_fit(error: BudgetError, model: nn.Module, question: Question) -> BudgetError:
    """Adds to an error the changes that would make room for the step's least peak."""
    lines, least = [str(error)], error.least_bytes
    if question.device_memory is not None:
        beside = question.device_memory - _unused(model, question) + _reserved(model, question)
        needed = beside + least + int((least - _room(model, question)) * _GAPS / (1 - _GAPS))
        lines.append(f"It would fit on a device of {format_bytes(needed)}.")
        own = question.training.gradients(model).carried or trained_bytes(model)
        enough = (what for what, room in _roomier(model, question) if room >= least - own)
        lines += [f"It may fit with {what}." for what in enough]
    if not question.largest:
        lines.append('To find the most that fits, pass largest="batch" or largest="seq".')
    return BudgetError("\n".join(lines), least)


def _roomier(model: nn.Module, question: Question) -> Iterator[tuple[str, int]]:
    """Yields other ways to train that leave more for activations, each with how much it leaves."""

    def room(model: nn.Module, **changes: object) -> int:
        training = replace(question.training, **changes)  # type: ignore[arg-type]
        gradients = training.gradients(model).carried or trained_bytes(model)
        return _room(model, replace(question, training=training)) - gradients

    now, training = max(room(model), 0), question.training
    options = {'optimizer="adam8bit"': room(model, optimizer="adam8bit")}
    options["quantize=4"] = room(model, quantize=4)
    if all(weight.requires_grad for weight in model.parameters()):
        frozen = _frozen(model)
        options[f"lora={_TRIED_LORA}"] = room(frozen)
        options[f"lora={_TRIED_LORA} quantize=4"] = room(frozen, quantize=4)
    for shards in (2 * training.shards, 8 * training.shards):
        options[f"shards={shards}"] = room(model, shards=shards)
    return ((what, left) for what, left in options.items() if left > now)


def _frozen(model: nn.Module) -> nn.Module:
    """Returns what stands for a model with LoRA, whose own weights are negligible."""
    return on_meta(model).requires_grad_(False)


def _line(budget: Budget, peak: int, question: Question) -> str:
    """Returns the Python that trains under this plan."""
    options = question.options
    folder = options.offload.folder
    arguments = [
        *["policy"] * (question.policy is not None),
        *[f'budget="{_short(budget, peak)}"'] * (budget is not None),
        *[f'compiler="{options.compiler}"'] * (options.compiler != "inductor"),
        *["slicing=True"] * options.slicing,
        *[f"offload_dir={str(folder)!r}"] * (folder is not None),
    ]
    return f"torch.compile(model, backend=remat.remat_backend({', '.join(arguments)}))"


def _short(budget: Budget, peak: int) -> str:
    """Writes a budget in the largest unit that loses under 1% of it, and none that the plan needs."""
    if not isinstance(budget, Bytes):
        return str(budget)
    least = min(max(peak, 0.99 * budget.count), budget.count)
    units = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "B": 1}
    name = next(name for name, unit in units.items() if budget.count // unit * unit >= least)
    return f"{budget.count // units[name]}{name}"
