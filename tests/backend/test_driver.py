"""The way from Dynamo's graph to compiled code: what is done once, and what a report leaves alone."""

import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import remat
from remat import policies
from remat._torch import aot
from remat.compile import planner
from tests.backend.training import ROW, Broken, Training, compiles, per_block, rows, stages
from tests.support import Stack, both_compilers, ops_run

UNIT = 2048 * ROW


def stages_of(action):
    before = stages.counts.copy()
    action()
    return stages.counts - before


@both_compilers
def test_a_graph_is_traced_and_lowered_once_however_many_plans_it_gets(compiler):
    training = Training(Stack(6), per_block, budget=30 * UNIT, compiler=compiler)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        ran = stages_of(lambda: training.steps(rows(2048)))
    graphs = ran["annotate"]  # the first block's input needs no gradient, so it has its own
    assert ran["trace"] == graphs == 2
    assert ran["lower"] <= graphs < ran["compile"]


def test_blocks_with_other_answers_share_one_trace():
    model = Stack(3)
    policy = policies.recompute_modules("blocks.2")
    per_block(model, remat.remat_backend(policy, model=model, compiler="aten"))
    ran = stages_of(lambda: model(rows(4).requires_grad_()))
    assert (ran["trace"], ran["lower"]) == (1, 2)


@pytest.mark.parametrize("options", [{}, {"budget": 0.7}, {"budget": "1GiB"}])
@pytest.mark.parametrize("model", [Stack(), Broken(12)])
def test_few_files_lie_between_the_backend_and_emit(model, options, monkeypatch):
    package, split, stacks = str(Path(remat.__file__).parent), aot.split, []

    def watched(*args):
        files = [frame.filename for frame in traceback.extract_stack()]
        ours = [Path(file).name for file in files if file.startswith(package)]
        stacks.append(set(ours))
        return split(*args)

    monkeypatch.setattr(aot, "split", watched)
    torch.compile(model, backend=remat.remat_backend(compiler="aten", **options))(rows(2048))
    assert {"backend.py", "driver.py", "emit.py"} <= stacks[0]
    assert max(map(len, stacks)) <= 4


@both_compilers
def test_a_report_compiles_nothing_and_changes_no_later_step(compiler):
    def settled(looks):
        training = Training(Stack(6), per_block, budget=30 * UNIT, compiler=compiler)
        training.step(rows(2048))
        before = compiles()
        foretold = looks and (training.backend.report().peak_bytes, training.backend.graphs())
        assert compiles() == before
        return foretold, training.steps(rows(2048), 2)[-1], training.backend.graphs()

    (peak, graphs), *looked = settled(looks=True)
    assert looked == list(settled(looks=False)[1:])
    assert peak <= 30 * UNIT
    assert compiler == "inductor" or graphs == looked[1]


def test_a_graph_is_compiled_late_under_the_settings_that_it_was_traced_under():
    """Its plan is made as the next step begins, in a graph that runs under other settings."""

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x).sin() * torch.full((), 1 / 3)

    backend = remat.remat_backend(budget="1GiB", compiler="aten")
    first, second = (torch.compile(each, backend=backend) for each in (lambda x: x.cos(), attend))
    x = torch.randn(1, 2, 8, 4, dtype=torch.float64, requires_grad=True)

    def step():
        y = first(x)
        torch.set_default_dtype(torch.float64)
        try:
            with sdpa_kernel(SDPBackend.MATH):
                outputs.append(second(y))
        finally:
            torch.set_default_dtype(torch.float32)
        outputs[-1].sum().backward()

    outputs = []
    step()
    assert stages_of(step)["compile"] > 0
    assert not [op for op in ops_run(step) if "flash" in op]
    torch.testing.assert_close(outputs[-1], outputs[0], rtol=0, atol=0)


def branching(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.cos() * 3, (x.exp(),)).sin()


def picking(x):
    return x.exp().sin()[x > 0].tanh().sum() * x.cos().sin()


@both_compilers
@pytest.mark.parametrize("function", [branching, picking])
def test_one_trace_serves_two_plans_of_subgraphs_and_of_sizes_from_data(function, compiler):
    def compare():
        inputs = (torch.randn(64, requires_grad=True),)
        remat.testing.assert_same_step(function, inputs, budget="16KiB", compiler=compiler)

    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
    ):
        ran = stages_of(compare)
    assert (ran["trace"], ran["compile"]) == (1, 2)


def test_an_interrupt_while_lowering_spoils_no_later_plan(monkeypatch):
    def interrupted(*args):
        monkeypatch.undo()
        raise KeyboardInterrupt

    training = Training(Stack(2), budget=60 * UNIT)
    for count in (8, 16):
        training.step(rows(count))
    monkeypatch.setattr(planner, "lower", interrupted)
    with pytest.raises(KeyboardInterrupt):
        training.run(rows(1000))
    assert training.step(rows(1000)) <= 60 * UNIT


def test_no_record_is_kept_of_a_graph_whose_code_hides_what_it_does():
    def least(count):
        hidden = torch.compiler.allow_in_graph(lambda x: x.repeat(count, 1) @ x)
        backend = remat.remat_backend(budget="2KiB")
        torch.compiler.reset()
        with pytest.raises(remat.BudgetError) as caught:
            torch.compile(lambda x: hidden(x).sum(), backend=backend)(rows(16).requires_grad_())
        return caught.value.least_bytes

    assert least(400) > 10 * least(4)


def test_an_input_that_a_collective_is_still_making_is_waited_for():
    weight = torch.ones(4, requires_grad=True)
    compiled = torch.compile(lambda x: (x * weight).sum(), backend=remat.remat_backend())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        pending = functional_collectives.all_reduce(torch.arange(4.0), "sum", dist.group.WORLD)
        assert isinstance(pending, functional_collectives.AsyncCollectiveTensor)
        compiled(pending).backward()
    finally:
        dist.destroy_process_group()
    assert weight.grad.tolist() == [0, 1, 2, 3]
