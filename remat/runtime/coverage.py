"""Warns when a budget does not bind a step: its code is not compiled, or has no plan."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from torch import nn

from remat._torch import fallbacks
from remat._torch.autograd import next_node_number
from remat.budget import Budget, Bytes, format_bytes
from remat.errors import BudgetError, BudgetWarning
from remat.policy.source import user_line
from remat.runtime.step_plan import ProfiledStep
from remat.runtime.unplanned import UnplannedGraph

_WAYS_OUT = (
    "Pass model= to have eager blocks planned too, compile the parts that Dynamo can trace, such as "
    "each block, or use remat.auto_checkpoint."
)
_CAUSES_SHOWN = 3
_NOT_TRACED = (
    "Dynamo found nothing to trace in the call at {}. It skips PyTorch's own modules, such as a bare "
    "nn.Sequential under .compile(), and functions that it has given up on before."
)
_CHECKPOINTING_IS_ON = (
    "The model's own gradient checkpointing is on, and breaks its graph. remat recomputes without it, "
    "so turn it off: call model.gradient_checkpointing_disable(), or give the trainer "
    "gradient_checkpointing=False."
)
_ONLY_IN_BACKWARD = (
    "the budget cannot be divided or checked, because its graphs get their gradients inside a "
    "backward, as under checkpoint(use_reentrant=True). They save as little as they can. Pass "
    "use_reentrant=False, or drop the checkpoints."
)


class Coverage:
    """Knows which code has reached one backend, and which has not. It gives each warning once."""

    def __init__(self, *, has_budget: bool) -> None:
        self.fallbacks, self._has_budget = fallbacks.Fallbacks(), has_budget
        self.has_a_graph = False  # with a backward
        self.has_missed_a_block = False  # in this step: an eager one, which later steps will plan
        self.around_call: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
        self._is_checkpointed = False  # by a switch of the model's own, as Hugging Face's have
        self._warned: set[object] = set()
        self._frames_seen = -1
        self._compiles_by_others = self._refusals = 0  # as of those frames
        self._eager_calls: set[int] = set()  # the ids of functions that have trained with no graph

    def before_call(self, function: object) -> Callable[[], None]:
        """Begins a call of a compiled function. Returns what to call as it ends."""
        if self._frames_seen != (frames := fallbacks.frames_seen()):
            self._frames_seen, self._refusals = frames, fallbacks.refused_recompiles()
            self._compiles_by_others = fallbacks.compiles_by_others(self)
        extra, refusals, first_op = self._compiles_by_others, self._refusals, next_node_number()
        lower_limits = fallbacks.raise_recompile_limits(extra) if extra else None
        stack = contextlib.ExitStack()
        stack.enter_context(self.around_call())

        def after_call() -> None:
            stack.close()
            is_refused = (
                fallbacks.frames_seen() != frames and fallbacks.refused_recompiles() > refusals
            )
            at_limit = list(fallbacks.at_recompile_limit()) if is_refused else []
            if lower_limits:
                lower_limits()
            for each in at_limit:
                self._warn(each, f"the budget does not bind new inputs, since {_because([each])}")
            if not (self.has_a_graph or self.has_missed_a_block) and next_node_number() > first_op:
                self._check_eager_call(function)

        return after_call

    def note_models(self, models: Iterable[nn.Module]) -> None:
        """Takes note of the modules that a new graph is a part of."""
        parts = (part for model in models for part in model.modules() if part.training)
        self._is_checkpointed |= any(vars(p).get("gradient_checkpointing") is True for p in parts)

    def explained(self, error: BudgetError) -> BudgetError:
        """Returns the error with why the step is in pieces, if it is, just before the remedies."""
        if (why := self._why_in_pieces()) is None:
            return error
        *figures, remedies = str(error).splitlines()
        return BudgetError("\n".join([*figures, why, remedies]), error.least_bytes)

    def why_mostly_eager(self, step: ProfiledStep) -> str | None:
        """Returns a warning if most of a step is eager code, unless it has returned one before."""
        eager = max(moment.seen + moment.guessed for moment in step.trace.moments)
        graphs = sum(call.plan.report.baseline_peak_bytes for call in step.calls)
        if eager <= graphs or "mostly eager" in self._warned:
            return None
        if why := self._why_in_pieces():
            why += "" if self._is_checkpointed else f" {_WAYS_OUT}"
        elif eager > step.limit / 2:
            why = f"That code is outside the compiled function, in the step at {user_line()}."
        else:
            return None
        self._warned.add("mostly eager")
        return f"remat: most of the step runs eagerly, where no plan lowers its memory. {why}"

    def check_unplanned(
        self, graph: UnplannedGraph, peak: int, budget: Budget, *, is_sliced: bool
    ) -> None:
        """Warns if a graph that has no backward may exceed the budget by itself."""
        if graph.holds_backward:
            self._warn(
                graph.line,
                f"the budget does not bind the graph at {graph.line}, which calls autograd.grad "
                "itself. Call backward outside the compiled function.",
            )
        elif isinstance(budget, Bytes) and peak > budget.count:
            self._warn(
                graph.line,
                f"the graph at {graph.line} needs no gradient, and may take {format_bytes(peak)}, "
                f"over the budget of {budget}. Give it smaller batches"
                + (": it cannot be sliced any finer." if is_sliced else ", or pass slicing=True."),
            )

    def runs_only_in_backward(self) -> None:
        self._warn("only in backward", _ONLY_IN_BACKWARD)

    def _why_in_pieces(self) -> str | None:
        """Returns why Dynamo has not made one graph of the compiled code, if it has not."""
        causes, breaks = self.fallbacks.collect(), self.fallbacks.graph_breaks()
        if self._is_checkpointed and (causes or breaks):
            return _CHECKPOINTING_IS_ON
        if causes:
            return _because(causes)
        return f"The graph breaks: {'; '.join(breaks[:_CAUSES_SHOWN])}." if breaks else None

    def _check_eager_call(self, function: object) -> None:
        """Warns of a backend with no graph. If nothing has failed, one may come later in the step."""
        causes = self.fallbacks.collect()
        if causes or id(function) in self._eager_calls:
            causes = causes or list(fallbacks.at_recompile_limit())
            why = _because(causes) if causes else _NOT_TRACED.format(user_line())
            self._warn("no graph", f"the budget binds nothing, since {why} {_WAYS_OUT}")
        self._eager_calls.add(id(function))

    def _warn(self, subject: object, message: str) -> None:
        if self._has_budget and subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(f"remat: {message}", BudgetWarning, stacklevel=1)


def _because(causes: Iterable[tuple[str, str, str]]) -> str:
    listed = (f"{name} ({source}): {reason.rstrip('.')}" for name, source, reason in causes)
    return f"Dynamo gave up on {'; and on '.join(islice(listed, _CAUSES_SHOWN))}."
