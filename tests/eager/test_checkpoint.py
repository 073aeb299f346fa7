"""`checkpoint`'s arguments, and what it holds and reruns."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
import torch.utils.checkpoint as stock
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import remat
from remat import CheckpointError, checkpoint, checkpoint_sequential, policies
from tests.eager.scenarios import D, assert_same_as_plain, finish, mlp, rows
from tests.support import (
    MUST_RECOMPUTE,
    Stack,
    always,
    aten,
    matmuls_in_backward,
    ops_run,
    peak_bytes,
    runs_in_backward,
)

MODES = [{}, {"use_reentrant": True}, {"early_stop": False}, {"policy": [aten.addmm.default]}]
in_each_mode = pytest.mark.parametrize("options", MODES)


@in_each_mode
def test_tensors_in_keywords_and_containers_and_inputs_with_no_gradient(options):
    def scenario(ck):
        model, a, b = mlp(), rows(), rows()

        def region(pair, *, extra, label):
            return {"y": model(pair[0]) * pair[1].sin() + extra["b"].cos(), "label": label}

        result = ck(region, [torch.randn(6, D), a], extra={"b": b}, label=3)
        return finish(model, result["y"], result["label"]), a.grad, b.grad

    assert_same_as_plain(scenario, **options)


@in_each_mode
def test_nested_regions_second_and_double_backward(options):
    def scenario(ck):
        model, x = mlp(nn.Dropout()), rows()
        y = ck(lambda h: ck(model, ck(model, h).sin()).tanh(), x)
        first = torch.autograd.grad(y.sum(), model.parameters(), retain_graph=True)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return finish(model, y + slope, first)

    assert_same_as_plain(scenario, **options)


def test_a_gradient_taken_inside_the_region():
    def scenario(ck):
        model = mlp()

        def force(x):
            return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].sin()

        return finish(model, ck(force, rows()))

    assert_same_as_plain(scenario)


def test_as_a_decorator_on_a_method_with_a_keyword_like_its_own():
    class Layer(nn.Linear):
        @checkpoint(policy=policies.save_modules("*") | policies.save_nothing())
        def forward(self, x, debug):
            """Doc."""
            return super().forward(x).sin().sin() * debug

    ran = ops_run(Layer(D, D)(rows(), debug=2).sum().backward)
    assert (ran["cos"], Layer.forward.__doc__) == (2, "Doc.")


@pytest.mark.parametrize(
    ("switch", "options", "matmuls"),
    [
        (None, {}, 1),
        (None, {"early_stop": False}, 2),
        (None, {"use_reentrant": True}, 2),
        (False, {}, 2),
        (False, {"early_stop": True}, 1),
    ],
)
def test_the_replay_stops_at_the_last_saved_tensor(switch, options, matmuls):
    with contextlib.nullcontext() if switch is None else remat.set_checkpoint_early_stop(switch):
        output = checkpoint(mlp(), rows(), **options)
    assert matmuls_in_backward(output) == matmuls


@pytest.mark.parametrize("selective", [False, True])
def test_the_peak_is_no_higher_than_pytorchs(selective):
    model, x = Stack(depth=6), torch.randn(8192, 16, requires_grad=True)

    def step(library):
        contexts = functools.partial(
            library.create_selective_checkpoint_contexts, [aten.addmm.default]
        )
        options = {"use_reentrant": False, **({"context_fn": contexts} if selective else {})}
        h = x
        for block in model.blocks:
            h = library.checkpoint(block, h, **options)
        torch.autograd.grad(h.sum(), x)

    assert peak_bytes(lambda: step(remat)) <= 1.01 * peak_bytes(lambda: step(stock))


def test_an_inner_regions_inputs_are_not_held():
    held = []

    def outer(x):
        h = x.sin()
        held.append(weakref.ref(h.untyped_storage()))
        return checkpoint(torch.cos, h)

    output = checkpoint(outer, rows())
    assert held[0]() is None
    output.sum().backward()


@in_each_mode
def test_backward_frees_everything_without_the_garbage_collector(options):
    model, storages = mlp(nn.BatchNorm1d(D)), []
    for layer in model:
        layer.register_forward_hook(
            lambda m, a, y: storages.append(weakref.ref(y.untyped_storage()))
        )
    gc.disable()
    try:
        checkpoint(model, checkpoint(model, rows(), **options), **options).sum().backward()
        assert [storage() for storage in storages] == [None] * len(storages)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("group", "replays"), [(remat.GraphExecGroup, 1), (contextlib.nullcontext, 2)]
)
def test_backward_calls_in_a_group_share_a_replay(group, replays):
    runs, a, b = [], rows(), rows()
    left, right = checkpoint(lambda a, b: (runs.append(1), a.sin(), b.sin())[1:], a, b)
    with group():
        left.sum().backward()
        right.sum().backward()
    assert len(runs) - 1 == replays
    torch.testing.assert_close(b.grad, b.cos())


def test_context_fn_wraps_each_run():
    log = []

    @contextlib.contextmanager
    def noting(name):
        log.append(name)
        yield

    y = checkpoint(torch.sin, rows(), context_fn=lambda: (noting("forward"), noting("replay")))
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    assert log == ["forward", "replay", "replay"]


def test_without_preserve_rng_state_the_replay_draws_afresh():
    x = rows(64)
    y = checkpoint(lambda x: x * torch.rand(x.shape), x, preserve_rng_state=False)
    y.sum().backward()
    assert not torch.allclose(x.grad * x, y)


def shifty(change):
    return lambda x: (change(x) if remat.is_recomputing() else x.clone()).sin()


def poke(x):
    return torch.where(torch.arange(x.numel()).view_as(x) == 1, 7.0, x.detach()) + x * 0


@pytest.mark.parametrize(
    ("check", "change", "message"),
    [
        (
            "default",
            lambda x: x[:5],
            r"float32 of shape \[64, 8\] on cpu in forward, and is .*\[5, 8\]",
        ),
        ("default", torch.Tensor.double, "is torch.float64"),
        ("default", torch.Tensor.detach, "it saved 0 tensors, and forward saved 1"),
        ("values", poke, "has other values"),
    ],
)
def test_a_replay_that_differs_is_refused(check, change, message):
    with pytest.raises(CheckpointError, match=message) as caught:
        checkpoint(shifty(change), rows(64), determinism_check=check).sum().backward()
    assert isinstance(caught.value, stock.CheckpointError)


def test_determinism_check_none_checks_nothing():
    x = rows()
    checkpoint(shifty(torch.neg), x, determinism_check="none").sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


@pytest.mark.parametrize("by_switch", [False, True])
def test_debug_lists_the_ops_of_both_runs(by_switch):
    with remat.set_checkpoint_debug_enabled(by_switch or None):
        output = checkpoint(shifty(torch.neg), rows(), debug=not by_switch)
    with pytest.raises(CheckpointError, match=r"(?s)Ops in forward:.*clone.*Ops in replay:.*neg"):
        output.sum().backward()


@pytest.mark.parametrize(("respect", "packed"), [(True, True), (False, False), (None, False)])
def test_respect_saved_tensors_hooks(respect, packed):
    model, shapes = nn.Sequential(nn.Linear(D, 24), nn.GELU(), nn.Linear(24, D)), []
    warns = (
        pytest.warns(UserWarning, match="go around")
        if respect is None
        else contextlib.nullcontext()
    )
    with warns, saved_tensors_hooks(lambda t: shapes.append(t.shape) or t.clone(), lambda t: t):
        y = checkpoint(model, rows(), policy=[aten.addmm], respect_saved_tensors_hooks=respect)
    assert ((6, 24) in shapes, matmuls_in_backward(y)) == (packed, 0)


def test_our_contexts_work_with_pytorchs_checkpoint():
    contexts = functools.partial(remat.create_selective_checkpoint_contexts, [aten.sin.default])
    x = rows()
    y = stock.checkpoint(lambda x: x.sin().exp(), x, use_reentrant=False, context_fn=contexts)
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.sin().exp() * x.cos())


def test_under_torch_func_the_function_just_runs():
    with pytest.warns(UserWarning, match="saves no memory"):
        slope = torch.func.grad(lambda x: checkpoint(torch.sin, x))(torch.tensor(0.0))
    assert slope == 1


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        (lambda: checkpoint(rows(), rows()), TypeError, r"not checkpoint\(block\(x\)\)"),
        (lambda: checkpoint(None, rows()), TypeError, "needs a function"),
        (lambda: checkpoint(torch.sin, rows(), determinism_check="all"), ValueError, '"values"'),
        (lambda: checkpoint(torch.sin, rows(), policy=3), TypeError, "Pass a function"),
        (lambda: checkpoint(policy=3), TypeError, "Pass a function"),
        (lambda: checkpoint(torch.sin, rows(), policy=always(1)), TypeError, "aten.sin.default"),
        (lambda: checkpoint(torch.sin, rows(), policy=[], context_fn=list), ValueError, "not both"),
        (lambda: checkpoint(torch.sin, rows(), context_fn=list), TypeError, "two context managers"),
        (
            lambda: checkpoint(torch.sin, use_reentrant=True, respect_saved_tensors_hooks=True),
            ValueError,
            "use_reentrant=False",
        ),
        (
            lambda: checkpoint(torch.topk, rows(), 2, policy=always(MUST_RECOMPUTE)),
            remat.PolicyError,
            r"aten.topk.default at .*test_checkpoint.py",
        ),
        (lambda: checkpoint_sequential(mlp(), 0, rows()), ValueError, "at least 1"),
        (lambda: checkpoint_sequential(mlp(), 1.5, rows()), TypeError, "must be an int"),
        (lambda: checkpoint_sequential(3, 2, rows()), TypeError, "layers or a function"),
    ],
)
def test_bad_input(call, error, advice):
    with pytest.raises(error, match=advice):
        call()


@pytest.mark.parametrize(
    ("layers", "chunks", "replays"),
    [(10, 4, [6, 7, 3, 4, 5, 0, 1, 2]), (3, 9, [1, 0]), (3, 1, [])],
)
def test_sequential_cuts_evenly_and_leaves_the_last_chunk(layers, chunks, replays):
    log = []
    functions = [lambda x, i=i: log.append(i) or x.sin() for i in range(layers)]
    checkpoint_sequential(functions, chunks, rows()).sum().backward()
    assert log[layers:] == replays


def test_sequential_takes_pytorchs_keywords_a_repeated_module_and_a_plain_callable():
    layer, x = nn.Linear(D, D), rows()
    model = nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh())
    y = checkpoint_sequential(functions=model, segments=2, input=x, use_reentrant=False)
    torch.testing.assert_close(y, model(x))
    whole = checkpoint_sequential(lambda x, k: (k * x).sin().sin(), 2, x, k=2)
    assert ops_run(whole.sum().backward)["cos"] == 2


def test_an_op_that_only_feeds_a_saved_one_is_skipped_unless_python_reads_it():
    layer = nn.Linear(D, D)

    def peeking(x):
        h = layer(x)
        return (h.relu() * h.tolist()[0][0]).sin()

    def scenario(ck):
        layer.zero_grad()
        return finish(layer, ck(peeking, rows()))

    assert (
        matmuls_in_backward(checkpoint(lambda x: layer(x).relu().sin(), rows(), policy=[aten.relu]))
        == 0
    )
    assert_same_as_plain(scenario, policy=[aten.relu])


def test_a_saved_output_that_the_next_region_holds_is_not_made_again():
    def scenario(ck):
        model = nn.Sequential(nn.Linear(D, D), nn.ReLU())
        return model, ck(model, ck(model, rows()))

    assert matmuls_in_backward(scenario(checkpoint)[1]) == 1
    assert_same_as_plain(lambda ck: finish(*scenario(ck)))


@pytest.mark.parametrize(
    ("rows_in_batch", "policy", "replays"),
    [(1024, None, 0), (16, None, 1), (1024, always(MUST_RECOMPUTE), 1)],
)
def test_a_closing_norm_is_not_replayed_if_its_statistics_are_negligible(
    rows_in_batch, policy, replays
):
    model = nn.Sequential(nn.Linear(D, D), nn.BatchNorm1d(D))
    x = torch.randn(rows_in_batch, D, requires_grad=True)
    expected = torch.autograd.grad(model(x).sin().sum(), x)
    loss = checkpoint(model, x, policy=policy).sin().sum()
    assert runs_in_backward(loss, aten.native_batch_norm.default) == replays
    assert torch.equal(x.grad, expected[0])


@pytest.mark.filterwarnings("error")
def test_pytorchs_selective_checkpoint_does_not_take_a_regions_hooks_for_the_users():
    contexts = functools.partial(stock.create_selective_checkpoint_contexts, [aten.exp.default])

    def inner(x):
        return stock.checkpoint(
            lambda x: x.exp().sin(), x, use_reentrant=False, context_fn=contexts
        )

    x = torch.randn(4, requires_grad=True)
    checkpoint(lambda x: inner(x.cos()), x).sum().backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(x.cos().exp().sin().sum(), x))
