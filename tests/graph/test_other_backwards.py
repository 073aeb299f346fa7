"""Backward as the rest of PyTorch runs it: compiled, batched, traced, and around compiled code."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.distributed.fake_pg import FakeStore

import remat
from tests.support import MUST_RECOMPUTE, Block, Stack, always, both_compilers, peak_bytes


def compiled(function, **options):
    backend = remat.remat_backend(**{"compiler": "aten", **options})
    return torch.compile(function, backend=backend, fullgraph=True)


def seeded(function, *args):
    torch.manual_seed(1)
    return function(*args)


@both_compilers
def test_compiled_autograd_runs_a_hook_on_an_activation_that_is_recomputed(compiler):
    block, x = Block(8), torch.randn(256, 8, requires_grad=True)

    def loss(x):
        h = block(x)
        h.register_hook(lambda gradient: 2 * gradient)
        return h.sin().sum()

    (expected,) = torch.autograd.grad(loss(x), x)
    with compiled_autograd._enable(torch.compile(backend="aot_eager")):
        compiled(loss, policy=always(MUST_RECOMPUTE), compiler=compiler)(x).backward()
    torch.testing.assert_close(x.grad, expected)


def test_compiled_autograd_keeps_a_budget_and_says_that_it_is_not_checked():
    model, x, budget = Stack(depth=4), torch.randn(1024, 16), 2 * 2**20
    run, compiler = (
        compiled(model, budget=budget),
        torch.compile(backend="aot_eager", fullgraph=True),
    )
    with (
        compiled_autograd._enable(compiler),
        pytest.warns(remat.BudgetWarning, match="compiled autograd") as caught,
    ):
        for _ in range(3):
            model.zero_grad()
            peak = peak_bytes(lambda: run(x).backward())
    assert [each.category for each in caught].count(remat.BudgetWarning) == 1
    assert 0.7 * budget <= peak <= budget


def test_dropout_is_replayed_for_a_batch_of_gradients():
    model, x = Stack(depth=2, dropout=0.2), torch.randn(32, 16, requires_grad=True)

    def gradients(function):
        scales = torch.tensor([1.0, 3.0])
        return torch.autograd.grad(seeded(function, x), x, scales, is_grads_batched=True)

    ours = compiled(model, policy=always(MUST_RECOMPUTE))
    torch.testing.assert_close(gradients(ours), gradients(model))


def test_a_backward_in_slices_refuses_a_batch_of_gradients():
    block, x = Block(64), torch.randn(2048, 64, requires_grad=True)
    output = compiled(block, budget="min", slicing=True)(x)
    with pytest.raises(remat.RematError, match="slicing=False"):
        torch.autograd.grad(output, x, torch.ones(2, 2048, 64), is_grads_batched=True)


@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_regions_are_recomputed_by_each_backward_that_is_traced_with_them():
    model, x = Stack(dropout=0.2), torch.randn(512, 16)

    def gradients(run, h):
        for block in model.blocks:
            h = run(block, h)
        return torch.autograd.grad(h.square().mean(), list(model.parameters()))

    def halves(run):
        return [gradients(run, half) for half in x.chunk(2)]

    def plainly(block, h):
        return block(h)

    ours = compiled(lambda: halves(remat.checkpoint))
    torch.testing.assert_close(seeded(ours), seeded(halves, plainly))
    assert peak_bytes(ours) < 0.6 * peak_bytes(lambda: halves(plainly))


@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_inductor_keeps_each_recomputation_beside_its_traced_backward():
    model, x = Stack(depth=8), torch.randn(1024, 16)

    def gradients(h):
        for block in model.blocks:
            h = remat.checkpoint(block, h)
        return torch.autograd.grad(h.square().mean(), list(model.parameters()))

    ours = compiled(gradients, compiler="inductor")
    torch.testing.assert_close(ours(x), gradients(x))
    assert peak_bytes(lambda: ours(x)) <= peak_bytes(lambda: gradients(x))


def test_two_branches_of_regions_peak_no_higher_than_they_do_eagerly():
    block = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16))
    x = torch.randn(512, 16)

    def loss():
        branches = [remat.checkpoint(block, remat.checkpoint(block, h)) for h in (x, -x)]
        return branches[0].square().mean() + branches[1].square().mean()

    def peak(function):
        function().backward()
        return peak_bytes(lambda: function().backward())

    assert peak(compiled(loss)) <= 1.02 * peak(loss)


def test_a_replay_compiles_nothing_again_under_ddp():
    counter = CompileCounter()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = torch.compile(Stack(depth=2, width=256), backend=counter)

        def forward(self, x):
            return remat.checkpoint(self.blocks, x)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=1)
        with wrapped.no_sync():
            loss = wrapped(torch.randn(4, 256))
            graphs = counter.frame_count
            loss.backward()
    finally:
        dist.destroy_process_group()
    assert counter.frame_count == graphs > 1
