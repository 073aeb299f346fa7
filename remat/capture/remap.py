"""Finds where in the model a graph is being called, since blocks that are alike share one graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import nn

from remat.policy.fqn import calling_modules, paths_by_identity

_REMEMBERED = 4096


@dataclass(frozen=True)
class FqnRemap:
    """How the paths of this call differ from those of the call that was traced."""

    moves: tuple[tuple[str, str], ...] = ()  # from one prefix to another, longest first

    @classmethod
    def between(cls, pairs: Iterable[tuple[str, str]]) -> "FqnRemap":
        """Returns the remap that takes the first path of each pair to the second."""
        moves = {_move(old, new) for old, new in set(pairs) if new != old}
        return cls(tuple(sorted(moves, key=lambda move: (-len(move[0]), move))))

    def path(self, traced: str) -> str:
        for old, new in self.moves:
            if not old or f"{traced}.".startswith(f"{old}."):
                return ".".join(filter(None, (new, traced[len(old) :].lstrip("."))))
        return traced


class FqnRemaps:
    """Tells calls apart by their weights and buffers, or else by the calling module."""

    def __init__(self, model: nn.Module, inputs: Sequence[Any]) -> None:
        self._model = model
        names = _names(model)
        self._positions = [i for i, value in enumerate(inputs) if id(value) in names]
        self._traced = [names.get(identity, "") for identity in self._identities(inputs)]
        self._known: dict[tuple[int, ...], FqnRemap] = {}

    def of(self, args: Sequence[Any]) -> FqnRemap:
        identities = self._identities(args)
        if identities not in self._known:
            if len(self._known) == _REMEMBERED:
                self._known.clear()
            names = _names(self._model)
            pairs = zip(self._traced, map(names.get, identities), strict=True)
            self._known[identities] = FqnRemap.between((a, b) for a, b in pairs if b is not None)
        return self._known[identities]

    def _identities(self, args: Sequence[Any]) -> tuple[int, ...]:
        if self._positions:
            return tuple(id(args[position]) for position in self._positions)
        return (id(next(iter(calling_modules()), None)),)


def _names(model: nn.Module) -> dict[int, str]:
    paths = paths_by_identity(model)
    names = dict(paths)
    for module in model.modules():
        owned = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        for name, tensor in owned:
            names.setdefault(id(tensor), f"{paths[id(module)]}.{name}".lstrip("."))
    return names


def _move(old: str, new: str) -> tuple[str, str]:
    """Returns the prefixes that differ: `h.0` and `h.3`, for `h.0.mlp.weight` and `h.3.mlp.weight`."""
    first, second = old.split("."), new.split(".")
    while first and second and first[-1] == second[-1]:
        del first[-1], second[-1]
    return ".".join(first), ".".join(second)
