"""Names what a plan holds at its peak."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from remat._torch import aot
from remat.chunking.rewrite import CHUNKED_KEY
from remat.compile.advice import GRADIENTS, OUTPUTS
from remat.compile.planner import Plan
from remat.graph import nodes
from remat.report.records import Holding
from remat.report.rows import family, joined, short_name

_LARGEST_SHOWN = 4
_SMALL_SHARE = 0.1  # of the peak, which is not worth dividing further


class _Tensor(NamedTuple):
    op: str
    module: str
    source: str


def at_peak(plan: Plan) -> list[Holding]:
    """Returns what is held at the peak, largest first. The parts add up to the simulated peak."""
    problem, simulation = plan.problem, plan.solution.simulation
    op = problem.ops[plan.solution.schedule[simulation.peak_step]]
    held: Counter[str | _Tensor] = Counter({"scratch space": op.scratch})
    for value in simulation.live_at(simulation.peak_step):
        held[_label(plan, value)] += problem.sizes[value]
    if overwritten := held.total() - simulation.peak:
        held[_label(plan, op.outputs[0])] -= overwritten
    parts = Counter({what: size for what, size in held.items() if isinstance(what, str)})
    tensors = {what: size for what, size in held.items() if isinstance(what, _Tensor)}
    for what, size in _grouped(tensors, int(_SMALL_SHARE * simulation.peak)):
        parts[what] += size
    return [Holding(what, size) for what, size in parts.most_common() if size]


def _grouped(tensors: dict[_Tensor, int], small: int) -> Iterator[tuple[str, int]]:
    """Names the largest tensors, alike in all blocks. The rest go by op, until few bytes are left."""
    families = defaultdict(list)
    for tensor in tensors:
        families[tensor.op, family(tensor.module), tensor.source].append(tensor)
    sizes = Counter({key: sum(map(tensors.__getitem__, group)) for key, group in families.items()})
    by_op: Counter[str] = Counter()
    for rank, (key, size) in enumerate(sizes.most_common()):
        if rank < _LARGEST_SHOWN:
            modules = joined([tensor.module for tensor in families[key]])
            yield "  ".join(filter(None, (key[0], modules, key[2]))), size
        else:
            by_op[key[0]] += size
    left = by_op.total()
    for op, size in by_op.most_common():
        yield f"{op}, elsewhere" if left > small else "other tensors", size
        left -= size


def _label(plan: Plan, value: int) -> str | _Tensor:
    node, joint = plan.lowered.sources[value], plan.lowered.joint
    if node is None:
        return "other tensors"
    if aot.is_tangent(node):
        return "gradients of the outputs"
    if plan.problem.values[value].returned:
        return OUTPUTS if node in joint.forward else GRADIENTS
    loop = nodes.producer_of(node).meta.get(CHUNKED_KEY)
    if loop and loop.takes_gradients and value in plan.solution.simulation.saved:
        return GRADIENTS
    annotation = joint.annotations[node]
    what = annotation.name or short_name(annotation.op) or node.name.rstrip("_0123456789")
    what += "" if node in joint.forward else " (backward)"
    return _Tensor(what, annotation.module, PurePath(annotation.source).name)
