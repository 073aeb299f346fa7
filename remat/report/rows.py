"""Groups a graph's tensors and loops into the rows of its table."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from remat.budget import format_bytes
from remat.report.records import GraphReport, SliceReport, TensorReport

HEADER = ("module", "op", "action", "count", "size", "reason", "source")
RIGHT_ALIGNED = {"count", "size"}

_MOST_SHOWN = 12
_LEAST_SHARE = 0.005  # of all the tensors' bytes, below which a row is not shown at first
_FIRST_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Row(NamedTuple):
    module: str
    op: str
    action: str
    number: int
    bytes: int
    reason: str
    source: str

    @classmethod
    def of_tensor(cls, tensor: TensorReport) -> Row:
        action = tensor.action if tensor.recomputes < 2 else f"{tensor.action} x{tensor.recomputes}"
        if tensor.action != "recomputed" and tensor.recomputes:
            action = f"{tensor.action}, recomputed x{tensor.recomputes}"
        op = tensor.op or re.sub(r"_\d+$", "", tensor.name)
        return cls(tensor.module, op, action, 1, tensor.bytes, tensor.reason, tensor.source)

    @classmethod
    def of_loop(cls, loop: SliceReport) -> Row:
        action = f"sliced in {loop.slices}"
        return cls(loop.module, loop.op, action, 1, loop.bytes, f"in {loop.when}", loop.source)

    @property
    def cells(self) -> tuple[str, ...]:
        """Returns the text under each name of `HEADER`."""
        size = format_bytes(self.bytes)
        return self.module, self.op, self.action, str(self.number), size, self.reason, self.source


def rows_of(graph: GraphReport) -> list[Row]:
    """Returns the rows in the order of forward. Numbered modules that are treated alike share one."""
    groups = defaultdict(list)
    for row in (*map(Row.of_loop, graph.sliced), *map(Row.of_tensor, graph.tensors)):
        source = PurePath(row.source).name
        groups[family(row.module), short_name(row.op), row.action, row.reason, source].append(row)
    rows = []
    for (_, op, action, reason, source), group in groups.items():
        modules, size = joined([row.module for row in group]), sum(row.bytes for row in group)
        rows.append(Row(modules or "-", op, action, len(group), size, reason, source))
    return rows


def largest_and_rest(graph: GraphReport) -> tuple[list[Row], list[Row]]:
    """Returns the rows that matter and the others, each from the largest down."""
    rows = sorted(rows_of(graph), key=lambda row: -row.bytes)
    least = _LEAST_SHARE * sum(tensor.bytes for tensor in graph.tensors)
    shown = min(sum(row.bytes >= least for row in rows), _MOST_SHOWN)
    return rows[:shown], rows[shown:]


def short_name(op: str) -> str:
    return op.removeprefix("aten.").removesuffix(".default").removeprefix("_scaled_dot_product_")


def family(module: str) -> tuple[str, ...]:
    """Returns what a module's path shares with those of the same part of other blocks."""
    return tuple(_FIRST_NUMBER.split(module, maxsplit=1))


def joined(modules: Sequence[str]) -> str:
    """Names a family's modules: `h.0.mlp`, `h.1.mlp` and `h.3.mlp` become `h.{0-1,3}.mlp`."""
    paths = [path.split(".") for path in dict.fromkeys(modules)]
    if len(paths) == 1:
        return modules[0]
    position = next(i for i, part in enumerate(paths[0]) if part.isdecimal())
    numbers = {int(path[position]) for path in paths}
    firsts = sorted(n for n in numbers if n - 1 not in numbers)
    lasts = sorted(n for n in numbers if n + 1 not in numbers)
    spans = [f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    return ".".join([*paths[0][:position], "{" + ",".join(spans) + "}", *paths[0][position + 1 :]])
