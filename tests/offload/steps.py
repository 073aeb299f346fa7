"""One model, offloaded on each path."""

import contextlib
import os

import torch
from torch import nn

import remat
from remat.offload import files
from tests.support import always

MUST_OFFLOAD = remat.CheckpointPolicy.MUST_CPU_OFFLOAD
EVERYTHING = always(MUST_OFFLOAD)


class Deep(nn.Module):
    def __init__(self, depth=16, width=32, activation=nn.GELU):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(width, width), activation()) for _ in range(depth))
        )

    def forward(self, x):
        return self.blocks(x).square().mean()


def offloaded(path, model, folder, policy=EVERYTHING, **options):
    if path in ("aten", "inductor"):
        backend = remat.remat_backend(policy, compiler=path, offload_dir=folder, **options)
        return torch.compile(model, backend=backend)
    if path == "one region":
        return lambda *args: remat.checkpoint(model, *args, policy=policy, offload_dir=folder)

    def by_block(x):
        for block in model.blocks:
            x = remat.checkpoint(block, x, policy=policy, offload_dir=folder)
        return x.square().mean()

    if path == "regions":
        return by_block
    return torch.compile(by_block, backend=remat.remat_backend(compiler="aten"), fullgraph=True)


def open_files(folder, process="self"):
    """Once the worker is idle: a read that nobody waits for holds its file until it ends."""
    files._folder(str(folder), os.getpid()).worker.submit(lambda: None).result()
    found = []
    for descriptor in os.listdir(f"/proc/{process}/fd"):
        path = f"/proc/{process}/fd/{descriptor}"
        with contextlib.suppress(OSError):
            found += [path] * os.readlink(path).startswith(str(folder))
    return found
