"""Checks that a replay saved what forward saved.

Backward runs forward's own graph and takes only the saved tensors from the replay. So if those agree
the gradients are right, whatever else has changed.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from remat._torch import autograd
from remat.eager import samples
from remat.policy.source import user_line

Check = Literal["none", "metadata", "samples", "values"]

_LAST = 2
_PLAIN = (torch.Tensor, nn.Parameter)


@dataclass(frozen=True)
class Difference:
    text: str
    in_values: bool = False


class DeterminismCheck:
    """A record of the tensors that forward or a replay saved. A replay's can `compare` to forward's.

    An activation is sampled as it is saved. A tensor that needs no gradient, such as a mask, may be
    filled afterwards, and is sampled at the end. Of those, and of weights, only the last few are,
    since the earlier ones show in what was computed from them.
    """

    def __init__(self, check: Check, forward: DeterminismCheck | None = None) -> None:
        self.count = 0
        self._check, self._forward = check, forward
        self._metadata: list[Any] = []
        self._samples: dict[int, samples.Sample] = {}
        self._checksums: dict[int, int] = {}
        self._sources: dict[int, str] = {}
        last = None if check == "values" else _LAST
        self._constants: deque[tuple[int, torch.Tensor]] = deque(maxlen=last)
        self._weights: deque[tuple[int, torch.Tensor]] = deque(maxlen=last)
        self._previous: Callable[[], object] = object

    def add(self, tensor: torch.Tensor) -> None:
        index, self.count = self.count, self.count + 1
        if self._check == "none":
            return
        metadata = None if tensor.is_nested else (tensor.shape, tensor.dtype, tensor.device)
        self._metadata.append(metadata)
        if self._forward is not None and self._forward._metadata[index : index + 1] != [metadata]:
            self._sources[index] = user_line()
        if self._check == "metadata" or type(tensor) not in _PLAIN or metadata is None:
            return
        if type(tensor) is nn.Parameter or type(autograd.base_of(tensor)) is nn.Parameter:
            self._weights.append((index, tensor))
        elif not tensor.requires_grad:
            self._constants.append((index, tensor))
        elif self._previous() is not tensor:  # one op's output is often the next one's input
            self._previous = weakref.ref(tensor)
            self._examine(index, tensor)
            if self._forward is not None and not self._is_as_in_forward(index):
                self._sources[index] = user_line()

    def close(self) -> None:
        for waiting in (self._constants, self._weights):
            while waiting:
                self._examine(*waiting.popleft())

    def _examine(self, index: int, tensor: torch.Tensor) -> None:
        if (sample := samples.take(tensor)) is None:
            return
        self._samples[index] = sample
        if self._check == "values":
            self._checksums[index] = samples.checksum(tensor)

    def _is_as_in_forward(self, index: int) -> bool:
        """Returns whether a sample is known to be the same, with no wait for an accelerator."""
        assert self._forward is not None
        now, then = self._samples.get(index), self._forward._samples.get(index)
        return self._check != "values" and type(now) is type(then) is tuple and now == then

    def compare(self) -> Difference | None:
        forward = self._forward
        assert forward is not None
        if self.count != forward.count:
            return Difference(f"it saved {self.count} tensors, and forward saved {forward.count}")
        if self._metadata != forward._metadata:
            index = next(i for i, m in enumerate(self._metadata) if m != forward._metadata[i])
            was, now = _describe(forward._metadata[index]), _describe(self._metadata[index])
            return Difference(f"{self._which(index)} was {was} in forward, and is {now} now")
        shared = sorted(self._samples.keys() & forward._samples.keys())
        pairs = [(forward._samples[index], self._samples[index]) for index in shared]
        if self._checksums == forward._checksums and samples.all_equal(pairs):
            return None
        for index, (before, after) in zip(shared, pairs, strict=True):
            exact = self._checksums.get(index) == forward._checksums.get(index)
            if not (exact and samples.agree(before, after)):
                text = f"{self._which(index)} has other values than in forward"
                return Difference(text, in_values=True)
        return None

    def _which(self, index: int) -> str:
        source = self._sources.get(index)
        return f"a tensor saved at {source}" if source else f"saved tensor {index}"


def _describe(metadata: Any) -> str:
    if metadata is None:
        return "a nested tensor"
    shape, dtype, device = metadata
    return f"{dtype} of shape {list(shape)} on {device}"
