"""Slices a loss head across its classes, such as a vocabulary, where it has few tokens.

Each slice of the tokens reads all of the head's weight and adds to all of its gradient, which is slow if
slices are thin. A tile of the classes touches only its own part of both. Its price is one more matmul:
forward keeps a running log-sum-exp, and backward makes the logits again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from remat import ops
from remat._torch import OpOverload, aot
from remat.chunking.axis import Axis, operands_of, shape_of
from remat.chunking.decompose import decompose, layout_of, replace_op
from remat.chunking.regions import ChunkRegion
from remat.chunking.rewrite import rewrite
from remat.chunking.rewriter import GraphRewriter
from remat.chunking.rules import name_of, reduced_dims
from remat.graph import nodes
from remat.graph.joint import JointGraph
from remat.ops import Trait

aten, prims = torch.ops.aten, torch.ops.prims

_FEW_TOKENS = 4  # times the head's width, so that the logits are at most so many times its weight


def tiled(joint: JointGraph, loop_op: OpOverload) -> tuple[GraphRewriter, int] | None:
    """Returns the graph with its widest logits tiled, and their elements, if that can be done."""
    logits = filter(None, map(_normalized_by, joint.graph.nodes))
    width = max(map(nodes.numel, logits), default=0)
    weights = map(nodes.numel, joint.graph.find_nodes(op="placeholder"))
    if not 0 < width <= _FEW_TOKENS * max(weights):
        return None
    rewriter = GraphRewriter(joint)
    decompose(rewriter, width)
    for change in (_expose_log_sum, _spread_by_comparing, _pick_by_summing, _sum_before_shifting):
        for node in list(rewriter.graph.nodes):
            if node.users and width in map(nodes.numel, operands_of(node)):
                change(rewriter, node)
    found = False
    while total := next(_log_sums(rewriter, width), None):
        source = nodes.first_input(total)
        [dim] = reduced_dims(total, len(shape_of(source)))
        region = ChunkRegion(rewriter, source, Axis(dim), width)
        if not _is_worth_tiling(region, total):
            return None
        rewrite(region, loop_op)
        found = True
    return (rewriter, width) if found else None


def _is_worth_tiling(region: ChunkRegion, total: fx.Node) -> bool:
    """Returns whether the loops read a weight in tiles, and keep the logits from existing whole."""
    if total not in region.mappings or region.is_too_long or region.margin:
        return False
    groups, shape = region.groups()[0], shape_of(total.args[0])
    sliced = (nodes.base_of(t) for group in groups for t, axis in group.operands if axis)
    has_weight = any(_FEW_TOKENS * nodes.numel(tensor) >= region.width for tensor in sliced)
    whole = (tensor for group in groups for tensor in group.results)
    spares = not any(shape_of(t) == shape and t in region.rewriter.joint.forward for t in whole)
    return has_weight and spares and region.allows(groups)


def _log_sums(rewriter: GraphRewriter, width: int) -> Iterator[fx.Node]:
    for node in rewriter.graph.find_nodes(op="call_function", target=aten.logsumexp.default):
        if (logits := _normalized_by(node)) and nodes.numel(logits) == width:
            yield node


def _normalized_by(node: fx.Node) -> fx.Node | None:
    """Returns the logits whose log-sum-exp along one dimension an op takes, in whatever form."""
    if name_of(node) in ("_log_softmax", "logsumexp"):
        reduction, logits = node, nodes.first_input(node)
    elif shifted := _through(node, "log", "sum", "exp", "sub"):
        reduction, logits = nodes.first_input(node), nodes.first_input(shifted)
    else:
        return None
    is_exact = logits.meta["val"].dtype in (torch.float32, torch.float64)
    return logits if is_exact and len(reduced_dims(reduction, len(shape_of(logits)))) == 1 else None


def _through(node: Any, *names: str) -> fx.Node | None:
    """Follows first operands back through ops with these names, and returns the last of them."""
    for at, name in enumerate(names):
        node = node.args[0] if at else node
        if not isinstance(node, fx.Node) or name_of(node) != name or node.kwargs:
            return None
    return node


def _expose_log_sum(rewriter: GraphRewriter, node: fx.Node) -> None:
    """Writes a log-softmax as logits less their log-sum-exp, which a single loop can add up."""
    if not rewriter.may_slice(node):
        return
    if name_of(node) == "_log_softmax" and _normalized_by(node):
        replace_op(rewriter, node, lambda x, dim, _: x - x.logsumexp(dim, keepdim=True))
    elif name_of(node) == "_log_softmax_backward_data":
        replace_op(rewriter, node, lambda g, y, dim, _: g - y.exp() * g.sum(dim, keepdim=True))
    elif name_of(node) == "sum" and not node.kwargs:
        for log in list(node.users):
            if logits := _normalized_by(log):
                _undo_the_shift(rewriter, log, logits)


def _undo_the_shift(rewriter: GraphRewriter, log: fx.Node, logits: fx.Node) -> None:
    """Folds Inductor's `log(sum(exp(x - shift)))` with its reader, in which the shift cancels."""
    total, shifted = nodes.first_input(log), _through(log, "log", "sum", "exp", "sub")
    assert shifted is not None
    [dim], shift = reduced_dims(total, len(shape_of(logits))), shifted.args[1]
    if not isinstance(shift, fx.Node) or shape_of(shift) != _one_along(logits, dim):
        return
    keeps_dim = shape_of(log) == shape_of(shift)
    for user in [user for user in log.users if not user.kwargs]:
        is_softmax = name_of(user) == "sub" and keeps_dim and user.args == (shifted, log)
        addend = _through(user.args[-1], "squeeze")
        is_added_back = user.args == (log, shift) if keeps_dim else addend and shift in addend.args
        if is_softmax or (name_of(user) == "add" and is_added_back):
            with rewriter.calls_before(user) as call:
                new = call(aten.logsumexp.default, logits, [dim], keeps_dim)
                new = call(aten.sub.Tensor, logits, new) if is_softmax else new
            _replace(rewriter, user, new)


