"""Every rule, along every axis that it allows: the op in slices against the op whole."""

import dataclasses
import math

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._sympy.functions import FloorDiv

from remat import ops
from remat._torch import aot
from remat.chunking.axis import FIRST, LAST, LENGTH, Axis, operands_of, shape_of, values_of
from remat.chunking.loop import Loop, Port, bind, parse
from remat.chunking.rules import map_axis, name_of, sliced_arguments
from remat.ops import Trait

aten, prims = torch.ops.aten, torch.ops.prims
r = torch.randn


def ints(high, *shape):
    return torch.randint(high, shape)


def with_backward(function):
    def both(*inputs):
        inputs = [x.requires_grad_() if x.is_floating_point() else x for x in inputs]
        output = function(*inputs)
        wanted = [x for x in inputs if x.requires_grad]
        return torch.autograd.grad(output, wanted, output.detach().cos())

    return both


def activations(x):
    functions = F.gelu, F.silu, F.elu, F.leaky_relu, F.softplus, F.mish, F.hardtanh, F.hardswish
    return sum(function(x) for function in (*functions, F.hardsigmoid, F.relu))


def reductions(x):
    functions = [
        "sum",
        "mean",
        "amax",
        "amin",
        "max",
        "min",
        "argmax",
        "argmin",
        "any",
        "all",
        "prod",
        "var",
        "std",
        "logsumexp",
    ]
    along = [
        getattr(torch, name)(x, 1, keepdim=keep) for name in functions for keep in (False, True)
    ]
    return along, torch.var_mean(x, (0, 2)), torch.linalg.vector_norm(x, dim=-1), x.sum(), x.max()


def fills(x):
    likes = torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 2), torch.empty_like(x)
    new = x.new_zeros(6, 7), x.new_ones(6, 7), x.new_full((6, 7), 2), x.new_empty(6, 7)
    return likes, new, torch.zeros(6, 7), torch.ones(6, 7), torch.full((6, 7), 2), torch.empty(6, 7)


def copies(x, y):
    converted = x.double(), prims.convert_element_type(x, torch.float64), x.clone(), x.detach()
    mixed = aten.copy(x, y), inductor_prims.fma(x, y, x), x // y, x.masked_fill(y > 0, 2)
    return (
        converted,
        mixed,
        aten.alias(x),
        aten.fill(x, 3),
        torch.where(y > 0, x, y),
        y.expand_as(x),
    )


def along_one_dim(x):
    pieces = x.split(2, 1), x.split([2, 4], 1), torch.cat([x, x], 2), F.pad(x, (0, 0, 1, 2))
    ordered = x.flip(0), prims.rev(x, [1]), x.cumsum(1), x.sort(2), x.topk(2, 0)
    pieces += x.unbind(1), x.unbind(), x.roll((1, 2), (0, 2)), x.roll(1)
    return pieces, ordered, aten._safe_softmax(x, 1), inductor_prims.prepare_softmax_online(x, 1)


def pools(x):
    return F.max_pool2d(x, 2) + F.avg_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 2)


def indexing(x, i):
    picked = x[:, :, i], x[:, i, i], x[i, :, i], aten._unsafe_index(x, [None, i.unsqueeze(1), i])
    put = aten.index_put(x, [None, i], x[:, i].cos(), True), aten.index_put(x, [None, i], x[0, 0])
    return picked, put, aten._unsafe_index_put(x, [None, None, i], x.sum(-1, True), True)


def inductors_pool(x):
    window = [2, 2], [2, 2], [0, 0], [1, 1]
    offsets = prims._low_memory_max_pool_with_offsets(x, *window, False)[1]
    return prims._low_memory_max_pool_offsets_to_indices(offsets, window[0], [4, 4], *window[1:])


