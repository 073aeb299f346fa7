"""What a policy sees under torch.compile, and what its answers do."""

import functools
import operator

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch.utils.checkpoint as stock
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.testing._internal.distributed.fake_pg import FakeStore

import remat
from remat import policies
from tests.support import (
    MUST_RECOMPUTE,
    MUST_SAVE,
    PREFER_RECOMPUTE,
    Stack,
    always,
    assert_matches_eager,
    aten,
    both_compilers,
    ops_in_backward,
)


def rows(grad=False):
    return torch.randn(32, 16, requires_grad=grad)


def step(function, x, policy=None, **options):
    backend = remat.remat_backend(policy, **{"compiler": "aten", **options})
    torch.compile(function, backend=backend)(x).sum().backward()
    return backend.report()


def recording(seen, field):
    def policy(ctx, op, *args, **kwargs):
        seen.append(field(ctx, op, args))

    return policy


@both_compilers
def test_a_policy_sees_each_forward_op_once_before_it_is_decomposed(compiler):
    seen = []
    policy = recording(seen, lambda ctx, op, args: f"{ctx.module}:{op.__name__}")
    step(Stack(depth=1), rows(), policy, compiler=compiler, budget=1.0)
    assert " ".join(seen) == (
        "blocks.0.up:t.default blocks.0.up:addmm.default blocks.0.act:gelu.default "
        "blocks.0.down:t.default blocks.0.down:addmm.default blocks.0:add.Tensor "
        ":pow.Tensor_Scalar :mean.default"
    )


def test_a_policy_gets_the_ops_arguments_and_output():
    seen = []
    shapes = recording(seen, lambda ctx, op, args: (args[1], ctx.op_output.shape, ctx.is_recompute))
    step(lambda x: x.sum(1), rows(grad=True), shapes)
    assert seen == [([1], (32,), False)]


def test_paths_follow_a_slice_and_start_from_the_model():
    class Tail(Stack):
        def forward(self, x):
            for block in self.blocks[1:]:
                x = block(x)
            return x

    model, seen = nn.ModuleDict({"body": Tail(depth=2)}), []
    policy = recording(seen, lambda ctx, op, args: ctx.module)
    step(model["body"], rows(), policy)
    step(model["body"], rows(), policy, model=model)
    assert (seen[0], seen[-1]) == ("blocks.1.up", "body.blocks.1")


@pytest.mark.parametrize(
    ("policy", "matmuls", "activations"),
    [
        (None, 0, 0),
        (always(None), 0, 0),
        (always(True), 0, 0),
        (always(False), 6, 3),
        ([aten.addmm.default], 0, 3),
        ((aten.addmm, aten.gelu), 0, 0),
        (policies.save_matmuls() | policies.save_nothing(), 0, 3),
        (policies.recompute_ops(aten.gelu), 0, 3),
        (policies.recompute_modules("blocks.1"), 2, 1),
        (policies.recompute_modules("*.up"), 3, 0),
        (policies.save_modules("*.down") | always(False), 3, 3),
        (always(None) | policies.recompute_modules("blocks.[02].act"), 0, 2),
    ],
)
def test_what_runs_again(policy, matmuls, activations):
    ran = ops_in_backward(Stack(depth=3), rows(), policy=policy)
    assert (ran["addmm"], ran["gelu"]) == (matmuls, activations)


def test_ops_of_one_call_get_their_own_answers():
    layer, x = nn.MultiheadAttention(16, 2), torch.randn(8, 2, 16)
    ran = ops_in_backward(lambda x: layer(x, x, x)[0], x, policy=[aten.bmm.default])
    plain = ops_in_backward(lambda x: layer(x, x, x)[0], x)
    assert (ran["bmm"] - plain["bmm"], ran["_softmax"], ran["addmm"]) == (0, 1, 1)


def test_each_piece_of_a_decomposed_op_inherits_its_answer():
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 16))
    policy = policies.recompute_ops(aten.gelu, aten.native_layer_norm, must=True)
    report = step(model, rows(), policy, compiler="inductor")
    assert [t.op for t in report.tensors if t.action == "saved"] == ["aten.addmm.default"]


@both_compilers
def test_a_name_picks_one_tensor(compiler):
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)

    def named(x):
        return second(remat.checkpoint_name(first(x), "hidden").sin()).sin()

    policy = policies.save_names("hidden") | policies.save_nothing()
    report = step(named, torch.randn(2, 4, 16), policy, compiler=compiler)
    assert [t.name for t in report.tensors if t.action == "saved"] == ["hidden"]


