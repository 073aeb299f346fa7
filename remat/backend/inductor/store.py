"""Keeps what PyTorch's caches leave out: a graph's report, and the target its plan was made for."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx

from remat._torch import aot
from remat._torch.inductor import cache_dir, global_state
from remat.graph.origins import Site
from remat.plan.budget import Budget
from remat.report.records import GraphReport

_VERSION = 1


@dataclass(frozen=True)
class Record:
    report: GraphReport | None  # None if the graph has no backward


def digest(gm: fx.GraphModule, inputs: Sequence[Any], sites: list[Site], budget: Budget) -> str:
    """Everything that a plan depends on. A policy is here by its answers, not by its name."""
    code = [module.code for module in gm.modules() if isinstance(module, fx.GraphModule)]
    shapes = [
        (value.shape, value.dtype, value.device, value.requires_grad, type(value).__name__)
        if isinstance(value, torch.Tensor)
        else aot.concrete(value)
        for value in inputs
        if isinstance(value, (torch.Tensor, *aot.SYMBOLIC))
    ]
    parts = source_digest(), code, shapes, sites, budget, global_state()
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def source_digest() -> str:
    """Stands for remat's version and cost model, and also notices an edit in a checkout."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def load(key: str) -> Record | None:
    """A record that is missing or damaged is a cache miss."""
    try:
        fields = json.loads(_path(key).read_text())
        if fields["version"] != _VERSION:
            return None
        return Record(fields["report"] and GraphReport.from_dict(fields["report"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save(key: str, record: Record) -> None:
    """Written whole or not at all, since ranks may share the folder."""
    with contextlib.suppress(OSError):
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=_path(key).parent, delete=False) as file:
            json.dump({"version": _VERSION, **asdict(record)}, file)
        os.replace(file.name, _path(key))


def _path(key: str) -> Path:
    return Path(cache_dir()) / "remat" / f"{key}.json"