CASES = {
    "pointwise": (lambda x, y: (x * y + x).tanh() - x * x, r(6, 7, 8), r(7, 1)),
    "activations": (with_backward(activations), r(6, 7)),
    "dropout": (lambda g, mask: aten.native_dropout_backward(g, mask > 0, 2), r(6, 7), r(6, 7)),
    "copies": (copies, r(6, 7), r(7)),
    "fills": (fills, r(6, 7)),
    "permutations": (lambda x: (x.permute(2, 0, 1).transpose(0, -1), x[0].t()), r(6, 7, 8)),
    "reshapes": (lambda x: (x.view(42, 8).unsqueeze(1).squeeze(1), x.view(6, 7, 2, 4)), r(6, 7, 8)),
    "reductions": (reductions, r(6, 7, 8)),
    "along one dim": (along_one_dim, r(7, 6, 8)),
    "softmax": (with_backward(lambda x: F.glu(x.softmax(0) + x.log_softmax(-1))), r(6, 7, 8)),
    "windows": (with_backward(lambda x: x[1:, :-1, ::2].sum(0) * x[2, 1:, 1::2]), r(9, 9, 8)),
    "overwrites": (
        lambda x: (x.slice_scatter(x[1:-1].sin(), 0, 1, -1), x.select_scatter(x[0].sin(), 0, 2)),
        r(12, 7),
    ),
    "lookups": (
        lambda x, i: (
            x.gather(1, i),
            x.scatter(1, i, 2),
            x.scatter_add(1, i, x),
            F.embedding(i, x),
        ),
        *(r(8, 7), ints(7, 8, 6)),
    ),
    "indexing": (indexing, r(6, 7, 8), ints(6, 8)),
    "Inductor's pool": (inductors_pool, r(6, 7, 4, 4)),
    "short indices": (lambda x, i: (x.gather(1, i), x.scatter(1, i, 2)), r(8, 7), ints(7, 6, 6)),
    "matmuls": (lambda x, y, b: (x @ y, x @ y[:, 0], torch.addmm(b, x, y)), r(6, 7), r(7, 8), r(8)),
    "a square": (lambda x: x @ x, r(6, 6)),
    "batches": (
        lambda x, y, b: (x.bmm(y), torch.baddbmm(b, x, y)),
        r(6, 7, 8),
        r(6, 8, 9),
        r(7, 1),
    ),
    "layer norm": (with_backward(lambda x, w: F.layer_norm(x, (8,), w, w)), r(6, 7, 8), r(8)),
    "group norm": (with_backward(lambda x, w: F.group_norm(x, 2, w, w)), r(6, 8, 7), r(8)),
    "convolution": (with_backward(F.conv2d), r(6, 3, 8, 8), r(6, 3, 3, 3), r(6)),
    "pools": (with_backward(pools), r(6, 7, 4, 4)),
    "attention": (
        with_backward(lambda q, m: F.scaled_dot_product_attention(q, q.sin(), q.cos(), m > -1)),
        *(r(6, 7, 8, 4), ints(2, 6, 1, 8, 8)),
    ),
    "grouped attention": (
        with_backward(lambda q, k: F.scaled_dot_product_attention(q, k, k.cos(), enable_gqa=True)),
        *(r(2, 12, 8, 4), r(2, 4, 8, 4)),
    ),
}


def ops_of(case):
    """Each op of a case, with its real operands and results."""
    function, *inputs = CASES[case]
    graph = make_fx(function, decomposition_table={})(*(x.detach() for x in inputs))
    interpreter = torch.fx.Interpreter(graph, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*(x.detach() for x in inputs))
    return [(op, interpreter.env) for op in graph.graph.nodes if name_of(op)]


def ways_of(op):
    shapes = [*map(shape_of, operands_of(op)), *map(shape_of, values_of(op))]
    for place, shape in enumerate(shapes):
        for dim in (dim for dim, size in enumerate(shape) if size > 1):
            way = map_axis(op, place, Axis(dim))
            if way and all(a.skip >= 0 <= a.trim for a in way.operands + way.results if a):
                yield way, shape[dim]
            if dim + 1 < len(shape) and (way := map_axis(op, place, Axis(dim, folded=True))):
                yield way, shape[dim] * shape[dim + 1]


