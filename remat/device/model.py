"""Gathers all that a plan needs to know about its device."""

from dataclasses import dataclass

import torch

from remat.device.allocator import CACHING, Allocator, allocator_of
from remat.device.rates import CPU, H100, Rates, card_of, rates_of


@dataclass(frozen=True)
class DeviceModel:
    """A device's speed and its allocator's rules. It does not say how much memory is free."""

    device: torch.device  # of the graph's tensors
    is_gpu: bool
    rates: Rates
    allocator: Allocator


def model_of(device: torch.device) -> DeviceModel:
    """Describes a device that is present. An accelerator other than CUDA's gets an H100's rates."""
    is_gpu = device.type != "cpu"
    rates = rates_of(card_of(device) if device.type == "cuda" else H100) if is_gpu else CPU
    return DeviceModel(device, is_gpu, rates, allocator_of(device))


def absent_gpu(device: torch.device) -> DeviceModel:
    """Describes an H100 with the default allocator, for which tensors on `device` stand in."""
    return DeviceModel(device, True, rates_of(H100), CACHING)
