"""Plans, compiles, reads the peak off the result, and plans again if that is not good enough."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from remat._torch import aot, dynamo, inductor, is_distributed, tree_leaves
from remat.backend.inductor import steer, store
from remat.backend.inductor.audit import Footprint, Holdings, watch
from remat.backend.inductor.kernels import INDUCTOR
from remat.backend.inductor.rounds import Outcome, Rounds
from remat.backend.request import Request
from remat.errors import RematError
from remat.graph import nodes
from remat.graph.describe import describe, out_of_reach
from remat.graph.lower import CALLER_SCALAR_BYTES, gradient_copy_bytes
from remat.graph.origins import inherit
from remat.graph.partition import Plan, emit_plan, plan_graph
from remat.report.records import GraphReport

log = logging.getLogger("remat")


def compile_graph(
    gm: fx.GraphModule, inputs: Sequence[Any], request: Request
) -> tuple[Callable[..., Any], GraphReport | None]:
    """The compiled graph, and its report if it has a backward."""
    _require_cpp_compiler(inputs)
    key = store.digest(gm, inputs, request)
    # Ranks agree on measured costs as they plan, so none may come with a plan from before.
    record = None if request.measure_costs and is_distributed() else store.load(key)
    attempt = _Attempts(key, request)
    compiled = attempt.compile(gm, inputs)
    if record is None and not attempt.compiled_anything:
        # PyTorch's cache has the graphs, but there is no report to go with them.
        with dynamo.functorch_config.patch(enable_autograd_cache=False):
            compiled = attempt.compile(gm, inputs)
    if record is None or attempt.compiled_anything:
        record = store.Record(attempt.report)
        store.save(key, record)
    return dynamo.with_random_inputs_as_traced(gm, compiled), record.report


def _require_cpp_compiler(inputs: Sequence[Any]) -> None:
    if all(value.device.type == "cpu" for value in inputs if isinstance(value, torch.Tensor)):
        try:
            inductor.get_cpp_compiler()
        except inductor.InvalidCxxCompiler as error:
            raise RematError(
                "Inductor needs a C++ compiler on the CPU, and none was found. Install g++ or "
                'clang++ (or set CXX), or pass compiler="aten" to remat_backend.'
            ) from error


def _donatable(gm: fx.GraphModule, holdings: Holdings) -> list[int]:
    """The inputs that nothing else refers to. The caller may still hold a tangent."""
    references = Counter(storage for storage, _ in holdings.owned.values())
    sole = {name for name, (s, size) in holdings.owned.items() if size and references[s] == 1}
    inputs = gm.graph.find_nodes(op="placeholder")
    return [i for i, node in enumerate(inputs) if node.name in sole and not aot.is_tangent(node)]


class _RejectedError(Exception):
    """Abandons a compile, which keeps it out of PyTorch's caches."""


