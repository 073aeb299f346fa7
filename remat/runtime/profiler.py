"""Profiles one step, to learn what is held beside the graphs' own tensors at each moment."""

import gc
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from remat._torch import autograd, is_distributed
from remat.device.model import model_of
from remat.plan.allocate import Moment, Span, Trace
from remat.runtime import eager_estimate
from remat.runtime.eager_estimate import Node
from remat.runtime.hook_meter import HookMeter
from remat.runtime.storages import Sample, StorageTracker

# Each of the first calls searches the heap. A step of thousands of calls would take too long.
_ALWAYS_SEARCHED, _THEN_EVERY = 32, 32


@dataclass
class _Moment:
    """A stretch of the step, which holds the most that any of its `samples` did, with their extras."""

    samples: list[tuple[Sample, int]]
    guessed: int = 0
    weights: list[weakref.ref[torch.Tensor]] = field(default_factory=list)  # of a graph beside it
    in_hooks: bool = False
    number: int = field(default_factory=autograd.next_node_number)  # of the first op after it


@dataclass
class _Call:
    start: int
    alive: weakref.ref[Any] | None = None  # for as long as its autograd nodes are
    weights: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    end: int | None = None
    has_backward: bool = False
    retaining: tuple[int, ...] = ()


class StepProfiler:
    """Builds a step's trace from calls in the step's order. It keeps no tensor or node alive."""

    def __init__(self, device: torch.device) -> None:
        self._model = model_of(device)
        self._tracker, self._hooks = StorageTracker(self._model), HookMeter(self._model)
        self._thread = threading.get_ident()
        self._moments: list[_Moment] = []
        self._calls: list[_Call] = []
        self._latest = Sample({}, 0)  # as the last graph returned
        self._walked: set[int] = set()
        self._order: list[Node] | None = None  # backward's nodes, less those that have run
        self._waiting: dict[tuple[Node, int], int] = {}  # gradients for nodes yet to run
        self._leaves: dict[int, weakref.ref[torch.Tensor]] = {}  # that backward has reached, by id
        self._returned: set[int] = set()  # leaves whose gradients `autograd.grad` holds to the end
        self._in_place: set[int] = set()  # leaves whose `.grad` a graph adds to itself
        self._branches: dict[Node, int] = {}  # bytes that eager ops beside the graphs have saved
        self._unplanned = 0  # the highest peak of a graph with no backward, since the last moment

    def before_forward(self, args: Sequence[Any], in_place: Sequence[int]) -> None:
        self._in_place.update(id(args[position]) for position in in_place)
        nodes = list(eager_estimate.ancestors(eager_estimate.makers(args), self._is_unwalked))
        self._walked.update(map(autograd.node_number, nodes))
        if self._calls:
            self._search()
        else:
            self._tracker.begin(lambda node: not self._is_unwalked(node))
        self._tracker.note_operands([*args, *(t for n in nodes for t in autograd.saved_by(n))])
        self._close_dead_calls()
        sample = self._tracker.sample()
        weights = [weakref.ref[torch.Tensor](arg) for arg in args if isinstance(arg, nn.Parameter)]
        guessed = max(eager_estimate.temporaries(nodes, self._model), self._take_unplanned())
        self._moments.append(_Moment([(self._latest, 0), (sample, 0)], guessed, weights))
        self._calls.append(_Call(len(self._moments), weights=weights))
        self._moments.append(_Moment([(sample, 0)]))

    def after_forward(
        self, last: Sequence[Node], alive: weakref.ref[Any], first: int, outputs: Sequence[Any]
    ) -> None:
        """Takes a call's last nodes, and the number of its first. An eager block's are all its own."""
        self._tracker.note(outputs, are_new=True)
        self._calls[-1].alive = alive
        for node in last:
            if autograd.is_compiled_node(node):
                self._tracker.note_saved_by_graph(autograd.saved_by(node))
                self._walked.add(autograd.node_number(node))
            else:
                self._walked.update(range(first, autograd.node_number(node) + 1))
        self._latest = self._tracker.sample()

    def note_unplanned(self, peak: int) -> None:
        self._unplanned = max(self._unplanned, peak)

    def before_backward(self, index: int, tangents: Sequence[Any], *, retains: bool) -> None:
        call, is_first = self._calls[index], self._order is None
        node = autograd.current_node()
        if self._order is None:
            if not self._leaves:
                gc.collect()  # tracing leaves cycles that hold the real tensors of the frames it saw
            roots, wanted = autograd.running_backward(self._thread)
            self._order = eager_estimate.backward_order([node, *roots])[::-1]
            self._returned = set(map(id, wanted))
            self._hooks.watch(eager_estimate.leaves_of(self._order))
            self._close_dead_calls()
        ran = self._pass_over(until=node)
        self._tracker.note(tangents, are_new=True)
        if is_first or is_distributed():  # FSDP's hooks make buffers of their own
            self._search()
        if is_first:
            self._find_branches()
        handed = sum(self._waiting.pop(e) for e in list(self._waiting) if e[0] is node)
        waiting, sample = sum(self._waiting.values()), self._tracker.sample(without=tangents)

        eager = _Moment([(sample, waiting + handed)], weights=call.weights)
        if is_first:
            # The loss may have held both what backward has since freed, and what is still there.
            eager.samples.append((self._latest, waiting + handed))
            both = min(sample.beyond(self._latest), self._latest.beyond(sample))
            loss = eager_estimate.loss_peak(ran, self._model)
            eager.guessed = max(both + max(loss - waiting - handed, 0), self._take_unplanned())
        else:
            eager.samples += self._moments[-1].samples  # with what these ops had saved
            self._guess_temporaries(eager, ran)
        eager.guessed += sum(self._branches.values())
        for op in ran:
            self._branches.pop(op, None)
        beside = [(sample, waiting + self._model.allocator.scalars)]
        self._moments += eager, _Moment(beside, sum(self._branches.values()))
        if retains:
            call.retaining += (len(self._moments) - 1,)
        else:
            call.end, call.has_backward = len(self._moments) - 1, True
        self._send_gradients(node)

    def after_backward(self) -> None:
        ran = self._pass_over(until=None)
        self._latest = self._tracker.sample()
        last = _Moment([(self._latest, 0), *self._moments[-1].samples], 0, self._calls[0].weights)
        self._guess_temporaries(last, ran)
        last.guessed += sum(self._branches.values())
        self._moments.append(last)
        self._order, self._waiting, self._branches = None, {}, {}
        self.close()

    def close(self) -> None:
        """Takes its wrappers off the weights' hooks, however the step has ended."""
        self._hooks.stop()

    def trace(self) -> Trace:
        """Returns the trace of the step so far, in which no backward may be running."""
        spans = (
            Span(c.start, c.end or len(self._moments), c.has_backward, c.retaining)
            for c in self._calls
        )
        return Trace(tuple(map(self._resolve, self._moments)), tuple(spans))

    @property
    def weights(self) -> list[torch.Tensor]:
        """Returns the weights that the step trains."""
        return [leaf for ref in self._leaves.values() if isinstance(leaf := ref(), nn.Parameter)]

    @property
    def weight_bytes(self) -> int:
        """Returns the bytes of the weights that this rank trains."""
        ranks = torch.distributed.get_world_size() if is_distributed() else 1
        return sum(w.nbytes // (ranks if autograd.is_resharded(w) else 1) for w in self.weights)

    def _find_branches(self) -> None:
        """Counts what was saved by eager ops that ran before a graph, and do not lead to one."""
        counted: set[int] = set()
        for node in (n for n in self._order or () if not autograd.is_leaf(n)):
            if self._is_unwalked(node) and not autograd.is_compiled_node(node):
                sizes = self._tracker.unknown(autograd.saved_by(node))
                self._branches[node] = saved = sum(sizes[key] for key in sizes.keys() - counted)
                counted.update(sizes)
                for moment in self._moments:
                    moment.guessed += saved * (moment.number > autograd.node_number(node))

    def _guess_temporaries(self, moment: _Moment, ran: list[Node]) -> None:
        ops = eager_estimate.temporaries(ran, self._model)
        hooks = self._hooks.peak(eager_estimate.leaves_of(ran))
        moment.guessed, moment.in_hooks = max(ops, hooks), hooks > ops

    def _take_unplanned(self) -> int:
        peak, self._unplanned = self._unplanned, 0
        return peak

    def _resolve(self, moment: _Moment) -> Moment:
        held = self._tracker.held
        totals = ((held(sample) + more, sample.gradient_bytes) for sample, more in moment.samples)
        seen, gradients = max(totals, key=sum)
        carried = (self._tracker.carried(sample, self._leaves) for sample, _ in moment.samples)
        # FSDP gathers weights, and scatters their gradients, through two buffers of their size.
        weights = (weight for ref in moment.weights if (weight := ref()) is not None)
        gathered = sum(weight.nbytes for weight in weights if autograd.is_resharded(weight))
        buffers = 2 * self._model.allocator.bound(gathered)
        return Moment(seen, gradients, moment.guessed + buffers, max(carried), moment.in_hooks)

    def _pass_over(self, until: Node | None) -> list[Node]:
        """Accounts for the nodes that backward has run before `until`, and returns them."""
        ran: list[Node] = []
        while self._order and (node := self._order.pop()) is not until:
            ran.append(node)
            self._send_gradients(node)
            if (leaf := eager_estimate.leaf_of(node)) is not None:
                self._leaves[id(leaf)] = weakref.ref(leaf)
        done = {node for node in ran if id(eager_estimate.leaf_of(node)) not in self._returned}
        self._waiting = {edge: size for edge, size in self._waiting.items() if edge[0] not in done}
        ran = [node for node in ran if not self._is_added_in_place(node)]
        self._tracker.note_gradients(leaf.grad for leaf in eager_estimate.leaves_of(ran))
        return ran

    def _send_gradients(self, node: Node) -> None:
        is_compiled = autograd.is_compiled_node(node)
        for edge in node.next_functions:
            if edge[0] is not None and not (is_compiled and self._is_added_in_place(edge[0])):
                self._waiting[edge] = eager_estimate.edge_bytes(edge, self._model)

    def _is_added_in_place(self, node: Node) -> bool:
        return id(eager_estimate.leaf_of(node)) in self._in_place

    def _close_dead_calls(self) -> None:
        for call in self._calls:
            if call.end is None and (call.alive is None or call.alive() is None):
                call.end = len(self._moments) + 1

    def _is_unwalked(self, node: Node) -> bool:
        return autograd.node_number(node) not in self._walked

    def _search(self) -> None:
        count = len(self._moments) // 2
        if count < _ALWAYS_SEARCHED or count % _THEN_EVERY == 0 or is_distributed() or self._order:
            self._tracker.search()
