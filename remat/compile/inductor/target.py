"""Compiles a plan's two graphs with Inductor, and reads their memory off the generated code."""

import functools
import uuid
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from remat._torch import aot, backward, inductor, settings, staged, tree_leaves
from remat.chunking.run import INTERPRETED
from remat.compile.inductor.audit import LiveIns, MemoryProfile, distinct_bytes
from remat.compile.inductor.kernels import fix_layout, kind, scratch
from remat.compile.inductor.loops import COMPILED, audited_scratch
from remat.compile.inductor.steered import compile_steered, keep_saved_layouts
from remat.compile.planner import Plan
from remat.compile.target import Executable, Finish, Graphs, Target
from remat.cost.scratch import SCRATCH_KEY
from remat.device.memory import main_device
from remat.device.model import model_of
from remat.graph import nodes
from remat.passes import offload
from remat.passes.lower import UNCOUNTED_KEY, gradient_copy_bytes
from remat.passes.target import TargetInfo
from remat.passes.transfers import INCOMING_KEY
from remat.plan.objective import Usage

_NO_CUDA_GRAPHS = (
    "remat: Inductor will not use CUDA graphs here, since the policy offloads a tensor or recomputes "
    "a library's random op, such as attention with dropout. Save those to get CUDA graphs."
)


def compile_plan(plan: Plan, graphs: Graphs, finish: Finish, peaks: range) -> Executable:
    """Audits both passes, and builds their kernels only if the peak is among `peaks`."""
    settings.refuse_other_wrappers()
    on_the_host = (aot.run_and_save_rng_state, offload.OFFLOAD_START)
    if settings.uses_cuda_graphs() and any(n.target in on_the_host for n in graphs[0].graph.nodes):
        warnings.warn(_NO_CUDA_GRAPHS, stacklevel=1)
    audit_loop = plan.lowered.target.audit_loop
    for node in (node for gm in graphs for node in gm.graph.nodes if nodes.is_loop(node)):
        is_counted = not node.meta[UNCOUNTED_KEY]
        node.meta[SCRATCH_KEY] = (
            audit_loop(node, *node.args[2:4]) if audit_loop and is_counted else 0
        )
    # A new key never hits AOTAutograd's cache, which would skip the audit. Only the record has it.
    passes, key = _Passes(plan, peaks), uuid.uuid4().hex
    front_end = functools.partial(inductor.front_end, compile_pass=passes.compile, cache_key=key)
    has_hooks = any(map(backward.is_hook_state, graphs[1].graph.nodes))
    is_sized = any(map(_is_sized, (node for gm in graphs for node in gm.graph.nodes)))
    code = finish(functools.partial(front_end, compiles_backward=not has_hooks), graphs)
    # A backward that calls hooks is compiled by compiled autograd, and so is only simulated.
    usage = plan.solution.usage if has_hooks else passes.usage()
    audit = passes.usage_for if passes.has_code and not (has_hooks or is_sized) else None
    return Executable(usage, code if usage.peak in peaks else None, key, audit)


def _is_sized(node: fx.Node) -> bool:
    """Returns whether the audit of a node uses a figure that holds only for its plan's bounds."""
    return SCRATCH_KEY in node.meta or INCOMING_KEY in node.meta


def _audit_only(plan: Plan, graphs: Graphs, finish: Finish, peaks: range) -> Executable:
    copies = aot.copy_module(graphs[0]), aot.copy_module(graphs[1])
    usage = compile_plan(plan, copies, finish, range(0)).usage
    return Executable(usage, finish(staged.aten_front_end, graphs) if usage.peak in peaks else None)


