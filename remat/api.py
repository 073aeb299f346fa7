"""The entry points of the compiled path. They check arguments, and only then load the compiler."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from remat.budget import Fit, parse_budget, parse_size
from remat.device.memory import main_device
from remat.offload.files import checked_folder
from remat.policy.answers import PolicyLike, as_policy
from remat.report.report import Report
from remat.strategies.arguments import check_model
from remat.versions import check_torch

if TYPE_CHECKING:
    from remat.backend import Backend
    from remat.compile.options import Options
    from remat.compile.partitioner import Partitioner


def remat_backend(
    policy: PolicyLike = None,
    *,
    budget: int | float | str | None = None,
    compiler: str = "inductor",
    slicing: bool = False,
    offload_dir: str | os.PathLike[str] | None = None,
    model: nn.Module | None = None,
    measure_costs: bool = False,
    cpu_offload: bool = False,
) -> Backend:
    """Returns a backend for `torch.compile` that gives the fastest backward pass within a memory budget.

    Args:
        policy: A function `policy(ctx, op, *args, **kwargs)`, or a list of ops to save.
        budget: The most memory that a step may hold at once, above what was held before it. Bytes
            (an int, or "6GiB"), a share of the peak with no budget (0.4, or "40%"), "min",
            or "fit" for what the device has free.
        compiler: "inductor", or "aten" to run PyTorch's own kernels without generating code.
        slicing: Whether to run micro-batches, and to compute wide tensors such as logits a slice at a
            time, where the budget gains by it. That reorders floating-point sums.
        offload_dir: A folder for offloaded tensors. With it, the planner may offload to meet the budget.
        model: The root that module paths start from, when only a part of it is compiled.
        measure_costs: Whether to time each library kernel on this device, in place of estimating it.
        cpu_offload: Whether the planner may offload an accelerator's tensors to the host's memory.
    """
    options = _options(compiler, slicing, offload_dir, measure_costs, cpu_offload)
    if model is not None:
        check_model(model)
    from remat.backend import Backend

    return Backend(as_policy(policy), parse_budget(budget), model, options)


def explain(
    model: nn.Module,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    policy: PolicyLike = None,
    budget: int | float | str | None = None,
    compiler: str = "inductor",
    slicing: bool = False,
    offload_dir: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    optimizer: str = "adam",
    progress: Callable[[str], None] | None = None,
    device_memory: int | str | None = None,
    largest: str | None = None,
    lora: int | str | os.PathLike[str] | None = None,
    autocast: torch.dtype | None = None,
    accumulate: bool = False,
    shards: int = 1,
    quantize: int | None = None,
) -> Report:
    """Reports on a training step of `model(*args, **kwargs)`, which is neither run nor allocated.

    The model and its inputs may be on the meta device. The other arguments are `remat_backend`'s, and:

    Args:
        device: Where the step would run. By default that is the model's device, or if that is meta, this
            machine's accelerator or CPU. A GPU need not be present.
        optimizer: "adam", "momentum" or "sgd", for two, one or no tensors of state for each weight.
            "adam8bit" and "momentum8bit" keep theirs in a byte each.
        progress: Called with the name of each stage as it begins.
        device_memory: A size such as "24GiB", in place of a budget, which is then what is left of it.
        largest: "batch" or "seq", to find the most that fits, and report on that. It varies the inputs'
            dimension 0 or 1, or those that `torch._dynamo.mark_dynamic` has marked.
        lora: A rank, or a saved adapter's folder, to train LoRA layers and freeze the rest.
        autocast: The dtype to compute in.
        accumulate: Whether gradients are summed over several passes.
        shards: The number of devices that FSDP2 divides the model among.
        quantize: 4 or 8, for the bits in which frozen linear layers are stored.
    """
    options = _options(compiler, slicing, offload_dir, measure_costs=False, cpu_offload=False)
    model = getattr(model, "_orig_mod", model)
    check_model(model)
    from remat.dry_run import answer
    from remat.dry_run.inputs import Inputs
    from remat.dry_run.question import Question
    from remat.dry_run.training import Training

    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, (tuple, list)) or not isinstance(kwargs or {}, Mapping):
        raise TypeError("pass the model's inputs as a tuple of args, or a dict as kwargs=")
    question = Question(
        as_policy(policy),
        parse_budget(budget),
        options,
        _target_device(model, device),
        Training(optimizer, lora, autocast, accumulate, shards, quantize),
        None if device_memory is None else parse_size(device_memory),
        largest,
        progress or (lambda stage: None),
    )
    return answer.explain(model, Inputs(tuple(args), dict(kwargs or {})), question)


def remat_partition_fn(
    policy: PolicyLike = None, *, budget: int | float | str | None = None
) -> Partitioner:
    """Returns the pass alone, as a `partition_fn` for `functorch.compile.aot_function`.

    It plans for graphs that run op by op and free each input after its last use, as boxed ones do.
    The policy sees the ops of the joint graph. The result has a `report()`.
    """
    check_torch()
    from remat.compile.partitioner import Partitioner

    checked, parsed = as_policy(policy), parse_budget(budget)
    if isinstance(parsed, Fit):
        raise ValueError('budget="fit" needs remat_backend. Here, pass a size such as "6GiB".')
    return Partitioner(checked, parsed)


def _options(
    compiler: str, slicing: bool, offload_dir: object, measure_costs: bool, cpu_offload: bool
) -> Options:
    check_torch()
    from remat.compile.options import Options
    from remat.passes.offload import OffloadConfig

    if compiler not in ("inductor", "aten"):
        raise ValueError(f'compiler={compiler!r} is unknown. Pass "inductor" or "aten".')
    flags = {"slicing": slicing, "measure_costs": measure_costs, "cpu_offload": cpu_offload}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    folder = checked_folder(offload_dir)
    offload = OffloadConfig(folder, unasked=cpu_offload or bool(folder))
    return Options(compiler, slicing, measure_costs, offload)


def _target_device(model: nn.Module, device: torch.device | str | None) -> torch.device:
    try:
        given = main_device(list(model.parameters())) if device is None else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f'device={device!r} is unknown. Pass one such as "cuda".') from error
    if given.type != "meta":
        return given
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
