"""Keeps on disk what PyTorch's caches leave out: a plan's report, and the memory that it takes."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from remat import cache_files
from remat._torch import dynamo, signature
from remat._torch.settings import global_state
from remat.device.memory import main_device
from remat.device.model import model_of
from remat.report.records import from_plain

_VERSION = 6


@dataclass(frozen=True)
class Cache:
    """The records of one graph. A record that is missing or damaged is a miss."""

    key: str | None  # None if nothing is to be kept

    @classmethod
    def of(cls, gm: fx.GraphModule, inputs: Sequence[Any]) -> "Cache":
        """Returns the cache for a graph with these inputs, under the present settings."""
        code = [module.code for module in gm.modules() if isinstance(module, fx.GraphModule)]
        shapes = signature.of_inputs(gm, inputs), signature.of_constants(gm)
        device = main_device(dynamo.example_tensors(gm))
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        formulas = sorted(getattr(op, "__name__", "") for op in flop_registry)
        hardware = model_of(device), card
        return cls(source_digest()).under(code, shapes, global_state(), hardware, formulas)

    def under(self, *parts: object) -> "Cache":
        """Returns the cache for what also depends on these parts."""
        text = re.sub(r" object at 0x\w+", "", repr((self.key, parts)))  # as of a default device
        return Cache(self.key and hashlib.sha256(text.encode()).hexdigest())

    def load(self, kind: Any) -> list[Any]:
        """Returns a list of the one record, or an empty list."""
        fields = self.key and cache_files.read(self._path(), _VERSION)
        if not fields or fields.get("digest") != self._digest(fields.get("record")):
            return []
        try:
            return [from_plain(kind, fields["record"])]
        except (KeyError, TypeError):
            return []

    def save(self, record: Any) -> None:
        if self.key:
            plain = asdict(record) if is_dataclass(record) else record  # type: ignore[arg-type]
            cache_files.write(
                self._path(), _VERSION, {"record": plain, "digest": self._digest(plain)}
            )

    def remembered(self, kind: Any, compute: Callable[[], Any]) -> Any:
        """Returns the record, which is computed and saved if there is none."""
        if not (found := self.load(kind)):
            found.append(compute())
            self.save(found[0])
        return found[0]

    def _digest(self, plain: Any) -> str:
        """Returns what shows that a file still holds the record that was saved under this key."""
        return hashlib.sha256(json.dumps([self.key, plain]).encode()).hexdigest()

    def _path(self) -> Path:
        return dynamo.cache_folder() / f"{self.key}.json"


@functools.cache
def source_digest() -> str:
    """Returns a digest of remat's source, which stands for its version and its cost model."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
