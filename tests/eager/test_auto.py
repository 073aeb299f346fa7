"""`auto_checkpoint`, against plain eager and the allocator."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
import torch.utils.checkpoint as stock
import transformers
from torch import nn

import remat
from remat import policies
from tests.support import MUST_RECOMPUTE, Stack, always, aten, peak_bytes, runs_in_backward

pytestmark = pytest.mark.filterwarnings("error::remat.BudgetWarning")

ROWS, WIDTH = 4096, 16
ACTIVATION = ROWS * WIDTH * 4


@pytest.fixture(autouse=True)
def free_python(monkeypatch):
    """These blocks are so small that choosing among their ops would otherwise never pay."""
    monkeypatch.setattr("remat.auto.block_plans._SECONDS_PER_OP", 0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.halves = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm1d(WIDTH),
                nn.Linear(WIDTH, 4 * WIDTH),
                nn.GELU(),
                nn.Dropout(0.1),
                nn.Linear(4 * WIDTH, WIDTH),
            )
            for _ in range(2)
        )

    def forward(self, x):
        for half in self.halves:
            x = x + half(x)
        return x


class Experts(nn.Module):
    """Sends each row whose first number is positive to one of two experts."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(Block().halves[0][1:] for _ in range(2))

    def forward(self, x):
        for number, expert in enumerate(self.experts):
            rows = ((x[:, 0] > 0) & (torch.arange(len(x)) % 2 == number)).nonzero()[:, 0]
            x = x.index_add(0, rows, expert(x[rows]) * (torch.arange(WIDTH) > 0))
        return x


class Model(nn.Module):
    def __init__(self, block=Block, depth=4):
        super().__init__()
        self.first, self.blocks = nn.Parameter(torch.ones(WIDTH)), nn.ModuleList()
        self.blocks.extend(block() for _ in range(depth))

    def forward(self, x):
        return functools.reduce(lambda x, block: block(x), self.blocks, self.first * x)


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH)


def peak_of(model, x, loss=lambda y: y.mean()):
    model.zero_grad()
    return peak_bytes(lambda: loss(model(x)).backward())


def reruns_of_gelu(model, x):
    """Counts them in the second step, since the first runs lean."""
    model(x).mean().backward()
    model.zero_grad()
    return runs_in_backward(model(x).mean(), aten.gelu.default)


def assert_same_steps(plain, ours, x, steps=2):
    for step in range(steps):
        seen = []
        for model in (plain, ours):
            torch.manual_seed(step)
            model.zero_grad()
            (output := model(x)).sin().mean().backward()
            gradients = [weight.grad for weight in model.parameters()]
            seen.append((output, gradients, [*model.buffers()], torch.rand(2)))
        torch.testing.assert_close(*seen, rtol=0, atol=0)


@pytest.mark.parametrize(("block", "share"), [(Block, 0.3), (Block, 0.8), (Experts, 0.7)])
def test_a_step_is_right_and_uses_its_budget(block, share):
    plain, x = Model(block, depth=6), batch()
    budget = int(share * peak_of(copy.deepcopy(plain), x))
    handle = remat.auto_checkpoint(ours := copy.deepcopy(plain), budget)
    assert_same_steps(plain, ours, x)
    used = (
        0.85 if block is Block else 0.8
    )  # a plain block is taken to hold its input, and these do not
    assert used * budget <= peak_of(ours, x) <= handle.report().peak_bytes <= budget


def test_where_python_is_dear_the_parts_of_a_block_are_checkpointed(monkeypatch):
    monkeypatch.setattr("remat.auto.block_plans._SECONDS_PER_OP", 1)
    plain, x = Model(depth=2), batch()
    budget = int(0.9 * peak_of(copy.deepcopy(plain), x))
    remat.auto_checkpoint(ours := copy.deepcopy(plain), budget)
    assert_same_steps(plain, ours, x)
    assert 0.85 * budget < peak_of(ours, x) <= budget
    assert reruns_of_gelu(ours, x) == 1


def test_under_torch_compile_every_block_is_checkpointed():
    remat.auto_checkpoint(model := Stack(depth=2), "1GiB")
    loss = torch.compile(model, backend="aot_eager", fullgraph=True)(batch())
    assert runs_in_backward(loss, aten.gelu.default) == 2


def test_the_first_step_goes_below_a_checkpoint_on_every_block():
    plain, x = Model(), batch()
    remat.auto_checkpoint(ours := copy.deepcopy(plain), "min")
    remat.CheckpointConfig.all().apply(plain)
    assert max(peak_of(ours, x), peak_of(ours, x)) < 0.8 * peak_of(plain, x)