def _spread_by_comparing(rewriter: GraphRewriter, node: fx.Node) -> None:
    """Writes a scatter to one class for each token as a `where`, which any tile can do by itself."""
    if name_of(node) not in ("scatter", "scatter_add") or not _takes_one_class(rewriter, node):
        return
    base, dim, index, value = node.args
    if isinstance(value, fx.Node) and shape_of(value) != shape_of(index):
        return
    with rewriter.calls_before(node) as call:
        is_chosen = _is_chosen(call, base, dim, index)
        if ops.has(
            nodes.first_input(node).target, Trait.ZEROS
        ):  # which may be made like the logits
            base = _scalar(call, 0, node)
        if not isinstance(value, fx.Node):
            value = _scalar(call, value, node)
        if name_of(node) == "scatter_add":
            value = call(aten.add.Tensor, base, value)
        new = call(aten.where.self, is_chosen, value, base)
    _replace(rewriter, node, new)


def _pick_by_summing(rewriter: GraphRewriter, node: fx.Node) -> None:
    """Writes a gather of one class for each token as a masked sum, to which each tile adds.

    It is moved ahead of the ops that read a log-sum-exp, so that one loop takes both.
    """
    if name_of(node) != "gather" or not _takes_one_class(rewriter, node):
        return
    table, dim, index = nodes.first_input(node), aot.argument(node, "dim"), node.args[2]
    if nodes.numel(nodes.base_of(table)) < nodes.numel(table):
        return
    totals = rewriter.graph.find_nodes(op="call_function", target=aten.logsumexp.default)
    late, rank = nodes.descendants(totals), len(shape_of(table))
    from_the_end = rank - dim % rank

    def picked(tensor: fx.Node) -> fx.Node:
        if len(shape := shape_of(tensor)) < from_the_end or shape[-from_the_end] == 1:
            return tensor
        if tensor in late and (
            ops.is_pointwise(tensor.target) or ops.has(tensor.target, Trait.COPY)
        ):
            return call(tensor.target, *fx.node.map_arg(tensor.args, picked), **tensor.kwargs)
        masked = call(aten.where.self, is_chosen, tensor, _scalar(call, 0, tensor))
        return call(aten.sum.dim_IntList, masked, [dim], True)

    with rewriter.calls_before(node) as call:
        is_chosen = _is_chosen(call, table, dim, index)
        new = picked(table)
    _replace(rewriter, node, new)


def _sum_before_shifting(rewriter: GraphRewriter, node: fx.Node) -> None:
    """Writes label smoothing's sum of log-probabilities as a sum of logits, for the first loop."""
    if not (node.target is aten.sum.dim_IntList and (shifted := _through(node, "sum", "sub"))):
        return
    logits, total = shifted.args
    if not _through(total, "logsumexp") or shape_of(logits) != shape_of(shifted):
        return
    dims = reduced_dims(node, len(shape_of(logits)))
    count = shape_of(logits)[min(dims)]
    if len(dims) == 1 and isinstance(count, int) and shape_of(total) == _one_along(logits, *dims):
        with rewriter.calls_before(node) as call:
            sums = [call(node.target, each, *node.args[1:]) for each in (logits, total)]
            new = call(aten.sub.Tensor, sums[0], call(aten.mul.Tensor, sums[1], count))
        _replace(rewriter, node, new)


def _takes_one_class(rewriter: GraphRewriter, node: fx.Node) -> bool:
    table, dim, index = node.args[:3]
    is_plain = rewriter.may_slice(node) and not node.kwargs and node.meta["val"].is_floating_point()
    is_fixed = isinstance(shape_of(table)[dim], int)  # type: ignore[index]
    return is_plain and is_fixed and shape_of(index) == _one_along(table, dim)


def _is_chosen(call: Any, table: Any, dim: Any, index: Any) -> fx.Node:
    """Adds a mask of each token's class. The class is looked up, so that one out of range raises."""
    shape, device = shape_of(table), table.meta["val"].device
    options = {"dtype": torch.int64, "device": device, "requires_grad": False}
    classes = call(prims.iota.default, shape[dim], start=0, step=1, **options)
    along = [shape[dim] if at == dim % len(shape) else 1 for at in range(len(shape))]
    checked = call(aten.embedding.default, call(aten.view.default, classes, [-1, 1]), index)
    checked = call(aten.squeeze.dim, checked, -1)
    return call(aten.eq.Tensor, call(aten.view.default, classes, along), checked)


def _scalar(call: Any, number: Any, like: fx.Node) -> fx.Node:
    value = like.meta["val"]
    return call(aten.full.default, [], number, dtype=value.dtype, device=value.device)


def _one_along(tensor: Any, dim: Any) -> tuple[Any, ...]:
    shape = shape_of(tensor)
    return tuple(1 if at == dim % len(shape) else size for at, size in enumerate(shape))


def _replace(rewriter: GraphRewriter, old: fx.Node, new: fx.Node) -> None:
    """Replaces a node if the layouts agree, and erases whichever is then unused."""
    if layout_of(old.meta["val"]) == layout_of(new.meta["val"]):
        old.replace_all_uses_with(new)
    behind = nodes.ancestors((old, new), without=())
    rewriter.erase_unused(n for n in behind if rewriter.may_slice(n) and not nodes.is_part(n))
