"""Adapts which layers are checkpointed to the memory that each step is measured to use."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from remat._torch import tree_leaves
from remat.budget import Bytes, parse_budget
from remat.device.memory import allocated_bytes, capacity_bytes, main_device
from remat.eager.checkpoint import checkpoint
from remat.strategies.arguments import positive_int, ratio
from remat.strategies.config import CheckpointConfig
from remat.strategies.strategy import CheckpointStrategy

# These are fractions of the target. Samples miss a kernel's temporaries, so the aim is below 1.
_TOO_HIGH, _AIM, _FAR_UNDER = 0.95, 0.9, 0.7
_RECENT_STEPS = 10


@dataclass(frozen=True)
class MemoryStats:
    """The memory usage of recent steps. A step's usage is its peak, as a fraction of the capacity."""

    current_usage: float  # of the last step
    peak_usage: float  # of the recent steps under the present strategy
    average_usage: float  # likewise
    target_usage: float
    checkpoints_stored: int  # layers that the last step checkpointed

    def is_within_target(self, tolerance: float = 0.0) -> bool:
        return self.current_usage <= self.target_usage + tolerance

    def efficiency_score(self) -> float:
        """Returns 1 if usage is on the target, falling towards 0 on either side of it."""
        low, high = sorted((self.current_usage, self.target_usage))
        return low / high


@dataclass
class _Step:
    device: torch.device
    base: int  # bytes that do not count
    peak: int = 0
    depth: int = -1
    checkpointed: set[int] = field(default_factory=set)
    output_bytes: dict[int, int] = field(default_factory=dict)

    def sample(self, *hook_arguments: Any) -> None:
        self.peak = max(self.peak, allocated_bytes(self.device) - self.base)


class AutoCheckpointer:
    """Runs layers through `auto_step`, and checkpoints as few as keep memory under the target.

    Args:
        initial_strategy: Used until the first adaptation. By default nothing is checkpointed.
        target_memory_ratio: The fraction of the capacity to stay under.
        capacity: What a step may hold above what was held as it began, in bytes or as "6GiB".
            Without it, everything on the device counts, against the device's size.
    """

    def __init__(
        self,
        initial_strategy: CheckpointStrategy | None = None,
        target_memory_ratio: float = 0.8,
        *,
        capacity: int | str | None = None,
    ) -> None:
        strategy = CheckpointStrategy.none() if initial_strategy is None else initial_strategy
        self._config = CheckpointConfig(strategy)
        self._target = ratio("target_memory_ratio", target_memory_ratio)
        size = parse_budget(capacity)
        if not isinstance(size, Bytes | None):
            raise ValueError(f'capacity must be a size such as "6GiB", not {capacity!r}')
        self._capacity = size.count if size else None
        self._frequency, self._calls = 10, 0
        self._step: _Step | None = None
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._savings: dict[int, float] = {}  # of checkpointing a layer, per byte of its output

    def with_adaptation_frequency(self, n: int) -> AutoCheckpointer:
        """Sets how many layers run between adaptations, which happen only between steps."""
        self._frequency = positive_int("the adaptation frequency", n)
        return self

    def checkpointer(self) -> CheckpointConfig:
        """Returns the live config. A change to it holds until usage next calls for an adaptation."""
        return self._config

    def get_memory_stats(self) -> MemoryStats:
        step = self._step
        if step is None:
            return MemoryStats(0.0, 0.0, 0.0, self._target, 0)
        usages = [*self._recent, self._share(step, step.peak)]
        average = sum(usages) / len(usages)
        return MemoryStats(usages[-1], max(usages), average, self._target, len(step.checkpointed))

    def auto_step(self, depth: int, input: Any, forward_fn: Callable[[Any], Any]) -> Any:
        """Runs layer number `depth`. A number no higher than the last one starts a new step."""
        positive_int("depth", depth, least=0)
        if not callable(forward_fn):
            raise TypeError(f"forward_fn must be callable, not a {type(forward_fn).__name__}")
        if not torch.is_grad_enabled():
            return forward_fn(input)
        if self._step is None or depth <= self._step.depth:
            self._step = self._next_step(main_device(input))
        step = self._step
        step.depth, self._calls = depth, self._calls + 1

        before = allocated_bytes(step.device)
        if self._config.should_checkpoint(depth, self._share(step, before - step.base)):
            step.checkpointed.add(depth)
            output = checkpoint(forward_fn, input)
        else:
            output = forward_fn(input)
        grown = allocated_bytes(step.device) - before
        step.sample()

        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        size = step.output_bytes[depth] = max(sum(tensor.nbytes for tensor in tensors), 1)
        if depth not in step.checkpointed:
            self._savings[depth] = max(grown - size, 0) / size
        _after_each_backward_op(input, tensors, step.sample)
        return output

    def _next_step(self, device: torch.device) -> _Step:
        if (last := self._step) is not None:
            self._recent.append(self._share(last, last.peak))
            if self._calls >= self._frequency:
                self._calls = 0
                self._adapt(last)
        return _Step(device, base=allocated_bytes(device) if self._capacity else 0)

    def _adapt(self, last: _Step) -> None:
        """Switches straight to the layers that are predicted to meet the aim, and so converges.

        Early layers come first, since their memory is held longest.
        """
        target = self._target * self._room(last)
        chosen, predicted = set(last.checkpointed), float(last.peak)
        if last.peak > _TOO_HIGH * target:
            for depth in sorted(last.output_bytes.keys() - chosen):
                if predicted <= _AIM * target:
                    break
                chosen.add(depth)
                predicted -= self._saving(last, depth)
        elif max(list(self._recent)[-3:]) < _FAR_UNDER * self._target:
            for depth in sorted(chosen, reverse=True):
                predicted += self._saving(last, depth)
                if predicted > _AIM * target:
                    break
                chosen.remove(depth)
        if chosen != last.checkpointed:
            pattern = [depth in chosen for depth in range(last.depth + 1)]
            self._config.strategy = CheckpointStrategy.custom(pattern)
            self._config.checkpoint_layers = []
            self._recent.clear()

    def _saving(self, step: _Step, depth: int) -> float:
        """Estimates what checkpointing a layer saves. An unmeasured one is taken to save the most."""
        known = self._savings.get(depth, max(self._savings.values(), default=None))
        if known is None:
            return min(step.peak, self._target * self._room(step) * (_AIM - _FAR_UNDER))
        return known * step.output_bytes[depth]

    def _share(self, step: _Step, used: int) -> float:
        return used / self._room(step)

    def _room(self, step: _Step) -> int:
        return self._capacity or capacity_bytes(step.device)


def _after_each_backward_op(inputs: Any, outputs: list[torch.Tensor], hook: Any) -> None:
    """Hooks a layer's backward ops, where saved tensors and gradients together make the peak."""
    seen = {getattr(leaf, "grad_fn", None) for leaf in tree_leaves(inputs)} | {None}
    pending: list[Any] = [tensor.grad_fn for tensor in outputs]
    while pending:
        node = pending.pop()
        # A parameter's node outlives the step. A marked one belongs to an earlier layer.
        if node in seen or node is None or hasattr(node, "variable") or "remat" in node.metadata:
            continue
        seen.add(node)
        node.metadata["remat"] = True
        node.register_hook(hook)
        pending += [parent for parent, _ in node.next_functions]
