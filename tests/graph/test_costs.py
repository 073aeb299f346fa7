import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch.testing._internal.distributed.fake_pg  # registers the "fake" backend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from remat.graph import costs, timings
from tests.support import Stack, measured_peak


def convolve(**options):
    return lambda x, w: torch.autograd.grad(F.conv2d(x, w, **options).sum(), (x, w))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(3, 5, 8), (16, 8), (16,)]),
        (torch.matmul, [(3, 5, 8), (3, 8, 2)]),
        (convolve(stride=2), [(2, 4, 9, 9), (6, 4, 3, 3)]),
        (lambda x, w: F.conv2d(x, w, groups=4), [(2, 4, 9, 9), (4, 1, 3, 3)]),
        (F.conv_transpose2d, [(2, 4, 9, 9), (4, 6, 3, 3)]),
    ],
)
def test_flops_are_those_that_pytorch_counts(function, shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        function(*inputs)
    graph = make_fx(function, tracing_mode="fake")(*inputs).graph
    assert sum(map(costs.flops, graph.nodes)) == counter.get_total_flops() > 0


def recomputed(folder, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
    report = measured_peak(Stack(), torch.randn(256, 16), budget=0.7, measure_costs=True)[1]
    return {tensor.op for tensor in report.tensors if tensor.action == "recomputed"}


def profile_in(folder):
    (file,) = (folder / "remat").glob("costs-cpu-*.json")
    return file


def make_gelu_slow(folder):
    file = profile_in(folder)
    profile = json.loads(file.read_text())
    assert profile["version"] == 1
    profile["seconds"] = {k: 1.0 if "gelu" in k else 1e-6 for k in profile["seconds"]}
    file.write_text(json.dumps(profile))


def test_measured_costs_are_stored_and_steer_the_plan(tmp_path, monkeypatch):
    recomputed(tmp_path, monkeypatch)
    make_gelu_slow(tmp_path)
    monkeypatch.setattr(timings, "_time", lambda *args: pytest.fail("timed again"))
    assert recomputed(tmp_path, monkeypatch) == {"aten.addmm.default"}


def test_a_rank_plans_with_the_timings_of_the_first(tmp_path, monkeypatch):
    recomputed(tmp_path / "first", monkeypatch)
    make_gelu_slow(tmp_path / "first")
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
    try:
        plans = [recomputed(tmp_path / rank, monkeypatch) for rank in ("first", "second")]
    finally:
        dist.destroy_process_group()
    assert plans == [{"aten.addmm.default"}] * 2
    adopted = json.loads(profile_in(tmp_path / "second").read_text())["seconds"]
    assert set(adopted.values()) == {1.0, 1e-6}
