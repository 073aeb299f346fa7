"""Reads a graph's real peak off the allocations and frees in the code that Inductor generates."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import fx

from remat._torch import aot, tree_leaves, tree_map
from remat._torch.inductor import V, buffer_bytes, concrete, ir, wrapper
from remat.graph import nodes, offload
from remat.graph.courier import INCOMING_KEY
from remat.graph.lower import CPU_RNG_STATE_BYTES
from remat.graph.scratch import Spec, scratch_bytes

_MARKER = "# remat footprint: "
_FREES = (wrapper.FreeLine, wrapper.FreeIfNotReusedLine)


@dataclass(frozen=True)
class Holdings:
    """What a graph starts with."""

    device: str
    fixed: int = 0  # bytes that stay whatever the graph does
    owned: dict[str, tuple[int, int]] = field(default_factory=dict)  # storage and size, by input

    @property
    def total(self) -> int:
        return self.fixed + distinct_bytes(self.owned.values())


def distinct_bytes(storages: Iterable[tuple[int, int]]) -> int:
    return sum(dict(storages).values())


@dataclass(frozen=True)
class Footprint:
    peak: int
    outputs: list[tuple[int, int]]  # the storage and size of each

    @classmethod
    def read(cls, source: str) -> Footprint | None:
        """The footprint travels in the generated code, and so through every cache with it."""
        match = re.search(f"^{_MARKER}(.*)$", source, re.MULTILINE)
        if not match:
            return None
        fields = json.loads(match[1])
        return cls(fields["peak"], [tuple(output) for output in fields["outputs"]])


class _Ran(wrapper.WrapperLine):
    """Marks the point in the code at which a kernel has run and nothing is freed yet."""

    def __init__(self, node: Any) -> None:
        self.node = node

    def codegen(self, code: Any) -> None:
        pass


def watch(holdings: Holdings, found: Callable[[Footprint], None]) -> None:
    """Audit the graph being scheduled. `found` is called before any kernel is built."""
    graph = V.graph
    scheduler, code = graph.scheduler, graph.wrapper_code
    free_buffers, plan_memory = scheduler.free_buffers, code.run_wrapper_ir_passes

    def mark_and_free() -> None:
        code.writeline(_Ran(scheduler.current_node))
        free_buffers()

    def plan_and_audit(is_inference: bool) -> None:
        _reuse_only_below_the_peak(code.lines, _Ledger(holdings, code.lines))
        plan_memory(is_inference)
        ledger = _Ledger(holdings, code.lines)
        footprint = Footprint(
            max(ledger.memory), [ledger.storage_of(o) for o in graph.graph_outputs]
        )
        code.header.writeline(_MARKER + json.dumps(asdict(footprint)))
        found(footprint)

    scheduler.free_buffers, code.run_wrapper_ir_passes = mark_and_free, plan_and_audit


def _reuse_only_below_the_peak(lines: list[Any], ledger: _Ledger) -> None:
    """A buffer that waits to be reused is still held. Inductor's own test of that ignores scratch."""
    memory, peak = ledger.memory, max(ledger.memory)
    moments = dict(zip(map(id, lines), ledger.moments, strict=True))

    def decide_for(allocation: Any) -> Callable[[Any, int], bool]:
        def should_reuse(free: Any, size: int) -> bool:
            idle = slice(moments[id(free)], moments[id(allocation)])
            if max(memory[idle], default=0) + size > peak:
                return False
            memory[idle] = [held + size for held in memory[idle]]
            return True

        return should_reuse

    for line in lines:
        if hasattr(line, "should_reuse_buffer"):
            line.should_reuse_buffer = decide_for(line)


