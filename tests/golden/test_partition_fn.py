"""What the pass emits. `EXPECTTEST_ACCEPT=1 pytest` rewrites these: read the diff."""

import pytest
import torch
from expecttest import assert_expected_inline

import remat
from remat import policies
from tests.support import aten, emitted


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def layer(x, w):
    return (x @ w).sin().cos()


def of_layer(policy):
    return emitted(layer, torch.randn(4, 4), leaf(4, 4), policy=policy)


def test_no_opinion_recomputes_nothing():
    assert_expected_inline(
        of_layer(None),
        """\
forward(primals_1, primals_2):
  mm = mm(primals_1, primals_2)
  sin = sin(mm)
  cos = cos(sin)
  return cos, primals_1, mm, sin
backward(primals_1, mm, sin, tangents_1):
  sin_1 = sin(sin)
  neg = neg(sin_1)
  mul = mul(tangents_1, neg)
  cos_1 = cos(mm)
  mul_1 = mul(mul, cos_1)
  t = t(primals_1)
  mm_1 = mm(t, mul_1)
  return None, mm_1""",
    )


@pytest.mark.parametrize("must", [True, False])
def test_recompute(must):
    assert_expected_inline(
        of_layer(policies.save_nothing(must=must)),
        """\
forward(primals_1, primals_2):
  primals_2_before = clone(primals_2)
  mm = mm(primals_1, primals_2)
  sin = sin(mm)
  cos = cos(sin)
  return cos, primals_1, primals_2_before
backward(primals_1, primals_2_before, tangents_1):
  mm_again = mm(primals_1, primals_2_before)
  sin_again = sin(mm_again)
  sin_1 = sin(sin_again)
  neg = neg(sin_1)
  mul = mul(tangents_1, neg)
  cos_1 = cos(mm_again)
  mul_1 = mul(mul, cos_1)
  t = t(primals_1)
  mm_1 = mm(t, mul_1)
  return None, mm_1""",
    )


@pytest.mark.parametrize(
    "answer", ["MUST_SAVE", "PREFER_SAVE", "MUST_CPU_OFFLOAD", "PREFER_CPU_OFFLOAD"]
)
def test_a_saved_matmul_runs_once(answer):
    def policy(ctx, op, *args, **kwargs):
        return remat.CheckpointPolicy[answer] if op is aten.mm.default else False

    assert_expected_inline(
        of_layer(policy),
        """\
forward(primals_1, primals_2):
  mm = mm(primals_1, primals_2)
  sin = sin(mm)
  cos = cos(sin)
  return cos, primals_1, mm
backward(primals_1, mm, tangents_1):
  sin_again = sin(mm)
  sin_1 = sin(sin_again)
  neg = neg(sin_1)
  mul = mul(tangents_1, neg)
  cos_1 = cos(mm)
  mul_1 = mul(mul, cos_1)
  t = t(primals_1)
  mm_1 = mm(t, mul_1)
  return None, mm_1""",
    )


def test_an_op_is_recomputed_twice_for_the_least_peak():
    def deep(x):
        return x.tanh().tanh().tanh().tanh().sum()

    assert_expected_inline(
        emitted(deep, leaf(1024), budget="min"),
        """\
forward(primals_1):
  checksum = checksum([primals_1])
  tanh = tanh(primals_1)
  tanh_1 = tanh(tanh)
  tanh_2 = tanh(tanh_1)
  tanh_3 = tanh(tanh_2)
  sum_1 = sum(tanh_3)
  return sum_1, primals_1, checksum, tanh_2, tanh_3
backward(primals_1, checksum, tanh_2, tanh_3, tangents_1):
  verify = verify([primals_1], checksum, primals_1)
  detach_3 = detach(tanh_3)
  expand = expand(tangents_1, [1024])
  detach_4 = detach(detach_3)
  tanh_backward = tanh_backward(expand, detach_4)
  detach_2 = detach(tanh_2)
  detach_5 = detach(detach_2)
  tanh_backward_1 = tanh_backward(tanh_backward, detach_5)
  tanh_again = tanh(primals_1)
  tanh_1_again = tanh(tanh_again)
  detach_1 = detach(tanh_1_again)
  detach_6 = detach(detach_1)
  tanh_backward_2 = tanh_backward(tanh_backward_1, detach_6)
  tanh_again_1 = tanh(primals_1)
  detach = detach(tanh_again_1)
  detach_7 = detach(detach)
  tanh_backward_3 = tanh_backward(tanh_backward_2, detach_7)
  return tanh_backward_3""",
    )


def test_dropout_is_replayed_from_the_state_that_forward_saw():
    def noisy(x):
        return aten.native_dropout(x, 0.5, True)[0]

    assert_expected_inline(
        emitted(noisy, leaf(8), policy=policies.save_nothing()),
        """\
forward(primals_1):
  primals_1_before = clone(primals_1)
  native_dropout_drawn = run_and_save_rng_state(aten.native_dropout.default, primals_1, 0.5, True)
  native_dropout_rng_state = getitem(native_dropout_drawn, 0)
  native_dropout = getitem(native_dropout_drawn, 1)
  getitem = getitem(native_dropout, 0)
  return getitem, primals_1_before, native_dropout_rng_state
backward(primals_1_before, native_dropout_rng_state, tangents_1):
  native_dropout_again = run_with_rng_state(native_dropout_rng_state, aten.native_dropout.default, primals_1_before, 0.5, True)
  getitem_1_again = getitem(native_dropout_again, 1)
  native_dropout_backward = native_dropout_backward(tangents_1, getitem_1_again, 2.0)
  return native_dropout_backward""",
    )


def test_a_dynamic_size_is_handed_to_backward():
    def flat(x):
        return x.exp().flatten()

    graphs = emitted(flat, leaf(3, 5), policy=policies.save_nothing(), dynamic=True)
    assert_expected_inline(
        graphs,
        """\
forward(primals_1):
  primals_1_before = clone(primals_1)
  exp = exp(primals_1)
  sym_size_int = sym_size(primals_1, 0)
  sym_size_int_1 = sym_size(primals_1, 1)
  mul = mul(sym_size_int, sym_size_int_1)
  view = view(exp, [mul])
  return view, primals_1_before, sym_size_int, sym_size_int_1
backward(sym_size_int, sym_size_int_1, primals_1_before, tangents_1):
  exp_again = exp(primals_1_before)
  detach = detach(exp_again)
  view_1 = view(tangents_1, [sym_size_int, sym_size_int_1])
  detach_1 = detach(detach)
  mul_1 = mul(view_1, detach_1)
  return mul_1""",
    )


def test_an_overwritten_input_is_recomputed_from_a_copy():
    def scaled(x, level):
        y = x * (level + 1)
        level.add_(10)
        return y

    graphs = emitted(scaled, leaf(4), torch.ones(4), policy=policies.save_nothing())
    assert_expected_inline(
        graphs,
        """\
forward(primals_1, primals_2):
  primals_2_before = clone(primals_2)
  add = add(primals_2, 1)
  mul = mul(primals_1, add)
  add_1 = add(primals_2, 10)
  return add_1, mul, primals_2_before
backward(primals_2_before, tangents_1):
  add_again = add(primals_2_before, 1)
  mul_1 = mul(tangents_1, add_again)
  return mul_1, None""",
    )
