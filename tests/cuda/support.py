"""What the tests on a GPU share. They run on a real one or on the dry one."""

import gc

import torch
from torch import nn

import remat

MIB = 2**20


def on_gpu(build, dtype=torch.bfloat16):
    with torch.device("cuda"):
        return build().to(dtype).train()


def mlp(depth, width):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.GELU())))


class Summed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sum()


class LanguageModel(nn.Module):
    """Its logits dwarf the rest."""

    def __init__(self, vocabulary, width, bias=False):
        super().__init__()
        self.embed, self.out = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias)

    def forward(self, ids):
        logits = self.out(self.embed(ids).tanh()).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


def tokens(batch, length):
    return torch.ones(batch, length, dtype=torch.long, device="cuda")


def rows(count, width, dtype=torch.bfloat16):
    return torch.randn(count, width, device="cuda", dtype=dtype)


def peaks(model, loss, steps=2):
    """Returns what `max_memory_allocated` shows for each step, above what was held before it."""

    def step():
        loss().backward()
        model.zero_grad()

    found = []
    for _ in range(steps):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        found.append(torch.cuda.max_memory_allocated() - before)
    return found


def train(model, x, steps=2, compile_options=None, **options):
    """Returns the peaks of a model that returns its loss, and remat's report."""
    torch.compiler.reset()
    backend = remat.remat_backend(**options)
    compiled = torch.compile(model, backend=backend, **(compile_options or {}))
    return peaks(model, lambda: compiled(x), steps), backend.report()
