"""Random programs that may couple samples in hidden ways, in micro-batches, against plain eager."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat.compile import planner
from remat.plan.solve import Candidates, solve
from tests.support import observe

B, T, D = 6, 4, 8

APART = [
    lambda m, a, b: a + m.mix(b).tanh(),
    lambda m, a, b: F.layer_norm(a, (D,), m.scale) * b.sigmoid(),
    lambda m, a, b: (a @ b.mT / D).softmax(-1) @ b,
    lambda m, a, b: F.dropout(m.mix(a), 0.2),
    lambda m, a, b: m.mix(a.transpose(0, 1).contiguous()).cumsum(0).transpose(0, 1).sin(),
    lambda m, a, b: a * torch.arange(len(a)).view(-1, 1, 1).cos() + b / len(b),
    lambda m, a, b: a + b[torch.arange(len(b)), b.sum(-1).argmax(1)].unsqueeze(1),
    lambda m, a, b: F.scaled_dot_product_attention(*[m.mix(a).unsqueeze(1)] * 3).squeeze(1),
]
COUPLED = [
    lambda m, a, b: a - b.mean(0),
    lambda m, a, b: m.norm(a.flatten(0, 1)).view_as(a),
    lambda m, a, b: a + b.roll(1, 0),
    lambda m, a, b: a * b.flip(0).sigmoid(),
    lambda m, a, b: m.mix(a.reshape(T, -1, D).cumsum(0)).view_as(a).sin(),
    lambda m, a, b: a + b[0],
    lambda m, a, b: a.softmax(0) * len(a),
    lambda m, a, b: a / (1 + b.detach().abs().max()),
    lambda m, a, b: torch.cat([a[1:], b[:1]]),
    lambda m, a, b: a + F.pad(b[1:] - b[:-1], (0, 0, 0, 0, 1, 0)),
    lambda m, a, b: a @ (b.flatten(0, 1).T @ b.flatten(0, 1)).div(len(b)).tanh(),
    lambda m, a, b: Centred.apply(a),
]


class Centred(torch.autograd.Function):
    """Couples the samples in backward alone."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


def cross_entropy(a, labels):
    return F.cross_entropy(a.flatten(0, 1), labels.flatten(), ignore_index=0)


def contrastive(a, labels):
    return F.cross_entropy(a[:, 0] @ a[:, 1].T, torch.arange(len(a)))


ENDINGS = [
    cross_entropy,
    contrastive,
    lambda a, labels: (a.square().sum(-1) * labels.double()).sum() / labels.double().sum(),
    lambda a, labels: (cross_entropy(a, labels), a),
    lambda a, labels: (a.sin().mean(), cross_entropy(a, labels), a.argmax(-1)),
    lambda a, labels: a.square().mean().sqrt(),
    lambda a, labels: cross_entropy(a, labels) + a.softmax(-1).mean((0, 1)).square().sum(),
]


class Program(nn.Module):
    def __init__(self, seed, length=4):
        super().__init__()
        rng = random.Random(seed)
        self.steps = [(rng.choice(APART), rng.randint(0, i)) for i in range(length)]
        if seed % 2:
            at = rng.randrange(length)
            self.steps[at] = COUPLED[seed // 2 % len(COUPLED)], at
        self.ending = ENDINGS[seed % len(ENDINGS)]
        self.first, self.mix, self.last = (nn.Linear(D, D) for _ in range(3))
        self.scale, self.norm = nn.Parameter(torch.rand(D)), nn.BatchNorm1d(D)

    def forward(self, x, labels):
        values = [self.first(x)]
        for layer, other in self.steps:
            values.append(layer(self, values[-1], values[other]))
        return self.ending(self.last(values[-1]), labels)


def in_micro_batches(candidates, objective):
    """Takes micro-batches wherever they are offered, though such small programs gain nothing."""
    offered = (problem for family in candidates[1:] for problem in family)
    return solve(Candidates([next(offered, candidates.whole)]), objective)


def check_program(seed, compiler="aten"):
    torch.manual_seed(seed)
    plain = Program(seed).double()
    ours, inputs = copy.deepcopy(plain), [torch.randn(B, T, D).double(), torch.randint(D, (B, T))]
    inputs[0].requires_grad_(seed % 3 == 0)
    backend = remat.remat_backend(budget="min", slicing=True, compiler=compiler)
    run = torch.compile(ours, backend=backend, dynamic=seed % 5 == 4, fullgraph=True)
    with torch._inductor.config.patch(fallback_random=True):
        torch.testing.assert_close(observe(ours, run, inputs), observe(plain, plain, inputs))
    return backend.report().sliced


@pytest.mark.filterwarnings("ignore::remat.BudgetWarning")  # for the loss that `observe` adds
@pytest.mark.parametrize("seed", range(48))
def test_micro_batches_are_exact_or_are_not_made(seed, monkeypatch):
    monkeypatch.setattr(planner, "solve", in_micro_batches)
    assert check_program(seed) or seed % 2
