"""A region means the same eagerly, under remat's backend and under stock Inductor."""

import functools
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat import checkpoint, checkpoint_name, policies
from tests.support import MUST_SAVE, Block, Stack, aten, matmuls_in_backward, peak_bytes


class Named(nn.Linear):
    def forward(self, x):
        return checkpoint_name(super().forward(x), "projection").sin()


LAYERS = [
    lambda: Named(8, 8),
    lambda: nn.Sequential(nn.Linear(8, 8), nn.GELU()),
    lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.3), nn.SiLU()),
    lambda: nn.Sequential(Block(8), nn.Softplus()),
]
CALLS = [
    lambda block: block,
    lambda block: block.forward,
    lambda block: lambda x: block(x),
]


class Regions(nn.Module):
    def __init__(self, seed, policy):
        super().__init__()
        rng = random.Random(seed)
        self.policy, self.call = policy, rng.choice(CALLS)
        self.blocks = nn.ModuleList(
            nn.Sequential(*(rng.choice(LAYERS)() for _ in range(3))) for _ in range(2)
        )

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(self.call(block), x, policy=self.policy)
        return x


@pytest.mark.parametrize("seed", range(12))
def test_a_policy_sees_the_same_and_the_same_matmuls_run_again(seed):
    def run(compile):
        seen, rng = [], random.Random(seed)

        def policy(ctx, op, *args, **kwargs):
            seen.append((op, ctx.module, ctx.name))
            return rng.choice([None, *remat.CheckpointPolicy])

        torch.manual_seed(seed)
        model = Regions(seed, policy)
        count = matmuls_in_backward(compile(model)(torch.randn(2, 3, 8)))
        return seen, count, [parameter.grad for parameter in model.parameters()]

    backend = remat.remat_backend(compiler="aten")
    eager = run(lambda model: model)
    compiled = run(functools.partial(torch.compile, backend=backend, fullgraph=True))
    assert compiled[:2] == eager[:2]
    torch.testing.assert_close(compiled[2], eager[2])


@pytest.mark.parametrize("backend", [None, "remat", "aot_eager"])
@pytest.mark.parametrize(
    ("policy", "matmuls"),
    [
        (None, 2),
        ([aten.addmm.default], 0),
        (policies.save_modules("1"), 1),
        (policies.save_names("projection"), 0),
    ],
)
def test_what_runs_again_under_each_backend(backend, policy, matmuls):
    block = nn.Sequential(Named(8, 8), Named(8, 8))

    def step(x):
        return checkpoint(block, x, policy=policy)

    if backend is not None:
        backend = remat.remat_backend(compiler="aten") if backend == "remat" else backend
        step = torch.compile(step, backend=backend, fullgraph=True)
    assert matmuls_in_backward(step(torch.randn(4, 8))) == matmuls


@pytest.mark.parametrize("compiled", [False, True])
def test_an_inner_policy_outranks_an_outer_one_which_fills_its_gaps(compiled):
    block = nn.Sequential(Named(8, 8), Named(8, 8))

    def inner(x):
        return checkpoint(
            block, x, policy=policies.recompute_modules("0") | policies.save_matmuls()
        )

    def step(x):
        return checkpoint(inner, x, policy=lambda ctx, op, *args, **kwargs: MUST_SAVE)

    if compiled:
        step = torch.compile(step, backend=remat.remat_backend(compiler="aten"), fullgraph=True)
    assert matmuls_in_backward(step(torch.randn(4, 8))) == 1


def test_stock_inductor_saves_memory_with_regions():
    model, x = Stack(depth=6), torch.randn(2048, 16)
    plain = peak_bytes(lambda: model(x).backward())
    remat.CheckpointConfig.all().apply(model)
    compiled = torch.compile(model, fullgraph=True)
    compiled(x).backward()
    assert peak_bytes(lambda: compiled(x).backward()) < 0.5 * plain


def test_a_region_that_dynamo_cannot_trace_warns_and_is_still_checkpointed():
    layer = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))

    def region(x):
        h = layer(x)
        torch._dynamo.graph_break()
        return F.gelu(h)

    backend = remat.remat_backend(compiler="aten")
    step = torch.compile(lambda x: checkpoint(region, x.sin()).cos(), backend=backend)
    with pytest.warns(UserWarning, match=r"graph break \(.*graph_break.*test_both_paths.py:\d+"):
        output = step(torch.randn(4, 8, requires_grad=True))
    assert matmuls_in_backward(output) == 1
    assert layer[1].num_batches_tracked == 1


def test_a_compiled_function_inside_an_eager_region():
    model, x = Block(8), torch.randn(4, 8)
    inner = torch.compile(model, backend=remat.remat_backend(compiler="aten"))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "remat")
        actual = torch.autograd.grad(checkpoint(inner, x).sum(), model.parameters())
    torch.testing.assert_close(actual, torch.autograd.grad(model(x).sum(), model.parameters()))


def test_dynamo_does_not_compile_a_regions_bookkeeping():
    graphs = []

    @torch.compile(backend=lambda gm, inputs: graphs.append(gm) or gm)
    def inner(x):
        for _ in range(
            2
        ):  # a break in a loop leaves this frame to run eagerly, with Dynamo watching
            torch._dynamo.graph_break()
            x = x.sin()
        return x

    checkpoint(inner, torch.randn(128, requires_grad=True)).sum().backward()
    assert not graphs
