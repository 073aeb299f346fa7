"""Sliced steps, against plain eager and the allocator."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat import policies
from tests.chunking.heads import LOSSES, Head, tokens
from tests.support import (
    Stack,
    assert_matches_eager,
    aten,
    both_compilers,
    loss_of,
    measured_peak,
    needs_cuda,
    needs_values,
    observe,
    ops_run,
    peak_bytes,
)

LOGITS = 2 * 250 * 1024 * 4
QUARTER = {"budget": LOGITS // 4, "slicing": True}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 24)

    def forward(self, x):
        for _ in range(2):
            q, k, v = self.mix(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
            causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
            weights = (q @ k.mT).masked_fill(~causal, -torch.inf).softmax(-1)
            x = x + (weights @ v).transpose(1, 2).flatten(2)
        return x.square().mean()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 512), nn.Linear(256, 8)

    def forward(self, x):
        for _ in range(2):
            gate, value = self.up(x).chunk(2, -1)
            x = x + self.down(F.silu(gate) * value)
        return x


def compiled(model, **options):
    backend = remat.remat_backend(**{"compiler": "aten", **options})
    return torch.compile(model, backend=backend), backend


def assert_right_and_within(model, x, **options):
    """One compile serves both checks."""
    ours = copy.deepcopy(model)
    run, backend = compiled(ours, **options)
    expected, actual = observe(model, model, [x]), observe(ours, run, [x])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)

    def step():
        output = run(x)
        (output if torch.is_tensor(output) else output[0]).sum().backward()
        ours.zero_grad()

    del actual
    ours.zero_grad()
    step()
    assert peak_bytes(step) <= options["budget"]
    return backend.report()


@pytest.mark.parametrize("loss", LOSSES)
def test_a_head_peaks_under_a_quarter_of_its_logits(loss):
    report = assert_right_and_within(Head(loss), tokens(), **QUARTER)
    assert report.sliced[0].bytes >= 0.98 * LOGITS


def test_a_head_does_under_inductor_too():
    assert_right_and_within(Head("shifted", tied=True), tokens(), compiler="inductor", **QUARTER)


@pytest.mark.parametrize(
    ("model", "x", "widest"),
    [
        (Gated(), torch.randn(2, 255, 8), 2 * 255 * 512 * 4),
        (Attention(), torch.randn(1, 301, 8), 2 * 301 * 301 * 4),
        (
            nn.Sequential(nn.Conv2d(1, 64, 1), nn.GroupNorm(4, 64), nn.ReLU(), nn.Conv2d(64, 1, 1)),
            torch.randn(33, 1, 16, 16),
            33 * 64 * 256 * 4,
        ),
    ],
    ids=["gated mlp", "attention scores", "convolutions"],
)
def test_a_step_gets_under_its_widest_tensor(model, x, widest):
    report = assert_right_and_within(Summed(model), x, budget=widest, slicing=True)
    assert max(loop.bytes for loop in report.sliced) == widest


class Summed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).cumsum(0).sin().mean()


def test_a_head_recomputes_nothing():
    run, backend = compiled(Head(), **QUARTER)
    loss = run(tokens())
    ran = ops_run(loss.backward)
    assert [loop.when for loop in backend.report().sliced] == ["forward, with its gradients"]
    assert ran["mm"] == ran["addmm"] == ran["addmm_"] == 0


@pytest.mark.parametrize("loss", ["plain", "label smoothing", "per-token log-probabilities"])
def test_a_head_skips_the_tokens_that_do_not_count(loss):
    def masked(head, logits, ids):
        is_prompt = ids % 4 > 0
        if loss.startswith("per-token"):
            return LOSSES[loss](head, logits, ids).masked_fill(is_prompt, 0).sum(1)
        return LOSSES[loss](head, logits, ids.masked_fill(is_prompt, -100))

    head, x = Head(), tokens()
    head.loss = masked
    assert_right_and_within(head, x, **QUARTER)
    run, _ = compiled(head, **QUARTER)
    for _ in range(2):
        loss_of(run(x)).backward()
        head.zero_grad()
    counts = []
    for ids in (4 * (x // 4), x, 4 * (x // 4) + 1):
        counts.append(ops_run(lambda: loss_of(run(ids)).backward())["addmm"])  # noqa: B023
        head.zero_grad()
    assert counts[0] / 2 > counts[1] > counts[2] == 0


def test_a_row_with_no_gradient_of_its_own_is_not_skipped_if_the_columns_give_it_one():
    class RowsAndColumns(nn.Linear):
        def forward(self, x):
            table = super().forward(x).sin()
            return (table.mean(0) + table.mean(1)).relu()

    x = torch.randn(512, 8)
    assert assert_right_and_within(RowsAndColumns(8, 512), x, budget=2**19, slicing=True).sliced


@pytest.mark.filterwarnings("ignore:(?s).*more graphs")
def test_early_gradients_follow_a_scaled_loss_accumulation_and_a_second_backward():
    plain = Head(tied=True)
    ours, batches = copy.deepcopy(plain), [tokens(), tokens()]
    for run in (plain, compiled(ours, **QUARTER)[0]):
        losses = [run(batch) for batch in batches]
        (1000 * losses[0]).backward(retain_graph=True)
        (losses[0] * losses[1] / 7).backward()
    torch.testing.assert_close(
        ours.embed.weight.grad, plain.embed.weight.grad, rtol=1e-4, atol=1e-4
    )
    torch.testing.assert_close(ours.out.bias.grad, plain.out.bias.grad, rtol=1e-4, atol=1e-4)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-4, 1e-4)


def test_a_backward_that_is_not_linear_waits_for_its_tangent():
    head = Head()
    head.loss = lambda head, logits, ids: LOSSES["plain"](head, Clipped.apply(logits), ids)
    report = assert_right_and_within(head, tokens(), **QUARTER)
    assert [loop.when for loop in report.sliced] == ["forward", "backward"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_float32_as_plain_eager_is(dtype):
    exact, x = Head().to(dtype).float(), tokens()
    plain, ours = (copy.deepcopy(exact).to(dtype) for _ in range(2))
    run, backend = compiled(ours, budget="min", slicing=True)
    for each in (exact, plain, run):
        (1024 * each(x)).backward()
    for name in ("out.weight", "out.bias", "embed.weight"):
        truth, *rounded = (m.get_parameter(name).grad.float() for m in (exact, plain, ours))
        eager_error, our_error = ((gradient - truth).norm() for gradient in rounded)
        assert our_error <= 1.5 * eager_error
    # In float16, gradients for a tangent of one could underflow where the scaled ones do not.
    assert len(backend.report().sliced) == (2 if dtype is torch.float16 else 1)


@both_compilers
def test_one_compile_serves_every_length(compiler):
    plain = Head()
    ours = copy.deepcopy(plain)
    run, backend = compiled(ours, compiler=compiler, **QUARTER)
    for length in (250, 97, 2):
        x = tokens(2, length)
        torch._dynamo.mark_dynamic(x, 1)
        for model, call in ((plain, plain), (ours, run)):
            model.zero_grad()
            call(x).backward()
        torch.testing.assert_close(ours.out.weight.grad, plain.out.weight.grad)
        assert backend.report().sliced or length == 2
        ours.zero_grad()
        assert peak_bytes(lambda: run(x).backward()) <= LOGITS // 4  # noqa: B023


class Labelled(nn.Linear):
    def forward(self, hidden, labels):
        return F.cross_entropy(super().forward(hidden).flatten(0, 1), labels.flatten())


@both_compilers
def test_a_head_is_sliced_when_batch_and_length_both_vary(compiler):
    """The labels have sizes of their own, and only a guard on the products ties them to the tokens."""
    plain = Labelled(16, 2048)
    ours = copy.deepcopy(plain)
    run, _ = compiled(ours, compiler=compiler, budget="1MiB", slicing=True)  # of 4 for the logits
    for sizes in ((5, 100), (3, 70)):
        inputs = torch.randn(*sizes, 16), torch.randint(2048, sizes)
        for each in inputs:
            torch._dynamo.mark_dynamic(each, (0, 1))
        for model, call in ((plain, plain), (ours, run)):
            model.zero_grad()
            call(*inputs).backward()
        torch.testing.assert_close(ours.weight.grad, plain.weight.grad)
        ours.zero_grad()
        assert peak_bytes(lambda: run(*inputs).backward()) <= 2**20  # noqa: B023


def test_slices_are_only_as_fine_as_the_budget_needs():
    def counts(budget):
        report = measured_peak(Head(), tokens(), budget=budget, slicing=True)[1]
        return [loop.slices for loop in report.sliced]

    assert counts(None) == counts(4 * LOGITS) == []
    assert [2] <= counts(LOGITS) < counts(LOGITS // 4) < counts("min")


def test_dropout_draws_what_it_would_unsliced():
    model = Stack(depth=2, dropout=0.2)
    assert_matches_eager(model, torch.randn(500, 16), budget="min", slicing=True)


def test_an_op_that_must_run_once_is_not_run_again_in_backward():
    policy = policies.save_ops(aten.addmm, must=True)
    head = Head("per-token log-probabilities")
    run, _ = compiled(head, policy=policy, budget="min", slicing=True)
    assert ops_run(loss_of(run(tokens())).backward)["addmm"] == 0


def test_a_head_after_a_graph_break_is_sliced():
    class Broken(Head):
        def forward(self, ids):
            hidden = self.embed(ids).tanh()
            torch._dynamo.graph_break()
            return self.loss(self, self.out(hidden), ids)

    assert assert_right_and_within(Broken(), tokens(), **QUARTER).sliced


@pytest.mark.parametrize(("most", "is_sliced"), [(2000, True), (10, False)])
def test_a_region_that_is_too_long_stays_whole(most, is_sliced, monkeypatch):
    monkeypatch.setattr("remat.chunking.regions.MAX_REGION_OPS", most)
    weight = torch.randn(16, 16, requires_grad=True)

    def unrolled(h):
        for _ in range(6):
            h = (h @ weight).tanh()
        return h.square().mean()

    options = {"budget": "min", "slicing": True, "compiler": "aten"}
    text = remat.testing.graphs(unrolled, (torch.randn(4096, 16),), **options)
    assert ("loop" in text) == is_sliced


def test_the_report_shows_what_was_sliced():
    report = measured_peak(Head(), tokens(), **QUARTER)[1]
    assert "sliced in 16" in str(report)
    assert report.to_dict()["graphs"][0]["sliced"][0]["bytes"] == LOGITS
    assert report.baseline_peak_bytes > 2 * LOGITS


def test_an_error_suggests_slicing_only_where_it_would_help():
    with pytest.raises(remat.BudgetError, match="slicing=True"):
        measured_peak(Head(), tokens(), budget=LOGITS)
    head = Head()
    head.loss = lambda head, logits, ids: logits.tril().repeat(1, 1, 1).sum()
    with pytest.raises(remat.BudgetError) as caught:
        measured_peak(head, tokens(), budget=LOGITS // 2)
    assert "slicing=True" not in str(caught.value)


def test_the_least_peak_with_slicing_can_be_reached():
    with pytest.raises(remat.BudgetError) as caught:
        measured_peak(Head(), tokens(), budget=2048, slicing=True)
    least = caught.value.least_bytes
    assert measured_peak(Head(), tokens(), budget=least, slicing=True)[0] <= least < LOGITS // 4


def test_the_report_says_that_returned_logits_cannot_be_sliced():
    head = Head()
    head.loss = lambda head, logits, ids: (LOSSES["plain"](head, logits, ids), logits)
    report = measured_peak(head, tokens(), lambda output: output[0], budget="min", slicing=True)[1]
    text = " ".join(str(report).split())
    assert "return only the loss" in text
    assert "the output of out (2.0 MiB) is returned" in text


@needs_cuda
@needs_values
@both_compilers
def test_a_head_is_sliced_on_cuda(compiler):
    head, x = Head(width=64).cuda(), tokens(8, 2048).cuda()
    assert assert_matches_eager(head, x, budget=0.2, slicing=True, compiler=compiler).sliced
