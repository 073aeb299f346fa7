"""Peak against step time on a GPU. Each contender has a process, so that all compile at once."""

import contextlib
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait

import torch
import transformers as hf

from bench.harness import Step, per_block, seconds
from bench.workloads import Workload
from remat import remat_backend
from tests.cuda import dry

CONTENDERS = "plain", "every block", "remat", "remat, at every block's peak", "remat, halfway"


def llama(depth):
    """1.0B weights at full depth."""
    config = hf.LlamaConfig(
        num_hidden_layers=depth(16), hidden_size=2048, intermediate_size=7168, num_attention_heads=16,
        num_key_value_heads=4, use_cache=False,
    )  # fmt: skip
    ids = torch.randint(config.vocab_size, (4, 2048))
    return hf.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


def vit(depth):
    """ViT-B/16."""
    config = hf.ViTConfig(
        num_hidden_layers=depth(12), num_labels=1000, problem_type="single_label_classification"
    )
    images = torch.randn(128, 3, 224, 224, dtype=torch.bfloat16)
    inputs = {"pixel_values": images, "labels": torch.randint(1000, (128,))}
    return hf.ViTForImageClassification(config), inputs


MODELS = {"llama": llama, "vit": vit}

_step = None  # of the contender whose process this is


def _prepare(model, contender, budget):
    """Compiles a contender in its own process, and returns its row."""
    global _step
    if dry.is_active():
        dry.prepare()
    hf.logging.set_verbosity_error()
    torch._inductor.config.compile_threads = max(os.cpu_count() // len(CONTENDERS), 1)
    with torch.device("cuda"):
        module, inputs = MODELS[model](lambda layers: 3 if dry.is_active() else layers)
    backend = remat_backend(budget=budget) if contender.startswith("remat") else "inductor"
    checkpoint = per_block() if contender == "every block" else None
    _step = Step(Workload(module.bfloat16().train(), inputs), backend, checkpoint)
    del module
    row = {"first step": seconds(_step), "peak": _step.peak()}
    torch.cuda.empty_cache()
    if contender.startswith("remat"):
        report = backend.report()
        added = report.graphs[-1].added_compute
        row |= {"budget": budget, "reported": report.peak_bytes, "predicted": 1 + added}
    return row


def _time():
    """The first step fills the allocator's cache, which is given back for the next contender."""
    _step()
    taken = seconds(_step)
    torch.cuda.empty_cache()
    return taken


def _end_children(only=None):
    for child in multiprocessing.active_children():
        if only in (None, child.pid):
            child.kill()


class Field(contextlib.ExitStack):
    """All contenders for all models. One that has not compiled by the deadline is left out."""

    def __init__(self, deadline):
        super().__init__()
        self._deadline, self._processes, self._rows = deadline, {}, {}
        threads = ThreadPoolExecutor(len(MODELS) * len(CONTENDERS))
        self.callback(_end_children)
        for model in MODELS:
            for contender in CONTENDERS:
                process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self._processes[model, contender] = process
                self._rows[model, contender] = threads.submit(self._compile, model, contender)

    def compare(self, model, rounds):
        """Times are medians of rounds in which the contenders take turns, against plain compile's."""
        wait(self._rows.values())
        rows = {contender: self._rows[model, contender].result() for contender in CONTENDERS}
        samples = {contender: [] for contender, row in rows.items() if "peak" in row}
        rng = random.Random(0)
        for _ in range(rounds):
            for contender in rng.sample(list(samples), len(samples)):
                samples[contender].append(
                    self._processes[model, contender].submit(_time).result(60)
                )
        times = {contender: statistics.median(each) for contender, each in samples.items()}
        for contender, taken in times.items():
            rows[contender]["seconds"] = taken
            if "plain" in times:
                rows[contender]["time"] = taken / times["plain"]
            if "remat" in times and "predicted" in rows[contender]:
                rows[contender]["measured"] = taken / times["remat"]
        return rows

    def _compile(self, model, contender):
        process = self._processes[model, contender]
        pid = process.submit(os.getpid).result()
        try:
            pending = process.submit(_prepare, model, contender, self._budget(model, contender))
            return pending.result(max(self._deadline - time.monotonic(), 0))
        except Exception as error:
            _end_children(only=pid)
            return {"error": f"failed: {error!r}"}

    def _budget(self, model, contender):
        if not contender.startswith("remat,"):
            return None
        least = self._rows[model, "every block"].result()["peak"]
        is_halfway = contender.endswith("halfway")
        return (least + self._rows[model, "plain"].result()["peak"]) // 2 if is_halfway else least
