"""Measures the temporaries of hooks that run once a weight has its gradient, such as an optimizer."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from remat._torch import TorchDispatchMode, autograd, inner_tensors, tree_leaves
from remat.device.model import DeviceModel

_UNSEEN_COPIES = 3  # of a weight, that Adam takes at most


class HookMeter:
    """Wraps weights' hooks for one backward."""

    def __init__(self, model: DeviceModel) -> None:
        self._model = model
        self._peaks: dict[int, int] = {}  # by the weight's id
        self._wrapped: list[tuple[dict[int, Any], int, Callable[..., Any]]] = []

    def watch(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in filter(autograd.has_optimizer_hook, weights):
            hooks = autograd.post_accumulate_hooks(weight)
            if not hooks:  # the optimizer is on its autograd node, where nothing can wrap it
                self._peaks[id(weight)] = _UNSEEN_COPIES * self._bytes([weight])
            for key, hook in hooks.items():
                self._wrapped.append((hooks, key, hook))
                hooks[key] = functools.partial(self._measure, hook)

    def stop(self) -> None:
        for hooks, key, hook in self._wrapped:
            if key in hooks:
                hooks[key] = hook
        self._wrapped.clear()

    def peak(self, weights: list[torch.Tensor]) -> int:
        """Returns what one node's weights take as the first hook runs, or 0 if hooks take nothing."""
        most = max((self._peaks.get(id(weight), 0) for weight in weights), default=0)
        return most and most + self._bytes(weights)

    def _bytes(self, tensors: Iterable[torch.Tensor]) -> int:
        here = (tensor for tensor in inner_tensors(tensors) if tensor.device == self._model.device)
        return sum(self._model.allocator.bound(tensor.nbytes) for tensor in here)

    def _measure(self, hook: Callable[..., Any], weight: torch.Tensor) -> Any:
        try:
            with _Temporaries(self._model) as made:
                result = hook(weight)
        except BaseException:
            self.stop()
            raise
        self._peaks[id(weight)] = max(self._peaks.get(id(weight), 0), made.peak())
        return result


class _Temporaries(TorchDispatchMode):
    """Follows the storages that ops make. One that outlives the hook is the optimizer's state."""

    supports_higher_order_operators = True

    def __init__(self, model: DeviceModel) -> None:
        super().__init__()
        self._model = model
        self._made: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []
        self._samples = [self._made]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        new = self._storages(result) - self._storages((args, kwargs))
        self._made = [(ref, size) for ref, size in self._made if ref() is not None]
        self._made += [(weakref.ref(s), self._model.allocator.bound(s.nbytes())) for s in new]
        self._samples.append(self._made)
        return result

    def peak(self) -> int:
        return max(sum(size for ref, size in made if ref() is None) for made in self._samples)

    def _storages(self, values: Any) -> set[torch.UntypedStorage]:
        tensors = inner_tensors(tree_leaves(values))
        return {t.untyped_storage() for t in tensors if t.device == self._model.device}
