"""Runs Inductor on one flat graph, with its scheduler held to the graph's order and its code audited."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol
from unittest import mock

from torch import fx
from torch._dynamo.utils import count_calls
from torch._inductor import config, custom_graph_pass
from torch._inductor.codegen import wrapper
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.exc import InductorError
from torch.utils._sympy.functions import Identity

from remat._torch.inductor import V, buffer_bytes, philox, scheduling
from remat._torch.inductor.events import Code, Event, Ran
from remat._torch.inductor.patches import Hook, Patches, cannot_audit
from remat.errors import RematError

_MARKER = "# remat footprint: "

_SETTINGS = {
    "custom_partitioner_fn": None,  # graphs that come out equal share a cache entry
    "reorder_for_peak_memory": False,
    "reorder_for_locality": False,
    "graph_partition": False,
    # These two allocate where the wrapper does not show it: in pools, and in a matmul's own function.
    "memory_planning": False,
    "triton.num_decompose_k_splits": 0,
}
# A plan counts on writing the logits' gradient over the logits. Inductor cannot if it gives a buffer to
# a long chain of cheap ops, such as a loss's derivative, or if it pads the rows of only one of the two.
_ON_GPU = {"realize_opcount_threshold": 100, "comprehensive_padding": False}


class Auditor(Protocol):
    """Follows the events of the generated code."""

    def reuse_rule(self, events: Sequence[Event]) -> Callable[[int, int, int], bool]:
        """Returns `may_reuse(freed, needed, nbytes)`, which takes two positions among the events."""

    def conclude(self, code: Code) -> tuple[str, bool]:
        """Takes the final code. Returns its findings as one line, and whether to build kernels."""


@dataclass(frozen=True)
class Steering:
    """How Inductor is to be held to a plan."""

    key: str  # equal for compiles that would steer and audit one graph alike
    stored: Callable[[fx.Graph], list[fx.Node]]  # picks the nodes that need a buffer
    flush_bytes: int  # how much may wait to be freed on the CPU
    owned: Collection[str]  # the inputs that the graph frees
    transfers: Collection[object]  # the ops that leave a tensor in flight
    is_on_gpu: bool


def compile_watched(
    gm: fx.GraphModule, inputs: Sequence[Any], steering: Steering, auditor: Auditor, **options: Any
) -> tuple[Any, str | None]:
    """Returns the compiled graph and the auditor's findings, which are None if it has no op.

    The findings travel as a comment in the generated code, and so through every cache with it. Inductor
    also runs these passes on a subgraph, such as a branch of a `cond`, which they leave alone.
    """
    patches, has_ops = Patches(), count_calls(gm.graph) > 0

    def before_lowering(graph: fx.Graph) -> None:
        for node in steering.stored(graph) if graph is gm.graph else ():
            scheduling.give_a_buffer(node)

    def before_fusion(scheduled: list[Any]) -> list[Any]:
        scheduling.fuse_only_nearby(patches if V.graph.module is gm else Patches(), scheduled)
        return scheduled

    def after_fusion(scheduled: list[Any]) -> list[Any]:
        if V.graph.module is gm:
            scheduling.free_promptly(patches, steering.flush_bytes, steering.owned)
            scheduling.protect_retained_inputs(patches)
            scheduling.protect_tensors_in_flight(patches, steering.transfers)
            scheduling.refuse_batched_tangents()
            _watch(patches, auditor)
        return scheduled

    passes = {
        name: _after_the_users(name, Hook(patches.tracked(name, function), steering.key))
        for name, function in (
            ("post_grad_custom_pre_pass", before_lowering),
            ("_pre_fusion_custom_pass", before_fusion),
            ("_post_fusion_custom_pass", after_fusion),
        )
    }
    settings = _SETTINGS | passes | (_ON_GPU if steering.is_on_gpu else {})
    try:
        with philox.vectorised(), _comparable_indices(), config.patch(settings):
            compiled = compile_fx_inner(gm, inputs, **options)
    except InductorError as error:
        if isinstance(error.inner_exception, RematError):
            raise error.inner_exception from None
        raise
    found = re.search(f"^{_MARKER}(.*)$", getattr(compiled, "source_code", ""), re.MULTILINE)
    if has_ops and not found:
        raise cannot_audit("the audit did not run")
    return compiled, found and found[1]


def _comparable_indices() -> AbstractContextManager[Any]:
    """Works round "The argument '-1 + ((0))' is not comparable", which ends a compile on a GPU.

    Inductor wraps the index into a padded tensor in `Identity`, and sympy cannot evaluate that where the
    index is clamped. T5's position bias is such a tensor, if its length is odd.
    """

    def evaluate(identity: Any, precision: int) -> Any:
        return identity.args[0]._eval_evalf(precision)

    return mock.patch.object(Identity, "_eval_evalf", evaluate)


def _after_the_users(name: str, ours: Hook) -> Any:
    """Returns a value for one of Inductor's pass settings that keeps what the user has set there."""
    theirs = getattr(config, name)
    if theirs is None:
        return ours
    if isinstance(theirs, (list, tuple)):
        return [*theirs, ours]

    def both(given: Any) -> Any:
        changed = theirs(given)  # a graph is changed in place, and a schedule is returned
        return ours(given if isinstance(given, fx.Graph) else changed)

    # Inductor caches nothing that a plain function has had a part in.
    is_keyed = _is_inductors(theirs) and theirs.uuid()
    return Hook(both, f"{ours.key} {theirs.uuid()!r}") if is_keyed else both


