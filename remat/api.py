"""The entry points of the compiled path. They check arguments, and only then load the compiler."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from torch import nn

from remat.offload.files import checked_folder
from remat.plan.budget import Fit, parse_budget
from remat.policy.answers import PolicyLike, as_policy

if TYPE_CHECKING:
    from remat.backend.aten import Partitioner
    from remat.backend.backend import Backend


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
    """A backend for `torch.compile` that gives the fastest backward pass within a memory budget.

    Args:
        policy: A function `policy(ctx, op, *args, **kwargs)`, or a list of ops to save.
        budget: The most memory that a step may hold at once, above what was held before it. Bytes
            (an int, or "6GiB"), a share of the peak with no budget (0.4, or "40%"), "min",
            or "fit" for what the device has free.
        compiler: "inductor", or "aten" to run PyTorch's own kernels without generating code.
        slicing: Whether to compute wide tensors, such as logits, a slice at a time where the budget
            gains by it. That reorders floating-point sums.
        offload_dir: A folder for offloaded tensors. With it, the planner may offload to meet the budget.
        model: The root that module paths start from, when only a part of it is compiled.
        measure_costs: Whether to time each library kernel on this device, in place of estimating it.
        cpu_offload: Whether the planner may offload an accelerator's tensors to the host's memory.
    """
    from remat.backend.backend import Backend
    from remat.backend.request import Options
    from remat.backend.step.graph import COMPILERS
    from remat.graph.offload import Allowance

    if not isinstance(compiler, str) or compiler not in COMPILERS:
        raise ValueError(f'compiler={compiler!r} is unknown. Pass "inductor" or "aten".')
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    for name, flag in (
        ("slicing", slicing),
        ("measure_costs", measure_costs),
        ("cpu_offload", cpu_offload),
    ):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    folder = checked_folder(offload_dir)
    options = Options(measure_costs, slicing, Allowance(folder, cpu_offload or bool(folder)))
    return Backend(as_policy(policy), parse_budget(budget), compiler, model, options)


def remat_partition_fn(
    policy: PolicyLike = None, *, budget: int | float | str | None = None
) -> Partitioner:
    """The pass alone, as a `partition_fn` for AOTAutograd or `functorch.compile.aot_function`.

    It plans for graphs that run op by op and free each input after its last use, as boxed ones do.
    The policy sees the ops of the joint graph. The result has a `report()`.
    """
    from remat.backend.aten import Partitioner
    from remat.backend.request import Options, Request
    from remat.graph.origins import ask_about_graph

    checked, target = as_policy(policy), parse_budget(budget)
    if isinstance(target, Fit):
        raise ValueError('budget="fit" needs remat_backend. Here, pass a size such as "6GiB".')
    return Partitioner(
        lambda graph: ask_about_graph(graph, checked), Request([], target, Options())
    )
