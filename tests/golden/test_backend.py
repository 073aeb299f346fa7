"""What the real backend emits. `EXPECTTEST_ACCEPT=1 pytest` rewrites these: read the diff."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import remat
from remat import policies
from remat.testing import graphs
from tests.support import always

pytestmark = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="each release traces its own graphs"
)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def layer(x, w):
    return ((x @ w).tanh() @ w).sin().sum()


def of_layer(compiler, policy=None, x=None, **options):
    x = torch.randn(64, 8) if x is None else x
    return graphs(layer, (x, leaf(8, 8)), policy=policy, compiler=compiler, **options)


def chain(x, w):
    for _ in range(4):
        x = (x @ w).sin()
    return x.sum()


def of_chain(compiler):
    return graphs(chain, (torch.randn(256, 4), leaf(4, 4)), budget=0.8, compiler=compiler)


def of_region(compiler):
    def function(x, w):
        inner = remat.checkpoint(lambda x: (x @ w).sin(), x)
        return (inner @ w).sin().sum()

    return graphs(function, (torch.randn(64, 8), leaf(8, 8)), compiler=compiler)


def of_dropout(compiler):
    def function(x):
        return F.dropout(x, 0.5).sin().sum()

    return graphs(function, (leaf(64),), policy=policies.save_nothing(), compiler=compiler)


def of_fusion(compiler):
    def function(x, w):
        return (x @ w).sin().cos().sin().sum()

    return graphs(function, (torch.randn(64, 8), leaf(8, 8)), compiler=compiler)


def of_slicing(compiler):
    def function(x, w):
        return (x @ w).sin().sum()

    inputs = torch.randn(256, 4), leaf(4, 128)
    return graphs(function, inputs, budget="96KiB", slicing=True, compiler=compiler)


def of_offload(compiler, folder):
    policy = always(remat.CheckpointPolicy.MUST_CPU_OFFLOAD)
    return graphs(
        lambda x, w: (x @ w).sin().sum(),
        (torch.randn(64, 8), leaf(8, 8)),
        policy=policy,
        offload_dir=folder,
        compiler=compiler,
    )


def of_dynamic_shapes(compiler):
    x = torch.randn(64, 8)
    torch._dynamo.mark_dynamic(x, 0)
    return of_layer(compiler, policies.save_nothing(), x)


def of_graph_break(compiler):
    def function(x):
        y = x.sin().cos()
        torch._dynamo.graph_break()
        return y.exp().sum()

    return graphs(function, (leaf(64),), budget="1MiB", compiler=compiler)


def test_save_matmuls_on_aten():
    assert_expected_inline(
        of_layer("aten", policies.save_matmuls() | policies.save_nothing()),
        """\
forward(primals_1: float32[64, 8], primals_2: float32[8, 8]):
  mm = mm(primals_1, primals_2)
  tanh = tanh(mm)
  mm_1 = mm(tanh, primals_2)
  sin = sin(mm_1)
  sum_1 = sum(sin)
  return sum_1, primals_1, primals_2, mm, mm_1
backward(primals_1: float32[64, 8], primals_2: float32[8, 8], mm: float32[64, 8], mm_1: float32[64, 8], tangents_1: float32[]):
  cos = cos(mm_1)
  expand = expand(tangents_1, [64, 8])
  mul = mul(expand, cos)
  tanh_again = tanh(mm)
  t = t(tanh_again)
  mm_2 = mm(t, mul)
  t_1 = t(primals_2)
  mm_3 = mm(mul, t_1)
  detach = detach(tanh_again)
  detach_1 = detach(detach)
  tanh_backward = tanh_backward(mm_3, detach_1)
  t_2 = t(primals_1)
  mm_4 = mm(t_2, tanh_backward)
  add = add(mm_2, mm_4)
  return None, add""",
    )


def test_save_matmuls_on_inductor():
    assert_expected_inline(
        of_layer("inductor", policies.save_matmuls() | policies.save_nothing()),
        """\
forward(primals_1: float32[64, 8], primals_2: float32[8, 8]):
  mm = mm(primals_1, primals_2)
  tanh = tanh(mm)
  mm_1 = mm(tanh, primals_2)
  sin = sin(mm_1)
  sum_1 = sum(sin)
  return sum_1, primals_1, primals_2, mm, mm_1
