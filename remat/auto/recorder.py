"""Records every op and every storage of one eager step, in both passes. It keeps no tensor alive."""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from remat._torch import SAC_IGNORED_OPS, autograd, inner_tensors, is_view_op, tree_leaves
from remat.auto.kernels import Kernel
from remat.device.model import DeviceModel
from remat.eager.modes import Mode, tensors_in
from remat.eager.state.reachable import ReachableState
from remat.eager.state.tensors import is_copied
from remat.eager.switches import local
from remat.plan.objective import UNLIMITED
from remat.policy.answers import Answer
from remat.policy.source import user_line

OpKey = tuple[Any, int]
"""An op, and how often it has run before in the same call of a block."""

_READS_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@dataclass(eq=False)
class Storage:
    """Memory that the step holds from one tick until just before another."""

    size: int
    born: int
    died: int = UNLIMITED
    is_replayed: bool = False
    is_gradient: bool = False  # of a weight


@dataclass(eq=False)
class Tick:
    """One op, or a moment between two."""

    kernel: Kernel | None = None
    key: OpKey | None = None
    reads: list[Storage] = field(default_factory=list)
    makes: list[Storage] = field(default_factory=list)
    writes: list[Storage] = field(default_factory=list)
    node: int = 0  # the number of the autograd node that runs it, in backward
    is_replayed: bool = False
    guessed: int = 0  # for the temporaries of ops that ran unseen just before
    source: str = ""


class Part(NamedTuple):
    """One call of a block's child."""

    ticks: range
    inputs: list[Storage]


@dataclass(eq=False)
class BlockCall:
    """One call of a block."""

    path: str
    inputs: list[Storage]
    copied: int  # the bytes of its small state, of which a region holds a copy
    copied_inputs: int  # likewise, but only during forward
    nodes: range = range(0)  # the numbers of the autograd nodes that it made
    parts: list[Part] = field(default_factory=list)
    saves: dict[Storage, int] = field(default_factory=dict)  # each until the node with this number
    saved_at: list[tuple[int, Storage]] = field(default_factory=list)  # before which tick
    last_save: int = 0  # the first tick that a replay does not need
    answers: dict[OpKey, Answer] = field(default_factory=dict)  # of the user's policy
    reads_data: bool = False  # so that its sizes or its branches may change from step to step


@dataclass
class Stretch:
    """The ticks from `start` on in which one pass of a block runs, or the code between blocks."""

    start: int
    call: BlockCall | None = None
    is_backward: bool = False


