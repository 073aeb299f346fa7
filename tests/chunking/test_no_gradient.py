"""Graphs that need no gradient, sliced to fit the budget."""

import copy

import pytest
import torch

import remat
from tests.chunking.heads import Head, tokens
from tests.support import both_compilers, peak_bytes

LOGITS = 2 * 250 * 1024 * 4


def scorer(compiler="aten", **options):
    backend = remat.remat_backend(budget=LOGITS // 4, slicing=True, compiler=compiler)
    return torch.compile(lambda model, x: model(x), backend=backend, **options)


@both_compilers
@torch.no_grad()
def test_a_teacher_is_right_and_fits(compiler):
    teacher, x, score = Head("per-token log-probabilities"), tokens(), scorer(compiler)
    torch.testing.assert_close(score(teacher, x), teacher(x))
    assert peak_bytes(lambda: score(teacher, x)) <= LOGITS // 4


@torch.no_grad()
def test_it_is_sliced_once_its_inputs_have_grown():
    teacher, score = Head("per-token log-probabilities"), scorer(dynamic=True)
    for x in (tokens(2, 5), tokens(2, 250), tokens(2, 900), tokens(2, 7)):
        torch.testing.assert_close(score(teacher, x), teacher(x))
        assert peak_bytes(lambda: score(teacher, x)) <= LOGITS // 4  # noqa: B023


@torch.no_grad()
def test_it_still_draws_and_writes_as_eager_does():
    def counting(head, logits, ids):
        head.classes.add_(torch.rand(1024))
        return (logits * head.classes).logsumexp(-1)

    plain, x = Head(), tokens()
    plain.loss = counting
    ours, seen = copy.deepcopy(plain), []
    for run in (lambda: scorer()(ours, x), lambda: plain(x)):
        torch.manual_seed(0)
        seen.append((run(), torch.rand(1)))
    torch.testing.assert_close((seen[0], ours.classes), (seen[1], plain.classes))


@torch.no_grad()
def test_a_view_of_a_weight_does_not_pass_for_a_gradient():
    weight, x = torch.randn(4096, 8, requires_grad=True), torch.randn(512, 8)
    backend = remat.remat_backend(budget="1MiB", slicing=True, compiler="aten")
    score = torch.compile(lambda: (x @ weight.T).logsumexp(-1), backend=backend)
    torch.testing.assert_close(score(), (x @ weight.T).logsumexp(-1))
    assert peak_bytes(score) <= 2**20


@torch.no_grad()
def test_labels_whose_length_varies_apart_from_the_inputs_are_sliced_with_them():
    def scores(x, labels):
        return (x @ weight).log_softmax(-1).gather(-1, labels[:, None])

    weight = torch.randn(8, 4096)
    backend = remat.remat_backend(budget="1MiB", slicing=True, compiler="aten")
    score = torch.compile(scores, backend=backend)
    for length in (300, 400):
        batch = torch.randn(length, 8), torch.randint(4096, (length,))
        torch.testing.assert_close(score(*batch), scores(*batch))
    assert peak_bytes(lambda: score(*batch)) <= 2**20


@torch.no_grad()
def test_one_that_cannot_fit_runs_and_warns():
    teacher, x = Head(), tokens()
    teacher.loss = lambda head, logits, ids: logits
    with pytest.warns(remat.BudgetWarning, match="cannot be sliced any finer"):
        torch.testing.assert_close(scorer()(teacher, x), teacher(x))
