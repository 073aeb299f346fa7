"""Checkpoints a list of layers in chunks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from remat.eager.checkpoint import checkpoint
from remat.strategies.arguments import positive_int

_OPTIONS = tuple(
    name
    for name, parameter in inspect.signature(checkpoint).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
)


def checkpoint_sequential(
    function: Callable[..., Any] | Iterable[Callable[..., Any]] | None = None,
    chunks: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs layers in even `chunks`, and checkpoints all but the last, which backward needs first.

    A callable that is not a sequence of layers is checkpointed whole. The first layer gets `args`, and
    the keywords that are not `checkpoint`'s own. PyTorch's names for the first three arguments,
    `functions`, `segments` and `input`, work too.
    """
    function = kwargs.pop("functions", None) if function is None else function
    count = positive_int("chunks", kwargs.pop("segments", None) if chunks is None else chunks)
    if not args and "input" in kwargs:
        args = (kwargs.pop("input"),)
    options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
    if not isinstance(function, (nn.Sequential, nn.ModuleList, list, tuple)):
        if not callable(function):
            raise TypeError(f"expected layers or a function, not a {type(function).__name__}")
        return checkpoint(function, *args, **options, **kwargs)

    layers = list(function)
    if not layers:
        if len(args) != 1 or kwargs:
            raise ValueError("there are no layers, so exactly one input can be passed through")
        return args[0]
    if not all(callable(layer) for layer in layers):
        raise TypeError("every layer must be a module or a function")
    count = min(count, len(layers))
    size, longer = len(layers) // count, len(layers) % count
    start = 0
    for index in range(count - 1):
        end = start + size + (1 if index < longer else 0)
        run = functools.partial(_run_layers, layers[start:end])
        args, kwargs, start = (checkpoint(run, *args, **options, **kwargs),), {}, end
    return _run_layers(layers[start:], *args, **kwargs)


def _run_layers(layers: list[Callable[..., Any]], /, *args: Any, **kwargs: Any) -> Any:
    result = layers[0](*args, **kwargs)
    for layer in layers[1:]:
        result = layer(result)
    return result
