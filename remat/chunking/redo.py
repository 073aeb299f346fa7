"""Makes early gradients exact in a graph that has more outputs than its loss, such as logits.

Forward takes the gradients for a tangent of one on the loss, and of zero on the other outputs. Backward
begins with an op that checks that guess. If it was wrong, the op runs the same loop again on the real
tangents, over the early gradients and so in no more memory.
"""

from dataclasses import replace

import torch
from torch import fx

from remat._torch import aot
from remat.chunking.linear import EarlyGradients
from remat.chunking.loop import parse
from remat.chunking.regions import LoopGroup, index_of
from remat.chunking.rewriter import GraphRewriter
from remat.chunking.run import redo_op_of
from remat.graph import nodes
from remat.graph.annotations import Annotation
from remat.policy.answers import CheckpointPolicy

aten = torch.ops.aten

REDOES_KEY = "remat_redoes"  # on the op that checks the guess


def add_redo(
    rewriter: GraphRewriter, loop: fx.Node, group: LoopGroup, early: EarlyGradients
) -> bool:
    """Adds the check, and scales the loop's gradients by its result. Returns whether that can be."""
    joint, tangents = rewriter.joint, {early.one: early.tangent, **early.zeros}
    guessed = sorted(nodes.descendants(tangents, within=joint.forward - {loop}))
    results = {index_of(part): part for part in loop.users}
    is_kept = any(
        joint.annotations[n].answer is CheckpointPolicy.MUST_RECOMPUTE for n in loop.users
    )
    if is_kept or any(user not in joint.forward for node in guessed for user in node.users):
        return False
    gradients = [results[i] if t in early.scaled else None for i, t in enumerate(group.results)]
    after = sorted(nodes.descendants(filter(None, gradients), within=joint.forward))
    operands, sizes, *_ = loop.args
    loop.update_arg(2, _with_absent_operands(loop, early))

    with rewriter.graph.inserting_before(start := rewriter.start_of_backward()):
        for node in (node for node in guessed if node not in tangents):
            tangents[node] = rewriter.graph.node_copy(node, lambda arg: tangents.get(arg, arg))
            rewriter.adopt(tangents[node], joint.annotations[node], backward=True)
        real = [tangents.get(operand, operand) for operand in operands]  # type: ignore[union-attr,arg-type]
        arguments = real, sizes, *loop.args[2:], gradients, early.tangent, [*early.zeros.values()]
        op = redo_op_of(loop.target)  # type: ignore[arg-type]
        redo = rewriter.call(op, *arguments, annotation=Annotation(), backward=True)
        for node in after:
            if node in gradients:
                place = {"annotation": joint.annotations[node], "backward": True}
                scaled = rewriter.call(aten.mul.Tensor, node, redo, **place)  # type: ignore[arg-type]
                node.replace_all_uses_with(scaled, lambda user: user not in (redo, scaled))  # noqa: B023
            else:
                start.prepend(node)
                joint.forward.remove(node)
                joint.needs_tangent.add(node)

    ports = parse(str(loop.args[2])).operands
    given = zip(operands, ports, strict=True)  # type: ignore[arg-type]
    loop.update_arg(0, [None if port.may_be_absent else operand for operand, port in given])
    rewriter.erase_unused(early.zeros)
    loop.meta[nodes.ONCE_KEY] = redo.meta[nodes.ONCE_KEY] = "backward may write to it"
    redo.meta[REDOES_KEY] = True
    aot.fix_operand_strides(loop)
    aot.fix_operand_strides(redo)
    return True


def _with_absent_operands(node: fx.Node, early: EarlyGradients) -> str:
    """Returns the loop's text, with a mark on each operand of zeros that need not exist whole."""
    loop = parse(aot.argument(node, "description"))
    operands = [
        replace(port, may_be_absent=operand in early.zeros and port.axis is not None)
        for operand, port in zip(aot.argument(node, "operands"), loop.operands, strict=True)
    ]
    return str(replace(loop, operands=operands))
