"""How a model is to be trained, and what that holds on a device beside the step itself."""

import numbers
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from remat._torch import inner_tensors, is_traceable_wrapper_subclass
from remat.runtime.forecast import gradients_of
from remat.runtime.optimizers import STATES_PER_WEIGHT
from remat.runtime.split import Gradients

OPTIMIZERS = *STATES_PER_WEIGHT, "adam8bit", "momentum8bit"

# As bitsandbytes stores them, with a float32 scale for each block of 64 weights, or of 256 states.
_BYTES_PER_WEIGHT = {4: 1 / 2 + 4 / 64, 8: 1 + 4 / 256}
_BYTES_PER_8BIT_STATE = 1 + 4 / 256
_SMALLEST_8BIT_STATE = 4096  # elements

_ACCUMULATES = "this is a later pass of a step that accumulates, so it holds earlier gradients too."
_HOOKED = (
    "the weights have hooks, which are taken to apply and clear each gradient. Their own temporaries "
    "are not in the peak."
)


@dataclass(frozen=True)
class Training:
    """Those arguments of `explain` that describe the training around the model."""

    optimizer: str = "adam"
    lora: int | str | os.PathLike[str] | None = None
    autocast: torch.dtype | None = None
    accumulate: bool = False
    shards: int = 1
    quantize: int | None = None

    def __post_init__(self) -> None:
        is_rank_or_folder = _is_count(self.lora) or isinstance(self.lora, (str, os.PathLike))
        checks = {
            "optimizer": (self.optimizer in OPTIMIZERS, f"one of {', '.join(OPTIMIZERS)}"),
            "lora": (self.lora is None or is_rank_or_folder, "a rank, or an adapter's folder"),
            "autocast": (
                self.autocast in (None, torch.bfloat16, torch.float16),
                "torch.bfloat16 or torch.float16",
            ),
            "accumulate": (isinstance(self.accumulate, bool), "True or False"),
            "shards": (_is_count(self.shards), "the number of devices"),
            "quantize": (self.quantize in (None, *_BYTES_PER_WEIGHT), "4 or 8, for the bits"),
        }
        for name, (is_right, expected) in checks.items():
            if not is_right:
                raise ValueError(f"{name}={getattr(self, name)!r} is unknown. Pass {expected}.")

    def weight_bytes(self, model: nn.Module) -> int:
        """Returns what one device holds of the model's weights, and its buffers."""
        weights = sum(self._stored_bytes(model).values())
        return -(-weights // self.shards) + sum(buffer.nbytes for buffer in model.buffers())

    def optimizer_bytes(self, model: nn.Module) -> int:
        def state_bytes(weight: torch.Tensor) -> int:
            if not self.optimizer.endswith("8bit"):
                return weight.nbytes
            is_small = weight.numel() < _SMALLEST_8BIT_STATE
            return int(weight.numel() * (4 if is_small else _BYTES_PER_8BIT_STATE))

        states = STATES_PER_WEIGHT[self.optimizer.removesuffix("8bit")]
        return -(-states * sum(map(state_bytes, _trained(model))) // self.shards)

    def dequantized_bytes(self, model: nn.Module) -> int:
        """Returns the size of the largest quantized weight, which a matmul expands as it runs."""
        stored = self._stored_bytes(model)
        return max(
            (weight.nbytes for weight in stored if stored[weight] < weight.nbytes), default=0
        )

    def gradients(self, model: nn.Module) -> Gradients:
        """Returns what a step holds from its start, and whether gradients leave early."""
        if self.shards > 1:
            return Gradients(self._held_by_fsdp(model), are_hooked=True)
        found = gradients_of(model)
        return found._replace(carried=trained_bytes(model)) if self.accumulate else found

    def notes(self, model: nn.Module) -> Iterator[str]:
        if isinstance(self.lora, int):
            yield f"LoRA has rank {self.lora} on every linear layer but the head, in float32."
        if self.dequantized_bytes(model):
            yield "quantized layers are planned as plain ones. The time to expand them is left out."
        if self.shards > 1:
            yield (
                f"this is one of {self.shards} devices under FSDP2, sharded by block, and the batch "
                "is its own. The peak has the gathered weights in it. Communication is not timed."
            )
        else:
            carried, are_hooked = self.gradients(model)
            yield from [_ACCUMULATES] * bool(carried) + [_HOOKED] * are_hooked

    def _stored_bytes(self, model: nn.Module) -> dict[torch.Tensor, int]:
        stored: dict[torch.Tensor, int] = {
            weight: _bytes_inside(weight) for weight in model.parameters()
        }
        if self.quantize:
            for weight in _quantizable(model):
                stored[weight] = int(weight.numel() * _BYTES_PER_WEIGHT[self.quantize])
        return stored

    def _held_by_fsdp(self, model: nn.Module) -> int:
        """Returns a bound on what FSDP2 holds at any time in a step, with its share of the gradients.

        Weights outside the blocks stay gathered, and their gradients whole, until backward ends. One
        block is gathered as the next is fetched, and as the gradients of the last are being reduced.
        """
        stored, blocks = self._stored_bytes(model), _blocks(model)
        inside = {weight for block in blocks for weight in block.parameters()}
        outside = [weight for weight in stored if weight not in inside]
        root = sum(stored[weight] + weight.requires_grad * weight.nbytes for weight in outside)
        in_flight = (
            2 * sum(stored[weight] for weight in block.parameters()) + trained_bytes(block)
            for block in blocks
        )
        return root + max(in_flight, default=root) + trained_bytes(model) // self.shards


def trained_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in _trained(model))


def _bytes_inside(weight: torch.Tensor) -> int:
    """Returns the bytes of a weight, which is less than its shape says if a library has packed it."""
    parts = inner_tensors([weight]) if is_traceable_wrapper_subclass(weight) else [weight]
    return sum(part.nbytes for part in parts)


def _trained(model: nn.Module) -> Iterator[torch.Tensor]:
    return (weight for weight in model.parameters() if weight.requires_grad)


def _quantizable(model: nn.Module) -> list[torch.Tensor]:
    """Returns the frozen weights of linear layers. Libraries leave the head and embeddings alone."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    found = [
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"  # GPT-2's linear
        if module is not head and isinstance(module.weight, torch.Tensor)
        if not module.weight.requires_grad and not is_traceable_wrapper_subclass(module.weight)
    ]
    return [weight for weight in found if isinstance(weight, nn.Parameter)]


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Returns the members of the outermost lists of modules."""
    if isinstance(module, (nn.ModuleList, nn.Sequential)) and len(module) > 1:
        return list(module.children())
    return [block for child in module.children() for block in _blocks(child)]


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0