backward(primals_1: float32[64, 8], primals_2: float32[8, 8], mm: float32[64, 8], mm_1: float32[64, 8], tangents_1: float32[]):
  expand = expand(tangents_1, [64, 8])
  cos = cos(mm_1)
  mul = mul(expand, cos)
  tanh_again = tanh(mm)
  permute = permute(tanh_again, [1, 0])
  mm_2 = mm(permute, mul)
  permute_1 = permute(primals_2, [1, 0])
  mm_3 = mm(mul, permute_1)
  mul_1 = mul(tanh_again, tanh_again)
  sub = sub(1, mul_1)
  mul_2 = mul(mm_3, sub)
  permute_2 = permute(primals_1, [1, 0])
  mm_4 = mm(permute_2, mul_2)
  add = add(mm_2, mm_4)
  return None, add""",
    )


def test_save_nothing_on_aten():
    assert_expected_inline(
        of_layer("aten", policies.save_nothing()),
        """\
forward(primals_1: float32[64, 8], primals_2: float32[8, 8]):
  mm = mm(primals_1, primals_2)
  tanh = tanh(mm)
  mm_1 = mm(tanh, primals_2)
  sin = sin(mm_1)
  sum_1 = sum(sin)
  return sum_1, primals_1, primals_2
backward(primals_1: float32[64, 8], primals_2: float32[8, 8], tangents_1: float32[]):
  mm_again = mm(primals_1, primals_2)
  tanh_again = tanh(mm_again)
  mm_1_again = mm(tanh_again, primals_2)
  cos = cos(mm_1_again)
  expand = expand(tangents_1, [64, 8])
  mul = mul(expand, cos)
  t = t(tanh_again)
  mm_2 = mm(t, mul)
  t_1 = t(primals_2)
  mm_3 = mm(mul, t_1)
  detach = detach(tanh_again)
  detach_1 = detach(detach)
  tanh_backward = tanh_backward(mm_3, detach_1)
  t_2 = t(primals_1)
  mm_4 = mm(t_2, tanh_backward)
  add = add(mm_2, mm_4)
  return None, add""",
    )


def test_save_nothing_on_inductor():
    assert_expected_inline(
        of_layer("inductor", policies.save_nothing()),
        """\
forward(primals_1: float32[64, 8], primals_2: float32[8, 8]):
  mm = mm(primals_1, primals_2)
  tanh = tanh(mm)
  mm_1 = mm(tanh, primals_2)
  sin = sin(mm_1)
  sum_1 = sum(sin)
  return sum_1, primals_1, primals_2
backward(primals_1: float32[64, 8], primals_2: float32[8, 8], tangents_1: float32[]):
  mm_again = mm(primals_1, primals_2)
  tanh_again = tanh(mm_again)
  mm_1_again = mm(tanh_again, primals_2)
  expand = expand(tangents_1, [64, 8])
  cos = cos(mm_1_again)
  mul = mul(expand, cos)
  permute = permute(tanh_again, [1, 0])
  mm_2 = mm(permute, mul)
  permute_1 = permute(primals_2, [1, 0])
  mm_3 = mm(mul, permute_1)
  mul_1 = mul(tanh_again, tanh_again)
  sub = sub(1, mul_1)
  mul_2 = mul(mm_3, sub)
  permute_2 = permute(primals_1, [1, 0])
  mm_4 = mm(permute_2, mul_2)
  add = add(mm_2, mm_4)
  return None, add""",
    )


def test_a_budget_on_aten():
    assert_expected_inline(
        of_chain("aten"),
        """\
forward(primals_1: float32[256, 4], primals_2: float32[4, 4]):
  mm = mm(primals_1, primals_2)
  sin = sin(mm)
  mm_1 = mm(sin, primals_2)
  sin_1 = sin(mm_1)
  mm_2 = mm(sin_1, primals_2)
  sin_2 = sin(mm_2)
  mm_3 = mm(sin_2, primals_2)
  sin_3 = sin(mm_3)
  sum_1 = sum(sin_3)
  return sum_1, primals_1, primals_2, sin, sin_1, mm_2, sin_2, mm_3
