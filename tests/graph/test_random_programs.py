"""Random programs, under random policies and budgets, against plain eager."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from tests.support import assert_matches_eager, measured_peak

D = 16


def tracked(m, a, b):
    y = a * m.level.cos()
    m.level.add_(b.detach().mean(0))
    return y


LAYERS = [
    lambda m, a, b: m.wide(a),
    lambda m, a, b: a @ m.weight,
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: F.gelu(a),
    lambda m, a, b: a.relu(),
    lambda m, a, b: F.dropout(a, 0.3),
    lambda m, a, b: a + 0.1 * torch.randn_like(b),
    lambda m, a, b: F.layer_norm(a, (D,)),
    lambda m, a, b: m.norm(a),
    lambda m, a, b: (a @ b.t() / D).softmax(-1) @ b,
    lambda m, a, b: torch.cat([a[:, : D // 2], b.chunk(2, -1)[1]], -1),
    lambda m, a, b: a.t().reshape(-1, D).tanh(),
    lambda m, a, b: a.clone().add_(b).sin(),
    lambda m, a, b: a - b.mean(0, keepdim=True).expand_as(a),
    tracked,
]


class Program(nn.Module):
    def __init__(self, seed, length=14):
        super().__init__()
        rng = random.Random(seed)
        self.steps = [(rng.randrange(len(LAYERS)), rng.randint(0, i)) for i in range(length)]
        self.wide = nn.Sequential(nn.Linear(D, 4 * D), nn.SiLU(), nn.Linear(4 * D, D))
        self.weight = nn.Parameter(torch.randn(D, D) / D)
        self.norm = nn.BatchNorm1d(D)
        self.register_buffer("level", torch.ones(D))

    def forward(self, x):
        values = [self.wide(x)]
        for layer, other in self.steps:
            values.append(LAYERS[layer](self, values[-1], values[other]))
        return values[-1].square().mean() + values[len(values) // 2].mean()


def random_policy(seed):
    rng = random.Random(seed)
    answers = rng.choice([[None], [None, None, *remat.CheckpointPolicy], [True, False], [False]])
    return lambda ctx, op, *args, **kwargs: rng.choice(answers)


def check_program(seed, compiler):
    model, x = Program(seed), torch.randn(128, D)
    options = {"compiler": compiler, "budget": "min", "tolerance": 1e-3}
    least = assert_matches_eager(model, x, policy=random_policy(seed), **options)
    slack = max(least.baseline_peak_bytes - least.peak_bytes, 0)
    options["budget"] = least.peak_bytes + int(random.Random(seed).random() * slack)
    torch.compiler.reset()
    assert_matches_eager(model, x, policy=random_policy(seed), **options)
    del options["tolerance"]
    peak, _ = measured_peak(model, x, policy=random_policy(seed), **options)
    assert peak <= options["budget"]


@pytest.mark.parametrize("seed", range(25))
def test_on_aten(seed):
    check_program(seed, "aten")


@pytest.mark.parametrize("seed", [100, 102])
def test_on_inductor(seed):
    check_program(seed, "inductor")
