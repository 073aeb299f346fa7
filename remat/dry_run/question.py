"""What `explain` is asked."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from remat.budget import Budget, Bytes, Fit
from remat.compile.options import Options
from remat.dry_run.training import Training
from remat.policy.answers import Policy


@dataclass(frozen=True)
class Question:
    """The checked arguments of `explain`, but for the model and its inputs."""

    policy: Policy | None
    budget: Budget
    options: Options
    device: torch.device
    training: Training
    device_memory: int | None
    largest: str | None
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        if self.device_memory is not None and self.budget is not None:
            raise ValueError("pass either a budget or the device's memory, and not both.")
        if self.largest not in (None, "batch", "seq"):
            raise ValueError(f'largest={self.largest!r} is unknown. Pass "batch" or "seq".')
        if self.largest and not (self.device_memory or isinstance(self.budget, (Bytes, Fit))):
            raise ValueError('the largest that fits needs a size: pass device_memory="24GiB".')

    @property
    def device_is_absent(self) -> bool:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return self.device.type not in ("cpu", accelerator and accelerator.type)