backward(primals_1: float32[256, 4], primals_2: float32[4, 4], sin: float32[256, 4], sin_1: float32[256, 4], mm_2: float32[256, 4], sin_2: float32[256, 4], mm_3: float32[256, 4], tangents_1: float32[]):
  cos = cos(mm_3)
  expand = expand(tangents_1, [256, 4])
  mul = mul(expand, cos)
  t = t(sin_2)
  mm_4 = mm(t, mul)
  t_1 = t(primals_2)
  mm_5 = mm(mul, t_1)
  cos_1 = cos(mm_2)
  mul_1 = mul(mm_5, cos_1)
  t_2 = t(sin_1)
  mm_6 = mm(t_2, mul_1)
  mm_7 = mm(mul_1, t_1)
  add = add(mm_4, mm_6)
  mm_1_again = mm(sin, primals_2)
  cos_2 = cos(mm_1_again)
  mul_2 = mul(mm_7, cos_2)
  t_4 = t(sin)
  mm_8 = mm(t_4, mul_2)
  mm_9 = mm(mul_2, t_1)
  add_1 = add(add, mm_8)
  mm_again = mm(primals_1, primals_2)
  cos_3 = cos(mm_again)
  mul_3 = mul(mm_9, cos_3)
  t_6 = t(primals_1)
  mm_10 = mm(t_6, mul_3)
  add_2 = add(add_1, mm_10)
  return None, add_2""",
    )


def test_a_budget_on_inductor():
    assert_expected_inline(
        of_chain("inductor"),
        """\
forward(primals_1: float32[256, 4], primals_2: float32[4, 4]):
  mm = mm(primals_1, primals_2)
  sin = sin(mm)
  mm_1 = mm(sin, primals_2)
  sin_1 = sin(mm_1)
  mm_2 = mm(sin_1, primals_2)
  sin_2 = sin(mm_2)
  mm_3 = mm(sin_2, primals_2)
  sin_3 = sin(mm_3)
  sum_1 = sum(sin_3)
  return sum_1, primals_1, primals_2, sin, sin_1, mm_2, sin_2, mm_3
backward(primals_1: float32[256, 4], primals_2: float32[4, 4], sin: float32[256, 4], sin_1: float32[256, 4], mm_2: float32[256, 4], sin_2: float32[256, 4], mm_3: float32[256, 4], tangents_1: float32[]):
  expand = expand(tangents_1, [256, 4])
  cos = cos(mm_3)
  mul = mul(expand, cos)
  permute = permute(sin_2, [1, 0])
  mm_4 = mm(permute, mul)
  permute_1 = permute(primals_2, [1, 0])
  mm_5 = mm(mul, permute_1)
  cos_1 = cos(mm_2)
  mul_1 = mul(mm_5, cos_1)
  permute_2 = permute(sin_1, [1, 0])
  mm_6 = mm(permute_2, mul_1)
  mm_7 = mm(mul_1, permute_1)
  mm_1_again = mm(sin, primals_2)
  cos_2 = cos(mm_1_again)
  mul_2 = mul(mm_7, cos_2)
  permute_4 = permute(sin, [1, 0])
  mm_8 = mm(permute_4, mul_2)
  mm_9 = mm(mul_2, permute_1)
  add = add(mm_4, mm_6)
  add_1 = add(add, mm_8)
  mm_again = mm(primals_1, primals_2)
  cos_3 = cos(mm_again)
  mul_3 = mul(mm_9, cos_3)
  permute_6 = permute(primals_1, [1, 0])
  mm_10 = mm(permute_6, mul_3)
  add_2 = add(add_1, mm_10)
  return None, add_2""",
    )


def test_a_region_on_aten():
    assert_expected_inline(
        of_region("aten"),
        """\
forward(primals_1: float32[64, 8], primals_2: float32[8, 8]):
  mm = mm(primals_1, primals_2)
  sin = sin(mm)
  mm_1 = mm(sin, primals_2)
  sin_1 = sin(mm_1)
  sum_1 = sum(sin_1)
  return sum_1, primals_1, primals_2, sin, mm_1
