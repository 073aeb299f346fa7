"""Writes a plan's transfers into the graph that is being emitted."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from remat._torch import aot
from remat.cost.scratch import SCRATCH_KEY
from remat.graph import nodes
from remat.passes import offload
from remat.passes.lower import Lowered
from remat.plan.transfers import TransferSchedule

aten = torch.ops.aten

INCOMING_KEY = "remat_incoming"  # on a `reload_start`: the bytes that its handle holds


class OffloadEmitter:
    """Emits transfers. `add(op, args, kwargs, name, meta)` appends a node; `latest` has the copies."""

    def __init__(
        self,
        lowered: Lowered,
        transfers: TransferSchedule,
        add: Callable[..., fx.Node],
        latest: dict[fx.Node, fx.Node],
    ) -> None:
        self._lowered, self._add, self._latest = lowered, add, latest
        self._due: defaultdict[int, list[tuple[Callable[[fx.Node], None], Any]]] = defaultdict(list)
        for action, moves, moment in (
            (self._offload_start, transfers.sends, "start"),
            (self._offload_wait, transfers.sends, "end"),
            (self._reload_start, transfers.fetches, "start"),
            (self._reload_wait, transfers.fetches, "end"),
        ):
            for move in moves:
                self._due[getattr(move, moment)].append((action, lowered.sources[move.value]))
        self._sent: dict[fx.Node, fx.Node] = {}
        self._handles: dict[fx.Node, fx.Node] = {}
        self._layouts: dict[fx.Node, list[list[Any]]] = {}
        self._incoming: defaultdict[fx.Node, list[fx.Node]] = defaultdict(list)

    def after(self, position: int) -> None:
        for action, node in self._due.pop(position, ()):
            action(node)

    def _offload_start(self, node: fx.Node) -> None:
        sent = self._sent[node] = self._latest[node]
        value = node.meta["val"]
        self._layouts[node] = [
            [self._size(reader, sent, dim, size) for dim, size in enumerate(sizes)]
            for reader, sizes in (
                (aten.sym_size.int, value.shape),
                (aten.sym_stride.int, value.stride()),
            )
        ]
        folder = self._lowered.target.offload.folder_of(self._lowered.joint, node)
        self._handles[node] = self._call(offload.OFFLOAD_START, node, "offloading", sent, folder)
        aot.fix_operand_strides(self._handles[node])

    def _offload_wait(self, node: fx.Node) -> None:
        arguments = self._handles[node], self._sent[node]
        self._handles[node] = self._call(offload.OFFLOAD_WAIT, node, "offloaded", *arguments)

    def _reload_start(self, node: fx.Node) -> None:
        handle = self._call(offload.RELOAD_START, node, "reloading", self._handles[node])
        handle.meta[INCOMING_KEY] = nodes.nbytes(node)
        self._incoming[node].append(handle)

    def _reload_wait(self, node: fx.Node) -> None:
        handle, value = self._incoming[node].pop(0), node.meta["val"]
        arguments = handle, *self._layouts[node], value.dtype, value.device
        self._latest[node] = self._call(offload.RELOAD_WAIT, node, "reloaded", *arguments)

    def _size(self, reader: Any, tensor: fx.Node, dim: int, size: Any) -> fx.Node | int:
        if isinstance(known := aot.expression(size), int):
            return known
        return self._add(reader, (tensor, dim), {}, f"{tensor.name}_size", {"val": size})

    def _call(self, op: Any, node: fx.Node, suffix: str, *args: Any) -> fx.Node:
        with aot.fake_mode_scope(node.meta["val"].fake_mode):
            value = op(*fx.node.map_arg(args, lambda arg: arg.meta["val"]))
        return self._add(op, args, {}, f"{node.name}_{suffix}", {"val": value, SCRATCH_KEY: 0})
