"""A step that is not the one that was planned for gets one warning, and later steps fit again."""

import contextlib
import copy
import gc
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint as stock
from torch import nn

import remat
from tests.backend.training import ROW, Twice, compiles, per_block, rows, whole
from tests.support import Stack, both_compilers, peak_bytes

N = 1024
UNIT = N * ROW
BUDGET = 36 * UNIT


@contextlib.contextmanager
def budget_warnings():
    """Yields a list that gets the text of each `BudgetWarning` once the block has run."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is remat.BudgetWarning]


def train(model, step, count, budget=BUDGET):
    """Returns the share of the budget that each step used, and each step's warnings."""
    uses, told = [], []
    for number in range(count):
        model.zero_grad()
        with budget_warnings() as texts:
            uses.append(peak_bytes(lambda number=number: step(number)) / budget)
        told.append(texts)
    return uses, told


def backend(budget=BUDGET, **options):
    return remat.remat_backend(**{"budget": budget, "compiler": "aten", **options})


def assert_recovers(uses, told, *, at, cause):
    """Step `at` alone is over budget and warns, and the last uses the budget well again."""
    assert [number for number, use in enumerate(uses) if use > 1] == [at]
    assert [len(texts) for texts in told] == [number == at for number in range(len(told))]
    assert cause in told[at][0]
    assert uses[-1] > 0.5


def test_logits_beside_an_auxiliary_loss_fit_from_the_first_step():
    model, x = nn.ModuleList([Twice(), nn.Linear(16, 80)]), rows(N)

    @torch.compile(backend=backend())
    def forward():
        hidden = model[0](x)
        return model[1](hidden), hidden.square().mean()

    def step(number):
        logits, extra = forward()
        (F.cross_entropy(logits, torch.zeros(N, dtype=torch.long)) + extra).backward()

    uses, told = train(model, step, 3)
    assert 0.7 < uses[-1] <= max(uses) <= 1
    assert not any(told)


@pytest.mark.parametrize("first", ["the graph", "the branch"])
def test_an_eager_branch_beside_a_graph_that_returns_a_loss(first):
    model, x = nn.ModuleList([Stack(6), Stack(1)]), rows(N)
    parts = [whole(model[0], backend()), model[1]][:: 1 if first == "the graph" else -1]
    results = train(model, lambda number: (parts[0](x) + parts[1](x)).backward(), 4)
    assert_recovers(*results, at=0, cause="eager code, whose largest result is")


@pytest.mark.parametrize("wrap", [whole, per_block])
def test_a_loss_term_that_is_switched_on_later(wrap):
    model, x = Twice(), rows(N)
    run = wrap(model, backend())

    def step(number):
        y = run(x)
        term = (y @ y[:64].t()).logsumexp(-1).mean() if number >= 2 else 0
        (y.mean() + term).backward()

    assert_recovers(*train(model, step, 5), at=2, cause="[1024, 64]")


def test_a_loss_term_that_comes_now_and_then_is_a_surprise_only_once():
    model, x = Twice(), rows(N)
    run = whole(model, backend())

    def step(number):
        y = run(x)
        (y.mean() + (y.repeat(1, 3).sin().mean() if number % 12 == 2 else 0)).backward()

    assert_recovers(*train(model, step, 15), at=2, cause="eager code")


def test_a_head_that_is_unfrozen_later():
    model, x = nn.ModuleList([Twice(), nn.Embedding(8 * N, 16)]), rows(N)
    run, ids = whole(model[0], backend()), torch.arange(N)

    def step(number):
        model[1].requires_grad_(number >= 2)
        (run(x) + model[1](ids)).mean().backward()

    assert_recovers(*train(model, step, 5), at=2, cause="gradients of weights that eager code uses")


def test_a_tensor_that_python_alone_begins_to_hold():
    model, x = Stack(6), rows(N)
    run = whole(model, backend())

    def step(number):
        loss = run(x)
        gc.collect(0)  # so that no collection comes while the tensor is young
        held = x.repeat(1, 8 * (number >= 2))
        loss.backward()
        del held

    assert_recovers(*train(model, step, 5), at=2, cause="held beside the graphs")