backward(primals_1: float32[64, 8], primals_2: float32[8, 8], sin: float32[64, 8], mm_1: float32[64, 8], tangents_1: float32[]):
  cos = cos(mm_1)
  expand = expand(tangents_1, [64, 8])
  mul = mul(expand, cos)
  t = t(sin)
  mm_2 = mm(t, mul)
  t_1 = t(primals_2)
  mm_3 = mm(mul, t_1)
  mm_again = mm(primals_1, primals_2)
  cos_1 = cos(mm_again)
  mul_1 = mul(mm_3, cos_1)
  t_2 = t(primals_1)
  mm_4 = mm(t_2, mul_1)
  add = add(mm_2, mm_4)
  return None, add""",
    )


def test_a_region_on_inductor():
    assert_expected_inline(
        of_region("inductor"),
        """\
forward(primals_1: float32[64, 8], primals_2: float32[8, 8]):
  mm = mm(primals_1, primals_2)
  sin = sin(mm)
  mm_1 = mm(sin, primals_2)
  sin_1 = sin(mm_1)
  sum_1 = sum(sin_1)
  return sum_1, primals_1, primals_2, sin, mm_1
backward(primals_1: float32[64, 8], primals_2: float32[8, 8], sin: float32[64, 8], mm_1: float32[64, 8], tangents_1: float32[]):
  expand = expand(tangents_1, [64, 8])
  cos = cos(mm_1)
  mul = mul(expand, cos)
  permute = permute(sin, [1, 0])
  mm_2 = mm(permute, mul)
  permute_1 = permute(primals_2, [1, 0])
  mm_3 = mm(mul, permute_1)
  mm_again = mm(primals_1, primals_2)
  cos_1 = cos(mm_again)
  mul_1 = mul(mm_3, cos_1)
  permute_2 = permute(primals_1, [1, 0])
  mm_4 = mm(permute_2, mul_1)
  add = add(mm_2, mm_4)
  return None, add""",
    )


def test_dropout_on_aten():
    assert_expected_inline(
        of_dropout("aten"),
        """\
forward(primals_1: float32[64]):
  primals_1_before = clone(primals_1)
  native_dropout_drawn = run_and_save_rng_state(native_dropout, primals_1, 0.5, True)
  native_dropout_rng_state = getitem(native_dropout_drawn, 0)
  native_dropout = getitem(native_dropout_drawn, 1)
  getitem = getitem(native_dropout, 0)
  sin = sin(getitem)
  sum_1 = sum(sin)
  return sum_1, primals_1_before, native_dropout_rng_state
backward(primals_1_before: float32[64], native_dropout_rng_state: uint8[5056], tangents_1: float32[]):
  native_dropout_again = run_with_rng_state(native_dropout_rng_state, native_dropout, primals_1_before, 0.5, True)
  getitem_again = getitem(native_dropout_again, 0)
  getitem_1_again = getitem(native_dropout_again, 1)
  cos = cos(getitem_again)
  expand = expand(tangents_1, [64])
  mul = mul(expand, cos)
  native_dropout_backward = native_dropout_backward(mul, getitem_1_again, 2.0)
  return native_dropout_backward""",
    )


def test_dropout_on_inductor():
    assert_expected_inline(
        of_dropout("inductor"),
        """\
forward(primals_1: float32[64]):
  primals_1_before = clone(primals_1)
  inductor_seeds_default = inductor_seeds(1, cpu)
  inductor_lookup_seed_default = inductor_lookup_seed(inductor_seeds_default, 0)
  inductor_random_default = inductor_random([64], inductor_lookup_seed_default, 'rand')
  gt = gt(inductor_random_default, 0.5)
  mul = mul(gt, primals_1)
  mul_1 = mul(mul, 2.0)
  sin = sin(mul_1)
  sum_1 = sum(sin)
  return sum_1, primals_1_before, inductor_seeds_default
backward(primals_1_before: float32[64], inductor_seeds_default: int64[1], tangents_1: float32[]):
  inductor_lookup_seed_default_again = inductor_lookup_seed(inductor_seeds_default, 0)
  inductor_random_default_again = inductor_random([64], inductor_lookup_seed_default_again, 'rand')
  gt_again = gt(inductor_random_default_again, 0.5)
  mul_again = mul(gt_again, primals_1_before)
  mul_1_again = mul(mul_again, 2.0)
  expand = expand(tangents_1, [64])
  cos = cos(mul_1_again)
  mul_2 = mul(expand, cos)
  convert_element_type = convert_element_type(gt_again, float32)
  mul_3 = mul(convert_element_type, 2.0)
  mul_4 = mul(mul_2, mul_3)
  return mul_4""",
    )


def test_pointwise_ops_on_aten():
    assert_expected_inline(
        of_fusion("aten"),
        """\
