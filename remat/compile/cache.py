"""Keeps what PyTorch's caches leave out: a graph's report, and the memory that it takes."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from remat import cache_files
from remat._torch import aot, dynamo
from remat._torch.settings import global_state
from remat.compile.request import Outcome, Request, cache_folder
from remat.device.memory import main_device
from remat.device.model import model_of
from remat.plan.allocate import Usage
from remat.plan.problem import Problem
from remat.report.records import GraphReport, from_plain

_VERSION = 3


@dataclass(frozen=True)
class Record:
    outcome: Outcome | None  # None if the graph has no backward


def digest(gm: fx.GraphModule, inputs: Sequence[Any], request: Request) -> str:
    """Everything that a plan depends on. A policy is here by its answers, not by its name."""
    code = [module.code for module in gm.modules() if isinstance(module, fx.GraphModule)]
    shapes = [
        (
            [*map(aot.size_hint, value.shape)],
            [*map(aot.size_hint, value.stride())] if value.layout is torch.strided else None,
            value.dtype,
            value.device,
            value.requires_grad,
            type(value).__name__,
        )
        if isinstance(value, torch.Tensor)
        else aot.size_hint(value)
        for value in inputs
        if isinstance(value, (torch.Tensor, *aot.SYMBOLIC))
    ]
    device = main_device(dynamo.example_tensors(gm))
    hardware = model_of(device), torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    formulas = sorted(getattr(op, "__name__", "") for op in flop_registry)
    parts = source_digest(), code, shapes, request, global_state(), hardware, formulas
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def source_digest() -> str:
    """Stands for remat's version and cost model, and also notices an edit in a checkout."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def load(key: str) -> Record | None:
    fields = cache_files.read(cache_folder() / f"{key}.json", _VERSION)
    if fields is None:
        return None
    try:
        outcome = fields["outcome"]
        return Record(
            outcome
            and Outcome(
                from_plain(GraphReport, outcome["report"]),
                Usage(**outcome["usage"]),
                outcome["listing"],
                tuple(map(Problem.from_dict, outcome["candidates"])),
            )
        )
    except (KeyError, TypeError, ValueError):
        return None


def save(key: str, record: Record) -> None:
    cache_files.write(cache_folder() / f"{key}.json", _VERSION, asdict(record))
