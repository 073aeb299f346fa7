"""What the caller writes between forward and backward never reaches a recomputation unnoticed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat import testing
from remat.passes import checksums
from tests.support import MUST_RECOMPUTE, always, both_compilers, measured_peak, peak_bytes

EVERYTHING = {"policy": always(MUST_RECOMPUTE)}


class Shifted(nn.Module):
    """Subtracts a centre, which eager autograd has no need to save."""

    def __init__(self, *centre):
        super().__init__()
        self.register_buffer("centre", torch.randn(centre))
        self.norm = nn.BatchNorm1d(8).eval()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 256)

    def forward(self, x):
        return self.last(self.first((x - self.centre).tanh()).sin()).square().mean()


def gradients(model, x, between, function=Shifted.forward, **options):
    model = copy.deepcopy(model)
    if options:
        function = torch.compile(function, backend=remat.remat_backend(**options), fullgraph=True)
    loss = function(model, x)
    between(model)
    loss.backward()
    return [weight.grad for weight in model.parameters()]


def assert_unharmed(between, function=Shifted.forward, **options):
    model, x = Shifted(8), torch.randn(128, 8)
    actual = gradients(model, x, between, function, **{"compiler": "aten", **options})
    torch.testing.assert_close(actual, gradients(model, x, between, function), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "options", [EVERYTHING, {"budget": "min"}, {"budget": "min", "slicing": True}]
)
def test_small_inputs_are_recomputed_from_as_they_were(options):
    def move(model):
        model.centre.add_(1)
        model.first.bias.data.add_(1)
        model.last.bias.data.add_(1)

    assert_unharmed(move, **options)


@pytest.mark.parametrize("saved", [False, True])
def test_a_later_call_of_a_batch_norm_changes_no_recomputation(saved):
    later = torch.randn(16, 8) + 3

    def loss(model, x):
        h = model.norm(model.first(x)) if saved else model.first(x) - model.norm.running_mean
        return model.last(h.sin()).square().mean()

    assert_unharmed(lambda model: model.norm.train()(later), loss, **EVERYTHING)


@both_compilers
def test_a_large_input_that_changed_is_named(compiler):
    model, x = Shifted(1024, 8), torch.randn(1024, 8, requires_grad=True)
    compiled = torch.compile(model, backend=remat.remat_backend(compiler=compiler, **EVERYTHING))
    loss = compiled(x)
    loss.backward(retain_graph=True)
    if compiler == "inductor":  # this shares the kernels that have been built
        with pytest.raises(remat.RematError, match="cannot take a batch of gradients"):
            torch.autograd.grad(loss, x, torch.ones(2), retain_graph=True, is_grads_batched=True)
    model.centre.data.neg_()
    with pytest.raises(remat.RematError, match=r"self.centre changed between forward and backward"):
        loss.backward()


def test_fusion_rederives_a_value_from_the_copy_of_an_input():
    def loss(x, shift):
        return ((x + shift).sin() * x).sum()

    inputs = torch.randn(512, 8, requires_grad=True), torch.randn(8)
    assert "add(primals_1, primals_2_before)" in testing.graphs(loss, inputs)


def test_a_plan_that_recomputes_nothing_guards_nothing():
    listing = testing.graphs(Shifted(1024, 8), (torch.randn(1024, 8),), compiler="aten")
    assert "_before" not in listing and "checksum" not in listing


def test_the_guards_are_counted_in_the_peak():
    peak, report = measured_peak(Shifted(1024, 8), torch.randn(1024, 8), budget="min")
    assert 0.99 * report.peak_bytes <= peak <= report.peak_bytes


LAYOUTS = {
    "dense": lambda: torch.randn(512, 64),
    "transposed": lambda: torch.randn(64, 515).t(),
    "strided": lambda: torch.randn(1030, 80)[3::2, 5:69],
    "short": lambda: torch.randn(6, 9, 7)[:, 1:],
    "half": lambda: torch.randn(515, 64).bfloat16(),
    "complex": lambda: torch.randn(515, 64, dtype=torch.cdouble),
    "integers": lambda: torch.arange(-9, 2**15 - 9).view(512, 64),
}
CHANGES = {
    "doubled": lambda t: t.mul_(2),
    "negated": lambda t: t.neg_(),
    "rolled": lambda t: t.copy_(t.roll(1, 0)),
    "first": lambda t: t[0, 1].add_(1),
    "last": lambda t: t[-1, -1].add_(1),
}


def test_a_checksum_shows_each_kind_of_change_and_takes_no_more_than_its_share():
    for layout, make in LAYOUTS.items():
        for name, change in CHANGES.items():
            before = checksums.CHECKSUM([tensor := make()])
            checksums.VERIFY([tensor], before, "x")
            change(tensor)
            assert not torch.equal(checksums.CHECKSUM([tensor]), before), (layout, name)
    tensors = [make() for make in LAYOUTS.values()]
    peak = peak_bytes(lambda: checksums.VERIFY(tensors, checksums.CHECKSUM(tensors), "x"))
    assert peak <= len(tensors) * checksums.reserved_bytes(torch.device("cpu"))


def test_a_checksum_ignores_the_rest_of_a_storage():
    whole = torch.randn(100, 100)
    before = checksums.CHECKSUM([whole[:, :50], whole[0, :3].expand(40, 3)])
    whole[:, 50:] = 0
    assert torch.equal(checksums.CHECKSUM([whole[:, :50], whole[0, :3].expand(40, 3)]), before)


@pytest.mark.parametrize("options", [{}, {"budget": "min"}, {"compiler": "inductor"}], ids=str)
def test_a_clone_protects_an_output_and_an_input_from_the_callers_writes(options):
    def forward(x, weight, queue):
        h = x @ weight
        return h, (h.clone() @ weight) @ queue.clone()

    def gradient(function):
        torch.manual_seed(0)
        weight, queue = torch.randn(8, 8, requires_grad=True), torch.randn(8, 512)
        h, scores = function(torch.randn(64, 8), weight, queue)
        queue.zero_()
        (h.relu_().sum() + F.relu(scores).mean()).backward()
        return weight.grad

    backend = remat.remat_backend(**{"compiler": "aten", **options})
    torch.testing.assert_close(gradient(torch.compile(forward, backend=backend)), gradient(forward))
