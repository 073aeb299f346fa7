"""Warns when a step is more than the one graph of fixed shapes that a budget can vouch for."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from remat._torch import dynamo, tree_leaves
from remat.report.records import GraphReport

_SEVERAL = (
    "this step runs several graphs, or one graph several times (a graph break, a recompile, or "
    "blocks compiled one by one). The budget holds for each run alone, not for their sum. Compile "
    "the whole model as one graph; fullgraph=True shows what prevents that."
)


class LimitWatch:
    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._awaiting_backward: weakref.ref[Any] | None = None

    def watch(
        self, compiled: Callable[..., Any], gm: fx.GraphModule, report: GraphReport
    ) -> Callable[..., Any]:
        if dynamo.ends_in_graph_break(gm):
            self._warn(_SEVERAL)
        for caveat in report.caveats:
            self._warn(caveat)

        def run(*args: Any) -> Any:
            if self._awaiting_backward is not None and self._awaiting_backward() is not None:
                self._warn(_SEVERAL)
            outputs = compiled(*args)
            self._await_backward(outputs)
            return outputs

        return dynamo.disable(run)

    def _await_backward(self, outputs: Any) -> None:
        tensors = (output for output in tree_leaves(outputs) if isinstance(output, torch.Tensor))
        functions = (tensor.grad_fn for tensor in tensors)
        node = next(
            (f for f in functions if isinstance(f, torch.autograd.function.FunctionCtx)), None
        )
        if node is not None:
            self._awaiting_backward = weakref.ref(node)
            node.register_prehook(self._backward_ran)

    def _backward_ran(self, gradients: Any) -> None:
        self._awaiting_backward = None

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"remat: {message}", stacklevel=2)