@pytest.mark.parametrize("wrap", [whole, per_block])
def test_a_graph_that_is_retained(wrap):
    model, x = Stack(6), rows(N)
    run = wrap(model, backend())

    def step(number):
        loss = run(x)
        if number >= 2:
            loss.backward(retain_graph=True)
        loss.backward()

    assert_recovers(*train(model, step, 5), at=2, cause="retain_graph=True")


def test_a_frozen_graph_that_begins_to_run_while_a_call_is_in_flight():
    model, teacher, x, shared = Stack(6), Stack(1), rows(N), backend()
    run, ask = whole(model, shared), torch.no_grad()(whole(teacher, shared))

    def step(number):
        loss = run(x)
        (loss + (ask(x) if number >= 2 else 0)).backward()

    assert_recovers(*train(model, step, 5), at=2, cause="a graph that needs no gradient")


def test_a_change_that_the_budget_has_room_for_costs_no_warning_and_no_compile():
    model, x = Stack(2), rows(N)
    run = whole(model, backend("1GiB"))
    run(x).backward()
    before = compiles()
    _, told = train(model, lambda n: (run(x) + model(x)).backward(), 2)
    assert (any(told), compiles()) == (False, before)


def test_a_change_that_cannot_fit_warns_and_does_not_raise():
    model, x = Stack(6), rows(N)
    run = whole(model, backend())
    uses, told = train(model, lambda n: (run(x) + model(x)).backward(), 4)
    assert max(uses[1:]) < 0.8 * uses[0]
    assert "saves as little as it can" in told[1][-1]
    assert not any(told[2:])


@pytest.mark.parametrize("wrap", [whole, per_block])
def test_gradients_of_earlier_passes_count(wrap):
    model, x, budget = Stack(4, width=128), torch.randn(512, 128), 8 * 2**20
    run = wrap(model, backend(budget))
    uses, told = train(model, lambda number: [run(x).backward() for _ in range(3)], 3, budget)
    assert 0.8 < uses[-1] <= max(uses) <= 1
    assert not any(told)


def test_accumulation_that_cannot_fit_warns_and_does_not_raise():
    model, x = Stack(2, width=96), torch.randn(4, 96)
    budget = int(1.1 * sum(weight.nbytes for weight in model.parameters()))
    run = whole(model, backend(budget))
    _, told = train(model, lambda number: [run(x).backward() for _ in range(3)], 2, budget)
    assert [len(texts) for texts in told] == [1, 0]
    assert "which are held while a backward makes more" in told[0][0]


def one_forward_one_backward(run, x, ahead=3):
    waiting = [run(x) for _ in range(ahead)]
    for _ in range(3):
        waiting.pop(0).mean().backward()
        waiting.append(run(x))
    while waiting:
        waiting.pop(0).mean().backward()


@pytest.mark.parametrize("wrap", [whole, per_block])
def test_micro_batches_in_flight_share_the_budget(wrap):
    model, x = Twice(), rows(N)
    run = wrap(model, backend(2 * BUDGET))
    uses, told = train(model, lambda number: one_forward_one_backward(run, x), 3, 2 * BUDGET)
    assert 0.7 < uses[-1] <= max(uses) <= 1
    assert not any(told)


def test_more_micro_batches_in_flight_than_before():
    model, x = Twice(), rows(N)
    run = whole(model, backend())

    def step(number):
        outputs = [run(x) for _ in range(2)]
        outputs += [run(x)] if number >= 2 else []
        outputs.pop(0).mean().backward()
        outputs += [run(x)] if number < 2 else []
        while outputs:
            outputs.pop(0).mean().backward()

    assert_recovers(*train(model, step, 5), at=2, cause="more calls awaiting their backward")


def test_a_declared_step_counts_what_its_passes_leave_and_fits_from_the_start():
    model, x, shared = Stack(6), rows(N), backend()
    run = whole(model, shared)

    def step(number):
        with shared.step():
            kept = []
            for _ in range(3):
                with shared.step():  # only the outer one counts
                    (run(x) + run(x)).backward()
                kept.append(x.repeat(1, 4))

    uses, told = train(model, step, 3)
    assert 0.8 < uses[-1] <= max(uses) <= 1
    assert not any(told)
    assert sum(graph.calls for graph in shared.report().graphs) == 6


