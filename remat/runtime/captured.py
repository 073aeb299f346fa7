"""A graph that can be compiled again, for another plan or other sizes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from remat._torch import aot, autograd, default_store, dynamo, inner_tensors
from remat._torch.snapshot import CompileSnapshot, UnmetAssumptionError
from remat.compile.plan import Target
from remat.compile.request import Outcome, Request
from remat.device.memory import main_device
from remat.plan.parts import MinSaved
from remat.policy.fqn import calling_modules
from remat.runtime.menu import Menu, Variant
from remat.runtime.shapes import Shapes, Sizes, covers

COMPILERS = {"inductor": "remat.compile.inductor.compile", "aten": "remat.compile.aten"}


class NoBackwardError(Exception):
    """A graph has turned out to need no gradient, and so no plan."""

    def __init__(self, compiled: Callable[..., Any]) -> None:
        self.compiled = compiled


def compile_with(
    compiler: str, gm: fx.GraphModule, inputs: Sequence[Any], request: Request
) -> tuple[Callable[..., Any], Outcome | None]:
    with aot.planning_for(request.sizes):
        return importlib.import_module(COMPILERS[compiler]).compile_graph(gm, inputs, request)


@dataclass(eq=False)
class CapturedGraph:
    """One of Dynamo's graphs, under one set of the policy's answers."""

    gm: fx.GraphModule
    snapshot: CompileSnapshot
    shapes: Shapes
    compiler: str
    request: Request
    device: torch.device
    weight_bytes: int  # of those that it trains
    has_loss: bool
    may_be_alone: bool  # nothing has shown that the step has other graphs
    original: CapturedGraph | None = (
        None  # the one that Dynamo's own compile was for, if this is its twin
    )

    def __post_init__(self) -> None:
        self._menus: dict[tuple[int, ...], Menu] = {}
        self._traced_inputs: Sequence[Any] | None = None

    @classmethod
    def of(
        cls, gm: fx.GraphModule, inputs: Sequence[Any], compiler: str, request: Request
    ) -> CapturedGraph:
        device = main_device(dynamo.example_tensors(gm))
        trained = [v for v in inputs if isinstance(v, torch.Tensor) and v.requires_grad]
        weights = inner_tensors(v for v in trained if isinstance(v, nn.Parameter))
        results = (
            node.meta.get("example_value") for node in gm.graph.output_node().all_input_nodes
        )
        is_part = (
            dynamo.is_cut_by_graph_break(gm)
            or dynamo.encloses_compiled_code(calling_modules())
            or not all(tensor.is_leaf for tensor in trained)
            or autograd.active_hooks() is not None
            or default_store() is not None  # other ranks, and the memory of FSDP's hooks
        )
        return cls(
            *(gm, CompileSnapshot(inputs), Shapes(gm, inputs), compiler, request, device),
            weight_bytes=sum(weight.nbytes for weight in weights),
            has_loss=any(getattr(r, "requires_grad", False) and r.dim() == 0 for r in results),  # type: ignore[union-attr]
            may_be_alone=not is_part,
        )

    @property
    def first(self) -> Variant:
        return next(v for menu in self._menus.values() for v in menu.variants.values())

    @property
    def fastest(self) -> Variant:
        return self.at(self.shapes.traced).get(None)

    @functools.cached_property
    def steady(self) -> Variant:
        """For calls that a checkpoint may replay, which must save the same tensors each time."""
        return self.lean_covering({}) or self.at(self.shapes.traced).get(MinSaved())

    def at(self, bounds: Sizes) -> Menu:
        key = tuple(bounds.values())
        if key not in self._menus:
            self._menus[key] = Menu(bounds, self.compile)
        return self._menus[key]

    def lean_covering(self, sizes: Sizes) -> Variant | None:
        """One that is compiled already."""
        menus = (menu for menu in self._menus.values() if covers(menu.bounds, sizes))
        return next(filter(None, (menu.variants.get(MinSaved()) for menu in menus)), None)

    def twin(self, request: Request) -> CapturedGraph:
        return replace(self, request=request, may_be_alone=False, original=self)

    @contextlib.contextmanager
    def while_traced(self, inputs: Sequence[Any]) -> Iterator[None]:
        """Compile as part of Dynamo's own compile, so that it checks what is assumed here."""
        self._traced_inputs = inputs
        try:
            yield
        finally:
            self._traced_inputs = None

    def compile(self, target: Target, bounds: Sizes) -> Variant:
        request = replace(self.request, target=target, sizes=bounds)
        if self._traced_inputs is not None:
            run, outcome = compile_with(self.compiler, self.gm, self._traced_inputs, request)
        else:
            run, outcome = self._compile_late(request)
        if outcome is None:
            raise NoBackwardError(run)
        labelled = {self.shapes.labels[name]: size for name, size in bounds.items()}
        return Variant(run, outcome, bounds, labelled)

    def _compile_late(self, request: Request) -> tuple[Callable[..., Any], Outcome | None]:
        compiled, outcome = self.snapshot.replay(
            lambda inputs: compile_with(self.compiler, self.gm, inputs, request)
        )

        def run(*args: Any) -> Any:
            try:
                return compiled(*args)
            except UnmetAssumptionError as error:
                warnings.warn(
                    f"remat: a plan was compiled assuming {error}. The graph's first plan runs in its "
                    "place, and may not fit. Call torch.compiler.reset() to start afresh.",
                    stacklevel=2,
                )
                return (self.original or self).first.run(*args)

        return run, outcome
