"""The global settings and generators that a region runs under."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from remat._torch import autograd

StateAccessor = tuple[Callable[[], Any], Callable[[Any], object]]
"""How to read a piece of state, and how to set it."""

_TWISTER_BYTES = 4 * (624 + 1)  # its key and its position


class StateSnapshot:
    """The state of some knobs at one moment."""

    def __init__(self, accessors: Iterable[StateAccessor]) -> None:
        self._accessors = list(accessors)
        self._values = [read() for read, _ in self._accessors]

    def restore(self) -> None:
        for (_, write), value in zip(self._accessors, self._values, strict=True):
            write(value)

    def changed(self) -> StateSnapshot:
        """This reading, of only the knobs that have moved since. Tensors are taken to have."""
        moved = StateSnapshot(())
        for accessor, value in zip(self._accessors, self._values, strict=True):
            if isinstance(value, torch.Tensor) or accessor[0]() != value:
                moved._accessors.append(accessor)
                moved._values.append(value)
        return moved

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        now = StateSnapshot(self._accessors)
        try:
            self.restore()
            yield
        finally:
            now.restore()


def settings(devices: Iterable[torch.device]) -> list[StateAccessor]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = {"cpu", *(device.type for device in (*devices, accelerator) if device is not None)}
    return [
        *(_autocast(kind) for kind in kinds if torch.amp.is_autocast_available(kind)),
        (autograd.function_modes, autograd.set_function_modes),  # the default device is one
        (torch.get_default_dtype, torch.set_default_dtype),
        (autograd.attention_backends, autograd.set_attention_backends),
    ]


def default_generators(devices: Iterable[torch.device]) -> list[StateAccessor]:
    """PyTorch's, on the CPU, the current accelerator and `devices`."""
    accessors: list[StateAccessor] = [(torch.get_rng_state, torch.set_rng_state)]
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


def host_generators() -> list[StateAccessor]:
    """Python's, and NumPy's if it is in use."""
    accessors: list[StateAccessor] = [(random.getstate, random.setstate)]
    if numpy := sys.modules.get("numpy.random"):
        accessors.append(_global_numpy_accessor(numpy, numpy.get_bit_generator()))
    return accessors


def generator_accessor(value: Any) -> StateAccessor | None:
    """For a generator object of PyTorch, Python or NumPy."""
    if isinstance(value, torch.Generator):
        return value.get_state, value.set_state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(value, numpy.RandomState):
        return _numpy_accessor(value)
    if numpy and isinstance(value, numpy.Generator):
        bits = value.bit_generator
        return lambda: pickle.dumps(bits.state), lambda s: setattr(bits, "state", pickle.loads(s))
    return None


def _numpy_accessor(generator: Any) -> StateAccessor:
    """Pickled, because arrays do not compare with `!=`."""
    return (
        lambda: pickle.dumps(generator.get_state(legacy=False)),
        lambda state: generator.set_state(pickle.loads(state)),
    )


@functools.lru_cache(maxsize=1)
def _global_numpy_accessor(numpy: Any, bits: Any) -> StateAccessor:
    """Reading it is slow and it seldom moves, so a reading is reused while its memory is the same."""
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


def _autocast(kind: str) -> StateAccessor:
    def write(state: tuple[bool, torch.dtype]) -> None:
        torch.set_autocast_enabled(kind, state[0])
        torch.set_autocast_dtype(kind, state[1])

    return lambda: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)), write
