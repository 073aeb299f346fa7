"""Reads a graph's real peak off the allocations and frees in the code that Inductor generates."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from remat._torch import aot, tree_map
from remat._torch.inductor.events import (
    Alias,
    Allocate,
    Code,
    ColumnSum,
    Event,
    Free,
    Layout,
    LibraryCall,
)
from remat.cost.probe import TensorMeta, operands_of
from remat.cost.scratch import scratch_bytes
from remat.device.model import DeviceModel
from remat.graph import nodes
from remat.passes import offload
from remat.passes.lower import CPU_RNG_STATE_BYTES
from remat.passes.transfers import INCOMING_KEY


@dataclass(frozen=True)
class LiveIns:
    """The memory that is held as a graph starts."""

    model: DeviceModel
    fixed: int = 0  # bytes that stay whatever the graph does
    owned: dict[str, tuple[int, int]] = field(default_factory=dict)  # storage and size, by input

    @property
    def total(self) -> int:
        return self.fixed + distinct_bytes(self.owned.values())


def distinct_bytes(storages: Iterable[tuple[int, int]]) -> int:
    return sum(dict(storages).values())


@dataclass(frozen=True)
class MemoryProfile:
    """A graph's peak and outputs, as an audit finds them."""

    peak: int
    outputs: list[tuple[int, int]]  # the storage and size of each
    code: Code | None = field(default=None, repr=False)  # None if it came from a cache

    @classmethod
    def of(cls, code: Code, live_ins: LiveIns) -> MemoryProfile:
        liveness = _Liveness(live_ins, code.events())
        return cls(max(liveness.memory), list(map(liveness.storage_of, code.outputs)), code)

    @classmethod
    def parse(cls, findings: str) -> MemoryProfile:
        peak, outputs = json.loads(findings)
        return cls(peak, [tuple(output) for output in outputs])


@dataclass
class Auditor:
    """Audits one compile, and asks `builds` whether its kernels are worth building."""

    live_ins: LiveIns
    builds: Callable[[MemoryProfile], bool]
    profile: MemoryProfile | None = None  # once it has seen the code

    def reuse_rule(self, events: Sequence[Event]) -> Callable[[int, int, int], bool]:
        """Returns the rule that a freed buffer may wait for reuse only if the peak does not rise."""
        liveness = _Liveness(self.live_ins, events)
        memory, peak = liveness.memory, max(liveness.memory)

        def may_reuse(freed: int, needed: int, nbytes: int) -> bool:
            idle = slice(liveness.moments[freed], liveness.moments[needed])
            size = self.live_ins.model.allocator.bound(nbytes)
            if max(memory[idle], default=0) + size > peak:
                return False
            memory[idle] = [held + size for held in memory[idle]]
            return True

        return may_reuse

    def conclude(self, code: Code) -> tuple[str, bool]:
        self.profile = profile = MemoryProfile.of(code, self.live_ins)
        return json.dumps([profile.peak, profile.outputs]), self.builds(profile)


