"""One compile of a graph: the partitioner, and an audited compile of each pass that it returns."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from remat._torch import aot, dynamo, inductor, settings, tree_leaves
from remat._torch.inductor.patches import Keyed
from remat.compile.corrector import Corrector, Peaks
from remat.compile.inductor.audit import LiveIns, MemoryProfile, distinct_bytes
from remat.compile.inductor.kernels import fix_layout, kind, scratch
from remat.compile.inductor.loops import COMPILED, audited_scratch
from remat.compile.inductor.steered import compile_steered, keep_saved_layouts
from remat.compile.plan import Plan, emit_plan
from remat.compile.request import Request
from remat.device.model import DeviceModel
from remat.graph import nodes
from remat.graph.annotations import propagate_annotations
from remat.graph.listing import listing
from remat.passes import offload
from remat.passes.lower import gradient_copy_bytes
from remat.passes.target import TargetInfo
from remat.plan.allocate import Usage
from remat.plan.parts import usage_of

log = logging.getLogger("remat")

_NO_CUDA_GRAPHS = (
    "remat: Inductor will not use CUDA graphs here, since the policy offloads a tensor or recomputes "
    "a library's random op, such as attention with dropout. Save those to get CUDA graphs."
)

INDUCTOR = TargetInfo("inductor", COMPILED, kind, scratch, fix_layout, audit_loop=audited_scratch)


@dataclass(frozen=True)
class Audit:
    plan: Plan
    usage: Usage
    peak: int  # if the graph is the whole step
    listing: str


class _RejectedError(Exception):
    """Abandons a compile, which keeps it out of PyTorch's caches."""


class Attempt(Keyed, inductor.CustomPartitionerFn):
    """`rounds` gives its verdict once both passes are audited, before backward's kernels are built."""

    def __init__(self, key: str, request: Request, rounds: Corrector) -> None:
        self.key, self._request, self._rounds = key, request, rounds
        self.compiled_anything = False
        self.audit: Audit | None = None
        self._rejected = False
        self._plan: Plan | None = None
        self._returned_count = 0
        self._forward = MemoryProfile(0, [])
        self._output_names: list[str] = []

    def compile(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any] | None:
        """None if it was not accepted."""
        try:
            # Backward has to be audited before forward runs. Donation is done in `_audited`.
            with dynamo.functorch_config.patch(
                force_non_lazy_backward_lowering=True, donated_buffer=False
            ):
                patches = {"custom_partitioner_fn": self}
                return inductor.compile_fx(gm, inputs, self._compile_pass, patches)  # type: ignore[return-value]
        except Exception:  # Inductor wraps ours in its own
            if not self._rejected:
                raise
        return None

    def __call__(
        self, gm: fx.GraphModule, joint_inputs: Sequence[object], **kwargs: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        settings.refuse_other_wrappers()
        request, count = self._request, kwargs["num_fwd_outputs"]
        annotations = propagate_annotations(gm.graph, request.sites)
        planner = request.planner(gm, annotations, count, INDUCTOR)
        self._plan = planner.plan(self._rounds.target)
        self._returned_count = count
        static = kwargs.get("static_lifetime_input_indices")
        forward, backward = emit_plan(gm, self._plan, static, INDUCTOR)
        self._listing = listing(forward=forward, backward=backward)
        on_the_host = (aot.run_and_save_rng_state, offload.OFFLOAD_START)
        if settings.uses_cuda_graphs() and any(
            n.target in on_the_host for n in forward.graph.nodes
        ):
            warnings.warn(_NO_CUDA_GRAPHS, stacklevel=1)
        return forward, backward

    def _compile_pass(self, gm: fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        self.compiled_anything = True
        if self._plan is None:
            return inductor.compile_fx_inner(gm, inputs, **kwargs)
        model = self._plan.lowered.model
        if kwargs.get("is_backward"):
            live_ins = self._after_forward(gm, model)
            return self._audited(gm, inputs, kwargs, live_ins, lambda f: self._judge(live_ins, f))
        outputs = tree_leaves(gm.graph.output_node().args)
        self._output_names = [getattr(output, "name", "") for output in outputs]
        keep_saved_layouts(gm.graph)
        live_ins = LiveIns(model, model.allocator.scalars)
        return self._audited(gm, inputs, kwargs, live_ins, self._note_forward)

    def _audited(
        self,
        gm: fx.GraphModule,
        inputs: Sequence[Any],
        kwargs: dict[str, Any],
        live_ins: LiveIns,
        found: Callable[[MemoryProfile], None],
    ) -> Any:
        assert self._plan is not None
        with inductor.donating(_donatable(gm, live_ins)):
            compiled, profile = compile_steered(
                gm,
                inputs,
                live_ins,
                expected_peak=self._plan.simulation.peak,
                sizes=self._request.sizes,
                found=found,
                builds=not self._rounds.is_trial,
                **kwargs,
            )
        found(profile)
        return compiled

    def _note_forward(self, profile: MemoryProfile) -> None:
        self._forward = profile

    def _after_forward(self, backward: fx.GraphModule, model: DeviceModel) -> LiveIns:
        outputs = self._forward.outputs
        with_caller = dict(outputs[: self._returned_count])
        owned = {
            name: (storage, size)
            for name, (storage, size) in zip(self._output_names, outputs, strict=False)
            if storage not in with_caller
        }
        for index, node in enumerate(filter(aot.is_tangent, backward.graph.nodes)):
            # The generated code frees inputs by name, so under another name one stays to the end.
            name = f"{node.name}, held by autograd" if aot.HOLDS_TANGENTS else node.name
            owned[name] = -1 - index, nodes.allocated_bytes(node, model.allocator)
        return LiveIns(model, model.allocator.scalars + sum(with_caller.values()), owned)

    def _judge(self, live_ins: LiveIns, backward: MemoryProfile) -> None:
        plan = self._plan
        assert plan is not None
        if self.audit is not None:
            return
        copies = gradient_copy_bytes(plan.lowered.joint, live_ins.model.allocator)
        gradients = distinct_bytes(backward.outputs) + copies
        usage = replace(
            usage_of(plan.solution),
            forward=self._forward.peak,
            saved=distinct_bytes(entry for entry in live_ins.owned.values() if entry[0] > 0),
            backward=max(backward.peak - live_ins.fixed, gradients),
        )
        self.audit = Audit(
            plan, usage, max(usage.forward, live_ins.fixed + usage.backward), self._listing
        )
        peaks = Peaks(plan.simulation.peak, self.audit.peak, plan.added_cost > 0)
        log.debug("target %s: %s, %s", self._rounds.target, peaks, usage)
        if not self._rounds.accepts(peaks):
            self._rejected = True
            raise _RejectedError


def _donatable(gm: fx.GraphModule, live_ins: LiveIns) -> list[int]:
    """The inputs that nothing else refers to. The caller may still hold a tangent."""
    references = Counter(storage for storage, _ in live_ins.owned.values())
    sole = {name for name, (s, size) in live_ins.owned.items() if size and references[s] == 1}
    inputs = gm.graph.find_nodes(op="placeholder")
    return [i for i, node in enumerate(inputs) if node.name in sole and not aot.is_tangent(node)]
