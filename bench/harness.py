"""One way of taking a step, and how such steps are compared."""

import copy
import ctypes
import functools
import random
import statistics
import sys
import time

import torch
import torch.utils.checkpoint as stock
import transformers

from bench.workloads import WORKLOADS
from remat import measure
from remat.strategies.blocks import find_blocks

MIB = 2**20
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
MATMULS = [
    getattr(torch.ops.aten, name).default
    for name in (
        *("mm", "addmm", "bmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu"),
        *("_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"),
    )
]


def load(name):
    transformers.logging.set_verbosity_error()
    torch._dynamo.config.recompile_limit = 64
    if sys.platform == "linux":
        # By default glibc unmaps each large tensor, and page faults would be most of what is timed.
        libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
    torch.manual_seed(0)
    return WORKLOADS[name]().to(DEVICE)


def per_block(library=stock, selective=False):
    contexts = functools.partial(library.create_selective_checkpoint_contexts, MATMULS)
    options = {"context_fn": contexts} if selective else {}
    return functools.partial(library.checkpoint, use_reentrant=False, **options)


class Step:
    """Forward and backward on its own copy of a model."""

    def __init__(
        self, workload, backend=None, checkpoint=None, stock_budget=1.0, by_block=False,
        micro_batches=1, loss_chunks=0,
    ):  # fmt: skip
        self.model, self.stock_budget = copy.deepcopy(workload.model), stock_budget
        parts = zip(*(each.chunk(micro_batches) for each in workload.inputs.values()), strict=True)
        self.batches = [dict(zip(workload.inputs, map(torch.clone, p), strict=True)) for p in parts]
        if loss_chunks:
            self.model.chunks = loss_chunks
        for block in find_blocks(self.model) if checkpoint else ():
            block.forward = functools.partial(checkpoint, block.forward)
        if backend == "inductor":  # Dynamo would reuse the graph of an equal backend
            backend = functools.partial(torch._dynamo.lookup_backend("inductor"))
        self.run = self.model
        if by_block:
            for block in find_blocks(self.model):
                block.compile(backend=backend, dynamic=False)
        elif backend is not None:
            self.run = torch.compile(self.model, backend=backend, dynamic=False, fullgraph=True)

    def __call__(self):
        # transformers has side effects in its blocks, which would send a region back to eager.
        with (
            torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True),
            torch._functorch.config.patch(activation_memory_budget=self.stock_budget),
        ):
            for batch in self.batches:
                output = self.run(**batch)
                (output.loss / len(self.batches) if self.batches[1:] else output.loss).backward()
                del output
        self.model.zero_grad()
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()

    def peak(self):
        for _ in range(2):  # a classifier sets its kind of loss in the first, and is compiled again
            self()
        return measure(self, DEVICE).peak_bytes


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median_seconds(steps, rounds):
    """The steps take turns, so that a slow spell on the machine hits them all.

    Their order changes, since a step runs a few percent faster or slower after some others.
    """
    samples, rng = {label: [] for label in steps}, random.Random(0)
    for _ in progress(range(rounds), "timing"):
        for label in rng.sample(list(steps), len(steps)):
            samples[label].append(seconds(steps[label]))
    return {label: statistics.median(times) for label, times in samples.items()}


def progress(items, verb):
    items = list(items)
    for number, item in enumerate(items, start=1):
        print(
            f"{verb} {number}/{len(items)} {item if isinstance(item, str) else ''}", file=sys.stderr
        )
        yield item
