"""Lists the numbers of slices that a loop can have, with the memory and time of each."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from torch import fx

from remat._torch import aot
from remat.chunking.axis import FIRST, LAST, LENGTH
from remat.chunking.body import product_bytes, products, trace_body
from remat.chunking.loop import Loop, Slice, bind, parse
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.graph.joint import JointGraph
from remat.passes.lower import lower
from remat.passes.target import TargetInfo
from remat.plan.problem import ChunkConfig
from remat.plan.simulate import simulate

_COUNTS = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024)
_ALWAYS = 64  # more slices are allowed only while they cost little
_SECONDS_PER_PORT = 2e-5  # of Python, in each slice
_PACKING = 3  # passes over a matmul's weight, or its gradient, in which a CPU's BLAS rearranges it


def configs_of(node: fx.Node, target: TargetInfo) -> tuple[ChunkConfig, ...]:
    """Returns a loop's configs, from the fewest slices to the most."""
    loop, sizes = loop_of(node)
    length = bind(loop.length, dict(zip(loop.symbols, sizes, strict=True)))
    configs: list[ChunkConfig] = []
    for longest in _lengths(length, least=2 * loop.margin + 2 if loop.margin else 1):
        count = -(-length // longest)
        costs = [_simulate(loop, each, target) for each in kinds_of_slice(loop, sizes, longest)]
        peak, seconds = zip(*costs, strict=True)
        config = ChunkConfig(count, longest, max(peak), count * max(seconds))
        if count > _ALWAYS and config.cost > 2 * configs[0].cost:
            break
        configs.append(config)
    return tuple(configs)


def loop_of(node: fx.Node) -> tuple[Loop, list[int]]:
    """Returns a node's loop, and the sizes that it is planned for."""
    sizes = [aot.size_hint(size.meta["val"]) for size in aot.argument(node, "sizes")]
    return parse(description_of(node)), sizes


def description_of(node: fx.Node) -> str:
    """Returns a loop's text, which is equal for loops that do the same."""
    return aot.argument(node, "description")


def kinds_of_slice(loop: Loop, sizes: list[int], longest: int) -> list[Slice]:
    """Returns the longest of the slices at each end of the axis, and of those between."""
    slices = sorted(loop.slices(sizes, longest), key=lambda each: each.values[LENGTH])
    return list({(each.values[FIRST], each.values[LAST]): each for each in slices}.values())


def _lengths(length: int, least: int) -> Iterator[int]:
    yield from dict.fromkeys(max(-(-length // count), least) for count in _COUNTS)


def _simulate(loop: Loop, each: Slice, target: TargetInfo) -> tuple[int, float]:
    with aot.fake_mode_scope(aot.FakeTensorMode()):
        body = trace_body(loop, each.values)
        added = list(products(loop, body.graph))
    parts = [part for result in loop.results for part in result.parts]
    forward = set(body.graph.nodes)
    joint = JointGraph(body.graph, defaultdict(Annotation), len(parts), forward, set())
    lowered = lower(joint, replace(target, in_place=()))
    problem, model = lowered.problem, lowered.model
    memory = simulate(problem, tuple(range(len(problem.ops)))).memory
    adding = max((product_bytes(product, model, target.scratch) for product in added), default=0)
    peak = max(*memory, memory[-1] + adding)

    seconds = sum(op.cost for op in problem.ops)
    seconds += sum(target.costs.seconds([p], [*p.all_input_nodes, p], model, True) for p in added)
    terms = (joint.outputs[parts.index(r.parts[0])] for r in loop.results if len(r.parts) == 1)
    moved = 2 * sum(map(nodes.nbytes, terms))
    if not model.is_gpu:
        inputs = zip(body.graph.find_nodes(op="placeholder"), loop.operands, strict=True)
        weights = [node for node, port in inputs if port.axis is None]
        moved += _PACKING * sum(map(nodes.nbytes, weights + added))
    seconds += moved / model.rates.bandwidth
    return peak, seconds + _SECONDS_PER_PORT * (len(loop.operands) + len(loop.results))