def _in_order(peaks: list[int]) -> staged.FrontEnd:
    """Compiles a graph with no backward. Left alone, Inductor would run all recomputations first."""

    def compile_pass(gm: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        tensors = (tensor for node in gm.graph.nodes for tensor in nodes.tensors(node))
        live_ins = LiveIns(model_of(main_device(tensors)))
        widest = max(map(nodes.nbytes, gm.graph.nodes))
        code, profile = compile_steered(gm, inputs, live_ins, widest, lambda _: True, "", **options)
        peaks.append(profile.peak)
        return code

    return functools.partial(inductor.front_end, compile_pass=compile_pass)


_INFO = TargetInfo("inductor", COMPILED, kind, scratch, fix_layout, audited_scratch)
INDUCTOR = Target(
    _INFO, inductor.front_end, compile_plan, is_exact=False, is_cached=True, in_order=_in_order
)
WITHOUT_KERNELS = Target(
    replace(
        _INFO, loop_op=INTERPRETED, audit_loop=functools.partial(audited_scratch, builds=False)
    ),
    *(inductor.front_end, _audit_only, False),
)


class _Passes:
    """Compiles forward and then backward, which starts with what forward was found to leave."""

    def __init__(self, plan: Plan, peaks: range) -> None:
        self._plan, self._peaks, lowered = plan, peaks, plan.lowered
        self._copies = gradient_copy_bytes(lowered.joint, lowered.model.allocator)
        self._live_ins = LiveIns(lowered.model, lowered.model.allocator.scalars)
        self._profiles: list[MemoryProfile] = []
        self._output_names: list[str] = []
        self._tangents: list[fx.Node] = []

    @property
    def has_code(self) -> bool:
        return all(profile.code for profile in self._profiles)

    def compile(self, gm: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        if options.get("is_backward"):
            self._tangents = list(filter(aot.is_tangent, gm.graph.nodes))
            self._live_ins = self._after_forward()
        else:
            outputs = tree_leaves(gm.graph.output_node().args)
            self._output_names = [getattr(output, "name", "") for output in outputs]
            keep_saved_layouts(gm.graph)
        key = f"{self._peaks} {self._profiles} {self._copies}"  # all that `_builds` depends on
        with inductor.donating(_donatable(gm, self._live_ins)):
            compiled, profile = compile_steered(
                gm, inputs, self._live_ins, self._plan.solution.peak, self._builds, key, **options
            )
        self._profiles.append(profile)
        return compiled

    def usage(self, last: MemoryProfile | None = None) -> Usage:
        """Returns the audited figures, with backward's from its compile unless they are given."""
        live_ins, last = self._live_ins, last or self._profiles[1]
        saved = distinct_bytes(entry for entry in live_ins.owned.values() if entry[0] > 0)
        peak = max(last.peak - live_ins.fixed, distinct_bytes(last.outputs) + self._copies)
        return Usage(self._profiles[0].peak, saved, peak, self._plan.solution.price, live_ins.fixed)

    def usage_for(self, plan: Plan) -> Usage:
        """Audits the same code for a plan that has the same graphs, at that plan's sizes."""
        other, (first, last) = _Passes(plan, range(0)), (p.code for p in self._profiles)
        assert first and last
        other._output_names, other._tangents = self._output_names, self._tangents
        other._profiles.append(MemoryProfile.of(first, other._live_ins))
        other._live_ins = other._after_forward()
        return other.usage(MemoryProfile.of(last, other._live_ins))

    def _builds(self, profile: MemoryProfile) -> bool:
        if not self._profiles:  # of forward, it can only be known that its peak is too high
            return profile.peak < self._peaks.stop
        return self.usage(profile).peak in self._peaks

    def _after_forward(self) -> LiveIns:
        outputs, model = self._profiles[0].outputs, self._plan.lowered.model
        with_caller = dict(outputs[: self._plan.lowered.joint.num_fwd_outputs])
        named = zip(self._output_names, outputs, strict=False)
        owned = {name: output for name, output in named if output[0] not in with_caller}
        for index, node in enumerate(self._tangents):
            # The generated code frees inputs by name, so under another name one stays to the end.
            name = f"{node.name}, held by autograd" if aot.HOLDS_TANGENTS else node.name
            owned[name] = -1 - index, nodes.allocated_bytes(node, model.allocator)
        return LiveIns(model, model.allocator.scalars + sum(with_caller.values()), owned)


def _donatable(gm: fx.GraphModule, live_ins: LiveIns) -> list[int]:
    """Returns the inputs that nothing else refers to. The caller may still hold a tangent."""
    references = Counter(storage for storage, _ in live_ins.owned.values())
    sole = {name for name, (s, size) in live_ins.owned.items() if size and references[s] == 1}
    # Inductor lets a subgraph, such as a branch of `cond`, overwrite its own inputs at these positions.
    bodies = [each for each in gm.modules() if each is not gm and isinstance(each, fx.GraphModule)]
    first = max((len(body.graph.find_nodes(op="placeholder")) for body in bodies), default=0)
    inputs = list(enumerate(gm.graph.find_nodes(op="placeholder")))[first:]
    return [i for i, node in inputs if node.name in sole and not aot.is_tangent(node)]
