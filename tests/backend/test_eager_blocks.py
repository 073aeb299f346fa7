"""Blocks that Dynamo gives up on share the budget with its graphs, if `model=` is given."""

import copy
import warnings

import pytest
import torch
from torch import nn

import remat
from remat import policies
from tests.backend.training import ROW, WIDTH, per_block, rows, whole
from tests.support import Block, Stack, aten, both_compilers, peak_bytes, runs_in_backward

pytestmark = pytest.mark.filterwarnings("error::remat.BudgetWarning")

N = 4096
UNIT = N * ROW


class Disabled(Block):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)


class Looping(Block):
    """Branches on data in a loop, where Dynamo cannot break a graph."""

    def forward(self, x):
        hidden = x
        for layer in (self.up, self.act, self.drop, self.down):
            hidden = layer(hidden) if hidden[0, 0] < 1e9 else hidden
        return x + hidden


def wrapped(width, dropout):
    return torch.compiler.disable(Block(width, dropout))


def stack(*kinds, depth=8):
    model = Stack(0)
    model.blocks.extend(kinds[at % len(kinds)](WIDTH, 0.1) for at in range(depth))
    return model


class Training:
    def __init__(self, model, wrap=whole, **options):
        self.model, self.plain = model, stack(Block, depth=len(model.blocks))
        for theirs, ours in zip(self.plain.parameters(), model.parameters(), strict=True):
            theirs.data.copy_(ours)
        self.backend = remat.remat_backend(model=model, **{"compiler": "aten", **options})
        self.run = wrap(model, self.backend)

    def step(self, count=N, passes=1):
        """Returns its peak."""
        x = rows(count)
        self.model.zero_grad()
        self.plain.zero_grad()
        torch.manual_seed(1)
        peak = peak_bytes(lambda: [self.run(x).backward() for _ in range(passes)])
        torch.manual_seed(1)
        [self.plain(x).backward() for _ in range(passes)]
        gradients = [[p.grad for p in each.parameters()] for each in (self.model, self.plain)]
        torch.testing.assert_close(*gradients)
        return peak


@pytest.mark.parametrize("wrap", [whole, per_block])
@pytest.mark.parametrize(
    "kinds", [(Disabled,), (Block, Disabled), (wrapped, Block), (Looping,), (Block, Looping)]
)
def test_every_step_fits_and_later_ones_use_the_budget(kinds, wrap):
    if wrap is per_block and wrapped in kinds:
        kinds = Disabled, Block
    training = Training(stack(*kinds), wrap, budget=(budget := 62 * UNIT))  # a block saves 12
    peaks = [training.step() for _ in range(4)]
    assert max(peaks) <= budget
    assert peaks[-1] >= 0.85 * budget
    report = training.backend.report()
    assert report.baseline_peak_bytes > 1.5 * budget
    assert peaks[-1] <= report.peak_bytes <= budget
    assert all(
        "forward" not in vars(block) for block in training.model.modules() if type(block) in kinds
    )


@both_compilers
def test_graphs_and_blocks_both_give_way(compiler):
    model = stack(Block, Disabled)
    for block in model.blocks:
        block.drop.p = 0.0
    backend = remat.remat_backend(model=model, budget=30 * UNIT, compiler=compiler)
    run, x = whole(model, backend), rows(N)
    assert max(peak_bytes(lambda: run(x).backward()) for _ in range(3)) <= 30 * UNIT
    graphs = [graph for graph in backend.report().graphs if graph.added_compute]
    assert {graph.compiler for graph in graphs} == {compiler, "eager"}


def test_with_room_nothing_runs_again():
    training = Training(stack(Block, Disabled), budget="1GiB")
    training.step()
    assert not runs_in_backward(training.run(rows(N)), aten.addmm.default)


