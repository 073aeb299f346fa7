"""One budget for a step of several graphs."""

import copy
import gc
import json
import warnings

import pytest
import torch
import torch.utils.checkpoint as stock
from torch import nn

import remat
from remat import policies
from tests.backend.training import (
    ROW,
    Broken,
    Training,
    Twice,
    called_twice,
    compiles,
    per_block,
    rows,
    whole,
)
from tests.support import Stack, both_compilers, ops_run, peak_bytes

pytestmark = pytest.mark.filterwarnings("error:remat")

N = 2048
UNIT = N * ROW  # a block's input. With no budget, a block holds nine of them.


class Stashing(Broken):
    """Its eager code holds memory through autograd, and through Python alone."""

    @torch.compiler.disable
    def between(self, x):
        stash = x.detach().repeat(1, 3)
        x.register_hook(lambda gradient: gradient + 0 * stash[0, 0])
        return x + x.repeat(1, 2).sin().unflatten(1, (2, -1)).mean(1)


class Residuals(Stack):
    """A gradient waits for each block to finish, outside any graph."""

    def forward(self, x):
        skips = []
        for block in self.blocks:
            skips.append(x := block(x))
        return sum(skip.square().mean() for skip in skips)


class EagerHead(Stack):
    """As a language model compiled block by block: its head is tied, and its logits are kept."""

    def __init__(self):
        super().__init__(8)
        self.norm, self.table = nn.LayerNorm(16), nn.Parameter(torch.randn(96, 16))

    def forward(self, x):
        ids = torch.arange(len(x)) % 96
        x = x + self.table[ids]
        for block in self.blocks:
            x = block(x)
        logits = self.norm(x) @ self.table.t()
        loss = nn.functional.cross_entropy(logits, ids)
        loss.logits = logits
        return loss


class TwoLosses(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Stack(5)])

    def forward(self, x):
        return self.blocks[0](x) + self.blocks[0](x.flip(0))


