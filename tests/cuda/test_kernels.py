"""Ops that only a GPU has: users' Triton kernels, flex attention, and other devices' generators."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import remat
from remat import policies
from tests.cuda.support import on_gpu, peaks, rows, train
from tests.support import assert_matches_eager, both_compilers, needs_cuda, needs_values

pytestmark = needs_cuda
triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def square(source, target, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    x = tl.load(source + at, at < count)
    tl.store(target + at, x * x, at < count)


@triton.jit
def accumulate(target, x, mask):
    tl.atomic_add(target, x, mask)


@triton.jit
def square_by_adding(source, target, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    x = tl.load(source + at, at < count)
    accumulate(target + at, x * x, at < count)


def squares(kernel):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            result = torch.zeros_like(x)
            kernel[(triton.cdiv(x.numel(), 1024),)](x, result, x.numel(), 1024)
            return result

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient * ctx.saved_tensors[0]

    class Squares(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(4))

        def forward(self, x):
            for layer in self.layers:
                x = Square.apply(layer(x))
            return x.mean()

    return on_gpu(Squares, torch.float32)


def kernels_in(report):
    return [tensor for tensor in report.tensors if "triton" in tensor.op]


@both_compilers
def test_a_pure_triton_kernel_is_recomputed_to_fit(compiler):
    model, x = squares(square), rows(65536, 256, torch.float32)
    policy = policies.save_matmuls(must=True)
    measured, report = train(model, x, policy=policy, budget=int(7.5 * x.nbytes), compiler=compiler)
    assert "recomputed" in {tensor.action for tensor in kernels_in(report)}
    assert 0.9 * report.peak_bytes <= measured[-1] <= report.peak_bytes


def test_a_triton_kernel_whose_helper_uses_atomics_runs_once():
    x = rows(1024, 256, torch.float32)
    _, report = train(squares(square_by_adding), x, policy=policies.save_nothing())
    assert {tensor.reason for tensor in kernels_in(report)} == {"its Triton kernel uses atomic_add"}


@needs_values
@both_compilers
def test_a_recomputed_triton_kernel_gives_eagers_gradients(compiler):
    x = rows(1024, 256, torch.float32)
    assert_matches_eager(squares(square), x, policy=policies.save_nothing(), compiler=compiler)


def test_flex_attention_is_not_the_first_thing_to_be_recomputed():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
                x = flex_attention(x, x, x)
            return x.sum()

    x = rows(8 * 8 * 4096, 64).view(8, 8, 4096, 64)
    measured, report = train(on_gpu(Layers), x, budget=int(11.5 * x.nbytes))
    assert {t.op for t in report.tensors if t.action == "recomputed"} == {"aten.addmm.default"}
    assert measured[-1] <= report.peak_bytes


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@both_compilers
def test_a_replay_uses_the_generator_of_its_own_device(compiler):
    generator, offsets = torch.cuda.default_generators[1], []

    @torch.library.custom_op(f"tests::draw_for_{compiler}", mutates_args=())
    def draw(x: torch.Tensor) -> torch.Tensor:
        offsets.append(generator.get_offset())
        return torch.rand_like(x)

    draw.register_fake(torch.empty_like)
    weight = torch.randn(64, 64, device="cuda:1", requires_grad=True)
    backend = remat.remat_backend(policies.save_nothing(), compiler=compiler)
    loss = torch.compile(lambda w: (w * draw(w.detach())).sin().sum(), backend=backend)(weight)
    after_forward = generator.get_offset()
    loss.backward()
    assert offsets[-1] == offsets[-2] < after_forward == generator.get_offset()


def test_an_eager_replay_leaves_the_generator_where_forward_did():
    layer, generator = on_gpu(lambda: nn.Linear(64, 64)), torch.cuda.default_generators[0]
    offsets = []

    def region(x):
        offsets.append(generator.get_offset())
        return F.dropout(layer(x)).sin()

    loss = remat.checkpoint(region, rows(64, 64), determinism_check="none").sum()
    after_forward = generator.get_offset()
    loss.backward()
    assert offsets[0] == offsets[1] < after_forward == generator.get_offset()


def test_a_dropped_mask_leaves_dropout_on_the_kernel_that_eager_runs():
    class Causal(nn.Linear):
        def forward(self, x):
            mask = torch.ones(256, 256, dtype=torch.bool, device=x.device).tril()
            return F.scaled_dot_product_attention(super().forward(x), x, x, mask, 0.1).sum()

    model, x = on_gpu(lambda: Causal(64, 64)), rows(2 * 4 * 256, 64).view(2, 4, 256, 64)
    ours, offsets = copy.deepcopy(model), []
    compiled = torch.compile(ours, backend=remat.remat_backend(compiler="aten"))
    for run in (model, compiled):
        torch.manual_seed(0)
        peaks(model, lambda run=run: run(x), 1)
        offsets.append(torch.cuda.default_generators[0].get_offset())
    assert offsets[0] == offsets[1] > 0
