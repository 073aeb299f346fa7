"""A recomputed activation shares a kernel with its derivative, where there is room."""

import re
from dataclasses import replace

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import remat
from remat.plan.derivatives import beside_derivatives
from remat.plan.problem import Ban, Op, Problem, Value
from remat.plan.simulate import InvalidScheduleError, check
from tests.support import Stack, peak_bytes

MLP = Problem(
    ops=(
        Op("up", (), (0,)),
        Op("act", (0,), (1,), cost=10, fuses=True),
        Op("boundary", (), (2,)),
        Op("weight's gradient", (1, 2), (3,)),
        Op("activation's gradient", (2,), (4,)),
        Op("derivative", (0, 4), (5,), in_place=100, fuses=True),
    ),
    values=tuple(Value("", size) for size in (100, 100, 10, 1, 100, 100)),
    boundary=2,
)
APART, TOGETHER = (0, 1, 2, 1, 3, 4, 5), (0, 1, 2, 4, 1, 5, 3)


def test_it_moves_only_if_the_peak_allows():
    assert check(MLP, APART).peak < check(MLP, TOGETHER).peak == 310
    assert beside_derivatives(MLP, APART, 310) == (TOGETHER, 6)
    assert beside_derivatives(MLP, APART, 309) == (APART, 0)


@pytest.mark.parametrize("index", [3, 4])
def test_an_op_with_an_effect_keeps_its_place(index):
    ops = list(MLP.ops)
    ops[index] = replace(ops[index], recompute_ban=Ban.HARD)
    problem = replace(MLP, ops=tuple(ops))
    assert beside_derivatives(problem, APART, 1000) == (APART, 0)
    with pytest.raises(InvalidScheduleError, match="changed places"):
        check(problem, TOGETHER)


def test_inductor_makes_one_kernel_of_the_two(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x = Stack(3, width=64), torch.randn(1024, 64)
    expected = torch.autograd.grad(model(x), [*model.parameters()])
    backend = remat.remat_backend(budget=(budget := 27 * x.nbytes))
    run = torch.compile(model, backend=backend)
    _, (*_, backward) = run_and_get_code(lambda: run(x).backward())
    torch.testing.assert_close([weight.grad for weight in model.parameters()], [*expected])
    model.zero_grad()
    assert peak_bytes(lambda: run(x).backward()) <= budget
    assert backend.report().graphs[0].added_compute > 0
    kernels = re.findall(r"^ +cpp_fused_\w*gelu\w*", backward, re.MULTILINE)
    assert len(kernels) == 3  # one call for each block
    assert any("gelu_gelu_backward" in kernel for kernel in kernels)