SETUPS = {
    "a loss called twice by a module": lambda: (TwoLosses(), per_block),
    "an eager head": lambda: (EagerHead(), per_block),
    "graph breaks": lambda: (Broken(12, dropout=0.1), whole),
    "per block": lambda: (Stack(12, dropout=0.1), per_block),
    "called twice": lambda: (Twice(), called_twice),
    "eager code that holds memory": lambda: (Stashing(12), whole),
    "skip connections": lambda: (Residuals(12), per_block),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_every_step_fits_and_the_second_uses_the_budget(setup):
    training = Training(*SETUPS[setup](), budget=60 * UNIT)
    first, second = training.steps(rows(N), 2)
    settled = compiles()
    third = training.step(rows(N))
    assert max(first, second) <= 60 * UNIT
    assert 0.85 * 60 * UNIT <= third <= training.backend.report().peak_bytes <= 60 * UNIT
    assert compiles() == settled


@pytest.mark.parametrize("setup", [(Broken(12), whole), (Stack(12), per_block)])
def test_through_inductor(setup):
    peaks = Training(*setup, budget=50 * UNIT, compiler="inductor").steps(rows(N))
    assert max(peaks) <= 50 * UNIT
    assert peaks[-1] >= 0.85 * 50 * UNIT


@pytest.mark.parametrize("setup", ["graph breaks", "per block"])
def test_a_share_and_min_are_of_the_whole_step(setup):
    plain = Training(*SETUPS[setup]()).steps(rows(N), 2)[-1]
    assert 0.4 * plain <= max(Training(*SETUPS[setup](), budget=0.5).steps(rows(N))) <= 0.5 * plain
    first, _, settled = Training(*SETUPS[setup](), budget="min").steps(rows(N))
    assert settled <= 1.05 * first < 0.25 * plain


def test_a_generous_budget_ends_up_recomputing_nothing():
    training = Training(Stack(4), per_block, budget="1GiB")
    training.step(rows(N))
    assert ops_run(training.run(rows(N)).backward)["addmm"] == 0


def test_the_budget_goes_where_it_saves_most_time():
    """Each layer would save a tensor of 16 units, which takes every other one far longer to make."""

    class Layer(nn.Module):
        def __init__(self, repeats):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(16 * repeats, 256) / 64)

        def forward(self, x):
            wide = x.repeat(1, len(self.weight) // 16)
            return (wide @ self.weight).sin().unflatten(1, (16, 16)).sum(1)

    model = Stack(0)
    model.blocks.extend(Layer(repeats) for repeats in (8, 1) * 4)
    backend = remat.remat_backend(budget=135 * UNIT, compiler="aten", model=model)
    for block in model.blocks:
        block.compile(backend=backend, dynamic=False)
    model(rows(N)).backward()
    products = [t for t in backend.report().tensors if t.op == "aten.mm.default"]
    again = {t.module for t in products if t.action == "recomputed"}
    assert {"blocks.1", "blocks.3"} <= again <= {"blocks.1", "blocks.3", "blocks.5", "blocks.7"}


@pytest.mark.parametrize("setup", ["graph breaks", "per block"])
def test_a_step_that_cannot_fit_gives_the_least_peak_of_all_of_it(setup):
    with pytest.raises(remat.BudgetError, match="between graphs") as caught:
        Training(*SETUPS[setup](), budget="2KiB").step(rows(N))
    least = caught.value.least_bytes
    assert 0.9 * least <= max(Training(*SETUPS[setup](), budget=least).steps(rows(N))) <= least


def test_blocks_under_a_checkpoint_replay_the_plan_that_they_ran():
    class Checkpointed(Stack):
        def forward(self, x):
            for index, block in enumerate(self.blocks):
                x = block(x) if index % 2 else stock.checkpoint(block, x, use_reentrant=False)
            return x.square().mean()

    training = Training(Checkpointed(6), per_block, budget=40 * UNIT)
    for count in (N // 4, N // 2, N):
        assert max(peaks := training.steps(rows(count))) <= 40 * UNIT
    assert peaks[-1] > 1.2 * peaks[0]


def test_what_an_earlier_step_left_behind_does_not_count():
    def least(left_behind):
        training = Training(Stack(4), per_block, budget="2KiB")
        for weight in training.model.parameters() if left_behind else ():
            weight.grad = torch.ones_like(weight)
        result = rows(1).requires_grad_().repeat(20 * N * left_behind, 1)
        loss = training.run(rows(N))
        del result
        training.model.zero_grad()
        with pytest.raises(remat.BudgetError) as caught:
            loss.backward()
        return caught.value.least_bytes

    assert least(True) <= least(False) + 64


def test_garbage_such_as_tracing_leaves_is_freed_and_does_not_count():
    training = Training(Stack(2), per_block, budget="1GiB")
    loss = training.run(rows(N))
    gc.disable()
    try:
        cycle = [rows(20 * N)]
        cycle.append(cycle)
        del cycle
        loss.backward()
    finally:
        gc.enable()
    assert training.backend.report().step.outside_bytes < 20 * UNIT


def test_a_compiled_model_can_be_copied_after_a_step():
    training = Training(Twice(), budget="1GiB")
    training.run(rows(4)).sum().backward()
    x = rows(4)
    torch.testing.assert_close(copy.deepcopy(training.run)(x), training.plain(x))


@pytest.mark.parametrize("budget", [None, "1GiB"])
@both_compilers
def test_blocks_that_share_a_graph_have_their_own_paths_and_answers(budget, compiler):
    model, seen = Stack(4), set()

    def policy(ctx, op, *args, **kwargs):
        seen.add(ctx.module)

    backend = remat.remat_backend(
        policy | policies.recompute_modules("blocks.2", must=True),
        budget=budget,
        model=model,
        compiler=compiler,
    )
    per_block(model, backend)(rows(64)).backward()
    assert ops_run(model(rows(64)).backward)["addmm"] == 1
    assert seen == {f"blocks.{i}{part}" for i in range(4) for part in ("", ".up", ".act", ".down")}
    tensors = backend.report().tensors
    assert {t.module for t in tensors if "policy" in t.reason} == {"blocks.2.up", "blocks.2.act"}
    assert {t.module for t in tensors} >= {"blocks.1.up", "blocks.3.up"}


def test_paths_are_full_on_both_sides_of_a_graph_break():
    model = nn.ModuleDict({"body": Broken(12)})
    backend = remat.remat_backend(budget="1GiB", model=model, compiler="aten")
    torch.compile(model["body"], backend=backend)(rows(64)).backward()
    paths = {tensor.module for tensor in backend.report().tensors}
    assert all(path.startswith("body") for path in paths)
    assert paths >= {f"body.blocks.{i}.up" for i in range(12)}


def test_the_report_is_of_the_whole_step():
    training = Training(Stack(12), per_block, budget=50 * UNIT)
    training.step(rows(N))
    report = training.backend.report()
    fields = json.loads(json.dumps(report.to_dict()))
    assert str(report).startswith("Fits: a peak of 6.")
    assert "remat, whole step: peak 6." in str(report)
    assert sum(graph["calls"] for graph in fields["graphs"]) == 12
    assert fields["step"]["budget_bytes"] == 50 * UNIT
    assert 12 * 9 * UNIT < report.baseline_peak_bytes < 13 * 9 * UNIT + 4 * UNIT


def test_a_function_that_falls_back_to_eager_is_named_with_the_reason():
    def loop_with_a_break(x):
        for _ in range(2):
            x = x.sin()
            torch._dynamo.graph_break()
        return x

    def scaled(x, name):
        return x * len(name)

    backend = remat.remat_backend(budget="1GiB", compiler="aten")
    with pytest.warns(remat.BudgetWarning, match="binds nothing.*loop_with_a_break"):
        torch.compile(loop_with_a_break, backend=backend)(rows(4).requires_grad_())
    limit = torch._dynamo.config.patch(recompile_limit=2)
    with limit, pytest.warns(remat.BudgetWarning, match=r"scaled \(.*test_steps.py:\d+.*_limit"):
        for name in ("a", "bb", "ccc"):
            torch.compile(scaled, backend=backend)(rows(4).requires_grad_(), name)
        reasons = {eager.function: eager.reason for eager in backend.report().eager}
    assert "graph_break" in reasons["loop_with_a_break"]
    assert "recompile_limit" in reasons["scaled"]
    assert "runs eagerly, with nothing recomputed: scaled (" in str(backend.report())


def accumulate(run, x):
    for _ in range(3):
        run(x).backward()


def evaluate(run, x):
    with torch.no_grad():
        run(x)


def forward_only(run, x):
    for _ in range(5):
        loss = run(x)
    return loss


def raise_in_backward(run, x):
    def fail(gradient):
        raise KeyError

    x = x.clone().requires_grad_()
    x.register_hook(fail)
    with pytest.raises(KeyError):
        run(x).backward()


def short_batch(run, x):
    run(x[: len(x) // 3]).backward()


@pytest.mark.parametrize(
    "interlude", [accumulate, evaluate, forward_only, raise_in_backward, short_batch]
)
@pytest.mark.parametrize("setup", [(Stack(6), whole), (Stack(6), per_block)])
def test_an_ordinary_loop_keeps_the_budget_and_stops_compiling(setup, interlude):
    training, x, counts = Training(*setup, budget=35 * UNIT), rows(N), []
    warnings.filterwarnings("ignore", "(?s).*an earlier forward with no backward")
    for _ in range(5):
        kept = interlude(training.run, x)
        training.model.zero_grad()
        assert max(peaks := training.steps(x, 2)) <= 35 * UNIT
        counts.append(compiles())
        del kept
    assert peaks[-1] >= 0.75 * 35 * UNIT
    assert counts[2] == counts[-1]


def test_a_step_observed_while_accumulating_also_fits_with_fresh_gradients():
    model, x, budget = Stack(6, width=128), torch.randn(512, 128), 10 * 2**20
    model(x).backward()
    per_block(model, remat.remat_backend(budget=budget, compiler="aten"))
    accumulate(model, x)
    # The passes that added in place had other graphs, so the first step without them is profiled.
    peaks = []
    for _ in range(2):
        model.zero_grad()
        peaks.append(peak_bytes(lambda: model(x).backward()))
    assert 0.8 * budget <= peaks[-1] <= max(peaks) <= budget


def test_plans_are_made_under_the_autocast_that_was_traced():
    model, x, budget = Stack(6), rows(N), 24 * UNIT
    per_block(model, remat.remat_backend(budget=budget, compiler="aten"))

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x)
        loss.backward()
        gradients.append([p.grad for p in model.parameters()])
        model.zero_grad()

    gradients = []
    step()
    assert 0.7 * budget <= peak_bytes(step) <= budget
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_two_forwards_before_one_backward_are_one_step():
    model, x, budget = Stack(6), rows(N), 40 * UNIT
    compiled = torch.compile(model, backend=remat.remat_backend(budget=budget, compiler="aten"))

    def step(forwards):
        sum(compiled(x) for _ in range(forwards)).backward()
        model.zero_grad()

    with pytest.warns(remat.BudgetWarning, match="more graphs"):
        step(2)
    peaks = [peak_bytes(lambda: step(forwards)) for forwards in (1, 2, 1, 2)]  # noqa: B023
    assert 0.85 * budget <= peaks[-1] <= max(peaks) <= budget
