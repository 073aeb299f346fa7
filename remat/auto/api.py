"""The entry point for a budget without the compiler."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from torch import nn

from remat.auto.blocks import Forward, wrap
from remat.budget import parse_budget
from remat.offload.files import checked_folder
from remat.policy.answers import PolicyLike, as_policy
from remat.report.report import Report
from remat.strategies.arguments import check_model
from remat.versions import check_torch

if TYPE_CHECKING:
    from remat.auto.controller import Controller


class Handle:
    """What `auto_checkpoint` returns."""

    def __init__(self, controller: Controller, wrappers: list[Forward]) -> None:
        self._controller, self._wrappers = controller, wrappers

    def report(self) -> Report:
        """Describes the plan for a step like the latest."""
        return self._controller.report()

    def step(self) -> AbstractContextManager[None]:
        """States where a step begins and ends, so that all the passes inside share one budget."""
        return self._controller.step()

    def remove(self) -> None:
        """Puts the model back as it was."""
        for wrapper in self._wrappers:
            wrapper.remove()


def auto_checkpoint(
    model: nn.Module,
    budget: int | float | str,
    *,
    policy: PolicyLike = None,
    offload_dir: str | os.PathLike[str] | None = None,
    blocks: Iterable[nn.Module] | None = None,
) -> Handle:
    """Checkpoints as little of a model as keeps its training steps within a budget, in place.

    Args:
        budget: The most memory that a step may hold at once, in any form that `remat_backend` takes.
        policy: A function `policy(ctx, op, *args, **kwargs)`, or a list of ops to save.
        offload_dir: A folder for offloaded tensors. With it, the planner may offload to meet the budget.
        blocks: The modules to plan for. By default they are found.
    """
    check_torch()
    check_model(model)
    if (parsed := parse_budget(budget)) is None:
        raise ValueError('auto_checkpoint needs a budget, such as "6GiB", 0.4, "min" or "fit"')
    from remat.auto.controller import Controller

    controller = Controller(parsed, as_policy(policy), checked_folder(offload_dir))
    return Handle(controller, wrap(model, blocks, controller))