def test_an_ample_budget_recomputes_nothing():
    model, x = Model(), batch()
    remat.auto_checkpoint(model, "100%")
    assert reruns_of_gelu(model, x) == 0


def test_a_share_is_of_the_plain_peak():
    model, x = Model(), batch()
    plain = peak_of(model, x)
    remat.auto_checkpoint(model, 0.5)
    assert 0.42 * plain <= max(peak_of(model, x), peak_of(model, x)) <= 0.51 * plain


def test_fit_takes_what_the_device_has_free(monkeypatch):
    monkeypatch.setattr("remat.runtime.resolver.free_bytes", lambda device: 60 * ACTIVATION)
    model, x = Model(), batch()
    remat.auto_checkpoint(model, "fit")
    assert 45 * ACTIVATION < max(peak_of(model, x), peak_of(model, x)) <= 54 * ACTIVATION


def test_a_model_with_no_repeated_blocks():
    model, x = nn.Sequential(Block(), Experts(), nn.Sequential(Block())), batch()
    remat.auto_checkpoint(model, budget := peak_of(model, x) * 2 // 3)
    assert max(peak_of(model, x), peak_of(model, x)) <= budget


def test_a_batch_that_grows_is_protected_at_once():
    model, budget = Model(), 60 * ACTIVATION
    remat.auto_checkpoint(model, budget)
    peaks = [
        peak_of(model, batch(rows)) for rows in (2048, 2048, 6000, 6000, 1000, 4096, 4096, 4096)
    ]
    assert max(peaks) <= budget
    assert min(peaks[1], peaks[3], peaks[-1]) > 0.85 * budget


def test_blocks_that_begin_to_get_a_mask_are_planned_again():
    class Masked(Block):
        def forward(self, x, mask):
            return super().forward(x if mask is None else x * mask)

    class Padded(Model):
        def forward(self, x):
            mask = None if x.all() else x != 0
            return functools.reduce(lambda x, block: block(x, mask), self.blocks, self.first * x)

    remat.auto_checkpoint(model := Padded(Masked), "1GiB")
    peaks = [peak_of(model, x) for x in [batch()] * 2 + [batch().relu()] * 4]
    assert peaks[2] < peaks[1] <= peaks[-1]


def test_experts_that_get_more_rows_are_noticed_within_the_step():
    model, few, many = Model(Experts, depth=8), batch() - 1.5, batch() + 5
    remat.auto_checkpoint(model, budget := 28 * ACTIVATION)
    for _ in range(2):
        peak_of(model, few)
    with pytest.warns(remat.BudgetWarning, match="blocks whose work has grown"):
        assert peak_of(model, many) < peak_of(Model(Experts, depth=8), many) / 2
    assert max(peak_of(model, many), peak_of(model, many)) <= budget


def test_two_forwards_and_accumulated_gradients_share_the_budget():
    model, x, budget = Model(), batch(), 80 * ACTIVATION
    handle = remat.auto_checkpoint(model, budget)

    def step():
        with handle.step():
            (model(x) * model(x)).mean().backward()
            model(x).mean().backward()
        model.zero_grad()

    peaks = [peak_bytes(step) for _ in range(3)]
    assert 0.85 * budget < peaks[-1] <= max(peaks) <= budget


def test_a_loss_that_grows_is_warned_of_and_then_allowed_for():
    model, x, budget = Model(), batch(), 70 * ACTIVATION
    remat.auto_checkpoint(model, budget)
    peak_of(model, x)

    def wide(y):
        return y.repeat(1, 6).exp().mean()

    with pytest.warns(remat.BudgetWarning, match="such as the loss"):
        peak_of(model, x, wide)
    assert max(peak_of(model, x, wide), peak_of(model, x, wide)) <= budget


def test_a_budget_out_of_reach_names_one_that_is_not():
    model, x = Model(), batch()
    remat.auto_checkpoint(model, 4 * ACTIVATION)
    with pytest.raises(remat.BudgetError, match="least reachable peak") as caught:
        model(x).mean().backward()
    remat.auto_checkpoint(model, least := caught.value.least_bytes)
    assert max(peak_of(model, x), peak_of(model, x)) <= least


def test_a_policy_is_obeyed_and_sees_the_models_paths():
    def reruns(policy, budget):
        model, x = Model(), batch()
        remat.auto_checkpoint(model, budget, policy=policy)
        return reruns_of_gelu(model, x)

    def policy(ctx, op, *args, **kwargs):
        return MUST_RECOMPUTE if ctx.module.startswith("blocks.1.halves.0") else None

    assert reruns(policy, "1GiB") == 1
    assert reruns(always(MUST_RECOMPUTE), "1GiB") == 8
    assert reruns(policies.save_ops(aten.gelu, must=True), "min") == 0


def test_offloading_lowers_the_least_peak(tmp_path):
    plain, x = Model(depth=12), batch()
    ours, kept = copy.deepcopy(plain), copy.deepcopy(plain)
    remat.auto_checkpoint(kept, "min")
    handle = remat.auto_checkpoint(ours, "min", offload_dir=tmp_path)
    assert_same_steps(plain, ours, x)
    assert peak_of(ours, x) <= handle.report().peak_bytes
    assert peak_of(ours, x) < peak_of(kept, x) - 6 * ACTIVATION


def test_a_language_model_with_experts():
    config = transformers.MixtralConfig(
        vocab_size=32, hidden_size=32, intermediate_size=96, num_hidden_layers=4,
        num_attention_heads=2, num_key_value_heads=2, num_local_experts=4,
    )  # fmt: skip
    model = transformers.MixtralForCausalLM(config).train()
    names = list(inspect.signature(model.forward).parameters)

    def peak():
        model.zero_grad()
        ids = torch.randint(32, (4, 256))
        return peak_bytes(lambda: model(ids, labels=ids).loss.backward())

    remat.auto_checkpoint(model, budget := peak() * 6 // 10)
    peaks = [peak() for _ in range(3)]
    assert 0.85 * budget < peaks[-1] <= max(peaks) <= budget
    assert list(inspect.signature(model.forward).parameters) == names


@pytest.mark.parametrize("around", [False, True])
def test_pytorchs_checkpoint_may_be_left_on_inside_or_around_the_blocks(around):
    def add_checkpoints(model):
        for block in model.blocks:
            block.forward = functools.partial(stock.checkpoint, block.forward, use_reentrant=False)

    ours = copy.deepcopy(plain := Model(Experts, depth=2))
    steps = [add_checkpoints, functools.partial(remat.auto_checkpoint, budget="1GiB")]
    for change in steps[::-1] if around else steps:
        change(ours)
    assert_same_steps(plain, ours, batch())


def test_a_gradient_penalty_stays_within_the_budget():
    model, x = Model(), batch().requires_grad_()

    def step():
        [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().mean().backward(inputs=[*model.parameters()])
        model.zero_grad()

    remat.auto_checkpoint(model, budget := int(0.95 * peak_bytes(step)))
    assert max(peak_bytes(step), peak_bytes(step)) <= budget


def test_the_report_says_what_is_saved_and_what_is_recomputed():
    model = Model()
    handle = remat.auto_checkpoint(model, 0.5)
    peak_of(model, batch())
    report = remat.Report.from_dict(handle.report().to_dict())
    assert {tensor.action for tensor in report.tensors} == {"saved", "recomputed"}
    assert "test_auto.py" in str(report)
    assert "blocks." in report.to_html()


def test_the_model_can_be_copied_pickled_and_put_back():
    plain, x = Model(), batch()
    handle = remat.auto_checkpoint(model := copy.deepcopy(plain), "min")
    assert list(model.state_dict()) == list(plain.state_dict())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert peak_of(twin, x) < peak_of(plain, x) / 3
        assert model.first.grad is None
    handle.remove()
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_forward_with_no_backward_or_with_an_error_leaves_nothing_behind():
    model, x, budget = Model(), batch(), 60 * ACTIVATION
    remat.auto_checkpoint(model, budget)
    model(x)
    with pytest.raises(RuntimeError, match="size"):
        model(x[:, :3])
    peaks = [peak_of(model, x) for _ in range(2)]
    assert 0.85 * budget < peaks[-1] <= budget
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_block_that_is_called_by_itself_is_warned_of():
    remat.auto_checkpoint(model := Model(), "min")
    with pytest.warns(remat.BudgetWarning, match="outside a call of the model"):
        model.blocks[0](batch()).mean().backward()


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        (lambda m: remat.auto_checkpoint(m.forward, "min"), TypeError, "torch.nn.Module"),
        (lambda m: remat.auto_checkpoint(m, None), ValueError, "needs a budget"),
        (lambda m: remat.auto_checkpoint(m, 6), ValueError, "6GiB"),
        (lambda m: remat.auto_checkpoint(m, "min", blocks=[Block()]), ValueError, "submodules of"),
        (
            lambda m: remat.auto_checkpoint(m, "min", blocks=m.blocks[0].modules()),
            ValueError,
            "inside",
        ),
        (lambda m: remat.auto_checkpoint(nn.Linear(2, 2), "min"), ValueError, "no submodules"),
    ],
)
def test_bad_input(call, error, advice):
    with pytest.raises(error, match=advice):
        call(Model(depth=2))
