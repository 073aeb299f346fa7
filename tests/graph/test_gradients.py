"""Whatever is recomputed, a step leaves what plain eager PyTorch leaves."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat import policies
from tests.support import Stack, assert_matches_eager, both_compilers

D = 8


class Through(nn.Module):
    """Applies a function between two linear layers."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        self.first, self.last = nn.Linear(D, D), nn.Linear(D, D)
        self.register_buffer("level", torch.ones(D))
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.last(self.function(self, self.first(x)).tanh())


@torch.library.custom_op("remat_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    """Random, with no tag to say so."""
    return x + torch.rand_like(x)


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda ctx, gradient: gradient)


@torch.library.custom_op("remat_tests::bump", mutates_args=["counter"])
def bump(counter: torch.Tensor) -> torch.Tensor:
    return counter.add_(1).clone()


bump.register_fake(torch.empty_like)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x * x)
        return x * x * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0]


class Tally(torch.autograd.Function):
    """Writes to a buffer in backward."""

    @staticmethod
    def forward(ctx, x, level):
        ctx.save_for_backward(level)
        return x * (level + 1)

    @staticmethod
    def backward(ctx, gradient):
        (level,) = ctx.saved_tensors
        result = gradient * (level + 1)
        level.add_(gradient.detach().mean(0))
        return result, None


def read_then_write(m, x):
    y = x * (m.level + 1)
    m.level.add_(10)
    return y


def write_through_a_view(m, x):
    y = x * m.level.exp()
    m.level[:4].mul_(0.5)
    return y * m.level.sin()


def in_place(m, x):
    y = x.sin()
    y[:, :3].mul_(2)
    return y.relu_() + x


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.first(m.first(x).sin()).float()


def unused_draw(m, x):
    torch.rand(3)
    return x * torch.rand_like(x)


def attention(m, x, dropout=0.0):
    q = x.view(1, 2, -1, 4)
    return F.scaled_dot_product_attention(q, q.sin(), q.cos(), dropout_p=dropout).reshape(-1, D)


def routed(m, x):
    weights, chosen = x.topk(3, dim=-1)
    return x.scatter(-1, chosen, weights.softmax(-1)) * x.max(-1, keepdim=True).values


def masked(m, x):
    rows = (x[:, 0] > 0).nonzero().squeeze(1)
    return x.index_add(0, rows, x[rows].sin().exp())


def branch(m, x):
    def across_a_matmul(y):
        return m.first(y.sin()) * y.sin()

    return torch.cond(x.sum() > 0, across_a_matmul, lambda y: y.cos() * y, (x.exp(),))


STEPS = {
    "dropout": lambda: Through(lambda m, x: F.dropout(F.dropout(x).exp())),
    "distributions": lambda: Through(
        lambda m, x: x * torch.randn_like(x) * torch.bernoulli(x.detach().sigmoid())
    ),
    "twin_draws": lambda: Through(
        lambda m, x: x * torch.poisson(m.level) * (x + torch.poisson(m.level))
    ),
    "permutation": lambda: Through(lambda m, x: x[torch.randperm(x.shape[0])].sin()),
    "rrelu": lambda: Through(lambda m, x: F.rrelu(x, training=True)),
    "unused_draw": lambda: Through(unused_draw),
    "attention": lambda: Through(attention),
    "attention_dropout": lambda: Through(lambda m, x: attention(m, x, 0.3)),
    "read_then_write": lambda: Through(read_then_write),
    "write_through_a_view": lambda: Through(write_through_a_view),
    "batch_norm": lambda: Through(lambda m, x: m.norm(m.norm(x).sin()), norm=nn.BatchNorm1d(D)),
    "spectral_norm": lambda: Through(
        lambda m, x: m.inner(x), inner=nn.utils.parametrizations.spectral_norm(nn.Linear(D, D))
    ),
    "in_place": lambda: Through(in_place),
    "split": lambda: Through(lambda m, x: torch.cat([p.sin() for p in x.exp().chunk(2, -1)], -1)),
    "tied": lambda: Through(lambda m, x: F.linear(x.sin(), m.first.weight.t())),
    "frozen": lambda: Through(
        lambda m, x: m.inner(x.sin()), inner=nn.Linear(D, D).requires_grad_(False)
    ),
    "custom_op": lambda: Through(lambda m, x: jitter(x.sin()).square()),
    "mutating_custom_op": lambda: Through(lambda m, x: x * bump(m.level)),
    "autograd_function": lambda: Through(lambda m, x: Cube.apply(x.sin())),
    "write_in_backward": lambda: Through(lambda m, x: Tally.apply(x.sin(), m.level)),
    "topk": lambda: Through(routed),
    "data_dependent": lambda: Through(masked),
    "cond": lambda: Through(branch),
    "effect": lambda: Through(lambda m, x: x @ torch.linalg.inv(x.t() @ x + torch.eye(D))),
    "constant": lambda: Through(lambda m, x: x.sin() * torch.tensor([1.0, 2.0] * 4)),
}
ON_INDUCTOR = [
    *("dropout", "read_then_write", "batch_norm", "custom_op", "mutating_custom_op"),
    *("data_dependent", "cond", "effect", "attention"),
]
PLANS = {
    "plain": {},
    "nothing_saved": {"policy": policies.save_nothing()},
    "min": {"budget": "min"},
}

pytestmark = pytest.mark.filterwarnings("ignore:remat")


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("step", STEPS)
def test_on_aten(step, plan):
    assert_matches_eager(STEPS[step](), torch.randn(256, D, requires_grad=True), **PLANS[plan])


@pytest.mark.parametrize("step", ON_INDUCTOR)
def test_on_inductor(step):
    options = {"policy": policies.save_nothing(), "compiler": "inductor", "tolerance": 1e-3}
    assert_matches_eager(STEPS[step](), torch.randn(32, D, requires_grad=True), **options)


@pytest.mark.parametrize("plan", PLANS)
def test_autocast(plan):
    assert_matches_eager(Through(under_autocast), torch.randn(64, D), tolerance=3e-2, **PLANS[plan])


@pytest.mark.parametrize("plan", PLANS)
def test_outputs_that_alias_each_other_and_an_input(plan):
    def views(x):
        y = x.sin().exp()
        return y, y[1:], y.t(), x[0], y.detach(), y.argmax()

    assert_matches_eager(views, torch.randn(4, D, requires_grad=True), **PLANS[plan])


@pytest.mark.parametrize("plan", PLANS)
def test_an_input_that_needs_a_gradient_and_is_overwritten(plan):
    def inner(h):
        y = (h + 1).sin()
        h.mul_(3)
        return y * h

    x = torch.randn(D, requires_grad=True)
    compiled = torch.compile(inner, backend=remat.remat_backend(compiler="aten", **PLANS[plan]))
    actual, expected = (torch.autograd.grad(f(x * 2).sum(), x) for f in (compiled, inner))
    torch.testing.assert_close(actual, expected)


@both_compilers
def test_dynamic_shapes(compiler):
    model = Stack(depth=2, width=D)
    backend = remat.remat_backend(policies.save_nothing(), compiler=compiler)
    compiled = torch.compile(model, backend=backend, dynamic=True)
    for rows in (5, 12, 33):
        x = torch.randn(3, rows, D)
        actual, expected = (
            torch.autograd.grad(f(x), model.parameters()) for f in (compiled, model)
        )
        torch.testing.assert_close(actual, expected)
    assert len(backend.report().graphs) == 1


def test_backward_sees_the_numbers_that_inductor_drew():
    def noisy(x):
        return F.dropout(x) * torch.randn_like(x) * torch.poisson(torch.full_like(x, 4))

    backend = remat.remat_backend(policies.save_nothing())
    x = torch.ones(4096, requires_grad=True)
    y = torch.compile(noisy, backend=backend)(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach())
    assert sum(t.bytes for t in backend.report().tensors if t.action == "saved") < 100


@both_compilers
def test_a_second_backward_with_retain_graph(compiler):
    model, x = Stack(depth=2, width=D), torch.randn(16, D)
    backend = remat.remat_backend(policies.recompute_modules("blocks.0"), compiler=compiler)
    loss = torch.compile(model, backend=backend)(x)
    expected = torch.autograd.grad(model(x), model.parameters())
    for _ in range(2):
        actual = torch.autograd.grad(loss, model.parameters(), retain_graph=True)
        torch.testing.assert_close(actual, expected)


def test_inductor_reads_a_draw_from_pythons_random():
    compiled = torch.compile(lambda x: x * random.uniform(1, 2), backend=remat.remat_backend())
    random.seed(0)
    actual = compiled(torch.ones(1, requires_grad=True)).item()
    assert actual == pytest.approx(random.Random(0).uniform(1, 2))


def test_inductors_random_numbers_are_the_same_as_without_remat():
    def noisy(x):
        return x * torch.rand_like(x)

    x, draws = torch.ones(37, 29, requires_grad=True), []
    for backend in ("inductor", remat.remat_backend()):
        torch.manual_seed(2)
        draws.append(torch.compile(noisy, backend=backend)(x))
    assert torch.equal(*draws)
