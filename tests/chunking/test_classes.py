"""A loss head with few tokens is sliced across its classes."""

import copy

import pytest
import torch
from torch import nn

import remat
from tests.chunking.heads import LOSSES, Head
from tests.support import loss_of, observe, peak_bytes

WORDS, WIDTH, TOKENS = 8190, 256, 48
LOGITS = TOKENS * WORDS * 4


class Frozen(nn.Module):
    """A frozen head, as in LoRA, so that the logits are most of the step."""

    def __init__(self, loss):
        super().__init__()
        self.loss, self.mix = loss, nn.Linear(4, WIDTH)
        self.out = nn.Linear(WIDTH, WORDS).requires_grad_(False)
        self.register_buffer("classes", torch.rand(WORDS))

    def forward(self, ids):
        hidden = self.mix((ids[..., None] * torch.arange(1, 5)).sin()).tanh()
        return self.loss(self, self.out(hidden), ids)


def tokens():
    return torch.randint(WORDS, (2, TOKENS // 2))


def assert_tiled_and_right(model, x, **options):
    run, backend = compiled(ours := copy.deepcopy(model), slicing=True, **options)
    expected, actual = observe(model, model, [x]), observe(ours, run, [x])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert "is_log_sum" in backend.graphs()
    del actual
    ours.zero_grad()
    return peak_bytes(lambda: loss_of(run(x)).backward())


def compiled(model, compiler="aten", **options):
    backend = remat.remat_backend(compiler=compiler, **options)
    return torch.compile(model, backend=backend), backend


@pytest.mark.parametrize("loss", ["label smoothing", "class weights", "shifted", "indexed"])
def test_a_head_with_few_tokens_is_tiled(loss):
    budget = LOGITS // 3
    assert assert_tiled_and_right(Frozen(LOSSES[loss]), tokens(), budget=budget) <= budget


def test_so_is_one_that_is_trained_under_inductor():
    def loss(head, logits, ids):
        return LOSSES["z-loss"](head, logits, ids) + LOSSES["label smoothing"](head, logits, ids)

    model, budget = Frozen(loss).requires_grad_(), WORDS * WIDTH * 4 + LOGITS // 2
    assert assert_tiled_and_right(model, tokens(), budget=budget, compiler="inductor") <= budget


def test_whole_tiles_of_classes_may_be_ruled_out():
    def loss(head, logits, ids):
        is_allowed = torch.arange(WORDS) < 100
        return LOSSES["plain"](head, logits.masked_fill(~is_allowed, -torch.inf), ids % 100)

    assert_tiled_and_right(Frozen(loss), tokens(), budget=LOGITS // 3)


def test_a_target_out_of_range_raises_as_it_does_in_eager():
    run, _ = compiled(Frozen(LOSSES["plain"]), budget=LOGITS // 3, slicing=True)
    with pytest.raises(IndexError):
        run(tokens() + WORDS)


def test_a_head_with_many_tokens_is_not():
    options = {"budget": "min", "slicing": True, "compiler": "aten"}
    assert "is_log_sum" not in remat.testing.graphs(
        Head(), (torch.randint(9, (2, 250)),), **options
    )
