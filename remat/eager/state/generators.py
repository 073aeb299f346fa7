"""Reads and sets the state of the random number generators that a region may draw from."""

from __future__ import annotations

import ctypes
import functools
import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch

from remat._torch.ambient import StateAccessor

_TWISTER_BYTES = 4 * (624 + 1)  # its key and its position


def _read_torchs() -> bytes:
    """Returns the CPU generator's state as bytes, which compare faster than a tensor does."""
    state = torch.get_rng_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _write_torchs(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


_TORCH: StateAccessor = _read_torchs, _write_torchs


def default_generators(devices: Iterable[torch.device]) -> list[StateAccessor]:
    """Returns accessors for PyTorch's generators on the CPU, the current accelerator and `devices`."""
    return [_TORCH, *accelerator_generators(devices)]


def accelerator_generators(devices: Iterable[torch.device]) -> list[StateAccessor]:
    accessors: list[StateAccessor] = []
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return accessors
    module = torch.get_device_module(accelerator)
    if not getattr(module, "is_initialized", lambda: True)():
        return accessors
    indices = {device.index for device in devices if device.type == accelerator.type}
    for index in indices | {torch.accelerator.current_device_index()}:
        accessors.append(_device_generator(module, torch.device(accelerator.type, index)))
    return accessors


def global_generators() -> dict[str, StateAccessor]:
    """Returns accessors for the generators that a data loader may share: NumPy's if that is in use."""
    accessors: dict[str, StateAccessor] = {
        "torch": _TORCH,
        "python": (random.getstate, random.setstate),
    }
    if numpy := sys.modules.get("numpy.random"):
        accessors["numpy"] = _global_numpy_accessor(numpy, numpy.get_bit_generator())
    return accessors


def generator_accessor(value: Any) -> StateAccessor | None:
    """Returns an accessor if the value is a generator of PyTorch, Python or NumPy."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, torch.Generator):
        return value.get_state, value.set_state
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return value.getstate, value.setstate
    if numpy and issubclass(kind, numpy.RandomState):
        return _numpy_accessor(value)
    if numpy and issubclass(kind, numpy.Generator):
        bits = value.bit_generator
        return lambda: pickle.dumps(bits.state), lambda s: setattr(bits, "state", pickle.loads(s))
    return None


@functools.lru_cache(maxsize=4096)
def is_seeded(name: str) -> bool:
    """Returns whether one of PyTorch's functions draws, or sets the generator. Attention seldom does."""
    op: Any = getattr(torch.ops.aten, name, None) if name[:1].isalpha() else None
    if not hasattr(op, "overloads") or "attention" in name:
        return name in ("manual_seed", "set_state")
    overloads = (getattr(op, overload) for overload in op.overloads())
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def _numpy_accessor(generator: Any) -> StateAccessor:
    """Returns an accessor whose state is pickled, because arrays do not compare with `!=`."""
    return (
        lambda: pickle.dumps(generator.get_state(legacy=False)),
        lambda state: generator.set_state(pickle.loads(state)),
    )


@functools.lru_cache(maxsize=1)
def _global_numpy_accessor(numpy: Any, bits: Any) -> StateAccessor:
    """Returns an accessor that reuses its last reading, which is slow, while the memory is the same."""
    read, write = _numpy_accessor(numpy)
    if not isinstance(bits, numpy.MT19937):
        return read, write
    known: dict[bytes, bytes] = {}

    def read_if_moved() -> bytes:
        memory = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
        if state := known.get(memory):
            return state
        state = read()
        known.clear()
        if not pickle.loads(state)["has_gauss"]:  # a spare normal is drawn without moving the bits
            known[memory] = state
        return state

    return read_if_moved, write


def _device_generator(module: Any, device: torch.device) -> StateAccessor:
    return lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)
