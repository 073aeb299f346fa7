"""Budgets under changing shapes."""

import contextlib
import random

import pytest
import torch

import remat
from remat.runtime import plan_cache
from tests.backend.training import ROW, Broken, Training, compiles, per_block, rows, whole
from tests.support import Stack, both_compilers

pytestmark = pytest.mark.filterwarnings("error:remat")

BUDGET = 50 * 2048 * ROW


@pytest.mark.parametrize(
    ("model", "wrap", "compiler"),
    [
        (Stack(12), whole, "aten"),
        (Stack(12), per_block, "aten"),
        (Broken(12), whole, "aten"),
        (Stack(12), per_block, "inductor"),
    ],
)
def test_growing_batches_fit_on_every_step_and_settle(model, wrap, compiler):
    training = Training(model, wrap, budget=BUDGET, compiler=compiler)
    for count in (64, 1400, 3000):
        peaks = training.steps(rows(count))
        assert max(peaks) <= BUDGET
        assert peaks[-1] >= 0.7 * BUDGET or count < 1000


@pytest.mark.parametrize("order", [sorted, list])
@pytest.mark.parametrize(("wrap", "most"), [(whole, 8), (per_block, 30)])
def test_a_hundred_lengths_take_few_compiles(order, wrap, most):
    training, before = Training(Stack(4), wrap, budget=BUDGET), compiles()
    for index, count in enumerate(order(random.Random(0).sample(range(200, 5000), 100))):
        if index % 8 == 3:
            assert training.step(rows(count)) <= BUDGET
        else:
            training.run(rows(count)).backward()
            training.model.zero_grad()
    assert compiles() - before <= most


@pytest.mark.parametrize("pays", [False, True])
def test_sizes_that_never_repeat_get_a_closer_plan_once_that_pays_for_a_compile(pays, monkeypatch):
    if pays:
        monkeypatch.setattr(plan_cache, "_COMPILE_SECONDS", 1e-3)
    training = Training(Stack(4), whole, budget=BUDGET)
    for count in (300, 5000):
        training.step(rows(count))
    before = compiles()
    for count in range(1000, 1040):
        training.run(rows(count)).backward()
        training.model.zero_grad()
    assert compiles() - before == pays


def test_a_batch_that_cannot_double_still_gets_some_headroom():
    largest = Training(Stack(4), whole, budget="min").steps(rows(2000))[-1]
    torch.compiler.reset()
    training = Training(Stack(4), whole, budget=int(1.7 * largest))
    for count in (300, 400, 2000):
        training.step(rows(count))
    before = compiles()
    assert training.step(rows(2600)) <= 1.7 * largest
    assert compiles() == before


@both_compilers
def test_larger_sizes_reuse_the_code_of_an_equal_schedule(compiler, tmp_path, monkeypatch):
    # Code out of Inductor's cache comes with its audit at one size, and cannot be audited at another.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    training = Training(Stack(2), budget=4 * BUDGET, compiler=compiler)
    for count in (300, 400):  # with fewer, Inductor guards its sum on being short
        training.step(rows(count))
    before = compiles()
    peaks = [training.step(rows(count)) for count in (900, 4000)]
    assert compiles() == before
    report = training.backend.report()
    assert peaks[-1] <= report.peak_bytes <= 2.1 * peaks[-1]


@pytest.mark.parametrize("earlier", [(100,), (100, 200)])
@pytest.mark.parametrize("wrap", [whole, per_block])
def test_a_batch_that_cannot_fit_is_an_error_and_smaller_ones_go_on(wrap, earlier):
    training = Training(Stack(2), wrap, budget=BUDGET)
    for count in earlier:
        training.step(rows(count))
    with pytest.raises(remat.BudgetError):
        training.step(rows(20_000))
    training.model.zero_grad()
    assert training.step(rows(4000)) <= BUDGET


@pytest.mark.parametrize(("limit", "plans"), [(4096, 1), (10**6, None)])
def test_the_bounds_of_mark_dynamic_are_planned_for_if_they_can_be(limit, plans):
    training, before = Training(Stack(6), budget=BUDGET), compiles()
    for count in (64, 64, 4096, 512, 512):
        x = rows(count)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=limit)
        assert training.step(x) <= BUDGET
    if plans:
        assert compiles() - before == plans
        assert "holds for x.size()[0] <= 4096" in str(training.backend.report())


@pytest.mark.parametrize(
    ("bound", "note"), [(None, "assumed to be at most 1024"), (50, "the data-dependent u1 <= 50")]
)
def test_the_report_says_what_was_assumed_of_a_size_that_depends_on_data(bound, note):
    def picked(x, count):
        size = count.item()
        torch._check(size >= 1)
        if bound:
            torch._check(size <= bound)
        return (x * torch.ones(size, 1)).sin().sum()

    backend = remat.remat_backend(budget="1GiB", compiler="aten")
    compiled = torch.compile(picked, backend=backend, fullgraph=True)
    with contextlib.nullcontext() if bound else pytest.warns(UserWarning, match=note):
        compiled(torch.randn(8, requires_grad=True), torch.tensor(3)).backward()
    assert note in str(backend.report())


@pytest.mark.parametrize("wrap", [whole, per_block])
def test_a_short_batch_that_cannot_meet_a_fraction_keeps_to_the_full_batchs_bytes(wrap):
    training = Training(Stack(3, width=16), wrap, budget=0.6)
    full = max(training.steps(rows(1000), 2))
    assert max(training.steps(rows(2), 4)) < full
