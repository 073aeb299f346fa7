"""Gradients are accumulated or applied as backward passes them, and the budget counts them so."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from tests.backend.training import rows
from tests.splitting.test_splitting import DEPTH, Looped, N
from tests.support import Stack, peak_bytes

pytestmark = pytest.mark.filterwarnings("error:remat")


def heavy(repeated):
    """Returns a model whose weights outweigh its activations, and the bytes of those weights."""
    widths = [128] * 9 if repeated else range(128, 200, 8)
    layers = (nn.Linear(*pair) for pair in pairwise(widths))
    model = Stack(0)
    model.blocks.extend(m for layer in layers for m in (layer, nn.Tanh()))
    model = Stack(8, 64) if repeated else model
    x = torch.randn(16, 64 if repeated else 128)
    return model, x, sum(weight.nbytes for weight in model.parameters())


def update(weight):
    with torch.no_grad():
        weight.sub_(weight.grad, alpha=0.1)
    weight.grad = None


@pytest.mark.parametrize("repeated", [True, False])
def test_gradients_are_accumulated_as_backward_passes_them(repeated):
    model, x, weights = heavy(repeated)
    plain, budget = copy.deepcopy(model), int(1.4 * weights)
    run = torch.compile(model, backend=remat.remat_backend(budget=budget, compiler="aten"))
    for _ in range(2):
        model.zero_grad()
        assert peak_bytes(lambda: [run(x).backward() for _ in range(3)]) <= budget
    (3 * plain(x)).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


def test_the_least_peak_is_found_again_once_gradients_accumulate():
    model, x, weights = heavy(repeated=True)
    run = torch.compile(model, backend=remat.remat_backend(budget="min", compiler="aten"))
    assert peak_bytes(lambda: [run(x).backward() for _ in range(2)]) <= 1.3 * weights


@pytest.mark.parametrize("repeated", [True, False])
def test_an_optimizer_in_backward_never_has_all_gradients_at_once(repeated):
    model, x, weights = heavy(repeated)
    plain, budget = copy.deepcopy(model), weights // 3
    for weight in (*model.parameters(), *plain.parameters()):
        weight.register_post_accumulate_grad_hook(update)
    run = torch.compile(model, backend=remat.remat_backend(budget=budget, compiler="aten"))
    for _ in range(3):
        assert peak_bytes(lambda: run(x).backward()) <= budget
        plain(x).backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_hooks_that_stop_taking_gradients_away_are_noticed():
    model, x, weights = heavy(repeated=True)
    hooks = [weight.register_post_accumulate_grad_hook(update) for weight in model.parameters()]
    run = torch.compile(model, backend=remat.remat_backend(budget=weights // 3, compiler="aten"))
    for _ in range(2):
        run(x).backward()
    for hook in hooks:
        hook.remove()
    with pytest.warns(remat.BudgetWarning, match="expected to be added up or taken away"):
        run(x).backward()


def test_gradients_that_are_returned_beside_accumulated_ones_are_noticed():
    model, x, weights = heavy(repeated=True)
    backend = remat.remat_backend(budget=int(1.4 * weights), compiler="aten")
    run = torch.compile(model, backend=backend)
    run(x).backward()
    with pytest.warns(remat.BudgetWarning, match="expected to be added up or taken away"):
        returned = torch.autograd.grad(run(x), list(model.parameters()))
    torch.testing.assert_close(list(returned), [weight.grad for weight in model.parameters()])


def test_no_piece_recomputes_from_a_weight_that_a_hook_has_updated():
    def start(self, x):
        return F.linear(x, self.blocks[-1].up.weight.detach()).sin().mean(1, keepdim=True)

    model = Looped(lambda self, x, extra: x + extra, start)
    plain = copy.deepcopy(model)
    plain(x := rows(N)).backward()
    for weight in plain.parameters():
        update(weight)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    torch.compile(model, backend=remat.remat_backend(budget="min", compiler="aten"))(x).backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_hooks_fire_as_backward_passes_and_only_the_wanted_gradients_are_made():
    model, order = Stack(DEPTH), []
    for number, block in enumerate(model.blocks):
        block.up.weight.register_hook(lambda gradient, number=number: order.append(number))
    run = torch.compile(model, backend=remat.remat_backend(budget="1GiB", compiler="aten"))
    run(rows(8)).backward()
    assert order == list(reversed(range(DEPTH)))
    model.zero_grad()
    run(rows(8)).backward(inputs=[model.blocks[9].up.weight])
    assert [name for name, p in model.named_parameters() if p.grad is not None] == [
        "blocks.9.up.weight"
    ]


class WideHead(Stack):
    """Adam's temporaries for its last weight outweigh all of its activations."""

    def __init__(self):
        super().__init__(4, 64)
        self.blocks.append(nn.Linear(64, 2048))


def adam_in_backward(model):
    optimizers = {weight: torch.optim.Adam([weight]) for weight in model.parameters()}

    def step(weight):
        optimizers[weight].step()
        weight.grad = None

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(step)
    return step


@pytest.mark.parametrize("steps_before", [0, 2])
def test_the_temporaries_of_an_optimizer_in_backward_are_counted(steps_before):
    model, x, budget = WideHead(), torch.randn(48, 64), int(1.75 * 2**20)
    plain = copy.deepcopy(model)
    run = torch.compile(model, backend=remat.remat_backend(budget=budget, compiler="aten"))
    for _ in range(steps_before):
        run(x).backward()
        model.zero_grad()
    hook = adam_in_backward(model)
    adam_in_backward(plain)
    peaks = [peak_bytes(lambda: run(x).backward()) for _ in range(3)]
    assert max(peaks[1:]) <= budget < peak_bytes(lambda: [plain(x).backward() for _ in range(3)])
    assert budget < peak_bytes(lambda: plain(x).backward())
    run(x).backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-3)
    assert list(model.blocks[-1].weight._post_accumulate_grad_hooks.values()) == [hook]


def test_an_optimizer_in_backward_that_has_no_room_is_warned_of():
    model, x = WideHead(), torch.randn(8, 64)
    adam_in_backward(model)
    run = torch.compile(model, backend=remat.remat_backend(budget="1.3MiB", compiler="aten"))
    with pytest.warns(remat.BudgetWarning, match="hooks"):
        run(x).backward()


@pytest.mark.parametrize("hooked", [False, True])
def test_explain_counts_gradients_as_a_step_does(hooked):
    model, x, weights = heavy(repeated=True)
    for weight in model.parameters() if hooked else ():
        weight.register_post_accumulate_grad_hook(update)
    run = torch.compile(model, backend=remat.remat_backend(budget="min", compiler="aten"))
    peak = peak_bytes(lambda: [run(x).backward() for _ in range(2)])
    report = remat.explain(model, x, budget="min", compiler="aten")
    assert report.peak_bytes == pytest.approx(peak, rel=0.05)
    assert (report.peak_bytes < weights) == hooked
    assert ("have hooks" if hooked else "accumulates") in str(report)


def test_explain_does_not_refuse_for_the_gradients_of_an_earlier_pass():
    model, x, _ = heavy(repeated=True)
    budget = remat.explain(model, x, budget="min", compiler="aten").peak_bytes
    model(x).backward()
    report = remat.explain(model, x, budget=budget, compiler="aten")
    assert report.peak_bytes > budget
    assert "no plan fits" in str(report)