class Recorder(Mode):
    """Is entered around the model's forward, and pushed for each node of backward."""

    def __init__(self, model: DeviceModel) -> None:
        super().__init__()
        self.model, self.ticks, self.stretches = model, [Tick()], [Stretch(0)]
        self.storages: list[Storage] = []
        self.calls: list[BlockCall] = []
        self.has_sizes_from_data = False
        self._known: dict[int, tuple[weakref.ref[Any], Storage]] = {}
        self._counts: Counter[Any] = Counter()
        self._node = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = tensors_in(args, kwargs)
        given = {id(s): s for s in self._memory(operands)}
        result = func(*args, **kwargs)
        if func not in SAC_IGNORED_OPS and not is_view_op(func):
            made = (s for s in self._memory(tree_leaves(result)) if id(s) not in given)
            tick = Tick(Kernel.of(func, args, kwargs, result), (func, self._counts[func]))
            tick.reads = self.find(operands)
            tick.writes = self.find(autograd.written_by(func, args, kwargs))
            tick.makes = [self._add(storage, len(self.ticks)) for storage in made]
            tick.node, tick.is_replayed = self._node, local.recomputing
            self._counts[func] += 1
            self.ticks.append(tick)
            tags = getattr(func, "tags", ())
            self.has_sizes_from_data |= torch.Tag.dynamic_output_shape in tags
            if (call := self.stretches[-1].call) and not self.stretches[-1].is_backward:
                call.reads_data |= not _READS_DATA.isdisjoint(tags)
                tick.source = user_line()
        return result

    def begin_block(self, module: nn.Module, path: str, inputs: list[object]) -> BlockCall:
        others = [each for each in inputs if not isinstance(each, torch.Tensor)]
        state = (tensor for _, tensor in ReachableState(module, others).tensors)
        call = BlockCall(path, self.find(inputs), self._copies(state), self._copies(inputs))
        self.calls.append(call)
        self._counts.clear()
        self._begin(call, is_backward=False)
        return call

    def end_block(self, nodes: range) -> None:
        self.calls[-1].nodes = nodes
        self._begin(None, is_backward=False)

    @contextlib.contextmanager
    def part(self, inputs: Iterable[object]) -> Iterator[None]:
        """Runs around a child of the present block. A tick at each end keeps its saves apart."""
        start, found = len(self.ticks), self.find(inputs)
        self.ticks.append(Tick())
        yield
        self.ticks.append(Tick())
        self.calls[-1].parts.append(Part(range(start + 1, len(self.ticks)), found))

    def note_saved(self, tensor: torch.Tensor) -> None:
        """Notes that autograd wants a tensor, which a region has dropped."""
        if (call := self.stretches[-1].call) and not self.stretches[-1].is_backward:
            call.last_save = len(self.ticks)
            for storage in self.find([tensor]):
                call.saved_at.append((len(self.ticks), storage))
                call.saves.setdefault(storage, autograd.next_node_number() - 1)

    @autograd.hidden_from_dynamo
    def before_node(self, gradients: Iterable[object]) -> None:
        """Records the node that backward has come to. A weight's own goes with the node before it."""
        node = autograd.current_node()
        if not autograd.is_leaf(node):
            self._node = autograd.node_number(node)
            call = next((each for each in self.calls if self._node in each.nodes), None)
            if call is not self.stretches[-1].call or not self.stretches[-1].is_backward:
                self._begin(call, is_backward=True)
        self.note(gradients)
        autograd.push_mode_for_this_node(self)

    def begin_backward(self, guessed: int) -> None:
        self._begin(None, is_backward=True)
        self.ticks[-1].guessed = guessed

    def end_backward(self) -> None:
        self._begin(None, is_backward=False)

    def note(self, tensors: Iterable[object], *, since: int | None = None) -> list[Storage]:
        """Counts tensors that were made unseen: just now, or at an earlier tick."""
        born = len(self.ticks) - 1 if since is None else since
        return [self._add(storage, born) for storage in self._memory(tensors)]

    def find(self, tensors: Iterable[object]) -> list[Storage]:
        known = (self._known.get(id(storage)) for storage in self._memory(tensors))
        return list(dict.fromkeys(entry[1] for entry in known if entry))

    def close(self, gradients: Iterable[object], *, has_hooks: bool) -> None:
        """Ends the step. What the weights' hooks have made and kept is an optimizer's state."""
        for storage in self.find(gradients):
            storage.is_gradient = True
        first = next((each.start for each in self.stretches if each.is_backward), UNLIMITED)
        lasting = (storage for _, storage in self._known.values() if storage.born > first)
        for storage in lasting:
            storage.size *= storage.is_gradient or not has_hooks
        self._known.clear()

    def _copies(self, values: Iterable[object]) -> int:
        return sum(
            self.model.allocator.bound(t.nbytes) for t in inner_tensors(values) if is_copied(t)
        )

    def _begin(self, call: BlockCall | None, *, is_backward: bool) -> None:
        self.stretches.append(Stretch(len(self.ticks), call, is_backward))
        self.ticks.append(Tick(node=self._node))

    def _add(self, memory: torch.UntypedStorage, born: int) -> Storage:
        if (key := id(memory)) not in self._known:
            storage = Storage(self.model.allocator.bound(memory.nbytes()), born)
            storage.is_replayed, known, ticks = local.recomputing, self._known, self.ticks

            def on_death(_: object) -> None:
                storage.died = len(ticks)
                known.pop(key, None)

            known[key] = weakref.ref(memory, on_death), storage
            self.storages.append(storage)
        return self._known[key][1]

    def _memory(self, values: Iterable[object]) -> list[torch.UntypedStorage]:
        here = (tensor for tensor in inner_tensors(values) if tensor.device == self.model.device)
        return [tensor.untyped_storage() for tensor in here]