class _Attempts(steer.Keyed, inductor.CustomPartitionerFn):
    """The partitioner, and the compiler of the two graphs that it returns."""

    def __init__(self, key: str, request: Request) -> None:
        self.key, self._sites, self._rounds = key, request.sites, Rounds(request.budget)
        self._compiler = request.costed(INDUCTOR)
        self.compiled_anything = False
        self.report: GraphReport | None = None
        self._planning_seconds = 0.0
        self._baseline: int | None = None
        self._plan: Plan | None = None
        self._accepted: bool | None = None
        self._failure: Exception | None = None

    def compile(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        while True:
            self._plan, self._accepted = None, None
            try:
                # Backward has to be audited before forward runs. Donation is done in `_audited`.
                with dynamo.functorch_config.patch(
                    force_non_lazy_backward_lowering=True, donated_buffer=False
                ):
                    patches = {"custom_partitioner_fn": self}
                    return inductor.compile_fx(gm, inputs, self._compile_pass, patches)  # type: ignore[return-value]
            except Exception:
                if self._failure is not None:
                    raise self._failure from None
                if self._accepted is not False:
                    raise

    def __call__(
        self, gm: fx.GraphModule, joint_inputs: Sequence[object], **kwargs: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        count = kwargs["num_fwd_outputs"]
        plan = plan_graph(
            gm, inherit(gm.graph, self._sites), count, self._rounds.target, self._compiler
        )
        static = kwargs.get("static_lifetime_input_indices")
        forward, backward = emit_plan(gm, plan, count, static, INDUCTOR)
        self._plan = plan
        self._planning_seconds += plan.seconds
        self._saved_count = len(forward.graph.output_node().args[0]) - count  # type: ignore[arg-type]
        return forward, backward

    def _compile_pass(self, gm: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        self.compiled_anything = True
        if self._plan is None:
            return inductor.compile_fx_inner(gm, inputs, **kwargs)
        if kwargs.get("is_backward"):
            return self._audited(gm, inputs, kwargs, self._after_forward(gm), self._judge)
        self._output_names = [
            getattr(o, "name", "") for o in tree_leaves(gm.graph.output_node().args)
        ]
        steer.save_inputs_as_they_are(gm.graph)
        holdings = Holdings(str(self._plan.lowered.step.device), CALLER_SCALAR_BYTES)
        return self._audited(gm, inputs, kwargs, holdings, self._note_forward)

    def _audited(
        self,
        gm: fx.GraphModule,
        inputs: Sequence[Any],
        kwargs: dict[str, Any],
        holdings: Holdings,
        found: Callable[[Footprint], None],
    ) -> Any:
        assert self._plan is not None
        threshold = self._plan.simulation.peak // 50

        def audit(scheduled: list[Any]) -> list[Any]:
            if inductor.V.graph.module is gm:  # and not the body of a `cond`
                steer.free_promptly(threshold)
                steer.protect_retained_inputs()
                watch(holdings, found)
            return scheduled

        key = f"{store.source_digest()} {holdings} {threshold}"
        theirs = inductor.get_custom_graph_passes(inductor.config.post_grad_custom_pre_pass)
        with (
            inductor.donating(_donatable(gm, holdings)),
            inductor.config.patch(
                custom_partitioner_fn=None,  # graphs that come out equal share a cache entry
                post_grad_custom_pre_pass=[
                    *theirs,
                    steer.Hook(steer.store_far_reaching_values, key),
                ],
                _pre_fusion_custom_pass=steer.Hook(steer.fuse_only_nearby, key),
                _post_fusion_custom_pass=steer.Hook(audit, key),
                reorder_for_peak_memory=False,
                graph_partition=False,
            ),
        ):
            compiled = inductor.compile_fx_inner(gm, inputs, **kwargs)
        # A graph with no op in it is not compiled at all.
        idle = Footprint(holdings.fixed + sum(dict(holdings.owned.values()).values()), [])
        found(Footprint.read(getattr(compiled, "source_code", "")) or idle)
        return compiled

    def _note_forward(self, footprint: Footprint) -> None:
        self._forward = footprint

    def _after_forward(self, backward: fx.GraphModule) -> Holdings:
        assert self._plan is not None
        outputs = self._forward.outputs
        first_saved = len(outputs) - self._saved_count
        with_caller = dict(outputs[:first_saved])
        owned = {
            name: (storage, size)
            for name, (storage, size) in zip(self._output_names, outputs, strict=False)
            if storage not in with_caller
        }
        tangents = filter(aot.is_tangent, backward.graph.nodes)
        owned |= {node.name: (-1 - i, nodes.nbytes(node)) for i, node in enumerate(tangents)}
        self._with_caller = CALLER_SCALAR_BYTES + sum(with_caller.values())
        self._at_boundary = self._with_caller + sum(dict(owned.values()).values())
        return Holdings(str(self._plan.lowered.step.device), self._with_caller, owned)

    def _judge(self, backward: Footprint) -> None:
        plan, rounds = self._plan, self._rounds
        assert plan is not None
        if self._accepted:
            return
        gradients = sum(dict(backward.outputs).values()) + gradient_copy_bytes(plan.lowered.step)
        peak = max(self._forward.peak, backward.peak, self._with_caller + gradients)
        simulation = plan.simulation
        if len(plan.schedule) == len(plan.problem.ops):
            self._baseline = peak
        # The room for an outside loss is negotiated like the rest, but is no reason to fail.
        room = plan.room_left if plan.budget is not None and simulation.peak <= plan.budget else 0
        outcome = Outcome(
            simulated=max(simulation.peak, simulation.memory[simulation.boundary] + room),
            real=max(peak, self._at_boundary + room),
            costs_time=simulation.added_cost > 0,
        )
        log.debug("target %s: %s, forward %s", rounds.target, outcome, self._forward.peak)
        if rounds.is_hopeless(outcome):
            assert rounds.limit is not None
            self._failure = out_of_reach(plan, rounds.limit, peak)
        self._accepted = rounds.accepts(outcome)
        if not self._accepted:
            raise _RejectedError
        report = describe(plan, INDUCTOR.name)
        self.report = replace(
            report,
            budget_bytes=rounds.limit,
            peak_bytes=peak,
            baseline_peak_bytes=self._baseline or report.baseline_peak_bytes,
            planning_seconds=self._planning_seconds,
        )