forward(primals_1: float32[64, 8], primals_2: float32[8, 8]):
  mm = mm(primals_1, primals_2)
  sin = sin(mm)
  cos = cos(sin)
  sin_1 = sin(cos)
  sum_1 = sum(sin_1)
  return sum_1, primals_1, mm, sin, cos
backward(primals_1: float32[64, 8], mm: float32[64, 8], sin: float32[64, 8], cos: float32[64, 8], tangents_1: float32[]):
  cos_1 = cos(cos)
  expand = expand(tangents_1, [64, 8])
  mul = mul(expand, cos_1)
  sin_2 = sin(sin)
  neg = neg(sin_2)
  mul_1 = mul(mul, neg)
  cos_2 = cos(mm)
  mul_2 = mul(mul_1, cos_2)
  t = t(primals_1)
  mm_1 = mm(t, mul_2)
  return None, mm_1""",
    )


def test_pointwise_ops_on_inductor():
    assert_expected_inline(
        of_fusion("inductor"),
        """\
forward(primals_1: float32[64, 8], primals_2: float32[8, 8]):
  mm = mm(primals_1, primals_2)
  sin = sin(mm)
  cos = cos(sin)
  sin_1 = sin(cos)
  sum_1 = sum(sin_1)
  return sum_1, primals_1, mm
backward(primals_1: float32[64, 8], mm: float32[64, 8], tangents_1: float32[]):
  sin_again = sin(mm)
  cos_again = cos(sin_again)
  expand = expand(tangents_1, [64, 8])
  cos_1 = cos(cos_again)
  mul = mul(expand, cos_1)
  sin_2 = sin(sin_again)
  neg = neg(sin_2)
  mul_1 = mul(mul, neg)
  cos_2 = cos(mm)
  mul_2 = mul(mul_1, cos_2)
  permute = permute(primals_1, [1, 0])
  mm_1 = mm(permute, mul_2)
  return None, mm_1""",
    )


def test_slicing_on_aten():
    assert_expected_inline(
        of_slicing("aten"),
        """\
forward(primals_1: float32[256, 4], primals_2: float32[4, 128]):
  full_default = full([], 1, dtype=float32, device=cpu)
  t = t(primals_1)
  loop = loop_0([t, primals_1, primals_2, full_default], [], slice_length=86)
  getitem = getitem(loop, 0)
  getitem_1 = getitem(loop, 1)
  return getitem, getitem_1
backward(getitem_1: float32[4, 128], tangents_1: float32[]):
  mul_tensor = mul(getitem_1, tangents_1)
  return None, mul_tensor
loop_0:
  operand_0 = Port(shape=[4, 256], strides=[1, 4], dtype=torch.float32, device=torch.device('cpu'), axis=Axis(dim=1))
  operand_1 = Port(shape=[256, 4], strides=[4, 1], dtype=torch.float32, device=torch.device('cpu'), axis=Axis(dim=0))
  operand_2 = Port(shape=[4, 128], strides=[128, 1], dtype=torch.float32, device=torch.device('cpu'), axis=None)
  operand_3 = Port(shape=[], strides=[], dtype=torch.float32, device=torch.device('cpu'), axis=None)
  total_1 = Total()
  mm = aten.mm.default(operand_1, operand_2)
  sin = aten.sin.default(mm)
  sum_1 = aten.sum.default(sin, dtype=torch.float32)
  expand = aten.expand.default(operand_3, [slice_length, 128])
  cos = aten.cos.default(mm)
  mul = aten.mul.Tensor(expand, cos)
  add_product = remat.add_product.default(operand_0, mul, total_1)
  result_0 = Port(shape=[], strides=[], dtype=torch.float32, device=torch.device('cpu'), axis=None, part=sum_1)
  result_1 = Port(shape=[4, 128], strides=[128, 1], dtype=torch.float32, device=torch.device('cpu'), axis=None, part=add_product, in_body=True)
  slices = Loop(length=256, symbols=[], margin=0)""",
    )


def test_slicing_on_inductor():
    assert_expected_inline(
        of_slicing("inductor"),
        """\