class _Liveness:
    """Follows the wrapper's variables, and the storages that each keeps alive."""

    def __init__(self, live_ins: LiveIns, events: Sequence[Event]) -> None:
        self._model = live_ins.model
        self._sizes = dict(live_ins.owned.values())
        self._held = live_ins.total
        self.memory = [self._held]  # while each kernel runs
        self.moments: list[int] = []  # for each event, the next kernel's index in `memory`
        self._variables: dict[str | None, list[int]] = {}
        self._references: Counter[int] = Counter()
        self._next_storage = max([0, *self._sizes]) + 1
        for name, (storage, _) in live_ins.owned.items():
            self._bind(name, [storage])
        for event in events:
            self.moments.append(len(self.memory))
            self._follow(event)
        self.moments.append(len(self.memory))
        self.memory.append(self._held)

    def storage_of(self, name: str | None) -> tuple[int, int]:
        storages = self._variables.get(name)
        return (storages[0], self._sizes[storages[0]]) if storages else (0, 0)

    def _follow(self, event: Event) -> None:
        if isinstance(event, Allocate):
            nbytes = event.nbytes if event.device == self._model.device else 0
            self._bind(event.name, [self._new_storage(nbytes)])
        elif isinstance(event, Alias):
            self._bind(event.name, self._storages(event.sources))
        elif isinstance(event, Free):
            self._release(event.name)
        elif isinstance(event, LibraryCall):
            self._call(event)
        elif isinstance(event, ColumnSum):
            self._follow(event.result)
            self.memory.append(self._held + _summing_bytes(event.partials, self._model))
        else:
            self.memory.append(self._held)

    def _call(self, call: LibraryCall) -> None:
        op = call.node and call.node.target
        if op is offload.RELOAD_WAIT:
            self._release(call.inputs[0])  # its memory passes to the result
        for result in call.results:
            if isinstance(result, Alias) or result.name not in self._variables:
                self._follow(result)
        if call.name is not None:
            self._bind(call.name, self._storages(result.name for result in call.results))
        if call.node is not None and op in (offload.OFFLOAD_START, offload.RELOAD_START):
            self._hold_in_handle(call, call.node)
        self.memory.append(self._held + _scratch(call, self._model))

    def _hold_in_handle(self, call: LibraryCall, node: fx.Node) -> None:
        """Keeps a tensor in flight alive for as long as the handle of its transfer."""
        if node.target is offload.OFFLOAD_START:
            held = self._storages(call.inputs[:1])
        else:
            held = [self._new_storage(node.meta[INCOMING_KEY])]
        handle = call.results[0].name
        self._bind(handle, self._variables[handle] + held)

    def _storages(self, names: Iterable[str | None]) -> list[int]:
        return [storage for name in names for storage in self._variables.get(name, [])]

    def _new_storage(self, nbytes: int) -> int:
        storage, self._next_storage = self._next_storage, self._next_storage + 1
        self._sizes[storage] = self._model.allocator.bound(nbytes)
        self._held += self._sizes[storage]
        return storage

    def _bind(self, name: str, storages: list[int]) -> None:
        self._references.update(storages)
        self._release(name)
        self._variables[name] = storages

    def _release(self, name: str | None) -> None:
        for storage in self._variables.pop(name, []):
            self._references[storage] -= 1
            if not self._references[storage]:
                self._held -= self._sizes[storage]


def _scratch(call: LibraryCall, model: DeviceModel) -> int:
    """Returns a kernel's scratch space at the strides that Inductor chose, not the traced ones."""
    node = call.node
    if node is None or node.op != "call_function" or nodes.is_view(node):
        return 0
    if node.target in (aot.run_and_save_rng_state, aot.run_with_rng_state):
        return _replay_scratch(node, model)
    given = [TensorMeta(*layout) for layout in call.layouts]

    def operand(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        traced = TensorMeta.of(value)
        twin = next((s for s in given if (s.size, s.dtype) == (traced.size, traced.dtype)), None)
        if twin is not None:
            given.remove(twin)
        return replace(traced, stride=twin.stride) if twin else traced

    return scratch_bytes(node, model, tree_map(operand, operands_of(node)))


def _replay_scratch(node: fx.Node, model: DeviceModel) -> int:
    replays = node.target is aot.run_with_rng_state
    args, kwargs = operands_of(node)
    inner = _lone_node(args[replays], node.meta["val"] if replays else node.meta["val"][1])
    state = 0 if model.is_gpu else CPU_RNG_STATE_BYTES
    return scratch_bytes(inner, model, (args[replays + 1 :], kwargs)) + state


def _summing_bytes(partials: Layout, model: DeviceModel) -> int:
    """Returns the scratch space of a sum over rows, and its result before that is cast."""
    with aot.outside_tracing():
        total = torch.empty(partials.size[1], dtype=partials.dtype, device="meta")
    node = _lone_node(torch.ops.aten.sum.dim_IntList, total)
    scratch = scratch_bytes(node, model, ((TensorMeta(*partials), [0]), {}))
    return scratch + model.allocator.bound(total.nbytes)


def _lone_node(op: Any, result: Any) -> fx.Node:
    node = fx.Graph().call_function(op, name="lone")
    node.meta["val"] = result
    return node
