"""Lists the ways to run a loop, with the memory and time of each.

A loop's slices can be of several lengths. The body of a loop over micro-batches is a whole step, and is
planned as one. So once its slices are as thin as they can be, it goes on to recompute.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import fx

from remat._torch import aot, tree_leaves
from remat.chunking.axis import FIRST, LAST, LENGTH
from remat.chunking.body import ORIGIN_KEY, bytes_beside, reordered, trace_body
from remat.chunking.loop import Loop, Slice, bind, parse
from remat.chunking.rewrite import CHUNKED_KEY, Origin
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.graph.joint import JointGraph
from remat.passes.emit import emit_as_one
from remat.passes.lower import lower
from remat.passes.offload import OffloadConfig
from remat.passes.target import TargetInfo
from remat.plan.objective import Fastest, RunOnce
from remat.plan.problem import ChunkConfig, Schedule
from remat.plan.solve import Candidates, Solution, curve, solve

_COUNTS = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024)
_FEW_COUNTS = (2, 8, 64, 512)
_ALWAYS = 64  # more slices are allowed only while they cost little
_NEGLIGIBLE = 32  # times smaller than a loop's results, a micro-batch is not worth making smaller
_SECONDS_PER_SLICED_PORT, _SECONDS_PER_PORT = 2e-5, 3e-6  # of Python, in each slice
_PACKING = 3  # passes over a matmul's weight, or its gradient, in which a CPU's BLAS rearranges it


class LoopConfigs:
    """One loop's configs, from the fastest to the smallest, and the loop's text under each."""

    def __init__(self, node: fx.Node, target: TargetInfo) -> None:
        self._description, (self._loop, self._sizes) = description_of(node), loop_of(node)
        self._origins = node.meta[CHUNKED_KEY].origins
        self._target = replace(target, in_place=(), offload=OffloadConfig())
        self._length = bind(self._loop.length, self._loop.values(self._sizes))
        self._bodies: dict[int, _Body] = {}
        self.all = tuple(self._planned() if self._origins else self._as_written())
        self._descriptions: dict[tuple[int, Schedule], str] = {}

    def description(self, config: ChunkConfig) -> str:
        if not config.schedule:
            return self._description
        if (key := (config.longest, config.schedule)) not in self._descriptions:
            lowered = self._bodies[config.longest].lowered
            emitted = emit_as_one(lowered, Solution(lowered.problem, config.schedule))
            self._descriptions[key] = str(reordered(self._loop, emitted.graph))
        return self._descriptions[key]

    def _as_written(self) -> Iterator[ChunkConfig]:
        least = 2 * self._loop.margin + 2 if self._loop.margin else 1
        counts = _FEW_COUNTS if self._target.is_hasty else _COUNTS
        return self._while_cheap(
            self._config(longest, [(body, body.solve(RunOnce())) for body in self._lower(longest)])
            for longest in dict.fromkeys(max(-(-self._length // n), least) for n in counts)
        )

    def _planned(self) -> Iterator[ChunkConfig]:
        for config in self._while_cheap(self._halved()):
            yield config
            if _NEGLIGIBLE * config.scratch < (body := self._bodies[config.longest]).results_bytes:
                return
        if any(origin.is_backward for origin in self._origins.values()):
            scratch = config.scratch
            for solution in sorted(curve(body.candidates), key=lambda each: each.price):
                leaner = self._config(config.longest, [(body, solution)])
                if leaner.scratch < scratch:
                    scratch = leaner.scratch
                    yield leaner

    def _halved(self) -> Iterator[ChunkConfig]:
        halvings = range(1, min(self._length - 1, _COUNTS[-1] - 1).bit_length() + 1)
        halvings = halvings[::-3][::-1] if self._target.is_hasty else halvings
        for longest in dict.fromkeys(-(-self._length >> times) for times in halvings):
            [body] = self._lower(longest)
            self._bodies[longest] = body
            yield self._config(longest, [(body, body.solve(Fastest()))])

    def _while_cheap(self, configs: Iterator[ChunkConfig]) -> Iterator[ChunkConfig]:
        yield (first := next(configs))
        for config in configs:
            if config.count > _ALWAYS and config.cost > 2 * first.cost:
                return
            yield config

    def _lower(self, longest: int) -> list["_Body"]:
        kinds = kinds_of_slice(self._loop, self._sizes, longest)
        return [_Body(self._loop, each, self._origins, self._target) for each in kinds]

    def _config(self, longest: int, kinds: list[tuple["_Body", Solution]]) -> ChunkConfig:
        count = -(-self._length // longest)
        scratch = max(body.beside + solution.peak for body, solution in kinds)
        work = max(solution.problem.cost + solution.added_cost for _, solution in kinds)
        seconds = work * self._length / longest + count * max(body.overhead for body, _ in kinds)
        schedule = kinds[0][1].schedule if self._origins else ()
        return ChunkConfig(count, longest, scratch, seconds, schedule)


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


class _Body:
    """One slice of a loop, as a problem for the planner."""

    def __init__(
        self, loop: Loop, each: Slice, origins: Mapping[str, Origin], target: TargetInfo
    ) -> None:
        model = target.model_of(loop.results[0].device)
        with aot.fake_mode_scope(aot.FakeTensorMode()):
            graph = trace_body(loop, each.values, model, target.scratch).graph
            self.results_bytes = sum(port.empty(each.values).nbytes for port in loop.results)
        self.beside = bytes_beside(loop, each.values, graph, model)
        inputs = zip(graph.find_nodes(op="placeholder"), loop.inputs, strict=True)
        weights = sum(nodes.nbytes(node) for node, port in inputs if port.axis is None)
        parts = sum(map(nodes.nbytes, graph.output_node().all_input_nodes))
        moved = 2 * parts + (0 if model.is_gpu else _PACKING * weights)
        ports = *loop.operands, *loop.results
        python = sum(_SECONDS_PER_SLICED_PORT if p.axis else _SECONDS_PER_PORT for p in ports)

        self.lowered = lower(_as_joint(graph, origins), target)
        self.candidates = Candidates([self.lowered.problem])
        self.overhead = moved / model.rates.bandwidth + python  # whatever the slice's length

    def solve(self, objective: RunOnce | Fastest) -> Solution:
        solution = solve(self.candidates, objective)
        assert solution is not None
        return solution


def _as_joint(graph: fx.Graph, origins: Mapping[str, Origin]) -> JointGraph:
    """Returns a traced body with its passes told apart. With no `origins`, all of it is forward."""
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    output.args = ([*tree_leaves(output.args), *[None] * len(inputs)],)  # no input has a gradient
    joint = JointGraph(graph, defaultdict(Annotation), 0, set(inputs), set())
    origin = Origin(Annotation())
    for node in reversed([node for node in graph.nodes if node.op == "call_function"]):
        if ORIGIN_KEY in node.meta:  # if not, it is a copy that the next node needs
            origin = origins.get(node.meta[ORIGIN_KEY].name, origin)
        joint.annotations[node] = origin.annotation
        if not origin.is_backward:
            joint.forward.add(node)
        elif origin.needs_tangent:
            joint.needs_tangent.add(node)
    return joint