forward(primals_1: float32[256, 4], primals_2: float32[4, 128]):
  full_default = full([], 1, dtype=float32, device=cpu)
  loop = loop_0([primals_1, primals_2, full_default], [], slice_length=128)
  getitem = getitem(loop, 0)
  getitem_1 = getitem(loop, 1)
  return getitem, getitem_1
backward(getitem_1: float32[4, 128], tangents_1: float32[]):
  mul_tensor = mul(getitem_1, tangents_1)
  return None, mul_tensor
loop_0:
  operand_0 = Port(shape=[256, 4], strides=[4, 1], dtype=torch.float32, device=torch.device('cpu'), axis=Axis(dim=0))
  operand_1 = Port(shape=[4, 128], strides=[128, 1], dtype=torch.float32, device=torch.device('cpu'), axis=None)
  operand_2 = Port(shape=[], strides=[], dtype=torch.float32, device=torch.device('cpu'), axis=None)
  total_1 = Total()
  mm = aten.mm.default(operand_0, operand_1)
  sin = aten.sin.default(mm)
  sum_1 = aten.sum.default(sin, dtype=torch.float32)
  expand = aten.expand.default(operand_2, [slice_length, 128])
  cos = aten.cos.default(mm)
  mul = aten.mul.Tensor(expand, cos)
  permute = aten.permute.default(operand_0, [1, 0])
  add_product = remat.add_product.default(permute, mul, total_1)
  result_0 = Port(shape=[], strides=[], dtype=torch.float32, device=torch.device('cpu'), axis=None, part=sum_1)
  result_1 = Port(shape=[4, 128], strides=[128, 1], dtype=torch.float32, device=torch.device('cpu'), axis=None, part=add_product, in_body=True)
  slices = Loop(length=256, symbols=[], margin=0)""",
    )


def test_offload_on_aten(tmp_path):
    assert_expected_inline(
        of_offload("aten", tmp_path),
        """\
forward(primals_1: float32[64, 8], primals_2: float32[8, 8]):
  mm = mm(primals_1, primals_2)
  mm_offloading = offload_start(tensor=mm)
  sin = sin(mm)
  sum_1 = sum(sin)
  mm_offloaded = offload_wait(handle=mm_offloading, tensor=mm)
  return sum_1, primals_1, mm_offloaded
backward(primals_1: float32[64, 8], mm_offloaded: uint8[1], tangents_1: float32[]):
  mm_reloading = reload_start(handle=mm_offloaded)
  mm_reloaded = reload_wait(handle=mm_reloading, size=[64, 8], stride=[8, 1], dtype=float32, device=cpu)
  cos = cos(mm_reloaded)
  expand = expand(tangents_1, [64, 8])
  mul = mul(expand, cos)
  t = t(primals_1)
  mm_1 = mm(t, mul)
  return None, mm_1""",
    )


def test_offload_on_inductor(tmp_path):
    assert_expected_inline(
        of_offload("inductor", tmp_path),
        """\
forward(primals_1: float32[64, 8], primals_2: float32[8, 8]):
  mm = mm(primals_1, primals_2)
  mm_offloading = offload_start(tensor=mm)
  sin = sin(mm)
  sum_1 = sum(sin)
  mm_offloaded = offload_wait(handle=mm_offloading, tensor=mm)
  return sum_1, primals_1, mm_offloaded
backward(primals_1: float32[64, 8], mm_offloaded: uint8[1], tangents_1: float32[]):
  mm_reloading = reload_start(handle=mm_offloaded)
  mm_reloaded = reload_wait(handle=mm_reloading, size=[64, 8], stride=[8, 1], dtype=float32, device=cpu)
  expand = expand(tangents_1, [64, 8])
  cos = cos(mm_reloaded)
  mul = mul(expand, cos)
  permute = permute(primals_1, [1, 0])
  mm_1 = mm(permute, mul)
  return None, mm_1""",
    )


def test_dynamic_shapes_on_aten():
    assert_expected_inline(
        of_dynamic_shapes("aten"),
        """\
forward(primals_1: s77, primals_2: float32[s77, 8], primals_3: float32[8, 8]):
  mm = mm(primals_2, primals_3)
  tanh = tanh(mm)
  mm_1 = mm(tanh, primals_3)
  sin = sin(mm_1)
  sum_1 = sum(sin)
  return sum_1, primals_2, primals_3, primals_1
