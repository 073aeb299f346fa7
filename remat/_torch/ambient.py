"""The one record of the global settings that change what code computes, such as autocast.

An eager replay, a late compile and the cache's key all use it, so that they cannot disagree.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from remat._torch.autograd import Unobserved

StateAccessor = tuple[Callable[[], Any], Callable[[Any], object]]
"""How to read a piece of state, and how to set it."""

_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")


class StateSnapshot:
    """Some pieces of state as they were at one moment."""

    def __init__(self, accessors: Iterable[StateAccessor]) -> None:
        self._accessors = list(accessors)
        self.values = [read() for read, _ in self._accessors]

    def restore(self) -> None:
        for (_, write), value in zip(self._accessors, self.values, strict=True):
            write(value)

    def now(self) -> "StateSnapshot":
        return StateSnapshot(self._accessors)

    def has_changed(self) -> bool:
        pairs = zip(self.values, self.now().values, strict=True)
        with Unobserved():
            return not all(a.equal(b) if isinstance(a, torch.Tensor) else a == b for a, b in pairs)

    def changed(self) -> "StateSnapshot":
        """Returns a snapshot of only the pieces that have changed since. Tensors are taken to have."""
        moved = StateSnapshot(())
        for accessor, value in zip(self._accessors, self.values, strict=True):
            if isinstance(value, torch.Tensor) or accessor[0]() != value:
                moved._accessors.append(accessor)
                moved.values.append(value)
        return moved

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Restores this snapshot for the length of a block."""
        now = self.now()
        try:
            self.restore()
            yield
        finally:
            now.restore()


def settings(devices: Iterable[torch.device]) -> list[StateAccessor]:
    """Returns accessors for the settings that apply to the CPU, the accelerator and `devices`."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = {"cpu", *(device.type for device in (*devices, accelerator) if device is not None)}
    return [
        *(_autocast(kind) for kind in sorted(kinds) if torch.amp.is_autocast_available(kind)),
        (_function_modes, _set_function_modes),  # the default device is one
        (torch.get_default_dtype, torch.set_default_dtype),
        (_attention_backends, _set_attention_backends),
    ]


def _autocast(kind: str) -> StateAccessor:
    def write(state: tuple[bool, torch.dtype]) -> None:
        torch.set_autocast_enabled(kind, state[0])
        torch.set_autocast_dtype(kind, state[1])

    return lambda: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)), write


def _function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def _set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _attention_backends() -> tuple[bool, ...]:
    return tuple(getattr(torch._C, f"_get_{name}_sdp_enabled")() for name in _ATTENTION)


def _set_attention_backends(enabled: tuple[bool, ...]) -> None:
    for name, on in zip(_ATTENTION, enabled, strict=True):
        getattr(torch._C, f"_set_sdp_use_{name}")(on)
