import json

import pytest
import torch
import torch._inductor.inductor_prims  # defines Inductor's own ops
import torch.distributed as dist
import torch.nn.functional as F
import torch.testing._internal.distributed.fake_pg  # registers the "fake" backend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from remat import ops
from remat.cost import timings
from remat.cost.flops import flops
from remat.device import rates
from tests.support import Stack, measured_peak

SCHEMA = "(Tensor input) -> Tensor"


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
    assert sum(map(flops, graph.nodes)) == counter.get_total_flops() > 0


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
    assert plans[0] == plans[1]
    assert plans[0] & {"aten.addmm.default", "aten.gelu.default"} == {"aten.addmm.default"}
    adopted = json.loads(profile_in(tmp_path / "second").read_text())["seconds"]
    assert set(adopted.values()) == {1.0, 1e-6}


def flops_of(function, *inputs):
    return sum(map(flops, make_fx(function, tracing_mode="fake")(*inputs).graph.nodes))


def test_a_grouped_convolutions_gradients_take_twice_its_work():
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 4, 9, 9), (4, 1, 3, 3)]]
    forward = flops_of(lambda x, w: F.conv2d(x, w, groups=4), *inputs)
    assert flops_of(convolve(groups=4), *inputs) == 3 * forward


def test_a_grouped_matmul_counts_as_the_equal_batched_one():
    left, right = torch.ones(4, 16, 32).bfloat16(), torch.ones(4, 32, 64).bfloat16()
    offsets = torch.tensor([16, 32, 48, 64], dtype=torch.int32)
    grouped = flops_of(torch._grouped_mm, left.flatten(0, 1), right, offsets)
    assert grouped == flops_of(torch.bmm, left, right) == 2 * 4 * 16 * 32 * 64


def test_flex_attention_counts_as_the_equal_fused_attention():
    query, key = torch.randn(2, 4, 128, 16), torch.randn(2, 2, 128, 16)

    def counted(attention):
        exported = torch.export.export(Calls(attention), (query, key, key)).run_decompositions({})
        return sum(map(flops, exported.graph.nodes))

    fused = flops_of(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, query, key, key)
    assert counted(flex_attention) == fused == 4 * 2 * 4 * 128 * 128 * 16


class Calls(torch.nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, *operands):
        return self.attention(*operands, enable_gqa=True)


def test_a_users_formula_steers_the_plan():
    def define(name, count):
        op = torch.library.custom_op(f"costs::{name}", torch.sin, mutates_args=(), schema=SCHEMA)
        op.register_fake(torch.empty_like)
        register_flop_formula(getattr(torch.ops.costs, name))(lambda *shapes, **others: count)
        return op

    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(dear(x) * self.bias * cheap(x)).exp().square().sum()

    dear, cheap = define("dear", 10**12), define("cheap", 1)
    x = torch.randn(4096, 4)
    report = measured_peak(Model(4, 4), x, budget=int(7.5 * x.nbytes))[1]
    actions = {tensor.op: tensor.action for tensor in report.tensors}
    assert actions["costs.dear.default"] == "saved"
    assert report.graphs[0].added_compute < 1e-3


def test_a_gpu_computes_while_it_waits_for_memory():
    gpu, nbytes = rates.rates_of(rates.H100), 10**9
    moving = gpu.seconds(0, nbytes) - gpu.launch
    assert gpu.seconds(moving / 2, nbytes) == gpu.seconds(0, nbytes)
    assert rates.CPU.seconds(1, nbytes) == pytest.approx(1 + rates.CPU.seconds(0, nbytes))


def test_the_table_has_one_row_for_an_op_and_names_only_real_ones():
    names = [name for row in ops._ROWS for name in row.split()]
    assert len(names) == len(set(names))
    places = (name.rpartition("::") for name in names)
    missing = {n for space, _, n in places if not hasattr(getattr(torch.ops, space or "aten"), n)}
    assert missing <= {"inductor_rand_eager_offsets"}  # which older releases lack
