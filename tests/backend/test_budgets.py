"""Budgets, against what the allocator really holds."""

import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat import policies
from remat.compile.corrector import Corrector
from remat.plan.objective import MinPeak, PeakAndSavedLimit, PeakLimit, Usage
from tests.support import (
    Stack,
    both_compilers,
    measured_peak,
    needs_cuda,
    ops_in_backward,
)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(
                m
                for _ in range(6)
                for m in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
            )
        )

    def forward(self, x):
        return self.layers(x).mean()


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(32, 2, 128, batch_first=True) for _ in range(2)
        )

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy((x @ self.embed.weight.t()).flatten(0, 1), ids.flatten())


WORKLOADS = {
    "mlp": lambda: (Stack(dropout=0.1), torch.randn(1024, 16)),
    "convolutions": lambda: (ConvNet(), torch.randn(8, 8, 32, 32)),
    "transformer": lambda: (TiedLanguageModel(), torch.randint(256, (8, 64))),
}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_lower_budget_gives_a_lower_peak_and_is_well_used(workload):
    model, x = WORKLOADS[workload]()
    plain, _ = measured_peak(model, x)
    peaks = [plain]
    for share in (0.8, 0.6):
        peak, report = measured_peak(model, x, budget=int(share * plain))
        assert 0.8 * share * plain <= peak <= report.peak_bytes <= share * plain
        peaks.append(peak)
    peaks.append(measured_peak(model, x, budget="min")[0])
    assert peaks == sorted(peaks, reverse=True)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_inductors_peak_is_within_budget_and_as_reported(workload):
    peak, report = measured_peak(*WORKLOADS[workload](), budget=0.7, compiler="inductor")
    budget = report.graphs[0].budget_bytes
    plain, _ = measured_peak(*WORKLOADS[workload](), compiler="inductor")
    assert plain - 2 <= budget / 0.7 <= plain + 8192
    assert 0.8 * budget <= peak <= report.peak_bytes <= min(budget, peak + 8192)


class Embedded(nn.Module):
    """Its backward ends by adding up three branches, and scattering that into a far larger table."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(16384, 16)
        self.branches = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(3))

    def forward(self, ids):
        hidden = F.rms_norm(self.embedding(ids), [16])
        first, second, third = (branch(hidden) for branch in self.branches)
        return (first * second * third).sum()


def test_an_embeddings_gradient_is_made_beside_little_more_than_its_rows():
    model, rows = Embedded(), 1024 * 16 * 4
    peak, _ = measured_peak(model, torch.randint(16384, (1024,)), compiler="inductor")
    assert peak < model.embedding.weight.nbytes + 2 * rows


def sum_of_parts(error):
    units = {"B": 1, "KiB": 2**10, "MiB": 2**20}
    parts = re.findall(r"^ +(\S+) (\w+)  ", str(error), re.MULTILINE)
    return sum(float(amount) * units[unit] for amount, unit in parts)


@both_compilers
def test_an_unreachable_budget_names_a_reachable_one(compiler):
    model, x = Stack(depth=3), torch.randn(1024, 16)
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        pytest.raises(remat.BudgetError) as caught,
    ):
        measured_peak(model, x, budget="10KiB", compiler=compiler)
    least = caught.value.least_bytes
    assert "no plan fits in 10.0 KiB; the least reachable peak is " in str(caught.value)
    assert sum_of_parts(caught.value) == pytest.approx(least, rel=0.01)
    assert "blocks." in str(caught.value)
    assert "Raise the budget" in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).least_bytes == least
    assert 0.98 * least <= measured_peak(model, x, budget=least, compiler=compiler)[0] <= least


@pytest.mark.parametrize("loss", [lambda y: y.square().mean(), lambda y: y.log_softmax(-1).sum()])
def test_a_loss_outside_the_graph_is_within_budget(loss):
    model = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(16, 16), nn.Tanh())))
    budget = 11 * 2048 * 16 * 4
    assert (
        0.8 * budget
        <= measured_peak(model, torch.randn(2048, 16), loss, budget=budget)[0]
        <= budget
    )


@both_compilers
def test_the_gradient_of_an_output_counts_for_as_long_as_pytorch_holds_it(compiler):
    """The peak comes late in backward, long after that gradient's last use."""
    wide = nn.Linear(4, 1024), nn.Tanh(), nn.Linear(1024, 4)
    model, x = nn.Sequential(*wide, nn.Tanh(), nn.Linear(4, 64)), torch.randn(1024, 4)
    peak, report = measured_peak(model, x, torch.mean, compiler=compiler)
    assert peak <= report.peak_bytes <= peak + 8192


