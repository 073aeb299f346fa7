"""Runs a scenario plainly and checkpointed, and compares all that it leaves behind."""

import random

import numpy
import torch
from torch import nn

import remat

D = 8


def direct(function, *args, **kwargs):
    return function(*args, **kwargs)


def mlp(*middle, width=D):
    return nn.Sequential(nn.Linear(width, width), *middle, nn.Tanh(), nn.Linear(width, width))


def rows(count=6, width=D):
    return torch.randn(count, width, requires_grad=True)


def finish(model, output, *others):
    output.float().square().sum().backward()
    return {
        "output": output,
        "gradients": [parameter.grad for parameter in model.parameters()],
        "buffers": list(model.buffers()),
        "others": others,
    }


def assert_same_as_plain(scenario, tolerance=0.0, **options):
    """`scenario(ck)` takes a step, with `ck` in the place of `checkpoint`. Bit for bit by default."""

    def observe(ck):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(5)
        seen = scenario(ck)
        return seen, torch.rand(2), random.random(), numpy.random.rand()

    actual = observe(lambda *args, **kwargs: remat.checkpoint(*args, **options, **kwargs))
    torch.testing.assert_close(actual, observe(direct), rtol=tolerance, atol=tolerance)
