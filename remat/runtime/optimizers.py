"""How much state the optimizer is still to allocate, which `budget="fit"` has to leave room for."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from remat._torch import inner_tensors, is_traceable_wrapper_subclass

STATES_PER_WEIGHT = {"adam": 2, "momentum": 1, "sgd": 0}


@dataclass(frozen=True)
class OptimizerState:
    """What the optimizers of a model had allocated at one moment."""

    spared: int = 0  # bytes of Adam's state that are not to come: they exist, or are not needed

    @classmethod
    def of(cls, weights: Iterable[torch.Tensor]) -> OptimizerState:
        """Finds the optimizers that train any of these weights, by scanning the Python heap."""
        trained = set(map(id, weights))
        spared = {
            id(weight): _states_spared(optimizer, group, weight) * _local_bytes(weight)
            for optimizer in _optimizers()
            # Under FSDP an optimizer has shards, and a graph has the weights gathered from them.
            if any(
                id(w) in trained or is_traceable_wrapper_subclass(w) for _, w in _held(optimizer)
            )
            for group, weight in _held(optimizer)
            if weight.requires_grad
        }
        return cls(sum(spared.values()))

    def to_come(self, weight_bytes: int) -> int:
        """Returns the bytes of state yet to be allocated. An unknown optimizer is taken to be Adam."""
        return max(STATES_PER_WEIGHT["adam"] * weight_bytes - self.spared, 0)


def _optimizers() -> list[torch.optim.Optimizer]:
    return [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]


def _held(optimizer: torch.optim.Optimizer) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
    """Yields each weight with its group. A wrapper around another optimizer has none of its own."""
    for group in vars(optimizer).get("param_groups", ()):
        yield from ((group, weight) for weight in group["params"])


def _states_spared(optimizer: torch.optim.Optimizer, group: dict[str, Any], weight: Any) -> int:
    if optimizer.state.get(weight):
        return STATES_PER_WEIGHT["adam"]
    if isinstance(optimizer, torch.optim.SGD):
        kind = "momentum" if group["momentum"] else "sgd"
        return STATES_PER_WEIGHT["adam"] - STATES_PER_WEIGHT[kind]
    return 0


def _local_bytes(weight: torch.Tensor) -> int:
    return sum(tensor.nbytes for tensor in inner_tensors([weight]))
