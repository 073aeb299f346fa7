"""Opens up ops that hide a sum, a per-row lookup or a reshape, so that the rules can see it."""

import math
from typing import Any

import torch
from torch import fx

from remat import ops
from remat._torch import aot
from remat.chunking.axis import operands_of, shape_of, values_of
from remat.chunking.regions import index_of, results_of
from remat.chunking.rewriter import GraphRewriter
from remat.chunking.rules import name_of
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.ops import Trait, ops_with

aten = torch.ops.aten


def _mean(x: torch.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dims = dim or list(range(x.dim()))
    result = dtype or x.dtype
    total = torch.promote_types(result, torch.float32)
    mean = aten.sum.dim_IntList(x, dims, keepdim, dtype=total) / math.prod(x.shape[d] for d in dims)
    return mean if total == result else torch.ops.prims.convert_element_type(mean, result)


def _columns(x: torch.Tensor, indices: list[torch.Tensor]) -> torch.Tensor:
    columns = torch.where(indices[1] < 0, indices[1] + x.shape[1], indices[1])
    return columns[(slice(None), *[None] * (x.dim() - 1))].expand(x.shape[0], 1, *x.shape[2:])


def _pick(x: torch.Tensor, indices: list[torch.Tensor]) -> torch.Tensor:
    return x.gather(1, _columns(x, indices)).squeeze(1)


def _put(x: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False) -> Any:
    scatter = x.scatter_add if accumulate else x.scatter
    return scatter(1, _columns(x, indices), values.expand(x.shape[0], *x.shape[2:]).unsqueeze(1))


def _zeros(x: torch.Tensor, size: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """Stands in for `new_zeros`, which would need all of `x` to exist."""
    return torch.zeros(size, dtype=dtype or x.dtype, device=device or x.device)


_PIECES: dict[Any, Any] = aot.get_decompositions(ops_with(Trait.LOSS)) | {
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.new_zeros.default: _zeros,
}
_STRIDED = aten.as_strided.default, aten.as_strided_scatter.default
_PER_ROW = {aten.index.Tensor: _pick, aten.index_put.default: _put}


def decompose(rewriter: GraphRewriter, width: int) -> None:
    """Decomposes such ops: of losses, means and lookups, those with `width` elements or more."""
    for node in list(rewriter.graph.nodes):
        if ops.info(node.target).rule == "attention" and not nodes.is_random(node):
            _detach_the_seed(rewriter, node)
        if node.target in _STRIDED and _keeps_the_order(node) and rewriter.may_slice(node):
            _write_as_a_view(rewriter, node)
            continue
        is_lookup = node.target in _PER_ROW and _takes_one_per_row(node)
        function = _PER_ROW[node.target] if is_lookup else _PIECES.get(node.target)
        is_wide = function and max(map(nodes.numel, (node, *operands_of(node)))) >= width
        if is_wide and rewriter.may_slice(node):
            replace_op(rewriter, node, function)
    rewriter.detach_sizes()


def _keeps_the_order(node: fx.Node) -> bool:
    """Returns whether `as_strided` or its derivative only reshapes, as it does after a global pool."""
    base, size, stride = (aot.argument(node, name) for name in ("self", "size", "stride"))
    tensors = [each.meta["val"] for each in (node, *operands_of(node))]
    if not all(isinstance(n, int) for n in (*size, *stride, *shape_of(base))):
        return False
    is_dense = all(
        n == 1 or stride[dim] == math.prod(size[dim + 1 :]) for dim, n in enumerate(size)
    )
    is_whole = all(t.numel() == math.prod(size) and not t.storage_offset() for t in tensors)
    is_whole &= not aot.argument(node, "storage_offset")
    is_returned = any(reader.op == "output" for reader in nodes.readers(node))
    return is_dense and is_whole and not is_returned and all(map(aot.is_surely_contiguous, tensors))


def _write_as_a_view(rewriter: GraphRewriter, node: fx.Node) -> None:
    with rewriter.calls_before(node) as call:
        view = call(aten.view.default, operands_of(node)[-1], list(shape_of(node)))
    node.replace_all_uses_with(view)
    rewriter.erase_unused([node])


def _detach_the_seed(rewriter: GraphRewriter, attention: fx.Node) -> None:
    """Makes anew the results that a GPU's attention has for its backward, and no sample has a share in.

    Those are a seed, which is not read if there is no dropout, and lengths.
    """
    place: dict[str, Any] = {"annotation": Annotation(), "backward": False}
    for part in list(attention.users) if attention in rewriter.joint.forward else ():
        value = part.meta.get("val")
        with rewriter.graph.inserting_before(attention):
            if isinstance(value, torch.SymInt) and rewriter.has_known_sizes(part):
                other: Any = rewriter.size(aot.expression(value), backward=False)
            elif isinstance(value, torch.Tensor) and value.dim() < 2:
                like: dict[str, Any] = {"dtype": value.dtype, "device": value.device}
                other = rewriter.call(aten.empty.memory_format, value.shape, **like, **place)
            elif value is None:
                other = None
            else:
                continue
        part.replace_all_uses_with(other)
        rewriter.erase_unused([part])


def _takes_one_per_row(node: fx.Node) -> bool:
    """Returns whether an op indexes one place in each row, as `x[arange(len(x)), columns]` does."""
    table, indices = shape_of(node.args[0]), aot.argument(node, "indices")
    if len(table) < 2 or [shape_of(index) for index in indices] != [table[:1]] * 2:
        return False
    rows, columns = indices
    counts = name_of(rows) in ("arange", "iota") and columns.meta["val"].dtype is torch.int64
    return counts and not aot.argument(rows, "start") and aot.argument(rows, "step") in (None, 1)


def replace_op(rewriter: GraphRewriter, node: fx.Node, function: Any) -> None:
    """Replaces an op by those that `function` runs on its arguments, if the layouts agree."""
    joint, inputs = rewriter.joint, node.all_input_nodes

    def run(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        result = function(*args, **kwargs)
        return list(result) if isinstance(result, tuple) else [result]

    with rewriter.fake_mode_scope():
        pieces = aot.make_fx(run, _PIECES)(*(arg.meta["val"] for arg in inputs)).graph
    pieces.eliminate_dead_code()
    made: Any = pieces.output_node().args[0]
    if [layout_of(each.meta["val"]) for each in made] != list(map(layout_of, values_of(node))):
        return
    copies = dict(zip(pieces.find_nodes(op="placeholder"), inputs, strict=True))
    with rewriter.graph.inserting_before(node):
        made = rewriter.graph.graph_copy(pieces, copies)
    added = [copy for copy in copies.values() if copy not in inputs]
    for copy in added:
        copy.meta["stack_trace"] = node.meta.get("stack_trace")
        rewriter.adopt(copy, joint.annotations[node], backward=node not in joint.forward)
    for result in results_of(node):
        result.replace_all_uses_with(made[index_of(result)])
    rewriter.erase_unused([*added, node])


def layout_of(tensor: torch.Tensor) -> Any:
    """Returns a tensor's dtype, and the strides of its dimensions that have several elements."""
    strides = zip(shape_of(tensor), map(aot.expression, tensor.stride()), strict=True)
    return tensor.dtype, [size != 1 and stride for size, stride in strides]
