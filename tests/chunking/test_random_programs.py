"""Random programs with wide tensors, sliced as far as they can be, against plain eager."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from remat.compile import planner
from remat.plan.solve import Candidates, solve
from tests.graph.test_random_programs import random_policy
from tests.support import assert_matches_eager

D, WIDE = 8, 64


def counted(m, a, b):
    y = a * m.level.cos()
    m.level.add_(b.detach().mean())
    return y


WIDE_LAYERS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: a.softmax(-1) * 8,
    lambda m, a, b: a.softmax(1) * 8,
    lambda m, a, b: F.layer_norm(a, (WIDE,), m.scale),
    lambda m, a, b: a - b.mean((0, 1)),
    lambda m, a, b: a / (1 + b.square().sum()).log(),
    lambda m, a, b: F.dropout(a, 0.2),
    lambda m, a, b: a.flatten(0, 1).tanh().view_as(b),
    lambda m, a, b: a.transpose(0, 1).contiguous().sin().transpose(0, 1),
    lambda m, a, b: torch.cat([a[..., : WIDE // 2], b.chunk(2, -1)[1]], -1),
    lambda m, a, b: F.pad(a[:, 1:] * b[:, :-1].cos(), (0, 0, 0, 1)),
    lambda m, a, b: a + m.up(m.down(b).tanh()),
    lambda m, a, b: a * m.down(b).cumsum(1).sin().mean(-1, keepdim=True),
    lambda m, a, b: (a @ b.mT / WIDE).softmax(-1) @ b,
    lambda m, a, b: a + b.amax(-1, keepdim=True),
    counted,
]
ENDINGS = [
    lambda m, a: a.square().mean(),
    lambda m, a: m.down(a),
    lambda m, a: (a[:, :-1].logsumexp(-1).mean(), a[:, -1]),
    lambda m, a: (a.sin().sum(), a),
]


class Program(nn.Module):
    def __init__(self, seed, length=5):
        super().__init__()
        rng = random.Random(seed)
        self.steps = [(rng.randrange(len(WIDE_LAYERS)), rng.randint(0, i)) for i in range(length)]
        self.ending = rng.randrange(len(ENDINGS))
        self.up, self.down = nn.Linear(D, WIDE), nn.Linear(WIDE, D)
        self.scale = nn.Parameter(torch.rand(WIDE))
        self.register_buffer("level", torch.ones(WIDE))

    def forward(self, x):
        values = [self.up(x).tanh()]
        for layer, other in self.steps:
            values.append(WIDE_LAYERS[layer](self, values[-1], values[other]))
        return ENDINGS[self.ending](self, values[-1])


def most_sliced(candidates, objective):
    *_, last = candidates.by_width
    return solve(Candidates([last]), objective)


def check_program(seed, compiler, dynamic=False):
    model, x = Program(seed).double(), torch.randn(3, 23, D).double()
    options = {"compiler": compiler, "budget": "min", "slicing": True}
    policy = random_policy(seed) if seed % 3 == 0 else None
    return assert_matches_eager(
        Summed(model), x, policy=policy, tolerance=1e-5, dynamic=dynamic, **options
    )


class Summed(nn.Sequential):
    """With a scalar among its outputs, the step is planned at once."""

    def forward(self, x):
        output = super().forward(x)
        return output if isinstance(output, tuple) or not output.dim() else (output, output.sum())


@pytest.mark.parametrize("seed", range(12))
def test_on_aten(seed, monkeypatch):
    monkeypatch.setattr(planner, "solve", most_sliced)
    assert check_program(seed, "aten", dynamic=seed % 4 == 1).sliced
