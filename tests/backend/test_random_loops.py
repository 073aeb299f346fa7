"""Random training loops: no step is over its budget without a warning, and no gradient is wrong."""

import contextlib
import copy
import os
import random
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from tests.backend.test_verify import budget_warnings
from tests.backend.training import ROW, WIDTH
from tests.support import Block, peak_bytes

ROWS, STEPS, SETTLING = 512, 9, 3
SEEDS = range(int(os.environ.get("REMAT_TEST_LOOPS", "16")))

TERMS = {
    "square": lambda y: y.square().mean(),
    "pairs": lambda y: F.cross_entropy(y @ y[:96].t(), torch.arange(len(y)) % 96),
    "wide": lambda y: y.repeat(1, 3).tanh().std(),
    "norm": lambda y: F.normalize(y, dim=-1).abs().sum() / len(y),
    "spread": lambda y: (y[:, :4, None] - y[:, None]).logsumexp(-1).mean(),
}


@dataclass(frozen=True)
class Recipe:
    """What one step does."""

    rows: int = ROWS
    skipped: int = 0  # rows at the start, which the graph itself slices off
    terms: tuple[str, ...] = ()  # of the loss, computed eagerly
    head: str = "frozen"  # or "trained", or "absent"
    branch: bool = False  # an eager one, beside the graphs
    schedule: str = "once"


SCHEDULES = {
    "once": "F B",
    "summed": "F F S",
    "accumulated": "F B F B",
    "pipelined": "F F B F B B",
    "retained": "F K B",
}
CHANGES = [
    lambda draw: {"rows": draw.randrange(ROWS // 3, 3 * ROWS // 2)},
    lambda draw: {"skipped": draw.randrange(2, ROWS // 4)},
    lambda draw: {"terms": tuple(draw.sample(sorted(TERMS), draw.randrange(3)))},
    lambda draw: {"head": draw.choice(["frozen", "trained", "absent"])},
    lambda draw: {"branch": draw.random() < 0.7},
    lambda draw: {"schedule": draw.choice(sorted(SCHEDULES))},
]


class Body(nn.Module):
    """Blocks that return their result, a loss, or both. One of them may be eager."""

    def __init__(self, outputs, eager_at):
        super().__init__()
        self.blocks = nn.ModuleList(Block(WIDTH, dropout=0.1) for _ in range(3))
        self.outputs, self.eager_at = outputs, eager_at

    def forward(self, x, skipped):
        x = self.run(2, self.run(1, self.run(0, x[skipped:])))
        results = {"hidden": x, "logits": x.repeat(1, 2).sin(), "loss": x.square().mean()}
        return {name: results[name] for name in self.outputs}

    def run(self, index, x):
        return self.eagerly(index, x) if index == self.eager_at else self.blocks[index](x)

    @torch.compiler.disable
    def eagerly(self, index, x):
        return self.blocks[index](x)


def take_step(model, run, recipe, x):
    model.head.requires_grad_(recipe.head == "trained")

    def forward():
        beside = model.branch(x[: ROWS // 2]).square().mean() if recipe.branch else 0
        outputs = run(x, recipe.skipped)
        loss = outputs.pop("loss", 0) + beside
        for y in outputs.values():
            y = model.head(y) if y.shape[1] == WIDTH and recipe.head != "absent" else y
            loss = loss + y.mean() + sum(TERMS[name](y) for name in recipe.terms)
        return loss

    losses = []
    for action in SCHEDULES[recipe.schedule].split():
        if action == "F":
            losses.append(forward())
        elif action == "K":
            losses[0].backward(retain_graph=True)
        else:
            (losses.pop(0) if action == "B" else losses.pop() + losses.pop()).backward()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loop(seed):
    draw = random.Random(seed)
    outputs = draw.choice([["loss"], ["hidden"], ["loss", "hidden"], ["loss", "logits"]])
    plain = nn.Module()
    plain.body = Body(outputs, eager_at=draw.choice([None, None, 1]))
    plain.head, plain.branch = nn.Linear(WIDTH, 2 * WIDTH), Block(WIDTH)
    model, budget = copy.deepcopy(plain), draw.randrange(36, 80) * ROWS * ROW
    backend, run = remat.remat_backend(budget=budget, compiler="aten"), model.body
    if draw.random() < 0.3:
        for block in model.body.blocks:
            block.compile(backend=backend)
    else:
        run = torch.compile(model.body, backend=backend)
    scope = backend.step if draw.random() < 0.2 else contextlib.nullcontext

    def step():
        with scope():
            take_step(model, run, recipe, x)

    recipe, told, excused = Recipe(), [], False
    for number in range(STEPS):
        if number < STEPS - SETTLING and draw.random() < 0.6:
            recipe = replace(recipe, **draw.choice(CHANGES)(draw))
        x = torch.randn(recipe.rows, WIDTH)
        model.zero_grad()
        plain.zero_grad()
        torch.manual_seed(number)
        try:
            with budget_warnings() as told:
                peak = peak_bytes(step)
        except remat.BudgetError as error:
            assert error.least_bytes > budget
            continue
        # A step that cannot fit is reported once, and then runs in as little memory as it can.
        excused |= any("saves as little as it can" in text for text in told)
        assert peak <= budget or told or excused, f"step {number}, {recipe}: {peak / budget:.3f}"
        assert peak <= budget or excused or number < STEPS - 1
        torch.manual_seed(number)
        take_step(plain, plain.body, recipe, x)
        gradients = ([weight.grad for weight in each.parameters()] for each in (model, plain))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
