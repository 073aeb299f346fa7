"""Compiles the bodies of loops over slices. Each is a graph of its own, so no slices can be fused."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from remat._torch import aot, inductor
from remat._torch.inductor.draws import lower_as_a_draw
from remat.chunking.axis import FIRST, LAST, LENGTH
from remat.chunking.body import bytes_beside, trace_body
from remat.chunking.configs import kinds_of_slice, loop_of
from remat.chunking.draws import RANDOM_AT
from remat.chunking.loop import Loop, Values, parse
from remat.chunking.run import define_loop_op
from remat.compile.inductor.audit import LiveIns
from remat.compile.inductor.steered import compile_steered
from remat.device.model import model_of
from remat.graph import nodes


@dataclass(frozen=True)
class _Kernels:
    run: Any
    sizes: inductor.Sizes  # that they were compiled for, and hold for
    peak: int


class _Body:
    """A loop's compiled body. If its slices differ in length, one compile serves them all."""

    def __init__(self, loop: Loop, builds: bool = True) -> None:
        self._loop, self._builds = loop, builds
        self._compiled: dict[tuple[int, ...], _Kernels] = {}
        self._chosen: dict[tuple[int, ...], _Kernels] = {}

    def __call__(self, values: Values, operands: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        key = tuple(values.values())
        if key not in self._chosen:
            valid = (each for each in self._compiled.values() if each.sizes.admit(values))
            self._chosen[key] = self._compiled.get(key) or next(valid, None) or self.compile(values)
        kernels = self._chosen[key]
        return kernels.run([*(values[symbol] for symbol in kernels.sizes.free), *operands])

    def compile(self, values: Values) -> _Kernels:
        key = tuple(values.values())
        if key not in self._compiled:
            self._compiled[key] = inductor.run_in_clean_thread(lambda: self._compile(values))
        return self._compiled[key]

    def _compile(self, values: Values) -> _Kernels:
        loop, model = self._loop, model_of(self._loop.results[0].device)
        is_even = not loop.symbols and loop.length % values[LENGTH] == 0
        sizes = inductor.Sizes(values, fixed=values if is_even else (FIRST, LAST))
        with aot.fake_mode_scope(sizes.fake_mode):
            body = trace_body(loop, sizes.values, model)
        largest = max(map(nodes.nbytes, body.graph.nodes))
        beside = bytes_beside(loop, values, body.graph, model)
        inputs = [node.meta["val"] for node in body.graph.find_nodes(op="placeholder")]
        key, builds = f"{values} {self._builds}", lambda profile: self._builds
        run, profile = compile_steered(
            body, inputs, LiveIns(model), largest, builds, key, is_inference=True
        )
        return _Kernels(run, sizes, beside + profile.peak)


_body_of = functools.cache(_Body)
COMPILED = define_loop_op("sliced_by_inductor", _body_of)
lower_as_a_draw(RANDOM_AT)


def audited_scratch(node: fx.Node, description: str, longest: int, builds: bool = True) -> int:
    """Returns what a loop really takes with slices of this length, by compiling its body."""
    loop, sizes = parse(description), loop_of(node)[1]
    body = _body_of(loop) if builds else _body_of(loop, builds=False)
    return max(body.compile(each.values).peak for each in kinds_of_slice(loop, sizes, longest))