def test_a_name_can_ask_for_recomputation():
    def named(x):
        return remat.checkpoint_name(x.sin(), "wave").square().tan()

    ran = ops_in_backward(named, rows(grad=True), policy=policies.recompute_names("wave"))
    assert (ran["sin"], ran["tan"]) == (1, 0)


def test_a_pattern_that_matches_nothing_lists_the_nearest():
    with pytest.warns(UserWarning, match="'block.0.up' matches no module.*'blocks.0.up'"):
        step(
            Stack(depth=1), rows(), policies.save_everything() | policies.save_modules("block.0.up")
        )
    with pytest.warns(UserWarning, match="'hiden' matches no name.*'hidden'"):
        step(
            lambda x: remat.checkpoint_name(x.sin(), "hidden"),
            rows(True),
            policies.save_names("hiden"),
        )


def checkpointed(context_policy=None):
    model = Stack(depth=3)
    contexts = functools.partial(stock.create_selective_checkpoint_contexts, context_policy)
    options = {"context_fn": contexts} if context_policy else {}
    for block in model.blocks:
        block.forward = functools.partial(
            stock.checkpoint, block.forward, use_reentrant=False, **options
        )
    return model


@pytest.mark.parametrize(
    ("region", "backend", "matmuls", "activations"),
    [
        (None, None, 3, 3),
        ([aten.addmm.default], None, 0, 3),
        (None, policies.save_matmuls(), 0, 3),
        (always(PREFER_RECOMPUTE), always(MUST_SAVE), 3, 3),
        (always(MUST_RECOMPUTE), None, 3, 3),
    ],
)
def test_pytorchs_own_regions_are_honoured(region, backend, matmuls, activations):
    ran = ops_in_backward(checkpointed(region), rows(), policy=backend)
    assert (ran["addmm"], ran["gelu"]) == (matmuls, activations)


def test_a_nested_compile_region_is_planned_with_the_rest():
    class Shared(nn.Linear):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return F.dropout(super().forward(x)).sin()

    model = nn.Sequential(Shared(16, 16), Shared(16, 16))
    report = assert_matches_eager(model, rows(grad=True), policy=policies.save_nothing())
    assert {t.action for t in report.tensors} == {"recomputed"}


@pytest.fixture
def effectful():
    with torch.library._scoped_library("remat_effects", "FRAGMENT") as library:
        calls = []
        library.define("log(Tensor x) -> Tensor")
        library.impl("log", lambda x: calls.append(1) or x.cos(), "CPU")
        library.impl("log", torch.empty_like, "Meta")
        op = torch.ops.remat_effects.log.default
        torch.library._register_effectful_op(
            op, torch._library.effects.EffectType.ORDERED, lib=library
        )
        yield op, calls


@both_compilers
def test_an_effect_runs_once(effectful, compiler):
    op, calls = effectful
    options = {"budget": "min", "compiler": compiler}
    step(lambda x: (x * op(x.detach())).sin().sum(), rows(grad=True), always(False), **options)
    assert len(calls) == 1


@both_compilers
def test_must_recompute_of_an_effect_names_the_op_and_the_line(effectful, compiler):
    op, _ = effectful
    with pytest.raises(remat.PolicyError, match=r"remat_effects.log.* at .*test_policies.py:\d+"):
        step(
            lambda x: x * op(x.detach()), rows(grad=True), always(MUST_RECOMPUTE), compiler=compiler
        )


def test_a_collective_is_never_recomputed():
    def gathered(x):
        return (x * collectives.all_reduce(x.detach().exp(), "sum", dist.group.WORLD)).sin()

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        ran = ops_in_backward(gathered, rows(grad=True), policy=always(False))
        assert (ran["mul"] > 0, [name for name in ran if "c10d" in name]) == (True, [])
        with pytest.raises(remat.PolicyError, match="it is a collective"):
            step(gathered, rows(grad=True), always(MUST_RECOMPUTE))
    finally:
        dist.destroy_process_group()


def test_junk_from_a_policy_names_the_op():
    with pytest.raises(TypeError, match=r"returned 'save' for aten.t.default in blocks.0.up"):
        step(Stack(depth=1), rows(), always("save"))


def test_a_policy_that_raises_is_chained_and_leaves_pytorch_as_it_was():
    def inside_contexts(x):
        with torch.no_grad(), torch.autocast("cpu"):
            scale = x @ x.t()
        return x * scale.sum()

    with pytest.raises(remat.PolicyError, match=r"aten.t.default") as caught:
        step(inside_contexts, rows(grad=True), lambda *args, **kwargs: operator.truediv(1, 0))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    assert step(inside_contexts, rows(grad=True)).graphs
