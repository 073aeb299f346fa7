"""The object that torch.compile calls."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from remat._torch import dynamo, settings
from remat._torch.fallbacks import Fallbacks
from remat.budget import Budget
from remat.capture.annotate import Annotator
from remat.capture.remap import FqnRemap, FqnRemaps
from remat.compile.request import Options, Request
from remat.device.memory import main_device
from remat.errors import AnswerTypeError, RematError
from remat.policy.answers import Policy
from remat.report.records import EagerReport, GraphReport
from remat.report.report import Report
from remat.runtime.captured import CapturedGraph, NoBackwardError, compile_with
from remat.runtime.controller import StepController
from remat.runtime.menu import Variant
from remat.runtime.resolver import BudgetResolver

_NO_CUDA_GRAPHS = (
    'remat: CUDA graphs, which mode="reduce-overhead" and "max-autotune" ask for, are off under a '
    "budget. They keep a step's memory in a pool of their own, between steps too, whose size no plan "
    "can bound. Drop the budget to use them."
)
_AUTOTUNING = (
    "remat: max-autotune times kernels on whole copies of their operands, so a step that compiles may "
    "exceed the budget. The steps after it keep to the budget."
)


class Backend:
    """What `remat_backend` returns."""

    __name__ = "remat"

    def __init__(
        self,
        policy: Policy | None,
        budget: Budget,
        compiler: str,
        model: nn.Module | None,
        options: Options,
    ) -> None:
        self._policy, self._budget, self._compiler, self._model = policy, budget, compiler, model
        self._options = options
        self._controller: StepController | None = (
            None  # made with the first graph, if there is a budget
        )
        self._unbudgeted: dict[tuple[Variant, FqnRemap], None] = {}
        self._fallbacks = Fallbacks()

    def __call__(
        self,
        gm: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """`mode` and `options` are Inductor's. `options` may hold a "mode" too."""
        try:
            chosen = settings.from_options({"mode": mode, **(options or {})})
        except ValueError as error:
            return dynamo.raising(error)
        self._fallbacks.collect()
        try:
            with settings.applied(chosen):
                return self._compile(gm, inputs, chosen)
        except NoBackwardError as inference:
            return inference.compiled
        except (RematError, AnswerTypeError) as error:
            return dynamo.raising(error)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same arguments, and has compiled nothing."""
        return Backend, (
            self._policy,
            self._budget,
            self._compiler,
            self._model,
            self._options,
        )

    def report(self) -> Report:
        """Under a budget, the plans for a step like the latest. Otherwise, every graph so far."""
        calls, step = (
            self._controller.plans() if self._controller else (list(self._unbudgeted), None)
        )
        graphs = (_placed(*call, count) for call, count in Counter(calls).items())
        eager = (EagerReport(*fallback) for fallback in self._fallbacks.collect())
        return Report(tuple(graphs), step, tuple(eager))

    def graphs(self) -> str:
        """Lists the forward and backward graphs of the plans that `report` describes."""
        calls = self._controller.plans()[0] if self._controller else self._unbudgeted
        texts = list(dict.fromkeys(variant.outcome.listing for variant, _ in calls))
        numbered = (f"# graph {number}\n{text}" for number, text in enumerate(texts, 1))
        return "\n".join(numbered if len(texts) > 1 else texts)

    def _compile(
        self, gm: fx.GraphModule, inputs: Sequence[Any], chosen: Collection[str]
    ) -> Callable[..., Any]:
        draws_as_eager = self._compiler == "aten" or settings.draws_as_eager()
        annotator = Annotator(gm, inputs, self._policy, self._model, draws_as_eager=draws_as_eager)
        request = Request(annotator.sites(FqnRemap()), None, self._options)
        if not annotator.may_need_gradients:
            return compile_with(self._compiler, gm, inputs, request)[0]
        with settings.applied(self._settings_for_the_budget(gm, chosen)):
            return self._compile_for_training(gm, inputs, annotator, request)

    def _settings_for_the_budget(
        self, gm: fx.GraphModule, chosen: Collection[str]
    ) -> dict[str, Any]:
        """On a GPU, some of Inductor's features take memory that no plan can allow for."""
        is_on_cpu = main_device(dynamo.example_tensors(gm)).type == "cpu"
        if self._budget is None or self._compiler != "inductor" or is_on_cpu:
            return {}
        if settings.uses_cuda_graphs():
            warnings.warn(_NO_CUDA_GRAPHS, stacklevel=1)
        if settings.autotunes():
            warnings.warn(_AUTOTUNING, stacklevel=1)
        return settings.for_a_budget_on_a_gpu(chosen)

    def _compile_for_training(
        self, gm: fx.GraphModule, inputs: Sequence[Any], annotator: Annotator, request: Request
    ) -> Callable[..., Any]:
        graph = CapturedGraph.of(gm, inputs, self._compiler, request)
        if self._budget is not None and self._controller is None:
            weights = (value for value in inputs if isinstance(value, nn.Parameter))
            self._controller = StepController(
                BudgetResolver(self._budget, graph.device, weights), graph.device
            )
        with graph.while_traced(inputs):
            if self._controller:
                self._controller.open(graph, is_sole=lambda: dynamo.times_attached(self) <= 1)
            else:
                self._unbudgeted[graph.fastest, FqnRemap()] = None
        if self._model is None and self._controller is None:
            return graph.fastest.run
        return self._dispatcher(graph, annotator, inputs)

    def _dispatcher(
        self, traced: CapturedGraph, annotator: Annotator, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        """Blocks that share Dynamo's graph share its plans too, if the policy treats them alike."""
        remaps = None if self._model is None else FqnRemaps(self._model, inputs)
        graphs = {FqnRemap(): traced}

        def graph_at(remap: FqnRemap) -> CapturedGraph:
            request = replace(traced.request, sites=annotator.sites(remap))
            twins = (graph for graph in graphs.values() if graph.request == request)
            return next(twins, None) or traced.twin(request)

        def run(*args: Any) -> Any:
            if dynamo.is_compiling():
                return traced.first.run(*args)
            remap = remaps.of(args) if remaps else FqnRemap()
            if remap not in graphs:
                graphs[remap] = graph_at(remap)
            if self._controller:
                return self._controller.call(graphs[remap], remap, args)
            variant = graphs[remap].fastest
            self._unbudgeted[variant, remap] = None
            return variant.run(*args)

        return torch.compiler.disable(run)


def _placed(variant: Variant, remap: FqnRemap, calls: int) -> GraphReport:
    report = variant.outcome.report
    tensors = tuple(replace(t, module=remap.path(t.module)) for t in report.tensors)
    return replace(
        report, tensors=tensors, calls=calls, sizes=variant.labelled_bounds | report.sizes
    )
