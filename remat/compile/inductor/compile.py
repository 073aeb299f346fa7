"""Plans, compiles, reads the peak off the result, and plans again if that is not good enough."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from remat._torch import dynamo, inductor, is_distributed
from remat.compile import cache
from remat.compile.advice import out_of_reach
from remat.compile.corrector import Corrector
from remat.compile.describe import describe
from remat.compile.inductor.attempt import INDUCTOR, Attempt, Audit
from remat.compile.request import Outcome, Request
from remat.errors import RematError


def compile_graph(
    gm: fx.GraphModule, inputs: Sequence[Any], request: Request
) -> tuple[Callable[..., Any], Outcome | None]:
    """The compiled graph, and its outcome if it has a backward."""
    _require_cpp_compiler(inputs)
    key = cache.digest(gm, inputs, request)
    # Ranks agree on measured costs as they plan, so none may come with a plan from before.
    record = None if request.options.measure_costs and is_distributed() else cache.load(key)
    compiled, fresh = _negotiate(gm, inputs, request, key)
    if record is None and fresh is None:
        # PyTorch's cache has the graphs, but there is no report to go with them.
        with dynamo.functorch_config.patch(enable_autograd_cache=False):
            compiled, fresh = _negotiate(gm, inputs, request, key)
    if fresh is not None or record is None:
        record = fresh or cache.Record(None)
        cache.save(key, record)
    return dynamo.with_random_inputs_as_traced(gm, compiled), record.outcome


def _negotiate(
    gm: fx.GraphModule, inputs: Sequence[Any], request: Request, key: str
) -> tuple[Callable[..., Any], cache.Record | None]:
    """The record is None if everything came from PyTorch's cache."""
    rounds = Corrector(request.target)
    audits: list[Audit] = []
    while True:
        attempt = Attempt(key, request, rounds)
        compiled = attempt.compile(gm, inputs)
        audits += filter(None, [attempt.audit])
        if compiled is not None:
            break
        if rounds.is_hopeless:
            assert rounds.limit is not None
            report = describe(audits[-1].plan, INDUCTOR.name, is_least=True)
            raise out_of_reach(rounds.limit, audits[-1].peak, report.at_peak, [report])
    if attempt.audit is None:
        return compiled, cache.Record(None) if attempt.compiled_anything else None
    return compiled, cache.Record(_outcome(request, audits, rounds.limit))


def _outcome(request: Request, audits: list[Audit], limit: int | None) -> Outcome:
    accepted = audits[-1]
    report = describe(accepted.plan, INDUCTOR.name, is_least=request.is_lean)
    plain = (a.peak for a in audits if not a.plan.added_cost)
    report = replace(
        report,
        budget_bytes=limit,
        peak_bytes=accepted.peak,
        baseline_peak_bytes=next(plain, report.baseline_peak_bytes),
        planning_seconds=sum(audit.plan.seconds for audit in audits),
    )
    return request.outcome(accepted.plan, report, accepted.usage, accepted.listing)


def _require_cpp_compiler(inputs: Sequence[Any]) -> None:
    tensors = (value for value in inputs if isinstance(value, torch.Tensor))
    if all(tensor.device.type == "cpu" for tensor in tensors) and not inductor.has_cpp_compiler():
        raise RematError(
            "Inductor needs a C++ compiler on the CPU, and none was found. Install g++ or "
            'clang++ (or set CXX), or pass compiler="aten" to remat_backend.'
        )
