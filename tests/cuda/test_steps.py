"""Whole steps on a GPU: changing shapes, several ranks, offload, transformers and `explain`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the "fake" backend
import transformers
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard

import remat
from remat import ops
from remat.budget import format_bytes
from remat.offload import host, pinned
from tests.backend.test_verify import budget_warnings
from tests.backend.training import per_block
from tests.cuda.support import MIB, Summed, mlp, on_gpu, peaks, rows, tokens, train
from tests.cuda.values import GroupedAttention
from tests.offload.steps import EVERYTHING, Deep
from tests.support import Stack, both_compilers, needs_cuda

pytestmark = needs_cuda


def test_changing_shapes_keep_the_budget():
    model, budget = on_gpu(lambda: Stack(4, 512, dropout=0.1)), 700 * MIB
    run = torch.compile(model, backend=remat.remat_backend(budget=budget, compiler="aten"))
    batches = [rows(count, 512) for count in (20011, 9001, 24001, 23003, 24001, 24001, 24001)]
    measured = [peaks(model, lambda x=x: run(x), 1)[0] for x in batches]
    assert 0.9 * budget <= measured[-1] <= max(measured) <= budget


def test_fused_attention_runs_in_micro_batches_within_the_budget():
    model, x = on_gpu(lambda: GroupedAttention(256, 512)), rows(16 * 4099, 256).view(16, -1, 256)
    measured, report = train(model, x, budget=3 * x.nbytes, slicing=True)
    assert [loop.when for loop in report.sliced] == ["forward, with its gradients"]
    assert measured[-1] <= report.peak_bytes <= 3 * x.nbytes


@pytest.fixture
def eight_ranks():
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=8)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_rank_keeps_its_budget(wrapper, eight_ranks):
    model, x, budget = on_gpu(lambda: Stack(8, 512)), rows(32003, 512), 1200 * MIB
    backend = remat.remat_backend(budget=budget, compiler="aten")
    if wrapper == "ddp":
        parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=8)
        parallel.register_comm_hook(None, noop_hook)  # the fake group's all-reduce has no result
        run = torch.compile(parallel, backend=backend)
    else:
        run = per_block(model, backend)
        for part in (*model.blocks, model):
            fully_shard(part)
    measured = peaks(model, lambda: run(x), 4)
    assert 0.9 * budget <= measured[-1] <= max(measured) <= budget


@both_compilers
def test_offload_is_as_reported_and_pins_little_more_than_it_moves(compiler, monkeypatch):
    """Each tensor takes 33 MiB, which PyTorch would round up to 64."""
    monkeypatch.setattr(host, "_pinned", memory := pinned.PinnedMemory())
    model, x = on_gpu(lambda: Deep(4, width=256)), rows(67584, 256)
    measured, report = train(model, x, policy=EVERYTHING, compiler=compiler)
    assert 0.93 * report.peak_bytes <= measured[-1] <= report.peak_bytes
    moved = sum(tensor.bytes for tensor in report.tensors if tensor.action == "offloaded")
    assert 0 < moved <= memory._held <= 1.05 * moved


def test_beyond_its_limit_offload_goes_to_pageable_memory(monkeypatch):
    monkeypatch.setattr(host, "_pinned", pinned.PinnedMemory(limit=2 * host.PAGE_BYTES))
    data = torch.zeros(3 * host.PAGE_BYTES, dtype=torch.uint8, device="cuda")
    for _ in range(2):
        with pytest.warns(UserWarning, match="pageable"):
            assert [page.is_pinned() for page in host.HostCopy(data).pages] == [True, True, False]


def llama():
    config = transformers.LlamaConfig(
        num_hidden_layers=1, hidden_size=128, intermediate_size=256, num_attention_heads=2,
        num_key_value_heads=1, vocab_size=256, use_cache=False,
    )  # fmt: skip
    return on_gpu(lambda: transformers.LlamaForCausalLM(config))


def test_a_long_sequence_has_no_mask():
    model, ids = llama(), tokens(1, 32768)
    remat.huggingface.compile_for_training(model, compiler="aten")
    batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones(1, 32768).long().cuda()}
    assert peaks(model, lambda: model(**batch).loss)[-1] < 32768**2 / 2


def test_the_table_has_the_ops_that_cudas_autocast_widens():
    x = rows(8, 8).view(1, 1, 8, 8)
    upsample = {"upsample_nearest1d": (x[0], [4]), "upsample_nearest2d": (x, [4, 4])}
    upsample |= dict.fromkeys(["upsample_bilinear2d", "upsample_bicubic2d"], (x, [4, 4], False))
    arguments = {"layer_norm": (x, [8]), "group_norm": (x, 1), "pow": (x, 2), **upsample}
    arguments |= dict.fromkeys(["softmax", "log_softmax", "cumsum"], (x, 1))
    with torch.autocast("cuda", torch.bfloat16):
        results = {
            name: getattr(torch.ops.aten, name)(*arguments.get(name, [x]))
            for name in ops.names_with(ops.Trait.FLOAT32_ON_GPU)
        }
    assert [name for name, result in results.items() if result.dtype is not torch.float32] == []


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(2))
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return self.layers(x).square().mean()


def explained_without_a_gpu():
    with torch.device("meta"):
        model, x = Encoder(), torch.empty(32, 1021, 256)
    reports = {c: remat.explain(model, x, device="cuda", compiler=c) for c in ("aten", "inductor")}
    assert all("estimate" in str(report) for report in reports.values())
    print(json.dumps({compiler: report.peak_bytes for compiler, report in reports.items()}))


def test_explain_without_a_gpu_is_near_the_peak_with_one():
    program = "from tests.cuda.test_steps import explained_without_a_gpu as f; f()"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "DRY_CUDA_DEVICES": "0"}
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=environment, cwd=Path(__file__).parents[2]
    )
    model, x = on_gpu(Encoder, torch.float32), torch.randn(32, 1021, 256, device="cuda")
    for compiler, explained in json.loads(output.splitlines()[-1]).items():
        assert explained == pytest.approx(train(model, x, compiler=compiler)[0][-1], rel=0.1)


def test_the_allocator_shows_temporaries_that_nothing_else_does():
    model, x, budget = on_gpu(lambda: Stack(4, 512)), rows(20011, 512), 500 * MIB
    run = torch.compile(model, backend=remat.remat_backend(budget=budget, compiler="aten"))

    def with_a_metric():
        loss = run(x)
        x.repeat(1, 12).sum()
        return loss

    assert max(peaks(model, lambda: run(x))) <= budget
    with budget_warnings() as texts:
        first, *later = peaks(model, with_a_metric, 4)
    assert 0.8 * budget <= later[-1] <= max(later) <= budget < first
    assert len(texts) == 1
    assert f"peaked at {format_bytes(first)}" in texts[0]


def test_the_users_record_is_not_reset_and_a_step_below_it_is_still_checked():
    model, x, budget = on_gpu(lambda: Stack(4, 512)), rows(20011, 512), 500 * MIB
    run = torch.compile(model, backend=remat.remat_backend(budget=budget, compiler="aten"))
    torch.empty(4 * budget, dtype=torch.uint8, device="cuda")
    record = torch.cuda.max_memory_allocated()
    for width in (0, 0, 12):
        with budget_warnings() as texts:
            loss, held = run(x), x.repeat(1, width)
            loss.backward()
        del held
        model.zero_grad()
        assert ["held beside the graphs" in text for text in texts] == [True] * bool(width)
    assert torch.cuda.max_memory_allocated() == record


def test_auto_checkpoint_keeps_to_its_budget():
    model, x = on_gpu(lambda: Summed(*(mlp(2, 2048) for _ in range(8)))), rows(16384, 2048)
    budget = peaks(model, lambda: model(x))[-1] * 6 // 10
    remat.auto_checkpoint(model, budget)
    found = peaks(model, lambda: model(x), steps=3)
    assert 0.85 * budget < found[-1] <= max(found) <= budget
