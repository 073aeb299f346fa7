"""Inductor's Triton code, against the audit of it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import remat
from remat import policies
from tests.cuda import dry
from tests.cuda.support import MIB, LanguageModel, Summed, mlp, on_gpu, peaks, rows, tokens, train
from tests.support import needs_cuda

pytestmark = needs_cuda


def norms(width):
    layers = (m for _ in range(2) for m in (nn.Linear(width, width, False), nn.LayerNorm(width)))
    return Summed(*layers, nn.Tanh())


def test_a_share_is_of_the_real_peak_which_has_a_reductions_workspace_in_it():
    model, x = on_gpu(lambda: norms(4096)), rows(16384, 4096)
    mixed = torch._inductor.metrics.codegen_mix_order_reduction
    with torch._inductor.config.patch(fx_graph_cache=False):
        plain, report = train(model, x, budget="100%")
    assert torch._inductor.metrics.codegen_mix_order_reduction > mixed
    assert plain[-1] <= report.peak_bytes <= 1.02 * plain[-1]
    with pytest.raises(
        remat.BudgetError, match=f"no plan fits in {report.peak_bytes / MIB / 10:.1f}"
    ):
        train(model, x, budget="10%")


@pytest.mark.parametrize("bias", [False, True])
def test_the_gradient_of_the_logits_is_written_over_them(bias):
    class Shifted(LanguageModel):
        def forward(self, ids):
            labels = F.pad(ids, (0, 1), value=-100)[:, 1:].flatten()
            return F.cross_entropy(self.out(self.embed(ids)).float().flatten(0, 1), labels)

    measured, _ = train(on_gpu(lambda: Shifted(50257, 64, bias)), tokens(7, 503))
    assert measured[-1] < 1.1 * 7 * 503 * 50257 * 2


class Attention(nn.Module):
    """With dropout, a padding mask and a bias whose index is clamped, at an odd length."""

    def __init__(self):
        super().__init__()
        self.project, self.bias = nn.Linear(64, 192), nn.Embedding(32, 1)

    def forward(self, x):
        at = torch.arange(x.shape[2], device=x.device)
        bias = self.bias((at[:, None] - at).clamp(0, 31))[..., 0].detach()
        mask = torch.where(x[:, :1, None, :, 0] > 0, bias, -torch.inf)
        return F.scaled_dot_product_attention(*self.project(x).chunk(3, -1), mask, 0.1).sin().sum()


def test_masked_attention_with_dropout_can_be_recomputed():
    model, x = on_gpu(Attention), rows(8 * 4 * 1001, 64).view(8, 4, 1001, 64)
    measured, report = train(model, x, policy=policies.save_nothing())
    assert any("attention" in t.op and t.action == "recomputed" for t in report.tensors)
    assert measured[-1] <= report.peak_bytes


def test_cuda_graphs_give_way_to_a_budget():
    model, x = on_gpu(lambda: Summed(mlp(4, 512))), rows(32768, 512)
    with pytest.warns(UserWarning, match="CUDA graphs.* are off under a budget"):
        measured, report = train(model, x, 3, {"mode": "reduce-overhead"}, budget="200MiB")
    assert 0.9 * report.peak_bytes <= min(measured) <= max(measured) <= 200 * MIB


def test_a_replay_that_keeps_cuda_graphs_off_is_named():
    model, x = on_gpu(Attention), rows(2 * 4 * 64, 64).view(2, 4, 64, 64)
    with pytest.warns(UserWarning, match="will not use CUDA graphs"):
        train(model, x, 1, {"mode": "reduce-overhead"}, policy=policies.save_nothing())


def test_measure_counts_what_a_cuda_graph_keeps():
    x, graph = rows(8192, 1024), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.sin().sum()
    assert remat.measure(graph.replay).peak_bytes >= x.nbytes
    graph.reset()
    torch.cuda.empty_cache()


def steps_with_tuning():
    """What the process below runs. It prints each step's peak as a share of the budget."""
    model, x = (
        on_gpu(lambda: Summed(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))),
        rows(32768, 256),
    )
    peaks(model, lambda: model(x), 1)
    default, _ = train(model, x, budget="56MiB")
    few_choices = {"max_autotune": True, "test_configs.max_mm_configs": 1}
    with pytest.warns(UserWarning, match="a step that compiles may exceed the budget"):
        tuned, _ = train(model, x, 2, {"options": few_choices}, budget="56MiB")
    print(json.dumps([peak / (56 * MIB) for peak in (*default, tuned[-1])]))


def test_tuning_tritons_kernels_takes_no_step_over_the_budget():
    """The kernels have to be built for this, which the dry GPU does only if it is asked at its start."""
    program = (
        "from tests.cuda import dry; dry.is_active() and dry.prepare();"
        "from tests.cuda.test_inductor import steps_with_tuning; steps_with_tuning()"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=dry.with_triton(), cwd=Path(__file__).parents[2]
    )
    assert all(0.5 < use <= 1 for use in json.loads(output.splitlines()[-1]))
