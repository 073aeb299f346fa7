"""Models whose step is more than one graph, and a loop that measures each step."""

import copy
import logging
import re
from collections import Counter

import torch
from torch import nn

import remat
from tests.support import Block, Stack, peak_bytes

WIDTH = 16
ROW = WIDTH * 4  # bytes


class Broken(Stack):
    """Four graphs of three blocks, the last with the loss."""

    def forward(self, x):
        blocks = self.blocks
        x = self.between(blocks[2](blocks[1](blocks[0](x))))
        x = self.between(blocks[5](blocks[4](blocks[3](x))))
        x = self.between(blocks[8](blocks[7](blocks[6](x))))
        return blocks[11](blocks[10](blocks[9](x))).square().mean()

    @torch.compiler.disable
    def between(self, x):
        return x


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(WIDTH) for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def whole(model, backend):
    return torch.compile(model, backend=backend)


def per_block(model, backend):
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def called_twice(model, backend):
    compiled = torch.compile(model, backend=backend) if backend else model
    return lambda x: (compiled(x) * compiled(x.flip(0))).mean()


def rows(count):
    return torch.randn(count, WIDTH)


class Training:
    """Each step's gradients are checked against plain eager's."""

    def __init__(self, model, wrap=whole, **options):
        torch.compiler.reset()
        self.model, self.plain = copy.deepcopy(model), copy.deepcopy(model)
        self.backend = remat.remat_backend(**{"compiler": "aten", **options})
        self.run = wrap(self.model, self.backend)
        self.run_plain = wrap(self.plain, None) if wrap is called_twice else self.plain

    def step(self, x):
        """Returns its peak."""
        torch.manual_seed(len(x))
        peak = peak_bytes(lambda: self.run(x).backward())
        torch.manual_seed(len(x))
        self.run_plain(x).backward()
        gradients = [[p.grad for p in model.parameters()] for model in (self.model, self.plain)]
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
        self.model.zero_grad()
        self.plain.zero_grad()
        return peak

    def steps(self, x, count=3):
        return [self.step(x) for _ in range(count)]


class Stages(logging.Handler):
    """Counts the stages that remat has logged, by their first word."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def emit(self, record):
        self.counts[re.match(r"\w+", record.getMessage())[0]] += 1


stages = Stages()
logging.getLogger("remat").addHandler(stages)
logging.getLogger("remat").setLevel(logging.DEBUG)


def compiles():
    return stages.counts["compile"] + stages.counts["load"]
