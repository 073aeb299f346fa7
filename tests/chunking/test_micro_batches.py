"""Steps that run a few samples at a time, against plain eager and the allocator."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat import policies
from tests.support import Block, aten, both_compilers, ops_run, peak_bytes

TOKENS = 1024
ACTIVATION = 8 * TOKENS * 16 * 4  # of the residual stream. Each block saves nine times as much.
ONE_PASS = ["forward, with its gradients"]


class Tagger(nn.Module):
    def __init__(self, depth=3, width=16, returns_logits=False):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.out, self.returns_logits = nn.Linear(width, 4), returns_logits

    def forward(self, x, labels):
        logits = self.out(self.blocks(x))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return (loss, logits) if self.returns_logits else loss


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Sequential(Block(16), Block(16)) for _ in range(2))

    def forward(self, x, y):
        return F.cross_entropy(self.left(x).mean(1) @ self.right(y).mean(1).T, torch.arange(len(x)))


def batch(samples=8):
    """Each sample has another number of labels, so that a mean of means would be wrong."""
    is_ignored = torch.arange(TOKENS) > 100 * torch.arange(samples).unsqueeze(1)
    return torch.randn(samples, TOKENS, 16), torch.randint(4, (samples, TOKENS)).masked_fill(
        is_ignored, -100
    )


def twins(plain, budget=5 * ACTIVATION, **options):
    backend = remat.remat_backend(
        **{"compiler": "aten", "slicing": True, "budget": budget, **options}
    )
    ours = copy.deepcopy(plain)
    return plain, ours, torch.compile(ours, backend=backend), backend


def assert_same_gradients(ours, plain):
    gradients = ({name: p.grad for name, p in model.named_parameters()} for model in (ours, plain))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def peak_of(model, step):
    model.zero_grad()
    return peak_bytes(step)


def passes(backend):
    return [loop.when for loop in backend.report().sliced]


def test_the_loss_is_the_whole_batchs_and_nothing_is_computed_twice():
    plain, ours, run, backend = twins(Tagger())
    inputs = batch()
    for each in (run, plain):
        (3 * each(*inputs)).backward()
    assert_same_gradients(ours, plain)
    torch.testing.assert_close(run(*inputs).detach(), plain(*inputs).detach())
    assert peak_of(ours, lambda: run(*inputs).backward()) <= 5 * ACTIVATION
    [loop] = backend.report().sliced
    ours.zero_grad()
    ran, whole = (ops_run(lambda: each(*inputs).backward()) for each in (run, plain))  # noqa: B023
    assert ran["addmm"] == loop.slices * whole["addmm"]
    assert ran["mm"] + ran["addmm_"] == loop.slices * whole["mm"]


def test_hooks_fire_once_on_the_whole_gradient():
    plain, ours, run, backend = twins(Tagger(depth=2))
    inputs, seen = batch(), []
    ours.out.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    for each in (run, plain):
        each(*inputs).backward()
    assert passes(backend) == ONE_PASS
    torch.testing.assert_close(seen, [plain.out.weight.grad])


def test_below_one_samples_activations_its_step_recomputes_too():
    plain, ours, run, backend = twins(Tagger(depth=4), budget=3 * ACTIVATION)
    inputs = batch()
    for each in (run, plain):
        each(*inputs).backward()
    assert_same_gradients(ours, plain)
    assert peak_of(ours, lambda: run(*inputs).backward()) <= 3 * ACTIVATION < 4 * 9 * ACTIVATION / 8
    assert passes(backend) == ONE_PASS
    assert "gelu_1" in backend.graphs()


def test_a_micro_batchs_step_obeys_the_policy():
    policy = policies.save_ops(aten.addmm, must=True)
    plain, _, run, backend = twins(Tagger(depth=2), budget="min", policy=policy)
    inputs = batch()
    run(*inputs).backward()
    ran, whole = (ops_run(lambda: each(*inputs)) for each in (run, plain))  # noqa: B023
    assert ran["addmm"] == backend.report().sliced[0].slices * whole["addmm"]


def test_a_batch_that_varies_and_does_not_divide_evenly():
    plain, ours, run, backend = twins(Tagger(depth=2), budget=8 * ACTIVATION)
    for samples in (7, 5, 3):
        inputs = batch(samples)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0, min=2, max=7)
        plain.zero_grad()
        plain(*inputs).backward()
        run(*inputs).backward()
        assert peak_of(ours, lambda: run(*inputs).backward()) <= 8 * ACTIVATION  # noqa: B023
        assert_same_gradients(ours, plain)
        assert passes(backend) == ONE_PASS
        ours.zero_grad()


@both_compilers
def test_logits_may_be_returned_and_may_get_a_gradient_after_all(compiler):
    plain, ours, run, backend = twins(Tagger(depth=2, returns_logits=True), compiler=compiler)
    inputs, tangent = batch(), torch.randn(8, TOKENS, 4) / 10_000
    outputs = run(*inputs), plain(*inputs)
    assert passes(backend) == ONE_PASS
    torch.testing.assert_close(*outputs)
    assert not ops_run(lambda: outputs[0][0].backward(retain_graph=True))["addmm_"]
    outputs[1][0].backward(retain_graph=True)
    assert_same_gradients(ours, plain)
    for loss, logits in outputs:
        torch.autograd.backward([2 * loss, logits], [None, tangent], retain_graph=True)
        (5 * loss).backward()
    assert_same_gradients(ours, plain)


def test_once_logits_have_got_a_gradient_forward_no_longer_guesses():
    plain, ours, run, backend = twins(Tagger(depth=2, returns_logits=True), budget=8 * ACTIVATION)
    inputs, tangent = batch(), torch.randn(8, TOKENS, 4) / 10_000

    def step(model=run):
        torch.autograd.backward(model(*inputs), [None, tangent])

    step(plain)
    for _ in range(3):
        ours.zero_grad()
        step()
        assert_same_gradients(ours, plain)
    assert peak_of(ours, step) <= 8 * ACTIVATION
    assert "redo" not in backend.graphs()


def test_as_a_last_resort_there_is_no_room_for_a_wrong_guess():
    model = Tagger(depth=1, returns_logits=True)
    model.out = nn.Linear(16, 64)
    inputs, logits = batch(), 4 * ACTIVATION
    plain, ours, run, _ = twins(model, budget=(budget := 2 * logits + ACTIVATION // 4))

    def step():
        loss, _ = run(*inputs)
        loss.backward()

    assert peak_of(ours, step) <= budget
    ours.zero_grad()
    tangent = torch.randn(8, TOKENS, 64) / 10_000
    torch.autograd.backward(plain(*inputs), [None, tangent])
    with pytest.warns(remat.BudgetWarning, match="an output other than the loss"):
        torch.autograd.backward(run(*inputs), [None, tangent])
    assert_same_gradients(ours, plain)


def test_a_contrastive_loss_stays_whole_and_its_encoders_are_sliced():
    plain, ours, run, backend = twins(Towers(), budget=3 * ACTIVATION)
    inputs = batch()[0], batch()[0]
    for each in (run, plain):
        each(*inputs).backward()
    assert_same_gradients(ours, plain)
    assert peak_of(ours, lambda: run(*inputs).backward()) <= 3 * ACTIVATION
    assert passes(backend) == ["forward", "forward", "backward", "backward"]


def test_under_inductor_backward_sees_the_draws_of_forward_whatever_the_slices():
    def dropped(x, weight):
        return F.dropout(F.dropout(x, 0.5) @ weight, 0.5).sum((1, 2))

    backend = remat.remat_backend(budget=ACTIVATION // 2, slicing=True)
    x, weight = torch.ones(8, TOKENS, 16), torch.rand(16, 16, requires_grad=True)
    sums = torch.compile(dropped, backend=backend)(x, weight)
    sums.sum().backward()
    assert passes(backend) == ["forward", "backward"]
    assert "random_at" in backend.graphs()
    assert len(set(sums.tolist())) == 8
    torch.testing.assert_close(sums.mean(), TOKENS * weight.sum(), rtol=0.05, atol=0)
    # The result is linear in the weight, so this holds only if both passes had the same masks.
    torch.testing.assert_close((weight.grad * weight).sum(), sums.sum(), rtol=1e-5, atol=0)


def test_a_deep_model_is_left_whole_where_micro_batches_are_faster():
    plain, ours, run, backend = twins(Tagger(depth=12, width=64), budget=90 * ACTIVATION)
    inputs = torch.randn(8, TOKENS, 64), batch()[1]
    for each in (run, plain):
        each(*inputs).backward()
    assert_same_gradients(ours, plain)
    assert passes(backend) == ONE_PASS
