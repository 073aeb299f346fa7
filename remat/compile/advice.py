"""Tells the user what may take a step over its budget, and what would lower its peak."""

from collections.abc import Iterator, Sequence

from remat._torch import aot
from remat.budget import format_bytes
from remat.chunking.choose import can_slice
from remat.compile.planner import Plan
from remat.errors import BudgetError
from remat.graph import nodes
from remat.report.records import GraphReport, Holding

GRADIENTS, OUTPUTS = "gradients", "outputs, which the caller holds"
_RETURN_LESS = "return only the loss"


def out_of_reach(
    budget: int, least: int, holdings: Sequence[Holding], graphs: Sequence[GraphReport]
) -> BudgetError:
    """Returns the error for a budget. `holdings` make up the `least` peak, which `graphs` reach."""
    if unlisted := least - sum(part.bytes for part in holdings):
        what = "other buffers" if unlisted > 0 else "of these, which Inductor does without"
        holdings = [*holdings, Holding(what, unlisted)]
    lines = [
        f"no plan fits in {format_bytes(budget)}; "
        f"the least reachable peak is {format_bytes(least)} ({least} bytes).",
        *(f"{format_bytes(part.bytes):>12}  {part.what}" for part in holdings),
    ]
    advice = max(graphs, key=lambda graph: graph.peak_bytes).advice  # the others' would not help
    remedies = [*advice, "use a smaller batch or shorter sequences"]
    held = {part.what: part.bytes for part in holdings}
    if held.get(GRADIENTS, 0) > least / 4:
        remedies.append("freeze some parameters")
    if held.get(OUTPUTS, 0) > least / 10 and not any(a.startswith(_RETURN_LESS) for a in advice):
        remedies.append("compute the loss inside the compiled function and return only that")
    if any("MUST_" in tensor.reason for graph in graphs for tensor in graph.tensors):
        remedies.append("change the policy's MUST answers to PREFER")
    lines.append(f"Raise the budget, or {', or '.join(remedies)}.")
    return BudgetError("\n".join(lines), least)


def ways_to_less(plan: Plan, *, is_least: bool) -> Iterator[str]:
    joint, simulation = plan.lowered.joint, plan.solution.simulation
    held = (plan.lowered.sources[value] for value in simulation.live_at(simulation.peak_step))
    made = [node for node in held if node is not None and node.op == "call_function"]
    outputs = set(map(nodes.base_of, joint.outputs))
    if plan.lowered.target.slicing:
        widest = max(outputs.intersection(made), key=nodes.nbytes, default=None)
        if widest and nodes.nbytes(widest) > simulation.peak / 10:
            annotation = joint.annotations[widest]
            yield (
                f"{_RETURN_LESS}, with no graph break before it, since the output of "
                f"{annotation.module or annotation.op} ({format_bytes(nodes.nbytes(widest))}) "
                "is returned, as logits often are, and so cannot be sliced"
            )
    elif is_least:
        returned = set(map(nodes.base_of, joint.graph.output_node().all_input_nodes))
        widest = max((n for n in made if n not in returned), key=nodes.nbytes, default=None)
        matters = widest and nodes.nbytes(widest) > simulation.peak / 10
        if widest and matters and can_slice(joint, nodes.numel(widest)):
            yield "pass slicing=True to compute the widest tensors a slice at a time"


def data_dependent(plan: Plan) -> dict[str, int]:
    bounds = plan.lowered.bounds.items()
    return dict(sorted((str(each), int(n)) for each, n in bounds if aot.depends_on_data(each)))


def room_left(plan: Plan) -> int:
    """Returns how much room the plan leaves for a loss outside the graph, up to what that may need."""
    simulation = plan.solution.simulation
    spare = 0 if plan.budget is None else plan.budget - simulation.memory[simulation.boundary]
    return max(min(plan.whole.loss_room, spare), 0)


def caveats(plan: Plan) -> list[str]:
    found = []
    if plan.budget is not None and room_left(plan) < plan.whole.loss_room:
        found.append(
            f"the budget leaves only {format_bytes(room_left(plan))} for the loss, which is computed "
            f"outside the graph and may need {format_bytes(plan.whole.loss_room)}. Compute the loss "
            "inside the compiled function, or raise the budget."
        )
    if aot.ASSUMED_DATA_DEPENDENT_SIZE in data_dependent(plan).values():
        found.append(
            f"a size that depends on data is assumed to be at most {aot.ASSUMED_DATA_DEPENDENT_SIZE}. "
            "Give its real bound with torch._check(size <= ...)."
        )
    return found
