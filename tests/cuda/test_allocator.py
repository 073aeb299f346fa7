"""The device model, against CUDA's allocator and ATen's kernels."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import remat
from remat import ops
from remat._torch import cuda
from remat.cost.probe import probe_of
from remat.cost.scratch import scratch_bytes
from remat.device.allocator import allocator_of
from remat.device.memory import free_bytes
from remat.device.model import model_of
from tests.cuda.support import MIB, LanguageModel, Summed, mlp, on_gpu, rows, tokens, train
from tests.support import both_compilers, needs_cuda

pytestmark = needs_cuda
GPU = torch.device("cuda", 0)


@pytest.fixture
def allocator_settings():
    def apply(text):
        torch.cuda.empty_cache()
        torch._C._accelerator_setAllocatorSettings(text)

    yield apply
    apply("expandable_segments:False")


@pytest.mark.parametrize(
    "settings",
    ["", "expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4"],
)
def test_no_tensor_takes_more_than_its_bound(settings, allocator_settings):
    allocator_settings(settings)
    allocator, rng, live, worst = allocator_of(GPU), random.Random(0), [], 0
    for _ in range(1000):
        nbytes, before = int(2 ** rng.uniform(0, 26)), torch.cuda.memory_allocated()
        live.append(torch.empty(nbytes, dtype=torch.uint8, device=GPU))
        taken = torch.cuda.memory_allocated() - before
        assert nbytes <= taken <= allocator.bound(nbytes)
        worst = max(worst, (taken - nbytes) / max(allocator.bound(nbytes) - nbytes, 1))
        if len(live) > 20:
            live.pop(rng.randrange(len(live)))
    assert worst > 0.9


@both_compilers
def test_a_budget_allows_for_blocks_that_are_not_split(compiler):
    """Each of these 11.1 MiB activations takes a block of 12."""
    model, x = on_gpu(lambda: Summed(mlp(8, 300)), torch.float32), rows(9700, 300, torch.float32)
    torch.cuda.empty_cache()
    peaks, report = train(model, x, budget="100MiB", compiler=compiler)
    assert 88 * MIB <= max(peaks) <= report.peak_bytes <= 100 * MIB


def test_with_expandable_segments_the_report_is_exact(allocator_settings):
    allocator_settings("expandable_segments:True")
    model, x = on_gpu(lambda: Summed(mlp(4, 300)), torch.float32), rows(9700, 300, torch.float32)
    peaks, report = train(model, x, compiler="aten")
    assert peaks[-1] <= report.peak_bytes <= 1.001 * peaks[-1]


def test_a_lasting_workspace_is_not_scratch():
    model, x = on_gpu(lambda: Summed(mlp(6, 300)), torch.float32), rows(500, 300, torch.float32)
    torch._C._cuda_clearCublasWorkspaces()
    peaks, report = train(model, x, compiler="aten")
    assert peaks[-1] <= report.peak_bytes <= 1.1 * peaks[-1]
    assert 0 < peaks[0] - peaks[-1] <= cuda.lasting_workspace_bytes(GPU)


def test_what_the_table_says_of_scratch_is_what_kernels_take():
    def step(x, weight, ids):
        h = F.embedding(ids.t(), weight).flatten(0, 1) + x
        products = h @ weight.t(), x[:, ::2] @ weight[:, ::2].t(), x.expand(2, -1, -1) @ h.t()[None]
        h = torch.cat([F.pad(F.gelu(h), (1, 0))[:, 1:], h.flip(0).masked_fill(x > 0, 0)])
        scores = (h.t().softmax(-1).t().float() * 2).log_softmax(-1)
        loss = F.nll_loss(scores, ids.flatten().repeat(2))
        return products, torch.autograd.grad(loss, x)

    x, weight = rows(1024, 512).requires_grad_(), rows(512, 512)
    graph, model, tried = (
        make_fx(step, tracing_mode="fake")(x, weight, tokens(32, 32)).graph,
        model_of(GPU),
        set(),
    )
    by_formula = ops.Trait.MATMUL | ops.Trait.NO_SCRATCH | ops.Trait.MAKES_DENSE
    for node in graph.nodes:
        if ops.has(node.target, by_formula) or ops.is_pointwise(node.target):
            taken = probe_of(node, GPU).try_out(lambda run: cuda.temporaries(run, GPU))
            bound = sum(map(model.allocator.bound, taken))
            assert bound <= scratch_bytes(node, model) <= bound + 512, node
            tried.add((ops.name_of(node.target), bound > 0))
    assert {("mm", True), ("mm", False), ("_softmax", True), ("nll_loss_forward", False)} <= tried


@both_compilers
def test_a_plan_does_not_depend_on_free_memory(compiler, small_card):
    """The logits take 500 MiB, so their stand-ins would not fit on the small card."""
    model, ids = on_gpu(lambda: LanguageModel(32000, 64)), tokens(8, 1024)
    options = {"budget": "200MiB", "slicing": True, "compiler": compiler}
    with torch._functorch.config.patch(enable_autograd_cache=False):
        roomy = train(model, ids, **options)[1]
        small_card(260 * MIB)
        peaks, crowded = train(model, ids, **options)
    assert (crowded.peak_bytes, crowded.sliced) == (roomy.peak_bytes, roomy.sliced)
    assert crowded.baseline_peak_bytes == roomy.baseline_peak_bytes
    assert peaks[-1] <= crowded.peak_bytes <= 200 * MIB


def test_the_step_that_compiles_keeps_the_budget():
    """Inductor would time a padded copy of the very matmul that slicing avoids."""
    model, ids = on_gpu(lambda: LanguageModel(50257, 512)), tokens(7, 1003)
    peaks, report = train(model, ids, budget="400MiB", slicing=True)
    assert max(peaks) <= report.peak_bytes <= 400 * MIB


def test_rates_follow_the_dtype_and_tf32():
    matmul = model_of(GPU).rates.matmul
    assert matmul.half > 2 * matmul.single
    torch.set_float32_matmul_precision("high")
    try:
        assert model_of(GPU).rates.matmul.single == matmul.half / 2
    finally:
        torch.set_float32_matmul_precision("highest")


def test_free_memory_is_within_the_share_of_the_process(small_card):
    small_card(1000 * MIB)
    assert 900 * MIB <= free_bytes(GPU) <= 1000 * MIB


@pytest.mark.parametrize("has_state", [False, True])
def test_fit_trains_on_a_small_card(has_state, small_card):
    model, x = on_gpu(lambda: Summed(mlp(8, 2040))), rows(20011, 2040)
    optimizer = torch.optim.AdamW(model.parameters())
    if has_state:
        model(x[:8]).backward()
        optimizer.step()
        optimizer.zero_grad()
    small_card(1000 * MIB)
    backend = remat.remat_backend(budget="fit", compiler="aten")
    compiled = torch.compile(model, backend=backend)
    for _ in range(4):
        compiled(x).backward()
        optimizer.step()
        optimizer.zero_grad()
    budget = backend.report().graphs[0].budget_bytes
    assert (budget > 750 * MIB) == has_state
    assert budget > 600 * MIB