def run_sliced(op, way, length, env):
    def cut(tensor, axis, start, values):
        if axis is None:
            return tensor
        part = Port((), (), tensor.dtype, tensor.device, axis).cut(tensor, start, values)
        part = part.reshape(bind(axis.sliced(tensor.shape), values))
        return part.contiguous() if ops.has(op.target, Trait.IGNORES_STRIDES) else part

    wholes = env[op] if isinstance(env[op], (tuple, list)) else [env[op]]
    add = torch.logaddexp if name_of(op) == "logsumexp" else torch.add
    totals = [None] * len(wholes)
    for start, end in ((0, length // 2), (length // 2, length)):
        values = {LENGTH: end - start, FIRST: int(start == 0), LAST: int(end == length)}
        axes = iter(way.operands)
        args, kwargs = torch.fx.node.map_arg(
            (op.args, op.kwargs),
            lambda arg: cut(env[arg], next(axes), start, values),  # noqa: B023
        )
        changed = bind(sliced_arguments(op, way), values)
        if ops.has(op.target, Trait.RESHAPE):
            parts = args[0].reshape(changed["size"])
        else:
            args, kwargs = aot.with_arguments(op.target, args, kwargs, changed)
            parts = op.target(*args, **kwargs)
        parts = parts if isinstance(parts, (tuple, list)) else [parts]
        for index, (part, axis) in enumerate(zip(parts, way.results, strict=True)):
            if axis is None and part is not None:
                totals[index] = part if totals[index] is None else add(totals[index], part)
            elif axis:
                yield part, cut(wholes[index], axis, start, values)
    for total, whole, axis in zip(totals, wholes, way.results, strict=True):
        if axis is None and whole is not None:
            yield total, whole


@pytest.mark.parametrize("case", CASES)
def test_slices_give_what_the_whole_does(case):
    checked = 0
    for op, env in ops_of(case):
        for way, length in set(ways_of(op)):
            for sliced, whole in run_sliced(op, way, length, env):
                checked += 1
                assert sliced.shape == whole.shape, (op.target, way)
                if "empty" not in name_of(op):
                    message = f"{op.target} along {way}"
                    torch.testing.assert_close(sliced, whole, rtol=1e-4, atol=1e-4, msg=message)
    assert checked


def test_every_rule_is_tried():
    tried = {name_of(op) for case in CASES for op, _ in ops_of(case) if any(ways_of(op))}
    ruled = {name.removeprefix("prims::") for name, row in ops.TABLE.items() if row.rule}
    elsewhere = {name for name in ruled if "_attention" in name and "cpu" not in name}  # on CUDA
    assert ruled - tried == {*elsewhere, "remat::random_at"}


@pytest.mark.parametrize(
    "function",
    [torch.tril, torch.rand_like, lambda x: x.repeat(2, 2), lambda x: x.view(torch.int32)],
)
def test_an_op_with_no_rule_is_not_guessed_at(function):
    op = next(filter(name_of, make_fx(function)(r(6, 6)).graph.nodes))
    assert not list(ways_of(op))


def test_a_loops_text_reads_back_as_the_same_loop():
    n = sympy.Symbol("s7", integer=True)
    body = torch.fx.Graph()
    operand = body.placeholder("operand_0")
    filled = body.call_function(torch.ops.aten.clamp.default, (operand, -math.inf, 0.5))
    size = [LENGTH, FloorDiv(n + 1, 2)]
    part = body.call_function(torch.ops.aten.reshape.default, (filled, size))
    port = Port((8, size[1]), (size[1], 1), torch.half, torch.device("cuda", 1), Axis(0, skip=1))
    loop = Loop(9, [n], 1, [port], body, [dataclasses.replace(port, part=part)])
    again = parse(str(loop))
    assert str(again) == str(loop)
    assert "clamp_default = aten.clamp.default(operand_0, -inf, 0.5)" in str(loop)
    assert bind(again.results[0].shape, {again.symbols[0]: 5}) == [8, 3]
