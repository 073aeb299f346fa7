"""The passes alone, as a callback for those who run AOTAutograd themselves."""

from typing import Any

from torch import fx

from remat.budget import Bytes, Least, Share
from remat.compile.advice import out_of_reach
from remat.compile.describe import describe
from remat.compile.planner import Plan, Planner
from remat.compile.target import ATEN, Graphs
from remat.graph.annotations import ask_about_graph
from remat.passes.analyze import analyze
from remat.passes.emit import emit
from remat.plan.objective import Fastest, MinPeak, PeakLimit
from remat.policy.answers import Policy
from remat.report.records import GraphReport
from remat.report.report import Report


class Partitioner:
    """A `partition_fn` for graphs that will run op by op."""

    def __init__(self, policy: Policy | None, budget: Bytes | Share | Least | None) -> None:
        self._policy, self._budget = policy, budget
        self._reports: list[GraphReport] = []

    def __call__(self, joint: fx.GraphModule, joint_inputs: Any, **options: Any) -> Graphs:
        annotations = ask_about_graph(joint.graph, self._policy)
        static = options.get("static_lifetime_input_indices") or []
        analyzed = analyze(joint.graph, annotations, options["num_fwd_outputs"], static)
        plan = plan_unaudited(Planner(analyzed, ATEN.info), self._budget)
        self._reports.append(describe(plan))
        return emit(plan.lowered, plan.solution)

    def report(self) -> Report:
        return Report(tuple(self._reports))


def plan_unaudited(planner: Planner, budget: Bytes | Share | Least | None) -> Plan:
    """Returns the plan for a budget where the simulated peak is the last word, or raises."""
    if isinstance(budget, Share):
        budget = Bytes(budget.of(planner.plan(Fastest()).solution.peak))
    if not isinstance(budget, Bytes):
        return planner.plan(MinPeak() if budget else Fastest())
    plan = planner.plan(PeakLimit(limit := budget.count))
    if plan.solution.peak > limit:
        report = describe(plan, is_least=True)
        raise out_of_reach(limit, report.peak_bytes, report.at_peak, [report])
    return plan
