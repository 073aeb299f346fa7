"""A measure of what a step holds beside its graphs, which is cheap enough to take in every step."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from remat._torch import autograd, inner_tensors
from remat.device.model import DeviceModel
from remat.runtime import eager_estimate
from remat.runtime.eager_estimate import Node

_SCALAR = 16  # bytes. Every plan leaves room for the few scalars that a loss is scaled with.


@dataclass(frozen=True)
class Footprint:
    """Totals in bytes. If none has grown since a step was profiled, that profile still holds."""

    results: int = 0  # of the eager ops that backward goes through
    widest: int = 0  # of those
    weights: int = 0  # that eager ops read, and that get a gradient
    unplanned: int = 0  # the highest peak of a graph that has no backward
    carried: int = 0  # gradients of an earlier pass, as the step begins
    accumulated: int = 0  # gradients as backward begins, if there were any as the step began
    kept: int = 0  # gradients as backward ends, if there are several calls
    returned: int = 0  # gradients that were to be added in place, and could not be
    redone: int = 0  # that micro-batches took to run again, and that their plan had no room for
    has_hooks: bool = False  # on weights, which run once they have their gradients
    widest_op: str = field(default="", compare=False)

    def __or__(self, other: Footprint) -> Footprint:
        """Returns the least footprint that allows for both."""
        wider = max(self, other, key=lambda each: each.widest)
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return replace(Footprint(*map(max, pairs)), widest_op=wider.widest_op)

    def scaled(self, growth: float) -> Footprint:
        results, widest, unplanned = (
            int(growth * size) for size in (self.results, self.widest, self.unplanned)
        )
        return replace(self, results=results, widest=widest, unplanned=unplanned)

    def beyond(self, allowed: Footprint) -> dict[str, int]:
        """Returns how much more than `allowed` this may take, by cause."""
        results = max(self.results - allowed.results, 0)
        widest = min(self.widest, max(results, self.widest - allowed.widest))
        more = {
            f"eager code, whose largest result is {self.widest_op}": (
                results + eager_estimate.TEMPORARIES * widest
            ),
            "the gradients of weights that eager code uses": self.weights - allowed.weights,
            "a graph that needs no gradient": self.unplanned - allowed.unplanned,
            "gradients from an earlier backward": max(
                self.carried - allowed.carried, self.accumulated - allowed.accumulated
            ),
            "gradients that were expected to be added up or taken away": self.kept - allowed.kept,
            "gradients that could not be added in place": self.returned - allowed.returned,
            "a gradient for an output other than the loss": self.redone - allowed.redone,
        }
        return {cause: size for cause, size in more.items() if size > 0}

    def with_backward(self, roots: Iterable[Node], model: DeviceModel) -> Footprint:
        """Returns this footprint with the eager ops of the backward that starts from `roots`."""
        results, widest, widest_op = self.results, self.widest, self.widest_op
        leaves: set[Node] = set()
        for node in eager_estimate.ancestors(roots, lambda node: True):
            if autograd.is_compiled_node(node):
                continue
            leaves.update(parent for parent, _ in node.next_functions if autograd.is_leaf(parent))
            size = sum(autograd.result_bytes(node, model.device))
            if size > _SCALAR and not eager_estimate.is_view(node):
                results += model.allocator.bound(size)
                if size > widest:
                    widest, widest_op = size, eager_estimate.describe(node)
        weights = sum(sum(autograd.result_bytes(leaf, model.device)) for leaf in leaves)
        weights = max(weights, self.weights)
        return replace(self, results=results, widest=widest, weights=weights, widest_op=widest_op)


def gradient_bytes(weights: Iterable[torch.Tensor], model: DeviceModel) -> int:
    """Returns the size of the gradients that these weights have now."""
    gradients = inner_tensors([grad for weight in weights if (grad := weight.grad) is not None])
    return sum(model.allocator.bound(g.nbytes) for g in gradients if g.device == model.device)


def weights_among(values: Iterable[object]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, nn.Parameter) and value.requires_grad]
