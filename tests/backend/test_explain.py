"""`explain` and `measure`, against a real step."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat import policies
from tests.support import Stack, both_compilers, measured_peak, peak_bytes


@both_compilers
def test_the_peak_is_that_of_a_real_step_and_nothing_is_allocated(compiler):
    model, x = Stack(depth=2), torch.randn(4096, 16)
    reports = []
    options = {"budget": "4MiB", "compiler": compiler}
    meta = copy.deepcopy(model).to("meta"), (x.to("meta"),)
    assert (
        peak_bytes(lambda: reports.append((torch.ones(1), remat.explain(*meta, **options))))
        < x.nbytes / 8
    )
    assert reports[0][1].peak_bytes == pytest.approx(measured_peak(model, x, **options)[0], rel=0.1)


@dataclasses.dataclass
class Result:
    loss: torch.Tensor


class InADataclass(Stack):
    def forward(self, x):
        return {"result": Result(super().forward(x))}


def test_a_loss_is_found_in_a_dataclass():
    x = torch.randn(64, 16)
    plain, wrapped = (remat.explain(kind(2), x, compiler="aten") for kind in (Stack, InADataclass))
    assert wrapped.peak_bytes == plain.peak_bytes


def test_it_gives_weights_optimizer_state_and_a_curve():
    model = Stack(depth=4)
    model.blocks[0].requires_grad_(False)
    report = remat.explain(model, torch.randn(1024, 16), compiler="aten")
    weights = sum(weight.nbytes for weight in model.parameters())
    assert (report.outlook.weight_bytes, report.outlook.optimizer_bytes) == (weights, 1.5 * weights)
    peaks, times = zip(
        *((p.peak_bytes, p.added_compute) for p in report.outlook.curve), strict=True
    )
    assert len(peaks) > 3
    assert (peaks, times) == (tuple(sorted(peaks)), tuple(sorted(times, reverse=True)))
    assert (peaks[-1], times[-1]) == (report.peak_bytes, 0)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the device to be absent")
def test_a_device_that_is_absent_supplies_costs_and_is_called_an_estimate():
    on = {
        device: remat.explain(
            Stack(), torch.randn(64, 16), budget=0.5, compiler="aten", device=device
        )
        for device in ("cpu", "cuda")
    }
    assert "estimate" in str(on["cuda"])
    assert "estimate" not in str(on["cpu"])
    assert on["cuda"].graphs[0].added_compute != on["cpu"].graphs[0].added_compute


class Attends(nn.Linear):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            x = F.scaled_dot_product_attention(super().forward(x), x, x, dropout_p=0.1)
            return x.softmax(-1).square().sum()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the device to be absent")
@pytest.mark.filterwarnings("ignore:.*Disabling autocast")
def test_an_absent_gpu_is_traced_with_its_own_kernels_and_leaves_no_trace():
    model, x, asked = Attends(16, 16), torch.randn(1, 2, 1024, 16), set()

    def saved(device):
        policy = lambda ctx, op, *args, **kwargs: asked.add(str(op))  # noqa: E731
        report = remat.explain(model, x, compiler="aten", device=device, policy=policy)
        return {(tensor.op, tensor.bytes) for tensor in report.tensors}

    before, on_gpu = saved("cpu"), saved("cuda")
    flash = "aten._scaled_dot_product_flash_attention.default"
    assert flash in asked
    assert {(flash, x.nbytes // 2), ("aten._softmax.default", x.nbytes)} <= on_gpu
    assert max(size for _, size in on_gpu) == x.nbytes
    assert saved("cpu") == before
    assert model(x).dtype is torch.float32


class Talkative(Stack):
    def forward(self, x):
        print("a graph break")
        return super().forward(x)


def test_a_policy_sees_the_same_paths_across_a_graph_break():
    policy = policies.recompute_modules("blocks.1.act")
    report = remat.explain(Talkative(depth=2), torch.randn(8, 16), policy=policy, compiler="aten")
    assert [t.module for t in report.tensors if t.action == "recomputed"] == ["blocks.1.act"]
    assert "graph breaks" in str(report)


def test_it_can_be_asked_more_often_than_dynamo_recompiles():
    model = nn.Linear(4, 4)
    with torch._dynamo.config.patch(recompile_limit=1):
        peaks = [
            remat.explain(model, torch.ones(n, 4), compiler="aten").peak_bytes for n in (2, 3, 4)
        ]
    assert peaks[0] < peaks[1] < peaks[2]


def test_a_failed_trace_leaves_no_hook_behind():
    with pytest.raises(remat.RematError):
        remat.explain(Branching(16, 16), torch.randn(4, 16))
    assert not torch.nn.modules.module._global_buffer_registration_hooks


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (Branching(16, 16), {}, remat.RematError, "Branching cannot be traced without data"),
        (nn.Linear(3, 3), {}, remat.RematError, "Check the inputs"),
        (Stack(depth=1), {"budget": "2KiB"}, remat.BudgetError, "least reachable peak"),
        (Stack(depth=1).requires_grad_(False), {}, ValueError, "needs a gradient"),
        (Stack(depth=1), {"optimizer": "lion"}, ValueError, "optimizer='lion' is unknown"),
        (Stack(depth=1), {"device": "gpu"}, ValueError, "device='gpu' is unknown"),
        (Stack(depth=1), {"policy": lambda *a, **k: 1 / 0}, remat.PolicyError, "ZeroDivision"),
        (torch.sin, {}, TypeError, "must be a torch.nn.Module"),
    ],
)
def test_errors_name_their_cause(model, options, error, message):
    with pytest.raises(error, match=message):
        remat.explain(model, torch.randn(64, 16), compiler="aten", **options)


def test_measure_runs_a_step_once_and_reads_the_allocator():
    runs = []
    measured = remat.measure(lambda: runs.append(torch.ones(1000).sin().sum().item()))
    assert (len(runs), measured.peak_bytes) == (1, 8000)
    assert measured.seconds > 0
    assert remat.measure(lambda: None).peak_bytes == 0
