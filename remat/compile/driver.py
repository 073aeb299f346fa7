"""Takes one of Dynamo's graphs to compiled code.

    trace    Dynamo's graph -> joint graph             once for a graph (`Source`)
    lower    joint graph -> the planner's problems     once for each policy and size (`GraphUnit`)
    solve    problem -> plan                           once for each objective
    emit     plan -> forward and backward graphs
    compile  graphs -> code, and its audited memory    again from `solve`, if that does not fit

Each stage is run only when it is needed, so a plan that is in the cache needs none.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torch import fx

from remat._torch import aot, is_distributed, signature, staged
from remat._torch.snapshot import CompileSnapshot
from remat.budget import Bytes, Least, Share
from remat.compile.advice import out_of_reach
from remat.compile.cache import Cache
from remat.compile.corrector import Corrector, Round
from remat.compile.describe import describe
from remat.compile.options import Options
from remat.compile.planner import Plan, Planner
from remat.compile.target import Executable, Graphs
from remat.graph.annotations import Site, propagate_annotations
from remat.graph.joint import JointGraph
from remat.graph.listing import listing
from remat.log import log, stage
from remat.passes.analyze import analyze
from remat.passes.emit import emit
from remat.passes.grad_ops import connected
from remat.plan.objective import UNLIMITED, Fastest, MinPeak, MinSaved, Objective, PeakLimit, Usage
from remat.report.records import GraphReport

Code: TypeAlias = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class CompiledPlan:
    """A graph compiled for one plan. It is right for every size, and sure to fit up to `bounds`."""

    estimate: Usage  # as simulated
    usage: Usage  # as audited
    report: GraphReport
    listing: str
    bounds: dict[str, int]  # by symbol
    seconds: float  # that the graph takes with every op run once, by the cost model
    to_redo: int = 0  # bytes that backward takes beyond its usage, if forward has guessed wrong
    cache_key: str = ""
    code: Code | None = None  # None if its kernels were not built

    def run(self, *args: Any) -> Any:
        assert self.code is not None
        return self.code(*args)


class Source:
    """One of Dynamo's graphs, with all that is needed to compile it at any later time."""

    def __init__(
        self, gm: fx.GraphModule, inputs: Sequence[Any], options: Options, snapshot: CompileSnapshot
    ) -> None:
        self.target, self.snapshot, self._gm = options.target(), snapshot, gm
        self._options = options
        self._executables: dict[tuple[str, str], Executable] = {}  # by the code of their graphs
        self._loaded: dict[str, Code | None] = {}  # by its cache key
        # Ranks agree on measured costs as they plan, so none may come with a plan from before.
        agrees = options.measure_costs and is_distributed()
        is_cached = self.target.is_cached and not agrees and staged.is_cacheable(gm)
        cache = Cache.of(gm, inputs) if is_cached else Cache(None)
        self.cache = cache.under(options, self.snapshot.awaited)

    @functools.cached_property
    def trace(self) -> staged.JointTrace | None:
        """Returns the joint graph, or None if no output turns out to need a gradient."""
        with stage("trace"):
            return self.snapshot.call(staged.trace, self.target.front_end, self._gm)

    @functools.cached_property
    def differentiated(self) -> tuple[int, ...] | None:
        """Returns the positions of the inputs that get gradients, or None if there is no backward."""

        def traced() -> tuple[int, ...] | None:
            return self.trace and signature.differentiated_inputs(self.trace.module.graph)

        return self.cache.remembered(tuple[int, ...] | None, traced)

    def of_piece(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> "Source":
        return Source(gm, inputs, self._options, self.snapshot.of_piece(inputs))

    def runnable(self, code: Code | None, in_place: tuple[int, ...]) -> Code | None:
        """Wraps compiled code with what it needs at run time."""
        if code is None:
            return None
        return self.snapshot.guarded(connected(code, in_place) if in_place else code, self._gm)

    def compile(self, plan: Plan, graphs: Graphs, peaks: range) -> Executable:
        """Compiles a plan's graphs. If those of another were the same, its code is only audited."""
        known = self._executables.get(key := (graphs[0].code, graphs[1].code))
        if known and known.usage_for:
            if (usage := known.usage_for(plan)).peak not in peaks:
                return Executable(usage, None)
            if known.run:
                return known._replace(usage=usage)
        with stage(f"compile with {self.target.info.name}"):
            self._executables[key] = self.target.compile(plan, graphs, self._finish, peaks)
        return self._executables[key]

    def _finish(self, front_end: staged.FrontEnd, graphs: Graphs) -> Code:
        assert self.trace is not None
        awaited = self.snapshot.awaited
        return self.snapshot.call(staged.finish, front_end, self._gm, self.trace, graphs, awaited)

    def load(self, cache_key: str) -> Code | None:
        """Returns the code that an earlier process compiled. Several plans may share it."""
        if cache_key not in self._loaded:
            front_end = functools.partial(self.target.front_end, cache_key=cache_key)
            with stage("load from the cache"):
                self._loaded[cache_key] = self.snapshot.call(staged.load, front_end, self._gm)
        return self._loaded[cache_key]


class GraphUnit:
    """A graph's plans, for one set of the policy's answers and of bounds on its sizes.

    It is a `Unit` to the step's solver. `labels` say which of the user's inputs has each size, and
    `in_place` which weights get their gradients added to their `.grad`. If it `may_guess`, forward may
    take gradients as if only the loss will get one.
    """

    def __init__(
        self,
        source: Source,
        sites: list[Site],
        bounds: dict[str, int],
        labels: Mapping[str, str],
        in_place: tuple[int, ...] = (),
        may_guess: bool = True,
    ) -> None:
        self._source, self._sites, self.bounds, self._in_place = source, sites, bounds, in_place
        self._labelled = {labels[name]: size for name, size in bounds.items() if name in labels}
        self._may_guess = may_guess
        self._cache = source.cache.under(sites, bounds, in_place, may_guess)
        self.plans: dict[Objective, CompiledPlan] = {}

    def compile(self, objective: Objective, room: Usage | None = None) -> CompiledPlan:
        """Returns a plan whose audit meets the objective, or raises. It tries to fit in `room` too."""
        if objective in self.plans:
            return self.plans[objective]
        corrector = Corrector(objective, room, self._source.target.is_exact)
        for round_ in corrector:
            compiled = self._load(round_) or self._run_round(round_)
            log.debug("simulated %s, audited %s", compiled.estimate, compiled.usage)
            if corrector.accepts(compiled.estimate, compiled.usage):
                return self._keep(round_.objective if room else objective, compiled)
            if room:
                self._keep(round_.objective, compiled)
        with self._surroundings():
            report = describe(self.planner.plan(round_.objective), is_least=True)
        raise out_of_reach(round_.limit, compiled.usage.peak, report.at_peak, [report])

    def compile_whole_step(self, budget: Bytes | Share | Least, beside: int = 0) -> CompiledPlan:
        """Returns the plan for a graph that is the whole step, but for some bytes `beside` it."""
        if isinstance(budget, Least):
            return self.compile(MinPeak())
        if isinstance(budget, Bytes):
            return self.compile(PeakLimit(max(budget.count - beside, 1)))
        whole = self.compile(Fastest()) if budget.fraction == 1 else self.audit(Fastest())
        limit = max(budget.of(whole.usage.peak + beside) - beside, 1)
        compiled = whole if budget.fraction == 1 else self.compile(PeakLimit(limit))
        report = replace(compiled.report, baseline_peak_bytes=whole.report.baseline_peak_bytes)
        return replace(compiled, report=replace(report, budget_bytes=limit))

    def audit(self, objective: Objective) -> CompiledPlan:
        """Returns a plan with its exact figures. Unless it has been compiled, it cannot run."""
        if objective in self.plans:
            return self.plans[objective]
        if self._source.target.is_exact:
            with self._surroundings():
                return self._described(self.planner.plan(objective), None, is_least=False)
        trial = Round(objective, limit=-1)  # which no peak is within, so nothing is built
        return self._load(trial) or self._run_round(trial)

    def preview(self, objective: Objective) -> CompiledPlan:
        """Returns a plan without compiling anything. Unless it is ready, its figures are estimates."""
        if objective in self.plans:
            return self.plans[objective]
        with self._surroundings():
            plan = self.planner.plan(objective, audits_loops=False)
            return self._described(plan, emit(plan.lowered, plan.solution), is_least=False)

    @property
    def prepared(self) -> dict[Objective, Usage]:
        return {objective: compiled.usage for objective, compiled in self.plans.items()}

    def estimate(self, objective: Objective) -> Usage | None:
        def simulated() -> Usage | None:
            with self._surroundings():
                solution = self.planner.solve(objective)
            return solution.usage if solution else None

        return self._cache.under(objective).remembered(Usage | None, simulated)

    def prepare(self, objective: Objective, room: Usage) -> Objective:
        compiled = self.compile(objective, room)
        return next(made_for for made_for, plan in self.plans.items() if plan is compiled)

    @functools.cached_property
    def planner(self) -> Planner:
        assert self._source.trace is not None
        target = replace(
            self._source.target.info, in_place=self._in_place, may_guess=self._may_guess
        )
        return Planner(joint_graph(self._source.trace, self._sites), target)

    def _run_round(self, round_: Round) -> CompiledPlan:
        """Runs one round: from an objective to audited code."""
        source = self._source
        with self._surroundings():
            plan = self.planner.plan(round_.objective)
            graphs = emit(plan.lowered, plan.solution)
            draft = self._described(plan, graphs, is_least=isinstance(round_.objective, MinSaved))
            peaks = round_.acceptable_peaks(draft.estimate)
            usage, code, cache_key, _ = source.compile(plan, graphs, peaks)
        baseline = draft.report.baseline_peak_bytes if draft.estimate.price else usage.peak
        report = replace(draft.report, peak_bytes=usage.peak, baseline_peak_bytes=baseline)
        report = replace(report, budget_bytes=round_.limit if round_.limit < UNLIMITED else None)
        record = replace(draft, usage=usage, report=report, cache_key=cache_key)
        self._cache.under(round_).save(record)
        return replace(record, code=source.runnable(code, self._in_place))

    def _load(self, round_: Round) -> CompiledPlan | None:
        """Returns what an earlier process made of a round, if the caches still have all of it."""
        for record in self._cache.under(round_).load(CompiledPlan):
            if record.usage.peak not in round_.acceptable_peaks(record.estimate):
                return record
            with self._surroundings():
                code = self._source.load(record.cache_key)
            return code and replace(record, code=self._source.runnable(code, self._in_place))
        return None

    def _keep(self, objective: Objective, compiled: CompiledPlan) -> CompiledPlan:
        if isinstance(objective, MinSaved) and compiled.usage.peak > 2 * objective.unless_under:
            self.plans.setdefault(MinSaved(), compiled)  # it was not let off as negligible
        return self.plans.setdefault(objective, compiled)

    def _described(self, plan: Plan, graphs: Graphs | None, *, is_least: bool) -> CompiledPlan:
        report, usage = describe(plan, is_least=is_least), plan.solution.usage
        report = replace(report, sizes=self._labelled | report.sizes)
        text = listing(forward=graphs[0], backward=graphs[1]) if graphs else ""
        to_redo = sum(op.config.uncounted for op in plan.problem.ops if op.config)
        return CompiledPlan(usage, usage, report, text, self.bounds, plan.whole.cost, to_redo)

    @contextlib.contextmanager
    def _surroundings(self) -> Iterator[None]:
        with self._source.snapshot.restored(), aot.planning_for(self.bounds):
            try:
                yield
            except BaseException:
                vars(self).pop("planner", None)  # which may have been cut off as it lowered
                raise


def joint_graph(trace: staged.JointTrace, sites: list[Site]) -> JointGraph:
    """Returns a copy of the traced graph, with the policy's answers on it, ready to be lowered."""
    graph = aot.copy_module(trace.module).graph
    annotations = propagate_annotations(graph, sites)
    return analyze(graph, annotations, trace.num_fwd_outputs, trace.static_inputs)
