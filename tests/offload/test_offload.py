"""Offloading on both paths, against plain eager and the allocator."""

import copy
import os

import pytest
import torch
from torch import nn

import remat
from remat import policies
from tests.offload.steps import EVERYTHING, MUST_OFFLOAD, Deep, offloaded
from tests.support import (
    Stack,
    always,
    assert_matches_eager,
    aten,
    both_compilers,
    measured_peak,
    needs_cuda,
    needs_values,
    observe,
    ops_run,
    peak_bytes,
)

two_paths = pytest.mark.parametrize("path", ["aten", "one region"])


@pytest.fixture
def written(monkeypatch):
    """The size of each write to a file, but for the seals."""
    sizes, write = [], os.pwrite

    def counting(descriptor, data, offset):
        sizes.extend([len(data)] * (len(data) > 8))
        return write(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", counting)
    return sizes


def assert_as_plain(model, wrap, *inputs):
    ours = copy.deepcopy(model)
    run = wrap(ours)
    torch.testing.assert_close(observe(ours, run, inputs), observe(model, model, inputs))
    ours.zero_grad(), model.zero_grad()
    return ours, run


@pytest.mark.parametrize("path", ["aten", "inductor", "one region", "regions", "compiled regions"])
def test_with_everything_offloaded_the_peak_falls_and_no_matmul_is_added(path, tmp_path):
    model, x = Deep(), torch.randn(1024, 32)
    _, run = assert_as_plain(model, lambda m: offloaded(path, m, tmp_path), x)
    assert peak_bytes(lambda: run(x).backward()) < 0.35 * peak_bytes(lambda: model(x).backward())
    ran, plain = ops_run(lambda: run(x).backward()), ops_run(lambda: model(x).backward())
    matmuls = [sum(counts[op] for op in ("mm", "addmm")) for counts in (ran, plain)]
    # The profiler sees an op twice if a dispatch mode is on, as it is in an eager region's forward.
    assert matmuls[0] - matmuls[1] == (16 if path in ("one region", "regions") else 0)


@pytest.mark.parametrize("path", ["aten", "regions"])
def test_a_storage_moves_once_and_weights_never(path, tmp_path, written):
    model, x = Deep(depth=4, activation=nn.Tanh), torch.randn(100, 32)
    assert_as_plain(model, lambda m: offloaded(path, m, tmp_path), x)
    assert written == [x.nbytes] * 4


@pytest.mark.parametrize("path", ["aten", "inductor", "regions"])
def test_offloading_mixes_with_recomputing(path, tmp_path, written):
    def policy(ctx, op, *args, **kwargs):
        return MUST_OFFLOAD if op is aten.addmm.default else False

    with torch._inductor.config.patch(fallback_random=True):
        model, x = Stack(depth=2, dropout=0.2), torch.randn(64, 16)
        assert_as_plain(model, lambda m: offloaded(path, m, tmp_path, policy), x)
    assert written.count(4 * x.nbytes) == 2


class Layouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.norm(self.conv(x.contiguous(memory_format=torch.channels_last))).relu_()
        views = y[:, 1:, ::2].sin().sum() + (y.mT * y[0, 0, :1].expand_as(y)).sum()
        halves = y.bfloat16().cos().sum() + y.half().cos().sum() + y.double().cos().sum()
        z = torch.complex(y, y.flip(0)).conj()
        picked = y.gather(1, y.argmax(1, keepdim=True)).sum() + y.where(y > 1, 0).sum()
        return views + halves + (z * z).real.sum() + picked + y[:0].sin().sum()


@two_paths
def test_every_dtype_and_stride_comes_back(path, tmp_path):
    assert_as_plain(Layouts(), lambda m: offloaded(path, m, tmp_path), torch.randn(2, 4, 6, 6))


@pytest.mark.parametrize("path", ["aten", "inductor", "regions"])
def test_a_second_backward_and_other_sizes(path, tmp_path):
    model = Deep(depth=2)
    ours = copy.deepcopy(model)
    run = offloaded(path, ours, tmp_path)
    for rows in (9, 31):
        x = torch.randn(rows, 32)
        torch._dynamo.mark_dynamic(x, 0)
        for loss in (model(x), run(x)):
            loss.backward(retain_graph=True)
            loss.backward()
        torch.testing.assert_close(ours.blocks[0][0].weight.grad, model.blocks[0][0].weight.grad)


def test_gradients_of_gradients(tmp_path):
    model, x = Deep(depth=2, activation=nn.Tanh), torch.randn(8, 32, requires_grad=True)
    second = []
    for run in (model, offloaded("regions", model, tmp_path)):
        (first,) = torch.autograd.grad(run(x), x, create_graph=True)
        second += torch.autograd.grad(first.square().sum(), x)
    torch.testing.assert_close(*second)


def test_a_tensor_overwritten_after_it_left_is_refused_as_in_plain_eager(tmp_path):
    x = torch.randn(64, requires_grad=True) * 2
    y = remat.checkpoint(torch.sin, x, policy=EVERYTHING, offload_dir=tmp_path)
    x.add_(1)
    with pytest.raises(remat.CheckpointError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_cpu_tensor_with_no_folder_is_kept_and_the_report_says_so():
    report = assert_matches_eager(Deep(depth=2), torch.randn(8, 32), policy=EVERYTHING)
    assert {tensor.action for tensor in report.tensors} == {"saved"}
    assert "a CPU tensor is kept unless there is an offload_dir" in str(report)
    assert_as_plain(Deep(depth=2), lambda m: offloaded("regions", m, None), torch.randn(8, 32))


@both_compilers
def test_the_planner_offloads_to_get_under_what_recomputing_can_reach(compiler, tmp_path):
    class Sorted(Deep):
        """`topk` is never run again, so only offloading can free its results."""

        def forward(self, x):
            for block in self.blocks:
                x = block(x).topk(32).values
            return x.square().mean()

    model, x = Sorted(depth=6), torch.randn(1024, 32)
    budget = measured_peak(model, x, budget="min")[0] // 2
    peak, report = measured_peak(model, x, budget=budget, offload_dir=tmp_path, compiler=compiler)
    assert 0.8 * budget <= peak <= report.peak_bytes <= budget
    assert {t.reason for t in report.tensors if t.action == "offloaded"} == {"to fit the budget"}


def test_the_planner_offloads_what_is_dear_and_recomputes_what_is_cheap(tmp_path):
    model, x = Deep(depth=6, width=1024).requires_grad_(False), torch.randn(256, 1024)
    report = measured_peak(model, x.requires_grad_(), budget=0.6, offload_dir=tmp_path)[1]
    assert {t.op for t in report.tensors if t.action == "offloaded"} == {"aten.addmm.default"}
    report = measured_peak(Stack(), torch.randn(1024, 16), budget=0.7, offload_dir=tmp_path)[1]
    assert {tensor.action for tensor in report.tensors} == {"saved", "recomputed"}


def test_nothing_is_offloaded_with_no_need_or_against_must_save(tmp_path, written):
    model, x = Deep(depth=4), torch.randn(1024, 32)
    measured_peak(model, x, offload_dir=tmp_path)
    with pytest.raises(remat.BudgetError):
        policy = policies.save_everything(must=True)
        measured_peak(model, x, policy=policy, budget=0.7, offload_dir=tmp_path)
    assert written == []


def test_a_policy_that_prefers_offloading_is_followed_under_a_budget(tmp_path):
    policy = always(remat.CheckpointPolicy.PREFER_CPU_OFFLOAD)
    model, x = Deep(), torch.randn(1024, 32)
    peak, report = measured_peak(model, x, policy=policy, budget="1MiB", offload_dir=tmp_path)
    assert peak <= report.peak_bytes <= 2**20
    assert "offloads 4.0 MiB" in str(report)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_config_offloads_the_inputs_of_the_layers_that_it_recomputes(compiled, tmp_path):
    peaks, x = [], torch.randn(1024, 32)

    def wrap(model, folder):
        strategy = remat.CheckpointStrategy.all()
        remat.CheckpointConfig(strategy, cpu_offload=True, offload_dir=folder).apply(model)
        backend = remat.remat_backend(compiler="aten")
        return torch.compile(model, backend=backend, fullgraph=True) if compiled else model

    for folder in (None, tmp_path):
        _, run = assert_as_plain(Deep(), lambda m: wrap(m, folder), x)  # noqa: B023
        peaks.append(peak_bytes(lambda: run(x).backward()))  # noqa: B023
    assert peaks[1] < 0.5 * peaks[0]


@needs_cuda
@needs_values
@pytest.mark.parametrize("path", ["aten", "inductor", "one region", "regions"])
@pytest.mark.parametrize("to_files", [False, True])
def test_on_cuda(path, to_files, tmp_path):
    model, x = Deep(width=256).cuda(), torch.randn(65536, 256, device="cuda")
    _, run = assert_as_plain(model, lambda m: offloaded(path, m, tmp_path if to_files else None), x)
    ours, plain = (remat.measure(lambda f=f: f(x).backward()).peak_bytes for f in (run, model))
    assert ours < 0.35 * plain
