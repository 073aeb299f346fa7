"""Compiles the bodies of loops over slices. Each is a graph of its own, so no slices can be fused."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from remat._torch import aot, inductor
from remat.chunking.axis import FIRST, LAST
from remat.chunking.body import product_bytes, products, trace_body
from remat.chunking.configs import kinds_of_slice, loop_of
from remat.chunking.loop import Loop, Values, define_loop_op
from remat.compile.inductor.audit import LiveIns, distinct_bytes
from remat.compile.inductor.steered import compile_steered
from remat.device.model import model_of
from remat.graph import nodes
from remat.plan.problem import ChunkConfig


@dataclass(frozen=True)
class _Kernels:
    run: Any
    sizes: inductor.Sizes  # that they were compiled for, and hold for
    peak: int


class _Body:
    """A slice's length is symbolic, so one compile serves every cut and every length of the axis."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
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
        sizes = inductor.Sizes(values, fixed=(FIRST, LAST))
        with aot.fake_mode_scope(sizes.fake_mode):
            body = trace_body(self._loop, sizes.values)
            added = list(products(self._loop, body.graph))
        largest = max(map(nodes.nbytes, body.graph.find_nodes(op="output")[0].all_input_nodes))
        model = model_of(self._loop.results[0].device)
        run, profile = compile_steered(
            body,
            [node.meta["val"] for node in body.graph.find_nodes(op="placeholder")],
            LiveIns(model),
            expected_peak=largest,
            sizes={str(symbol): value for symbol, value in values.items()},
            is_inference=True,
        )
        product = max((product_bytes(each, model) for each in added), default=0)
        adding = distinct_bytes(profile.outputs) + product
        return _Kernels(run, sizes, max(profile.peak, adding))


_body_of = functools.cache(_Body)
COMPILED = define_loop_op("sliced_by_inductor", _body_of)


def audited_scratch(node: fx.Node, config: ChunkConfig) -> int:
    """What a loop really takes. This compiles its body."""
    loop, sizes = loop_of(node)
    slices = kinds_of_slice(loop, sizes, config.longest)
    return max(_body_of(loop).compile(each.values).peak for each in slices)