backward(primals_1: s77, primals_2: float32[s77, 8], primals_3: float32[8, 8], tangents_1: float32[]):
  mm_again = mm(primals_2, primals_3)
  tanh_again = tanh(mm_again)
  mm_1_again = mm(tanh_again, primals_3)
  cos = cos(mm_1_again)
  expand = expand(tangents_1, [primals_1, 8])
  mul_10 = mul(expand, cos)
  t = t(tanh_again)
  mm_2 = mm(t, mul_10)
  t_1 = t(primals_3)
  mm_3 = mm(mul_10, t_1)
  detach = detach(tanh_again)
  detach_1 = detach(detach)
  tanh_backward = tanh_backward(mm_3, detach_1)
  t_2 = t(primals_2)
  mm_4 = mm(t_2, tanh_backward)
  add_15 = add(mm_2, mm_4)
  return None, None, add_15""",
    )


def test_dynamic_shapes_on_inductor():
    assert_expected_inline(
        of_dynamic_shapes("inductor"),
        """\
forward(primals_1: s77, primals_2: float32[s77, 8], primals_3: float32[8, 8]):
  mm = mm(primals_2, primals_3)
  tanh = tanh(mm)
  mm_1 = mm(tanh, primals_3)
  sin = sin(mm_1)
  sum_1 = sum(sin)
  return sum_1, primals_2, primals_3, primals_1
backward(primals_1: s77, primals_2: float32[s77, 8], primals_3: float32[8, 8], tangents_1: float32[]):
  mm_again = mm(primals_2, primals_3)
  tanh_again = tanh(mm_again)
  mm_1_again = mm(tanh_again, primals_3)
  expand = expand(tangents_1, [primals_1, 8])
  cos = cos(mm_1_again)
  mul_10 = mul(expand, cos)
  permute = permute(tanh_again, [1, 0])
  mm_2 = mm(permute, mul_10)
  permute_1 = permute(primals_3, [1, 0])
  mm_3 = mm(mul_10, permute_1)
  mul_11 = mul(tanh_again, tanh_again)
  sub_5 = sub(1, mul_11)
  mul_12 = mul(mm_3, sub_5)
  permute_2 = permute(primals_2, [1, 0])
  mm_4 = mm(permute_2, mul_12)
  add_15 = add(mm_2, mm_4)
  return None, None, add_15""",
    )


def test_a_graph_break_on_aten():
    assert_expected_inline(
        of_graph_break("aten"),
        """\
# graph 1
forward(primals_1: float32[64]):
  sin = sin(primals_1)
  cos = cos(sin)
  return cos, primals_1, sin
backward(primals_1: float32[64], sin: float32[64], tangents_1: float32[64]):
  sin_1 = sin(sin)
  neg = neg(sin_1)
  mul = mul(tangents_1, neg)
  cos_1 = cos(primals_1)
  mul_1 = mul(mul, cos_1)
  return mul_1
# graph 2
forward(primals_1: float32[64]):
  exp = exp(primals_1)
  sum_1 = sum(exp)
  return sum_1, exp
backward(exp: float32[64], tangents_1: float32[]):
  detach = detach(exp)
  expand = expand(tangents_1, [64])
  detach_1 = detach(detach)
  mul = mul(expand, detach_1)
  return mul""",
    )


def test_a_graph_break_on_inductor():
    assert_expected_inline(
        of_graph_break("inductor"),
        """\
# graph 1
forward(primals_1: float32[64]):
  sin = sin(primals_1)
  cos = cos(sin)
  return cos, primals_1
backward(primals_1: float32[64], tangents_1: float32[64]):
  sin_again = sin(primals_1)
  sin_1 = sin(sin_again)
  neg = neg(sin_1)
  mul = mul(tangents_1, neg)
  cos_1 = cos(primals_1)
  mul_1 = mul(mul, cos_1)
  return mul_1
# graph 2
forward(primals_1: float32[64]):
  primals_1_before = clone(primals_1)
  exp = exp(primals_1)
  sum_1 = sum(exp)
  return sum_1, primals_1_before
backward(primals_1_before: float32[64], tangents_1: float32[]):
  exp_again = exp(primals_1_before)
  expand = expand(tangents_1, [64])
  mul = mul(expand, exp_again)
  return mul""",
    )
