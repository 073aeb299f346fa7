"""Says what a report comes to: whether the step fits, and at what cost."""

from collections.abc import Sequence

from remat.budget import format_bytes
from remat.report.records import GraphReport, Holding, Largest, Outlook, StepReport

_NAMES = {"batch": "largest batch", "seq": "longest sequence"}


def verdict(
    graphs: Sequence[GraphReport], step: StepReport | None, outlook: Outlook | None
) -> list[str]:
    """Returns a sentence or a few, or none for a step that nothing was asked about."""
    whole = step or max(graphs, key=lambda graph: graph.peak_bytes, default=None)
    if whole is None or (whole.budget_bytes is None and outlook is None):
        return []
    peak, baseline, limit = whole.peak_bytes, whole.baseline_peak_bytes, whole.budget_bytes
    cost = _cost(graphs)
    if outlook and outlook.memory_bytes:
        peak, baseline = (on_device(outlook, each)[-1].bytes for each in (peak, baseline))
        limit = outlook.memory_bytes
        first = f"{format_bytes(peak)} of the device's {format_bytes(limit)}, {cost}."
    elif limit is not None:
        first = f"a peak of {format_bytes(peak)} under a budget of {format_bytes(limit)}, {cost}."
    else:
        total = on_device(outlook, peak)[-1].bytes if outlook else peak
        first = f"The step peaks at {format_bytes(peak)}, and takes {format_bytes(total)} in all"
        first += "." if peak == baseline else f", {cost}."
    if limit is not None:
        first = f"{'Fits' if peak <= limit else 'Does not fit'}: {first}"
    lines = [first]
    if limit is not None and baseline <= limit:
        lines.append("It fits without remat too.")
    elif baseline > peak:
        lines.append(f"Without remat it takes {format_bytes(baseline)}.")
    return [_largest(outlook.largest), *lines] if outlook and outlook.largest else lines


def on_device(outlook: Outlook, peak: int) -> list[Holding]:
    """Returns the parts of what the device holds, and last their sum."""
    parts = {
        "weights": outlook.weight_bytes,
        "optimizer state": outlook.optimizer_bytes,
        "the step's peak": peak,
        **({"margin": outlook.reserved_bytes} if outlook.reserved_bytes else {}),
    }
    return [Holding(*part) for part in (*parts.items(), ("in all", sum(parts.values())))]


def _cost(graphs: Sequence[GraphReport]) -> str:
    added = max((graph.added_compute for graph in graphs), default=0)
    if added < 0.005:
        return "at no cost in time"
    return f"for {'about' if len(graphs) == 1 else 'at most'} {added:.0%} more time"


def _largest(largest: Largest) -> str:
    why = ", all that the model has positions for" if largest.is_the_models_limit else ""
    without = f"it is {largest.without_remat:,}" if largest.without_remat else "none fits"
    name = _NAMES.get(largest.dimension, largest.dimension)
    return f"The {name} is {largest.with_remat:,}{why}. Without remat {without}."
