"""A graph that is split at its blocks compiles each kind once, and is still plain eager's step."""

import copy

import pytest
import torch
import transformers
from torch import nn

import remat
from tests.backend.training import ROW, Training, compiles, rows, stages
from tests.support import (
    MUST_RECOMPUTE,
    Block,
    Stack,
    assert_matches_eager,
    both_compilers,
)

pytestmark = pytest.mark.filterwarnings("error:remat")

N, DEPTH = 512, 16
UNIT = N * ROW


def pieces_of(model, *inputs, dynamic=False, **options):
    """Checks a step against eager's, and returns how many pieces it had, and how many kinds."""
    traced = stages.counts["trace"]
    report = assert_matches_eager(model, *inputs, dynamic=dynamic, **options)
    cuts = {t.module for t in report.tensors if t.reason == "a later block's input"}
    return len(cuts) + 1, stages.counts["trace"] - traced


class Looped(nn.Module):
    """Runs `between(self, x, extra)` after each block, where `extra` comes of `start`."""

    def __init__(self, between, start=lambda self, x: None, block=lambda: Block(16)):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(DEPTH))
        self.shared, self.start, self.between = nn.Linear(16, 16), start, between
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        extra = self.start(self, x := self.shared(x))
        for block in self.blocks:
            x = self.between(self, block(x), extra)
        return x.square().mean()


def test_the_work_of_compiling_does_not_grow_with_depth():
    counts = []
    for depth in (DEPTH, 4 * DEPTH):
        before = stages.counts.copy()
        Training(Stack(depth), budget=0.6).steps(rows(N), 2)
        counts.append(stages.counts - before)
    assert [each["trace"] for each in counts] == [3, 3]  # the first block, the others, the loss
    assert max(each["compile"] for each in counts) <= 9


@both_compilers
def test_the_first_step_has_its_final_plan_and_uses_the_budget(compiler):
    training = Training(Stack(DEPTH), budget=80 * UNIT, compiler=compiler)
    training.step(rows(N))
    settled, peak, report = compiles(), training.step(rows(N)), training.backend.report()
    assert 0.9 * 80 * UNIT <= peak <= report.peak_bytes <= 80 * UNIT
    assert compiles() == settled
    (graph,) = report.graphs
    assert sum(part.bytes for part in graph.at_peak) == graph.peak_bytes
    assert {t.module.split(".")[1] for t in graph.tensors if t.module} == set(
        map(str, range(DEPTH))
    )
    assert "# piece, run" in training.backend.graphs()


@pytest.mark.parametrize("depth", [DEPTH, 220])
def test_below_the_sum_of_the_blocks_inputs_some_of_them_are_dropped(depth):
    x, gradients = rows(4 * N), depth * 4 * (2 * 16 * 64 + 80)
    budget = (depth // 2 + 13) * 4 * UNIT + gradients * (depth > DEPTH)
    training = Training(Stack(depth), budget=budget)
    assert max(training.steps(x, 2)) <= budget
    assert ("# piece" in training.backend.graphs()) == (depth > DEPTH)


@both_compilers
def test_blocks_of_convolutions_stay_whole_where_the_compiler_chooses_their_layout(compiler):
    def block():
        return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh(), nn.Softsign(), nn.ReLU())

    model = nn.Sequential(*(block() for _ in range(DEPTH + 2)))
    report = remat.explain(model, torch.randn(8, 4, 16, 16), compiler=compiler)
    is_split = any(tensor.reason == "a later block's input" for tensor in report.tensors)
    assert is_split == (compiler == "aten")


def test_a_budget_that_cannot_be_met_names_one_that_can():
    with pytest.raises(remat.BudgetError) as caught:
        Training(Stack(DEPTH), budget=UNIT).run(rows(N))
    least = caught.value.least_bytes
    assert max(Training(Stack(DEPTH), budget=least).steps(rows(N), 2)) <= least
    lean = Training(Stack(DEPTH), budget="min")
    assert lean.steps(rows(N), 2)[-1] == pytest.approx(least, rel=0.05)


@pytest.mark.parametrize("budget", [24, 80])
def test_with_the_loss_outside_the_graph(budget):
    def outside(model, backend):
        blocks = torch.compile(nn.Sequential(*model.blocks), backend=backend)
        return lambda x: blocks(x).square().mean()

    peaks = Training(Stack(DEPTH), outside, budget=budget * UNIT).steps(rows(N))
    assert 0.8 * budget * UNIT <= peaks[-1] <= max(peaks) <= budget * UNIT


def test_changing_shapes_keep_the_budget():
    training = Training(Stack(DEPTH), budget=80 * UNIT)
    peaks = [training.step(rows(count)) for count in (300, 200, 400, 512, 512, 512, 100)]
    assert 0.85 * 80 * UNIT <= max(peaks) <= 80 * UNIT
    assert "# piece" in training.backend.graphs()


def with_count(self, x, extra):
    self.count += 1
    return x * self.count.tanh()


def frozen_after(self, x, extra):
    return x.detach() + self.shared.bias


