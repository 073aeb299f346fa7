"""Checkpointing a model's repeated blocks without editing its code."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from remat import pickling
from remat.device.memory import allocated_bytes, capacity_bytes, main_device
from remat.eager.checkpoint import checkpoint
from remat.eager.offload import HOST
from remat.offload.files import checked_folder
from remat.policy.fqn import call_with
from remat.strategies.arguments import positive_int
from remat.strategies.blocks import find_blocks
from remat.strategies.strategy import CheckpointStrategy


@dataclass
class CheckpointConfig:
    """The layers that are recomputed: those that `strategy` picks, and `checkpoint_layers`.

    With `cpu_offload` their inputs wait in the host's memory, and with `offload_dir` in that folder.
    """

    strategy: CheckpointStrategy = field(default_factory=lambda: CheckpointStrategy.uniform(2))
    checkpoint_layers: list[int] = field(default_factory=list)
    cpu_offload: bool = False
    offload_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.strategy, CheckpointStrategy):
            raise TypeError(f"strategy must be a CheckpointStrategy, not {self.strategy!r}")
        if not isinstance(self.cpu_offload, bool):
            raise TypeError(f"cpu_offload must be True or False, not {self.cpu_offload!r}")
        self.offload_dir = checked_folder(self.offload_dir)
        layers = self.checkpoint_layers
        self.checkpoint_layers = [positive_int("a layer index", layer, least=0) for layer in layers]

    def __reduce__(self) -> tuple[Any, ...]:
        return *pickling.reduced("CheckpointConfig"), vars(self)

    @classmethod
    def every_n(cls, n: int) -> CheckpointConfig:
        return cls(CheckpointStrategy.uniform(n))

    @classmethod
    def selective(cls, layers: Iterable[int]) -> CheckpointConfig:
        return cls(CheckpointStrategy.selective(), list(layers))

    @classmethod
    def all(cls) -> CheckpointConfig:
        return cls(CheckpointStrategy.all())

    def should_checkpoint(self, layer: int, usage: float = 0.0) -> bool:
        return layer in self.checkpoint_layers or self.strategy.should_checkpoint(layer, usage)

    def apply(self, model: nn.Module, blocks: Iterable[nn.Module] | None = None) -> Handle:
        """Checkpoint the chosen `blocks`, by default the model's repeated ones, in place.

        This replaces what an earlier `apply` did to them.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
        layers = find_blocks(model) if blocks is None else list(blocks)
        if not layers or not all(isinstance(layer, nn.Module) for layer in layers):
            raise ValueError("blocks must be one or more modules")
        if beyond := [index for index in self.checkpoint_layers if index >= len(layers)]:
            raise ValueError(
                f"layer {beyond[0]} is out of range: the {len(layers)} blocks are numbered from 0"
            )
        for layer in layers:
            _unwrap(layer)
        wrappers, tier = [], checked_folder(self.offload_dir) or ("" if self.cpu_offload else None)
        for index, layer in enumerate(layers):
            if self.should_checkpoint(index, usage=1.0) and not _is_wrapped(layer):
                always = self.should_checkpoint(index)
                threshold = None if always else self.strategy.parameter
                wrapper = functools.partial(
                    _forward, layer, vars(layer).get("forward"), threshold, tier
                )
                layer.forward = wrapper
                wrappers.append(wrapper)
        return Handle(wrappers)


class Handle:
    """Undoes one `CheckpointConfig.apply`."""

    def __init__(self, wrappers: list[functools.partial[Any]]) -> None:
        self._wrappers = wrappers

    def remove(self) -> None:
        for wrapper in self._wrappers:
            if vars(wrapper.args[0]).get("forward") is wrapper:
                _unwrap(wrapper.args[0])
        self._wrappers = []


@pickling.pickled_as("checkpointed_forward")
def _forward(
    layer: nn.Module,
    own_forward: Callable[..., Any] | None,
    threshold: float | None,
    tier: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Checkpoints a layer. As a partial on the instance it leaves `state_dict` alone, and pickles."""
    forward = functools.partial(type(layer).forward, layer) if own_forward is None else own_forward
    if threshold is not None and not torch.compiler.is_dynamo_compiling():
        device = main_device(args)
        if allocated_bytes(device) <= threshold * capacity_bytes(device):
            return forward(*args, **kwargs)
    return checkpoint(call_with, forward, args, kwargs, offload_dir=HOST if tier == "" else tier)


def _is_wrapped(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("forward"), "func", None) is _forward


def _unwrap(layer: nn.Module) -> None:
    if _is_wrapped(layer):
        own_forward = vars(layer).pop("forward").args[1]
        if own_forward is not None:
            layer.forward = own_forward
