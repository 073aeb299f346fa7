"""Under accumulation, backward adds large gradients to `.grad` itself, unless anything could tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from tests.support import both_compilers, peak_bytes

pytestmark = pytest.mark.filterwarnings("error:remat")

WORDS, WIDTH = 4096, 128
TABLE = WORDS * WIDTH * 4  # bytes


class Language(nn.Module):
    """Its large weights get their gradients from a lookup, a matmul and a pointwise op."""

    def __init__(self, tied=False):
        super().__init__()
        self.embedding, self.head = (
            nn.Embedding(WORDS, WIDTH, padding_idx=1),
            nn.Linear(WIDTH, WORDS),
        )
        self.gate, self.mix = (nn.Parameter(torch.randn(n, WIDTH) / 9) for n in (512, WIDTH))
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids):
        hidden = (self.embedding(ids) @ self.mix).tanh() * self.gate.sin().mean(0)
        return F.cross_entropy(self.head(hidden), ids)


def set_up(budget=int(2.7 * TABLE), compiler="aten", dtype=torch.float32, **options):
    """Returns a compiled model and a plain copy, each with the gradients of one pass, and a batch."""
    model, ids = Language(**options).to(dtype), torch.tensor([1, 7, 7, 7, WORDS - 1, 0, 1, 9])
    backend, plain = remat.remat_backend(budget=budget, compiler=compiler), copy.deepcopy(model)
    model.compile(backend=backend)
    for each in (model, plain):
        each(ids).backward()
    return model, plain, ids, backend


def assert_same_gradients(model, plain, **tolerances):
    gradients = ([weight.grad for weight in each.parameters()] for each in (model, plain))
    torch.testing.assert_close(*gradients, **tolerances)


@both_compilers
def test_no_large_gradient_exists_twice(compiler):
    model, plain, ids, backend = set_up(compiler=compiler)
    model(ids).backward()
    assert peak_bytes(lambda: model(ids).backward()) < TABLE / 2
    (2 * plain(ids)).backward()
    assert_same_gradients(model, plain)
    assert all(f"{op}_to_grad(" in backend.graphs() for op in ("add", "addmm", "add_rows"))
    model.zero_grad()
    assert peak_bytes(lambda: [model(ids).backward() for _ in range(3)]) <= 2.7 * TABLE
    assert_same_gradients(model, plain)


def test_tied_weights():
    model, plain, ids, backend = set_up("min", tied=True)
    for each in (model, plain):
        each(ids).backward()
    assert_same_gradients(model, plain)
    assert "_to_grad(" in backend.graphs()


def test_a_repeated_index_is_rounded_once_in_bfloat16():
    model, plain, ids, _ = set_up("min", dtype=torch.bfloat16)
    for each in (model, plain):
        each(ids).backward()
    assert torch.equal(model.embedding.weight.grad, plain.embedding.weight.grad)


def test_with_room_to_spare_one_plan_serves_every_pass():
    model, _, ids, backend = set_up("1GiB")
    model(ids).backward()
    assert "_to_grad(" not in backend.graphs()


def test_gradients_that_are_cleared_between_forward_and_backward():
    model, plain, ids, _ = set_up()
    for each in (model, plain):
        loss = each(ids)
        each.zero_grad()
        loss.backward()
    assert_same_gradients(model, plain)


def test_a_gradient_that_backward_is_not_asked_for_is_not_made():
    model, plain, ids, _ = set_up()
    for _ in range(2):
        peak = peak_bytes(lambda: model(ids).backward(inputs=[model.head.weight]))
        plain(ids).backward(inputs=[plain.head.weight])
    assert_same_gradients(model, plain)
    assert peak < TABLE / 2


def returned(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


def tensor_hook(model, loss):
    model.head.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    loss.backward()


def hook_after_accumulating(model, loss):
    seen = []
    model.head.weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone()))
    loss.backward()
    return seen


def hook_on_the_accumulator(model, loss):
    torch.autograd.graph.get_gradient_edge(model.head.weight).node.register_prehook(
        lambda gradients: (2 * gradients[0],)
    )
    loss.backward()


@pytest.mark.parametrize(
    "backward", [returned, tensor_hook, hook_after_accumulating, hook_on_the_accumulator]
)
def test_what_could_tell_gets_the_gradient_and_a_warning(backward):
    model, plain, ids, _ = set_up()
    with pytest.warns(remat.BudgetWarning, match="could not be added in place"):
        found = backward(model, model(ids))
        model(ids)  # by which time a step is over, even if its backward was of only a part
    torch.testing.assert_close(found, backward(plain, plain(ids)))
    assert_same_gradients(model, plain)


@pytest.mark.filterwarnings("ignore::remat.BudgetWarning")
def test_compiled_autograd_gets_the_gradients():
    model, plain, ids, _ = set_up()
    loss = model(ids)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    plain(ids).backward()
    assert_same_gradients(model, plain)


def test_a_batch_of_gradients_is_refused():
    model, _, ids, _ = set_up()
    with pytest.raises(remat.RematError, match="batch of gradients"):
        torch.autograd.grad(model(ids), model.head.weight, torch.ones(2), is_grads_batched=True)


def test_across_graph_breaks():
    class Broken(Language):
        def forward(self, ids):
            hidden = self.embedding(ids) @ self.mix
            torch._dynamo.graph_break()
            return F.cross_entropy(self.head(hidden), ids) + self.gate.sum()

    model, ids = Broken(), torch.arange(8)
    plain, backend = copy.deepcopy(model), remat.remat_backend(budget="min", compiler="aten")
    model.compile(backend=backend)
    for _ in range(3):
        model.zero_grad()
        peak = peak_bytes(lambda: [model(ids).backward() for _ in range(2)])
    (2 * plain(ids)).backward()
    assert_same_gradients(model, plain)
    assert peak < 2.7 * TABLE


def test_a_sliced_head_adds_its_gradient_in_place_too():
    model, ids = Language(), torch.randint(WORDS, (512,))
    plain = copy.deepcopy(model)
    backend = remat.remat_backend(budget="min", slicing=True, compiler="aten")
    model.compile(backend=backend)
    for each in (model, plain) * 2:
        each(ids).backward()
    assert_same_gradients(model, plain)
    assert "_to_grad(" in backend.graphs()
    assert backend.report().graphs[0].sliced