SPLIT = {
    "dropout": lambda: Stack(DEPTH, dropout=0.2),
    "code between blocks": lambda: Looped(lambda self, x, _: x.tanh() + 1),
    "a value that every layer reads": lambda: Looped(
        lambda self, x, extra: x * extra, lambda self, x: x.sigmoid()
    ),
    "a view that every layer reads": lambda: Looped(
        lambda self, x, extra: x * extra, lambda self, x: x.sigmoid()[:, :1].expand_as(x)
    ),
    "a size that every layer reads": lambda: Looped(
        lambda self, x, extra: x.view(extra, 8).view_as(x), lambda self, x: 2 * len(x)
    ),
    "a weight that every layer reads": lambda: Looped(lambda self, x, _: self.shared(x)),
    "writes in place": lambda: Looped(lambda self, x, _: x.mul_(0.9).relu_()),
    "batch norm": lambda: Looped(
        lambda self, x, _: x, block=lambda: nn.Sequential(Block(16), nn.BatchNorm1d(16))
    ),
    "checkpoints": lambda: Looped(lambda self, x, _: remat.checkpoint(torch.sin, x)),
}
WHOLE = {
    "a buffer that every layer writes": lambda: Looped(with_count),
    "a value that every layer adds to": lambda: Looped(
        lambda self, x, extra: extra.add_(x).tanh(), lambda self, x: x.clone()
    ),
    "blocks whose gradients stay unset": lambda: Looped(frozen_after),
}


@pytest.mark.parametrize(("budget", "dynamic"), [(None, False), (0.7, True)])
@pytest.mark.parametrize("model", SPLIT)
def test_a_split_step_is_eagers(model, budget, dynamic):
    x = rows(N)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    model = SPLIT[model]()
    backend = remat.remat_backend(budget=budget, compiler="aten")
    traced = stages.counts["trace"]
    plain = copy.deepcopy(model)
    for each in (torch.compile(model, backend=backend, fullgraph=True), plain):
        torch.manual_seed(0)
        each(x).backward()
    states = [([p.grad for p in m.parameters()], m.state_dict()) for m in (model, plain)]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)
    assert "# piece" in backend.graphs()
    assert stages.counts["trace"] - traced <= 4


@pytest.mark.parametrize("model", WHOLE)
def test_what_a_split_would_change_stays_whole(model):
    assert pieces_of(WHOLE[model](), rows(8))[0] == 1


def test_a_small_graph_stays_whole():
    assert pieces_of(Stack(4), rows(8)) == (1, 1)


def test_autocast_inside_the_graph_reaches_every_piece():
    class Casting(Stack):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    assert pieces_of(Casting(DEPTH), rows(8), tolerance=1e-6) == (DEPTH + 1, 3)


def test_blocks_of_two_kinds():
    model = Stack(2 * DEPTH)
    for block in model.blocks[1::2]:
        block.act = nn.Tanh()
    assert pieces_of(model, rows(8).requires_grad_()) == (2 * DEPTH + 1, 3)


def test_blocks_that_differ_only_in_a_constant_share_nothing():
    model = Stack(DEPTH, dropout=0.1)
    model.blocks[5].drop.p = 0.3
    assert pieces_of(model, rows(8).requires_grad_()) == (DEPTH + 1, 3)


def test_blocks_with_an_autograd_function_share_their_piece():
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1.0

        @staticmethod
        def backward(ctx, gradient):
            return gradient.clamp(-0.01, 0.01)

    model = Looped(lambda self, x, _: Clipped.apply(x))
    assert pieces_of(model, rows(8))[1] == 3


def test_a_nested_compile_region_is_a_piece_however_few_there_are():
    class Marked(Block):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return super().forward(x)

    model = Stack(0)
    model.blocks.extend(Marked(16) for _ in range(3))
    assert pieces_of(model, rows(8).requires_grad_())[1] == 2


def test_a_policy_that_treats_layers_differently():
    def policy(ctx, op, *args, **kwargs):
        return MUST_RECOMPUTE if ctx.module in ("blocks.3.act", "blocks.9.act") else None

    traced = stages.counts["trace"]
    report = assert_matches_eager(Stack(DEPTH), rows(8).requires_grad_(), policy=policy)
    recomputed = [tensor.module for tensor in report.tensors if tensor.action == "recomputed"]
    assert (recomputed, stages.counts["trace"] - traced) == (["blocks.3.act", "blocks.9.act"], 2)


def test_no_cut_saves_what_must_be_recomputed():
    report = assert_matches_eager(Stack(DEPTH), rows(8), policy=lambda *args, **_: MUST_RECOMPUTE)
    assert [tensor for tensor in report.tensors if tensor.action == "saved"] == []


def test_a_language_model_with_padding_and_a_cache():
    config = transformers.LlamaConfig(
        num_hidden_layers=12, hidden_size=16, intermediate_size=32, num_attention_heads=2,
        vocab_size=64, tie_word_embeddings=True,
    )  # fmt: skip
    ids, mask = torch.randint(64, (2, 128)), torch.arange(128) < torch.tensor([[128], [90]])
    batch = {"input_ids": ids, "labels": ids, "attention_mask": mask.long()}
    model, traced = transformers.LlamaForCausalLM(config).train(), stages.counts["trace"]
    remat.testing.assert_same_step(model, (), batch, budget=0.8, compiler="aten")
    assert stages.counts["trace"] - traced == 3


@pytest.mark.parametrize("budget", [None, 0.5, "min"])
def test_explain_splits_as_the_backend_does(budget):
    model, traced = Stack(DEPTH), stages.counts["trace"]
    report = remat.explain(model, rows(N), budget=budget, compiler="aten")
    assert stages.counts["trace"] - traced <= 6
    peak = Training(model, budget=budget).steps(rows(N), 2)[-1]
    assert report.peak_bytes == pytest.approx(peak, rel=0.05)
    assert len(report.outlook.curve) > 3
