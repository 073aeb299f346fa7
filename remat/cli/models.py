"""Turns the command line's MODEL into a model on the meta device, and a batch for it."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from remat.cli import batches, configs
from remat.errors import RematError, in_one_line
from remat.huggingface import avoid_graph_breaks


class Workload(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_from_config: bool = False
    bits: int | None = None  # that its linear layers are stored in
    notes: Sequence[str] = ()


def load(
    name: str, batch: int, seq: int | None, dtype: torch.dtype | None, largest: str | None
) -> Workload:
    if re.fullmatch(r"[\w.]+:\w+", name) and not os.path.exists(name):
        workload = _from_function(name, batch, seq or batches.DEFAULT_SEQ)
        return workload if dtype is None else _cast(workload, dtype)
    model, bits, notes = configs.build(name, dtype)
    kwargs, has_loss, more_notes = batches.made_up(model, batch, seq, largest)
    avoid_graph_breaks(model)
    if has_loss:
        model.register_forward_hook(lambda module, args, output: output.loss)
    return Workload(model.train(), (), kwargs, True, bits, [*notes, *more_notes])


def _from_function(name: str, batch: int, seq: int) -> Workload:
    module, _, attribute = name.partition(":")
    sys.path.insert(0, os.getcwd())
    try:
        build = getattr(importlib.import_module(module), attribute)
        sizes = {"batch": batch, "seq": seq}
        taken = {key: sizes[key] for key in sizes.keys() & inspect.signature(build).parameters}
        with torch.device("meta"):
            built = build(**taken)
    except Exception as error:
        raise RematError(f"cannot build {name}: {in_one_line(error)}") from error
    if not (isinstance(built, tuple) and len(built) in (2, 3) and isinstance(built[0], nn.Module)):
        shapes = "(model, args), (model, kwargs) or (model, args, kwargs)"
        raise RematError(f"{name} has to return {shapes}")
    model, first, *rest = built
    if isinstance(first, dict):
        return Workload(model, (), first)
    args = tuple(first) if isinstance(first, (tuple, list)) else (first,)
    return Workload(model, args, dict(*rest))


def _cast(workload: Workload, dtype: torch.dtype) -> Workload:
    def cast(value: Any) -> Any:
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    kwargs = {name: cast(value) for name, value in workload.kwargs.items()}
    return Workload(workload.model.to(dtype), tuple(map(cast, workload.args)), kwargs)