def test_a_budget_with_no_room_for_an_outside_loss_warns():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 256))
    with pytest.warns(UserWarning, match="a loss outside the graph"):
        measured_peak(model, torch.randn(1024, 4), lambda y: y.square().sum(), budget="2.5MiB")


def test_a_budget_overrules_prefer_and_says_so():
    model, x = Stack(), torch.randn(1024, 16)
    peak, report = measured_peak(model, x, policy=policies.save_everything(), budget=0.5)
    assert peak <= 0.5 * report.baseline_peak_bytes
    assert "the budget overruled PREFER_SAVE" in str(report)


def test_a_budget_keeps_to_prefer_while_it_can():
    ran = ops_in_backward(
        Stack(), torch.randn(1024, 16), policy=policies.save_matmuls(), budget=0.7
    )
    assert ran["addmm"] == 0 < ran["gelu"]


def test_a_budget_never_overrules_must():
    policy = policies.save_everything(must=True)
    with pytest.raises(remat.BudgetError, match="MUST answers to PREFER"):
        measured_peak(Stack(), torch.randn(1024, 16), policy=policy, budget=0.5)


def accepts(corrector, simulated, audited):
    return corrector.accepts(Usage(simulated, 0, 0, price=1), Usage(audited, 0, 0, price=1))


def next_objective(corrector):
    return next((each.objective for each in corrector), None)


def test_an_overrun_lowers_the_target_by_the_simulations_error():
    corrector = Corrector(PeakLimit(1000))
    assert not accepts(corrector, simulated=990, audited=1090)
    assert next_objective(corrector) == PeakLimit(890)
    assert accepts(corrector, simulated=890, audited=990)


def test_a_plan_that_wastes_its_budget_is_kept_if_a_larger_one_overruns():
    corrector = Corrector(PeakLimit(1000))
    assert not accepts(corrector, simulated=1000, audited=800)
    assert not accepts(corrector, simulated=1190, audited=1100)
    assert next_objective(corrector) == PeakLimit(990)
    assert accepts(corrector, simulated=1000, audited=800)


def test_rounds_that_keep_overrunning_end_at_the_smallest_plan():
    corrector = Corrector(PeakLimit(1000))
    for _ in range(5):
        assert not accepts(corrector, next_objective(corrector).peak, 1001)
    assert next_objective(corrector) == MinPeak()
    assert not accepts(corrector, 900, 1001)
    assert next_objective(corrector) is None


def test_a_part_of_a_step_is_planned_again_for_what_it_took_beyond_its_room():
    corrector = Corrector(PeakAndSavedLimit(100, 50), room=Usage(100, 50, 100))
    assert not corrector.accepts(Usage(90, 48, 95), Usage(90, 53, 107))
    assert next_objective(corrector) == PeakAndSavedLimit(88, 45)
    assert corrector.accepts(Usage(80, 45, 88), Usage(80, 50, 100))


@needs_cuda
@both_compilers
def test_a_budget_holds_on_cuda(compiler):
    model, x = Stack(width=256, dropout=0.1).cuda(), torch.randn(16384, 256, device="cuda")
    backend = remat.remat_backend(budget=0.5, compiler=compiler)
    compiled = torch.compile(model, backend=backend)
    compiled(x).backward()
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(x).backward()
    assert torch.cuda.max_memory_allocated() - before <= backend.report().graphs[0].budget_bytes


def test_with_no_budget_inductor_still_writes_over_what_it_saved():
    class Head(nn.Linear):
        def forward(self, x):
            return F.cross_entropy(super().forward(x), torch.zeros(len(x), dtype=torch.long))

    logits = 256 * 1024 * 4
    assert measured_peak(Head(4, 1024), torch.randn(256, 4), compiler="inductor")[0] < 1.1 * logits


def test_beside_a_convolution_a_saved_tensor_that_feeds_a_matmul_keeps_its_layout():
    convolution, up, down = nn.Conv2d(8, 8, 3, padding=1), nn.Linear(8, 32), nn.Linear(32, 8)

    def block(x):
        return convolution(down(F.gelu(up(convolution(x).permute(0, 2, 3, 1)))).permute(0, 3, 1, 2))

    output = torch.compile(block, backend=remat.remat_backend())(torch.randn(2, 8, 6, 6))
    wide = [tensor for tensor in output.grad_fn.saved_tensors if tensor.shape == (2, 6, 6, 32)]
    assert [tensor.is_contiguous() for tensor in wide] == [True]