def test_a_batch_that_grows_and_passes_that_accumulate_fit():
    training = Training(stack(Disabled, Block), budget=50 * UNIT)
    for count in (N // 4, N // 4, N, N, N // 2, N, N):
        assert training.step(count) <= 50 * UNIT
    assert max(training.step(passes=2) for _ in range(2)) <= 50 * UNIT


@pytest.mark.parametrize("budget", [0.5, "min"])
def test_other_forms_of_budget(budget):
    training = Training(stack(Block, Disabled), budget=budget)
    plain = peak_bytes(lambda: training.plain(rows(N)).backward())
    assert max(training.step() for _ in range(3)) <= 0.5 * plain


def test_a_step_that_cannot_fit_is_refused():
    with pytest.raises(remat.BudgetError) as refusal:
        Training(stack(Disabled), budget=10 * UNIT).step()
    least = refusal.value.least_bytes
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of guesses on top of that
        assert Training(stack(Disabled), budget=least).step() <= least


def test_the_block_that_dynamo_fails_on_is_no_reason_to_refuse_the_first_step():
    training = Training(stack(Looping), budget=33 * UNIT)
    with pytest.warns(remat.BudgetWarning, match="may yet exceed"):
        training.step()
    assert max(training.step() for _ in range(3)) <= 33 * UNIT
    assert len(training.backend.report().eager) == 1  # the model's own loop


def test_a_second_backend_finds_what_dynamo_skipped_for_the_first():
    Training(stack(Looping), budget="1GiB").step()
    assert Training(stack(Looping), budget=33 * UNIT).step() <= 33 * UNIT


def test_the_policy_sees_full_paths():
    policy = policies.recompute_modules("blocks.1.act", must=True)
    training = Training(stack(Block, Disabled, depth=4), policy=policy, budget="1GiB")
    training.step()
    training.step()
    forced = [t for t in training.backend.report().tensors if "MUST_RECOMPUTE" in t.reason]
    assert [(t.module, t.op) for t in forced] == [("blocks.1", "aten.gelu.default")]


def test_outside_a_compiled_call_the_model_is_as_it_was():
    training = Training(stack(Disabled), budget=40 * UNIT)
    training.step()
    for model in (training.model, copy.deepcopy(training.model)):
        assert not runs_in_backward(model(rows(N)), aten.addmm.default)


@pytest.mark.parametrize("disables", [False, True])
def test_pytorchs_own_blocks_under_a_loop_that_runs_eagerly(disables):
    class Model(Stack):
        def forward(self, x):
            for block in self.blocks:
                x = block(x) if x[0, 0].isfinite() else x
            return x.mean()

    if disables:
        Model.forward = torch.compiler.disable(Model.forward)
    model, x = Model(0), rows(N)
    model.blocks.extend(nn.Sequential(*Block(WIDTH).children()) for _ in range(8))
    assert peak_bytes(lambda: model(x).backward()) > 70 * UNIT
    run = whole(model, remat.remat_backend(model=model, budget=40 * UNIT, compiler="aten"))
    assert 32 * UNIT < max(peak_bytes(lambda: run(x).backward()) for _ in range(3)) <= 40 * UNIT


def test_a_mixture_of_experts_inside_compiled_blocks():
    class Experts(nn.ModuleList):
        def forward(self, x):
            choices, out = x[:, :2].argmax(1), torch.zeros_like(x)
            for number in choices.unique().tolist():  # which breaks the graph before the loop
                chosen = (choices == number).nonzero()[:, 0]
                out = out.index_add(0, chosen, self[number](x[chosen]))
            return out

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense, self.experts = Block(WIDTH), Experts(Block(WIDTH) for _ in range(2))

        def forward(self, x):
            return self.experts(self.dense(x))

    model = Stack(0)
    model.blocks.extend(Layer() for _ in range(4))
    plain = copy.deepcopy(model)
    run = whole(model, remat.remat_backend(model=model, budget=50 * UNIT, compiler="aten"))
    for _ in range(5):
        x = rows(N)
        assert peak_bytes(lambda x=x: run(x).backward()) <= 50 * UNIT
        assert peak_bytes(lambda x=x: plain(x).backward()) > 75 * UNIT
    gradients = [[p.grad for p in each.parameters()] for each in (model, plain)]
    torch.testing.assert_close(*gradients)