def _is_inductors(custom_pass: object) -> bool:
    return any(kind.__module__ == custom_graph_pass.__name__ for kind in type(custom_pass).__mro__)


def _watch(patches: Patches, auditor: Auditor) -> None:
    scheduler, code = V.graph.scheduler, V.graph.wrapper_code
    marked: set[object] = set()

    def mark_and_free(free_buffers: Any) -> None:
        node = scheduler.current_node
        is_library_kernel = node is not None and node.is_extern()
        code.writeline(Ran(node.node if is_library_kernel else None, is_repeat=node in marked))
        marked.add(node)
        free_buffers()

    def plan_and_audit(plan_memory: Any, is_inference: bool) -> None:
        _limit_reuse(patches, code, auditor)
        plan_memory(is_inference)
        patches.verify()
        called = (node for node in scheduler.nodes if node.is_extern())
        if missed := next((node for node in called if node not in marked), None):
            raise cannot_audit(f"it did not show when {missed.get_name()} runs")
        findings, builds = auditor.conclude(Code.of(code.lines))
        code.header.writeline(_MARKER + findings)
        if not builds:
            scheduling.build_no_kernels()

    patches.replace(scheduler, "free_buffers", mark_and_free)
    patches.replace(code, "run_wrapper_ir_passes", plan_and_audit)


def _limit_reuse(patches: Patches, code: Any, auditor: Auditor) -> None:
    """Lets the auditor say which freed buffers wait for reuse, since Inductor ignores scratch space."""
    draft = Code.of(code.lines)
    starts = accumulate(map(len, draft.by_line), initial=0)
    positions = dict(zip(map(id, code.lines), starts, strict=False))
    may_reuse = auditor.reuse_rule(draft.events())

    def reuses() -> int:
        return sum(isinstance(line, wrapper.ReuseLine) for line in code.lines)

    def decide_for(allocation: Any) -> Callable[..., bool]:
        return lambda stock, free, size: may_reuse(
            positions[id(free)], positions[id(allocation)], buffer_bytes(allocation.node)
        )

    in_place = reuses()
    for line in code.lines:
        if isinstance(line, wrapper.AllocateLine):
            patches.replace(
                line, "should_reuse_buffer", decide_for(line), lambda: reuses() > in_place
            )
