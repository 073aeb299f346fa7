"""`remat.testing`, as a user's own tests call it."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import remat
from remat.testing import assert_same_step, graphs
from tests.backend.training import Broken
from tests.support import Stack, both_compilers, scalar_environment


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.register_buffer("level", torch.ones(8))

    def forward(self, x, *, scale=1):
        self.level = self.level + 1
        return {"y": self.body(x) * self.level * scale}


@both_compilers
@pytest.mark.parametrize("helper", [assert_same_step, graphs])
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x, scale: m(x, scale=scale)])
def test_the_model_is_left_as_it_was_found(helper, wrap, compiler):
    model, x = Stateful(), torch.randn(16, 8, requires_grad=True)
    gradient = model.body[0].bias.grad = torch.ones(8)
    before, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    helper(wrap(model), (x,), {"scale": 2}, policy=[], compiler=compiler)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng)
    assert model.body[0].bias.grad is gradient
    assert torch.equal(gradient, torch.ones(8))
    assert x.grad is model.body[0].weight.grad is None


def when_compiled(value):
    return value * torch.compiler.is_compiling()


class Diverging(nn.Linear):
    def __init__(self, change):
        super().__init__(4, 4)
        self.change = change
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.change(self, super().forward(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, y: y + when_compiled(0.01), "output 0 differs"),
        (lambda m, y: y + when_compiled(0.1) * (m.bias - m.bias.detach()), "gradient of bias"),
        (lambda m, y: (m.count.add_(when_compiled(1)), y)[1], "count differs"),
        (lambda m, y: y + 0 * torch.rand(1 + when_compiled(1)).sum(), "state of generator"),
    ],
)
def test_a_difference_is_named(change, message):
    with pytest.raises(AssertionError, match=message):
        assert_same_step(Diverging(change), (torch.randn(2, 4),), compiler="aten")


def test_a_step_over_its_budget_fails():
    @torch.library.custom_op("testing::greedy", mutates_args=())
    def greedy(x: torch.Tensor) -> torch.Tensor:
        return x + torch.zeros(2**20)[0]

    greedy.register_fake(torch.empty_like)
    weight = torch.ones(4, requires_grad=True)
    with pytest.raises(AssertionError, match=r"4\.0 MiB .* over its budget of 1\.0 MiB"):
        assert_same_step(
            lambda x: (greedy(x) * weight).sum(), (torch.ones(4),), budget="1MiB", compiler="aten"
        )


@pytest.mark.parametrize("model", [Stack(dropout=0.1), Broken(12)])
def test_a_step_within_its_budget_passes(model):
    assert_same_step(model, (torch.randn(512, 16),), budget=0.6, compiler="aten")


def test_autocast_is_compared_at_its_own_precision():
    model = Stack(2)
    step = torch.autocast("cpu", torch.bfloat16)(lambda x: model(x))
    assert_same_step(step, (torch.randn(64, 16),))


def test_a_step_that_remat_never_saw_does_not_pass():
    function = torch.compiler.disable(lambda x: x.sin())
    with pytest.raises(AssertionError, match="compiled no graph"):
        assert_same_step(lambda x: function(x), (torch.ones(2, requires_grad=True),))


def test_any_number_of_calls_reach_the_backend():
    x = torch.ones(2, requires_grad=True)
    assert len({graphs(when_compiled, (x,), compiler="aten") for _ in range(10)}) == 1


def test_a_function_with_nothing_to_train_is_refused():
    with pytest.raises(ValueError, match="no output needs a gradient"):
        graphs(torch.sin, (torch.ones(2),), compiler="aten")


def test_the_backend_lists_what_it_ran():
    model, x = Stack(2), torch.randn(512, 16)
    backend = remat.remat_backend(budget=0.8, compiler="aten")
    assert backend.graphs() == ""
    torch.compile(model, backend=backend)(x).backward()
    assert backend.graphs() == graphs(model, (x,), budget=0.8, compiler="aten")


PROGRAM = """
import torch, remat
from tests.support import Stack
print(remat.testing.graphs(Stack(3, dropout=0.1), (torch.ones(512, 16),), budget="min", slicing=True))
"""


def test_the_text_is_the_same_in_another_process_and_no_kernel_is_built(tmp_path):
    environment = scalar_environment(TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    theirs = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[1], env=environment, text=True
    )
    sources = [
        file for file in tmp_path.rglob("*.cpp") if re.search(r"\bkernel\(", file.read_text())
    ]
    assert sources == []
    ours = graphs(Stack(3, dropout=0.1), (torch.ones(512, 16),), budget="min", slicing=True)
    assert theirs.strip() == ours


def with_history():
    return torch.randn(4, 4, requires_grad=True) * 2


class Growing(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, x):
        self.seen.resize_(4).fill_(1)
        return super().forward(x)


@pytest.mark.parametrize(
    "case",
    [
        lambda: (lambda x: x.relu_().sin(), (with_history(),)),
        lambda: (lambda x, y: x * y if x is y else x.no_such_method(), (with_history(),) * 2),
        lambda: (
            lambda x, y: x + y.nan_to_num(),
            (with_history(), torch.full((), torch.nan).expand(4)),
        ),
        lambda: (lambda x: (x.sin(), float("nan")), (with_history(),)),
        lambda: (Growing(), (torch.ones(2, 4),)),
    ],
)
def test_unusual_steps_that_are_right_pass(case):
    function, args = case()
    assert_same_step(function, args, compiler="aten")
    assert getattr(function, "seen", torch.zeros(0)).numel() == 0


def test_a_lazy_module_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="Call it once first"):
        graphs(nn.LazyLinear(2), (torch.ones(2, 2),), compiler="aten")