class _Ledger:
    """Follows the wrapper's variables, and the storages that each keeps alive."""

    def __init__(self, holdings: Holdings, lines: list[Any]) -> None:
        self.device = torch.device(holdings.device)
        self.sizes = dict(holdings.owned.values())
        self.held = holdings.total
        self.memory = [self.held]  # while each kernel runs
        self.moments: list[int] = []  # for each line, the next kernel's index in `memory`
        self._variables: dict[str, list[int]] = {}
        self._references: Counter[int] = Counter()
        self._next_storage = max(self.sizes, default=0) + 1
        self._ran: set[int] = set()
        for name, (storage, _) in holdings.owned.items():
            self._bind(name, [storage])
        for line in lines:
            self.moments.append(len(self.memory))
            self._follow(line)

    def storage_of(self, output: Any) -> tuple[int, int]:
        name = output.maybe_get_name() if isinstance(output, ir.IRNode) else None
        storages = self._variables.get(name or "")
        return (storages[0], self.sizes[storages[0]]) if storages else (0, 0)

    def _follow(self, line: Any) -> None:
        if isinstance(line, _Ran):
            first_time = line.node is not None and id(line.node) not in self._ran
            self._ran.add(id(line.node))
            scratch = self._run(line.node.node) if first_time and line.node.is_extern() else 0
            self.memory.append(self.held + scratch)
        elif isinstance(line, wrapper.AllocateLine):
            if line.node.get_name() not in V.graph.removed_buffers:
                self._allocate(line.node)
        elif isinstance(line, (wrapper.ReuseLine, wrapper.ReinterpretLine)):
            self._bind(line.reused_as.get_name(), self._variables.get(line.node.get_name(), []))
            if getattr(line, "delete_old", False):
                self._release(line.node.get_name())
        elif isinstance(line, _FREES) and not getattr(line, "is_reused", False):
            self._release(line.node.get_name())

    def _run(self, kernel: Any) -> int:
        """Account for what a library kernel allocates itself. Returns its scratch space."""
        if isinstance(kernel, ir.MultiOutput):
            return 0
        node = getattr(kernel, "fx_node", None)
        if getattr(node, "target", None) is offload.ARRIVE:
            self._release(kernel.inputs[0].get_name())  # its memory passes to the result
        aliased = [*kernel.get_inputs_that_alias_output(), *kernel.get_mutation_names()]
        results = tree_leaves(getattr(kernel, "outputs", None) or kernel)
        storages = []
        for result in (r for r in results if isinstance(r, ir.Buffer)):
            name = result.get_name()
            if aliased and not _returns_new_tensors(kernel):
                self._bind(name, [s for alias in aliased for s in self._variables.get(alias, [])])
            elif name not in self._variables and result.has_tensor_output():
                self._allocate(result)
            storages += self._variables.get(name, [])
        if kernel.get_name() not in self._variables:
            self._bind(kernel.get_name(), storages)
        for result in results:
            if isinstance(result, ir.MultiOutput) and result.get_name() in V.graph.removed_buffers:
                self._release(result.get_name())
        if node is not None and node.target in (offload.SEND, offload.FETCH):
            self._hold_in_ticket(kernel, node, results[0].get_name())
        return _scratch(kernel, self.device)

    def _hold_in_ticket(self, kernel: Any, node: fx.Node, ticket: str) -> None:
        """A tensor in flight lives as long as the ticket of its transfer."""
        if node.target is offload.SEND:
            held = self._variables.get(kernel.inputs[0].get_name(), [])
        else:
            held = [self._new_storage(node.meta[INCOMING_KEY])]
        self._bind(ticket, self._variables[ticket] + held)

    def _allocate(self, buffer: Any) -> None:
        size = buffer_bytes(buffer) if buffer.get_device() == self.device else 0
        self._bind(buffer.get_name(), [self._new_storage(size)])

    def _new_storage(self, size: int) -> int:
        storage, self._next_storage = self._next_storage, self._next_storage + 1
        self.sizes[storage] = size
        self.held += size
        return storage

    def _bind(self, name: str, storages: list[int]) -> None:
        self._references.update(storages)
        self._release(name)
        self._variables[name] = storages

    def _release(self, name: str) -> None:
        for storage in self._variables.pop(name, []):
            self._references[storage] -= 1
            if not self._references[storage]:
                self.held -= self.sizes[storage]


def _returns_new_tensors(kernel: Any) -> bool:
    """An op that mutates an argument may still return tensors of its own."""
    return isinstance(kernel, ir.FallbackKernel) and bool(
        kernel.get_mutation_names() or kernel.mutation_names
    )


def _scratch(kernel: Any, device: torch.device) -> int:
    """Measured with the strides that Inductor chose, which need not be the traced ones."""
    node = getattr(kernel, "fx_node", None)
    if not isinstance(node, fx.Node) or node.op != "call_function" or nodes.is_view(node):
        return 0
    if node.target in (aot.run_and_save_rng_state, aot.run_with_rng_state):
        return _replay_scratch(node, device)
    given = [
        _spec(value)
        for value in kernel.inputs
        if isinstance(value, ir.IRNode) and value.has_tensor_output()
    ]

    def operand(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        traced = Spec.of(value)
        twin = next((s for s in given if (s.size, s.dtype) == (traced.size, traced.dtype)), None)
        if twin is not None:
            given.remove(twin)
        return twin or traced

    operands = fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
    return scratch_bytes(node, device, tree_map(operand, operands))


def _replay_scratch(node: fx.Node, device: torch.device) -> int:
    replays = node.target is aot.run_with_rng_state
    op, *args = node.args[replays:]
    inner = fx.Node(fx.Graph(), node.name, "call_function", op, (), {})  # type: ignore[arg-type]
    inner.meta["val"] = node.meta["val"] if replays else node.meta["val"][1]
    operands = fx.node.map_arg((tuple(args), node.kwargs), lambda arg: arg.meta.get("val"))
    return scratch_bytes(inner, device, operands) + CPU_RNG_STATE_BYTES


def _spec(value: Any) -> Spec:
    size, stride = (tuple(map(concrete, exprs)) for exprs in (value.get_size(), value.get_stride()))
    return Spec(size, stride, value.get_dtype(), value.get_device())