@pytest.mark.parametrize("budget", [None, BUDGET])
def test_a_declared_step_that_raises_leaves_nothing_behind(budget):
    model, x, shared = Stack(6), rows(N), backend(budget)
    run = whole(model, shared)
    with pytest.raises(KeyError), shared.step():
        run(x)
        raise KeyError
    uses, told = train(model, lambda number: run(x).backward(), 2)
    assert (uses[-1] <= 1) == bool(budget)
    assert not any(told)


@pytest.mark.parametrize("shape", ["shrinks", "both", "pads"])
def test_memory_need_not_grow_with_a_symbol(shape):
    model, x, before = Stack(4), rows(2 * N), compiles()
    picks = {
        "shrinks": lambda start: model(x[start:]),
        "both": lambda start: model(x[start:]) + model(x[: start // 8]),
        "pads": lambda start: model(F.pad(x[:start], (0, 0, 0, -start % 8))),
    }
    run, starts = torch.compile(picks[shape], backend=backend()), range(1900, 200, -100)
    uses, told = train(model, lambda number: run(starts[number]).backward(), len(starts))
    assert 0.7 < max(uses) <= 1
    assert not any(told)
    assert compiles() - before <= 8


def test_a_model_that_dynamo_gives_up_on_is_named_once():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
    run = torch.compile(torch._dynamo.decorators.skip(lambda x: model(x)), backend=backend())
    _, told = train(model, lambda number: run(rows(8)).sum().backward(), 3)
    assert [len(texts) for texts in told] == [0, 1, 0]
    assert "binds nothing" in told[1][0]
    assert f"{__file__}:" in told[1][0]


class Looping(nn.Module):
    def forward(self, x):
        for _ in range(2):
            x = x.sin()
            torch._dynamo.graph_break()
        return x


@pytest.mark.parametrize("by_name", [False, True])
def test_a_loop_with_a_graph_break_is_named_in_the_first_step(by_name):
    named = {"backend": "remat", "options": {"budget": BUDGET, "compiler": "aten"}}
    run = torch.compile(Looping(), **(named if by_name else {"backend": backend()}))
    with pytest.warns(remat.BudgetWarning, match=r"binds nothing.*forward \(.*test_verify.py:\d+"):
        run(rows(4).requires_grad_())


def test_a_step_that_is_mostly_eager_names_the_graph_break():
    model = nn.ModuleList([nn.Linear(16, 16), Stack(2)])
    rest = torch.compiler.disable(model[1])
    run = torch.compile(lambda x: rest(model[0](x)), backend=backend())
    _, told = train(model, lambda number: run(rows(N)).backward(), 2)
    assert [len(texts) for texts in told] == [1, 0]
    assert "most of the step runs eagerly" in told[0][0]
    assert f"{__file__}:" in told[0][0]


def test_graphs_that_a_reentrant_checkpoint_hides_are_named():
    model = per_block(Stack(1), backend())
    with pytest.warns(remat.BudgetWarning, match="use_reentrant=True"):
        stock.checkpoint(model, rows(8).requires_grad_(), use_reentrant=True).backward()


@both_compilers
def test_a_graph_with_no_gradient_that_is_over_budget_warns_once(compiler):
    run = torch.no_grad()(torch.compile(torch.outer, backend=backend(compiler=compiler)))
    with budget_warnings() as texts:
        for count in (8, 16, 2000, 2000):
            run(torch.ones(count), torch.ones(count))
    assert len(texts) == 1
    assert "needs no gradient, and may take 15.3 MiB" in texts[0]


def test_any_number_of_models_can_be_compiled_in_one_process():
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=3):
        backends = [backend() for _ in range(4)]
        models = [whole(Stack(1), each) for each in backends]
        for count in (4, 5):
            for model in models:
                model(rows(count)).backward()
        assert torch._dynamo.config.recompile_limit == 2
    assert [bool(each.report().graphs[0].sizes) for each in backends] == [True] * 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_compiled_model_is_watched_too(clone):
    run = clone(whole(Looping(), backend()))
    with pytest.warns(remat.BudgetWarning, match="binds nothing"):
        run(rows(4).requires_grad_())
