"""The object that torch.compile calls with each of Dynamo's graphs."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import fx, nn

from remat import pickling
from remat._torch import aot, dynamo, is_plain_fake, settings
from remat._torch.calls import watch_compiled_calls
from remat._torch.snapshot import CompileSnapshot
from remat.auto.given_up import GivenUp
from remat.budget import Budget, Bytes, Least
from remat.capture.annotate import Annotator
from remat.capture.lookups import tie_indices_to_rows
from remat.capture.remap import FqnRemap, FqnRemaps
from remat.compile.driver import Code, CompiledPlan, Source
from remat.compile.options import Options
from remat.device.memory import main_device
from remat.device.model import model_of
from remat.errors import AnswerTypeError, BudgetWarning, RematError
from remat.graph.annotations import Site
from remat.plan.objective import UNLIMITED
from remat.policy.answers import Policy
from remat.policy.fqn import calling_modules
from remat.report.records import EagerReport, GraphReport, StepReport
from remat.report.report import Report
from remat.runtime.captured import CapturedGraph
from remat.runtime.controller import StepController
from remat.runtime.coverage import Coverage
from remat.runtime.footprint import weights_among
from remat.runtime.layouts import Layouts
from remat.runtime.resolver import BudgetResolver
from remat.runtime.shapes import Sizes
from remat.runtime.sole_graph import plan_first_step
from remat.runtime.split import Gradients
from remat.runtime.unbudgeted import Unbudgeted
from remat.runtime.unplanned import SlicedToFit, UnplannedGraph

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
    """What `remat_backend` returns. All graphs that it compiles share its budget."""

    __name__ = "remat"

    def __init__(
        self, policy: Policy | None, budget: Budget, model: nn.Module | None, options: Options
    ) -> None:
        self._policy, self._budget, self._model, self.options = policy, budget, model, options
        self._controller: StepController | None = None  # made with the first graph, under a budget
        self._unbudgeted = Unbudgeted()
        self._coverage = Coverage(has_budget=budget is not None)
        self._declared_steps = 0  # that are open
        self._given_up: GivenUp | None = None
        if model is not None and budget is not None:
            folder = options.offload.folder
            self._given_up = GivenUp(model, policy, folder, self._coverage, self._controller_for)
            self._coverage.around_call = self._given_up.planned
        watch_compiled_calls()

    def __call__(
        self,
        gm: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """Compiles one graph. `mode` and `options` are Inductor's, and `options` may hold a "mode"."""
        try:
            chosen = settings.from_options({"mode": mode, **(options or {})})
        except ValueError as error:
            return dynamo.raising(error)
        self._coverage.fallbacks.collect()
        self._coverage.note_models(calling_modules()[-1:] if self._model is None else [self._model])
        try:
            with settings.applied(chosen):
                return self._compile(gm, inputs, chosen)
        except (RematError, AnswerTypeError) as error:
            return dynamo.raising(error)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the arguments, so a copy has compiled nothing."""
        budget = pickling.plain_budget(self._budget)
        return pickling.reduced("backend", self._policy, budget, self._model, asdict(self.options))

    @property
    def has_budget(self) -> bool:
        return self._budget is not None

    @property
    def model_is_training(self) -> bool:
        return self._model is not None and self._model.training

    def coverage_for(self, options: object) -> Coverage:
        """Returns what is told of each call of a function that was compiled with this."""
        return self._coverage

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """States where a step begins and ends, so that all the passes inside share one budget."""
        self._declared_steps += 1
        has_failed = True
        try:
            if self._controller and self._declared_steps == 1:
                self._controller.begin_declared_step()
            yield
            has_failed = False
        finally:
            self._declared_steps -= 1
            if self._controller and not self._declared_steps:
                self._controller.end_declared_step(has_failed=has_failed)

    def report(self) -> Report:
        """Describes the plans for a step like the latest or, with no budget, of every graph so far."""
        fallbacks = (EagerReport(*each) for each in self._coverage.fallbacks.collect())
        eager = (
            each
            for each in fallbacks
            if not (self._given_up and self._given_up.covers(each.source))
        )
        calls, step = self._plans()
        graphs = (_placed(*call, count) for call, count in Counter(calls).items())
        return Report(tuple(graphs), step, tuple(eager))

    def graphs(self) -> str:
        """Lists the forward and backward graphs of the plans that `report` describes."""
        texts = list(dict.fromkeys(plan.listing for plan, _ in self._plans()[0] if plan.listing))
        numbered = (f"# graph {number}\n{text}" for number, text in enumerate(texts, 1))
        return "\n".join(numbered if len(texts) > 1 else texts)

    def _plans(self) -> tuple[list[tuple[CompiledPlan, FqnRemap]], StepReport | None]:
        return self._controller.plans() if self._controller else (self._unbudgeted.plans(), None)

    def _compile(
        self, gm: fx.GraphModule, inputs: Sequence[Any], chosen: Collection[str]
    ) -> Callable[..., Any]:
        if self.options.slicing:
            tie_indices_to_rows(gm)
        draws_as_eager = self.options.compiler == "aten" or settings.draws_as_eager()
        annotator = Annotator(gm, inputs, self._policy, self._model, draws_as_eager=draws_as_eager)
        sites = annotator.sites(FqnRemap()) if annotator.may_need_gradients else []
        if sites:
            with settings.applied(self._settings_for_the_budget(gm, chosen)):
                graph = self._capture(gm, inputs, sites)
                gradients = Gradients.of(weights_among(inputs), model_of(graph.whole.device))
                if graph.first(gradients) or graph.whole.source.differentiated is not None:
                    self._coverage.has_a_graph = True
                    self._compile_first_plan(graph, inputs, gradients)
                    return self._dispatcher(graph, annotator, inputs)
        if self._budget is None:
            return self.options.target().compile_unpartitioned(gm, inputs, sites)
        unplanned = UnplannedGraph(gm, inputs)  # before the compiler changes the graph
        if self.options.slicing and not unplanned.holds_backward:
            sliced = SlicedToFit(gm, inputs, unplanned, self.options.target())

            def code_for(sizes: Sizes) -> tuple[Code, int]:
                return sliced.code_for(sizes, self._room())

            return self._counted(unplanned, code_for(unplanned.shapes.traced)[0], code_for)
        compiled = self.options.target().compile_unpartitioned(gm, inputs, sites)
        return self._counted(unplanned, compiled, lambda sizes: (compiled, unplanned.peak(sizes)))

    def _capture(self, gm: fx.GraphModule, inputs: Sequence[Any], sites: list[Site]) -> Layouts:
        snapshot = CompileSnapshot(inputs)
        # DDP hands over parts of a graph that it has split already, with fake inputs. A CUDA graph is
        # recorded for one set of weights, so blocks cannot share one.
        is_part = any(map(is_plain_fake, inputs))
        stays_whole = is_part or snapshot.awaited or settings.uses_cuda_graphs()
        whole = CapturedGraph.of(gm, inputs, Source(gm, inputs, self.options, snapshot), sites)
        return Layouts(whole, None if stays_whole else aot.copy_module(gm))

    def _counted(
        self, graph: UnplannedGraph, first: Code, code_for: Callable[[Sizes], tuple[Code, int]]
    ) -> Code:
        """Wraps a graph that has no backward, so that its memory counts against the budget."""

        def run(*args: Any) -> Any:
            if dynamo.is_compiling():
                return first(*args)
            (code, peak), controller = code_for(graph.shapes.read(args)), self._controller
            budget = controller.budget.resolve(0) if controller else self._budget
            self._coverage.check_unplanned(graph, peak, budget, is_sliced=self.options.slicing)
            if controller:
                controller.note_unplanned(peak)
            return code(*args)

        return torch.compiler.disable(run)

    def _room(self) -> int:
        """Returns what is left of the budget now, as far as that is known."""
        controller = self._controller
        budget = controller.budget.resolve(0) if controller else self._budget
        if isinstance(budget, Least):  # nothing is gained below the peak of the graphs that train
            return (controller and controller.highest_call) or UNLIMITED
        granted = controller and controller.budget.granted
        limit = budget.count if isinstance(budget, Bytes) else granted or UNLIMITED
        return limit - (controller.held if controller else 0)

    def _settings_for_the_budget(
        self, gm: fx.GraphModule, chosen: Collection[str]
    ) -> dict[str, Any]:
        """Turns off those of Inductor's features that take GPU memory which no plan can allow for."""
        is_on_cpu = main_device(dynamo.example_tensors(gm)).type == "cpu"
        if self._budget is None or self.options.compiler != "inductor" or is_on_cpu:
            return {}
        if settings.uses_cuda_graphs():
            warnings.warn(_NO_CUDA_GRAPHS, stacklevel=1)
        if settings.autotunes():
            warnings.warn(_AUTOTUNING, BudgetWarning, stacklevel=1)
        return settings.for_a_budget_on_a_gpu(chosen)

    def _compile_first_plan(
        self, graph: Layouts, inputs: Sequence[Any], gradients: Gradients
    ) -> None:
        """Compiles what a new graph's first call is likely to need, while Dynamo watches."""
        if self._budget is None:
            self._unbudgeted.code_for(graph, FqnRemap(), inputs)
            return
        controller = self._controller_for(graph.whole.device, inputs)
        plan_cache, graph = controller.next_call(graph, inputs)
        if plan_cache.is_whole_step(graph, gradients) and (
            step_plan := plan_first_step(graph, controller.budget, gradients.carried)
        ):
            plan_cache.keep(step_plan, graph.whole.shapes.traced)
        else:
            plan_cache.compile_lean(graph, inputs, lambda: dynamo.times_attached(self) <= 1)

    def _controller_for(self, device: torch.device, inputs: Sequence[Any]) -> StepController:
        """Returns the controller, which is made for the first call that has a backward."""
        if self._controller is None:
            assert self._budget is not None
            weights = (value for value in inputs if isinstance(value, nn.Parameter))
            budget = BudgetResolver(self._budget, device, weights)
            self._controller = StepController(budget, device, self._coverage)
            if self._declared_steps:
                self._controller.begin_declared_step()
        return self._controller

    def _dispatcher(
        self, traced: Layouts, annotator: Annotator, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        """Returns what Dynamo calls in place of the graph. It picks the plan for each call."""
        if self._model is None and self._controller is None:
            return self._unbudgeted.code_for(traced, FqnRemap(), inputs)
        first = traced.whole.source.snapshot.first
        remaps = None if self._model is None else FqnRemaps(self._model, inputs)
        graphs = {FqnRemap(): traced}

        def run(*args: Any) -> Any:
            if first and dynamo.is_compiling():
                return first(*args)
            remap = remaps.of(args) if remaps else FqnRemap()
            if remap not in graphs:
                # Blocks that share Dynamo's graph share its plans too, if the policy treats them alike.
                sites = annotator.sites(remap)
                alike = (graph for graph in graphs.values() if graph.whole.sites == sites)
                graphs[remap] = next(alike, None) or traced.with_annotations(sites)
            if self._controller:
                return self._controller.call(graphs[remap], remap, args)
            return self._unbudgeted.code_for(graphs[remap], remap, args)(*args)

        return torch.compiler.disable(run)


def _placed(plan: CompiledPlan, remap: FqnRemap, calls: int) -> GraphReport:
    tensors = tuple(replace(t, module=remap.path(t.module)) for t in plan.report.tensors)
    return replace(plan.report, tensors=tensors, calls=calls)
