"""The object that torch.compile calls."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import fx, nn

from remat._torch import dynamo
from remat.backend.limits import LimitWatch
from remat.backend.request import Request
from remat.backend.survey import survey
from remat.errors import AnswerTypeError, RematError
from remat.plan.budget import Budget
from remat.policy.answers import Policy
from remat.report.records import GraphReport
from remat.report.report import Report

COMPILERS = {"inductor": "remat.backend.inductor.compile", "aten": "remat.backend.aten"}


class Backend:
    """What `remat_backend` returns."""

    __name__ = "remat"

    def __init__(
        self,
        policy: Policy | None,
        budget: Budget,
        compiler: str,
        model: nn.Module | None,
        measure_costs: bool,
    ) -> None:
        self._policy, self._budget, self._compiler, self._model = policy, budget, compiler, model
        self._measure_costs = measure_costs
        self._graphs: list[GraphReport] = []
        self._limits = LimitWatch()

    def __call__(
        self, gm: fx.GraphModule, inputs: Sequence[Any], **options: Any
    ) -> Callable[..., Any]:
        if options:
            given = " and ".join(f"{name}=" for name in options)
            return _raising(
                TypeError(
                    f"remat's backend does not take torch.compile's {given}. "
                    "Set Inductor's options in torch._inductor.config."
                )
            )
        compile_graph = importlib.import_module(COMPILERS[self._compiler]).compile_graph
        try:
            sites = survey(gm, inputs, self._policy, self._model)
            request = Request(sites, self._budget, self._measure_costs)
            compiled, report = compile_graph(gm, inputs, request)
        except (RematError, AnswerTypeError) as error:
            return _raising(error)
        if report is None:
            return compiled
        self._graphs.append(report)
        if self._budget is None:
            return compiled
        return self._limits.watch(compiled, gm, report)

    def report(self) -> Report:
        """What was planned for each training graph compiled so far."""
        return Report(tuple(self._graphs))


def _raising(error: Exception) -> Callable[..., NoReturn]:
    """Dynamo wraps or swallows what a backend raises, but not what a compiled graph does."""

    def fail(*args: Any) -> NoReturn:
        raise error

    return dynamo.disable(fail)
