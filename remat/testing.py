"""Helpers for your own tests: golden graphs, and a comparison with plain eager PyTorch.

Both take a module or any callable, its inputs, and the arguments of `remat_backend`. They take real
training steps, and then put back what those changed. They call `torch.compiler.reset()`, so that
nothing that was compiled earlier bears on the result.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from remat._torch import autograd, tree_leaves, tree_map_only
from remat._torch.ambient import StateSnapshot
from remat.api import remat_backend
from remat.budget import format_bytes
from remat.device.memory import main_device
from remat.eager.state.generators import accelerator_generators, global_generators
from remat.eager.state.reachable import ReachableState, contents_of
from remat.report.measure import measure
from remat.report.report import Report
from remat.runtime.eager_estimate import ancestors

__all__ = ["assert_same_step", "graphs"]

# Under a budget the first step may be profiled, and the second compile the plans for those after it.
_COMPILING_STEPS = 2

# Fused kernels and slices sum in another order. Each is a share of a tensor's largest magnitude.
_TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 1e-4, torch.float64: 1e-9}
_CANCELLED = 0.05  # of the largest gradient: the least magnitude that any gradient is taken to have


def graphs(
    function: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    **backend_options: Any,
) -> str:
    """Lists the forward and backward graphs that the backend emits for `function(*args, **kwargs)`.

    The text is the same in every process, for one release of PyTorch. No kernel is built.
    """
    backend, step = remat_backend(**backend_options), _TrainingStep(function, args, kwargs)
    backend.options = dataclasses.replace(backend.options, builds=False)
    with _compiled(function, backend) as compiled:
        for _ in range(_COMPILING_STEPS):
            with step.undone():
                step.run(compiled)
        return backend.graphs()


def assert_same_step(
    function: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    **backend_options: Any,
) -> None:
    """Raises AssertionError unless a step under remat equals a plain one, and is within its budget.

    Outputs, gradients, buffers and the state of generators are compared. For that, Inductor is made to
    draw the random numbers that eager does.
    """
    from remat._torch import settings  # which loads the compiler

    backend, step = remat_backend(**backend_options), _TrainingStep(function, args, kwargs)
    with step.undone():
        expected = step.results(step.run(function))
    with settings.applied({"fallback_random": True}), _compiled(function, backend) as compiled:
        for _ in range(_COMPILING_STEPS + 1):
            with step.undone():
                outputs, peak = step.measured(compiled)
                _assert_same(step.results(outputs), expected, step.tolerance)
        _assert_within_budget(peak, backend.report())


@contextlib.contextmanager
def _compiled(function: Callable[..., Any], backend: Any) -> Iterator[Callable[..., Any]]:
    torch.compiler.reset()
    try:
        yield torch.compile(function, backend=backend)
    finally:
        torch.compiler.reset()


class _TrainingStep:
    """A forward and a backward that can be taken again and again from the same state."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        args = (args,) if isinstance(args, torch.Tensor) else args
        if not callable(function):
            raise TypeError(f"pass a module or a function first, not a {type(function).__name__}")
        if not isinstance(args, (tuple, list)) or not isinstance(kwargs or {}, Mapping):
            raise TypeError("pass the function's inputs as a tuple of args, or a dict as kwargs=")
        self._function = function
        self._given = self._inputs = args, dict(kwargs or {})
        # A backward here would use up an input's history, so a leaf of our own stands behind it.
        computed = (t for t in _tensors(self._given) if not t.is_leaf)
        self._leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in computed}
        self._tangents: list[torch.Tensor] = []
        self._unsent: list[torch.Tensor] = []  # copies of those, made before the peak is measured
        if any(nn.parameter.is_lazy(tensor) for _, tensor in self._reachable().tensors):
            raise ValueError("the model has lazy parameters. Call it once first, to make them.")
        self.tolerance = 0.0  # for the coarsest dtype that the first run computed in

    def run(self, function: Callable[..., Any]) -> Any:
        """Calls `function`, and sends a fixed gradient back from each output that takes one."""
        with torch.enable_grad():
            outputs = function(*self._inputs[0], **self._inputs[1])
        roots = [tensor for tensor in _tensors(outputs) if tensor.requires_grad]
        if not roots:
            raise ValueError("no output needs a gradient. Unfreeze a parameter or an input.")
        if not self._tangents:
            self._tangents = list(map(_tangent, roots))
            ops = ancestors([root.grad_fn for root in roots], lambda node: True)
            dtypes = {dtype for op in ops for dtype in autograd.result_dtypes(op)}
            dtypes.update(root.dtype for root in roots)
            self.tolerance = max(_TOLERANCES.get(dtype.to_real(), 0.0) for dtype in dtypes)
        torch.autograd.backward(roots, self._unsent or [each.clone() for each in self._tangents])
        return outputs

    def measured(self, function: Callable[..., Any]) -> tuple[Any, int]:
        """Runs the step, and returns its outputs and its peak."""
        outputs: list[Any] = []
        device = main_device([tensor for _, tensor in self._reachable().tensors])
        peak = measure(lambda: outputs.append(self.run(function)), device).peak_bytes
        return outputs[0], peak

    def results(self, outputs: Any) -> dict[str, Any]:
        """Returns copies of all that a step leaves behind, by names that an error can use."""
        state = self._reachable()
        found = {f"output {i}": leaf for i, leaf in enumerate(_comparable(outputs))}
        paths = _paths(state.modules)
        for number, (name, tensor) in enumerate(state.tensors):
            name = paths.get(id(tensor), name)
            name = f"{name} (tensor {number})" if name in found else name
            found[name] = tensor
            found[f"the gradient of {name}"] = tensor.grad if tensor.is_leaf else None
        for number, (read, _) in enumerate(self._generators(state)):
            found[f"the state of generator {number}"] = read()
        return tree_map_only(torch.Tensor, _copy, found)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Starts the block with no gradients, and afterwards puts back all that it has changed."""
        with torch.enable_grad():
            clones = {key: leaf.clone() for key, leaf in self._leaves.items()}
        self._inputs = tree_map_only(torch.Tensor, lambda t: clones.get(id(t), t), self._given)
        self._unsent = [tangent.clone() for tangent in self._tangents]
        state = self._reachable()
        snapshots = [state.snapshot(), *map(contents_of, state.owned)]
        loose = [(t, k, t[k]) for t, keys in state.loose for k in keys or t if k in t]
        values = [(tensor, _copy(tensor)) for _, tensor in state.tensors]
        gradients = [(tensor, tensor.grad) for _, tensor in state.tensors if tensor.is_leaf]
        try:
            for tensor, _ in gradients:
                tensor.grad = None
            with StateSnapshot(self._generators(state)).revisited():
                yield
        finally:
            for contents in snapshots:
                contents.put_back(contents.now())
            for table, key, value in loose:
                if table.get(key) is not value:
                    table[key] = value
            for tensor, value in values:
                _put_back(tensor, value)
            for tensor, gradient in gradients:
                tensor.grad = gradient

    def _reachable(self) -> ReachableState:
        args, kwargs = self._inputs
        return ReachableState(self._function, [*args, *kwargs.values(), *self._leaves.values()])

    def _generators(self, state: ReachableState) -> list[Any]:
        devices = {tensor.device for _, tensor in state.tensors}
        return [*accelerator_generators(devices), *global_generators().values(), *state.generators]


def _put_back(tensor: torch.Tensor, value: torch.Tensor) -> None:
    now = _copy(tensor)
    if now.shape != value.shape:
        tensor.data = value.to(tensor.device)
    elif (
        value.layout is torch.strided and not ((now == value) | (now.isnan() & value.isnan())).all()
    ):
        tensor.data.copy_(value)


def _tangent(output: torch.Tensor) -> torch.Tensor:
    """Returns a gradient for an output. Equal entries would cancel in a softmax or a norm."""
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(output.shape, generator=generator, dtype=torch.float64, device="cpu")
    return torch.empty_like(output).copy_(values + 0.5)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _tensors(outputs: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _comparable(outputs) if isinstance(leaf, torch.Tensor)]


def _comparable(outputs: Any) -> list[Any]:
    """Returns the tensors and numbers among outputs, and the tensors inside other objects there."""
    found: list[Any] = []
    for leaf in tree_leaves(outputs):
        leaf = torch.tensor(leaf, dtype=torch.float64) if isinstance(leaf, float) else leaf
        is_plain = isinstance(leaf, (torch.Tensor, int))
        found += (
            [leaf] if is_plain else [tensor for _, tensor in ReachableState(None, [leaf]).tensors]
        )
    return found


def _paths(modules: Sequence[nn.Module]) -> dict[int, str]:
    """Returns the name of each weight and buffer, by its id, as the outermost module gives it."""
    named = (p for m in reversed(modules) for p in (*m.named_parameters(), *m.named_buffers()))
    return {id(tensor): name for name, tensor in named}


def _assert_same(actual: dict[str, Any], expected: dict[str, Any], tolerance: float) -> None:
    """Compares two steps' results, to within a fraction of each tensor's largest magnitude."""
    if missing := actual.keys() ^ expected.keys():
        raise AssertionError(f"only one of the two steps has {min(missing)}")
    # A gradient that cancels to nothing, as a bias's does before a norm, is all rounding error.
    gradients = (value for name, value in expected.items() if name.startswith("the gradient"))
    noise = _CANCELLED * max(map(_magnitude, gradients), default=0.0)
    for name, wanted in expected.items():
        complaint = f"{name} differs between remat and plain eager"
        if torch.is_tensor(wanted) and torch.is_tensor(actual[name]):
            scale = max(_magnitude(wanted), noise * name.startswith("the gradient"))
            rtol = tolerance if wanted.is_floating_point() or wanted.is_complex() else 0.0
            torch.testing.assert_close(
                *(actual[name], wanted),
                rtol=rtol,
                atol=rtol * scale,
                equal_nan=True,
                msg=functools.partial("{}: {}".format, complaint),
            )
        elif type(actual[name]) is not type(wanted) or actual[name] != wanted:
            raise AssertionError(complaint)


def _magnitude(value: Any) -> float:
    """Returns the largest finite magnitude in a tensor of real or complex numbers, or else 0."""
    if not torch.is_tensor(value) or not (value.is_floating_point() or value.is_complex()):
        return 0.0
    return float(value.to_dense().abs().nan_to_num(0, 0).max()) if value.numel() else 0.0


def _assert_within_budget(peak: int, report: Report) -> None:
    if not report.graphs:
        raise AssertionError(f"remat compiled no graph, so there is nothing to compare.\n{report}")
    budget = (report.step or report.graphs[0]).budget_bytes
    if budget is not None and peak > budget:
        raise AssertionError(
            f"the step peaked at {format_bytes(peak)} ({peak} bytes), "
            f"over its budget of {format_bytes(budget)} ({budget} bytes)"
        )
