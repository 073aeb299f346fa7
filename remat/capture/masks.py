"""Replaces attention masks that are causal, or that mask nothing, by attention's own `is_causal`.

Such a mask has length x length elements, and rules out the fastest kernels. Traced code builds one
where eager code would look at a value and skip it. Only a mask that follows from sizes alone is
replaced, and only if `formulas` proves what it holds for every size that the graph will be run with.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from remat._torch import dynamo, storage_id, tree_leaves
from remat.capture.formulas import Formulas, Pattern

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def drop_causal_masks(gm: fx.GraphModule, *, keeps_draws: bool) -> None:
    """Rewrites a graph of Dynamo's in place. The ops that built a dropped mask become dead code.

    With `keeps_draws`, attention with dropout stays on the kernel that eager code would have run, since
    each kernel draws different random numbers.
    """
    calls = [node for node in gm.graph.nodes if node.target is F.scaled_dot_product_attention]
    calls = [call for call in calls if type(dynamo.example_of(call)) is dynamo.FakeTensor]
    masked = [call for call in calls if isinstance(_arguments(call).get("attn_mask"), fx.Node)]
    sized = _made_from_sizes(gm.graph) if masked else set()
    masked = [call for call in masked if _arguments(call)["attn_mask"] in sized]
    patterns = _patterns(masked, sized) if masked else {}
    for call, pattern in patterns.items():
        arguments = _arguments(call)
        mask = arguments.pop("attn_mask")
        if arguments.get("is_causal") or not _adds_no_dimension(call):
            continue
        # Eagerly, transformers builds no such mask either.
        is_eager_too = "masking_utils.py" not in (mask.meta.get("stack_trace") or "")
        if keeps_draws and is_eager_too and arguments.get("dropout_p"):
            call.target = _attention_without_flash
        call.args, call.kwargs = (), arguments | {"is_causal": pattern is Pattern.CAUSAL}
    if patterns:
        gm.recompile()


def _attention_without_flash(**arguments: Any) -> torch.Tensor:
    """Runs attention as if it had a mask: flash is the only GPU kernel that a mask rules out."""
    was_enabled = torch.backends.cuda.flash_sdp_enabled()
    torch.backends.cuda.enable_flash_sdp(False)
    try:
        return F.scaled_dot_product_attention(**arguments)
    finally:
        torch.backends.cuda.enable_flash_sdp(was_enabled)


def _arguments(call: fx.Node) -> dict[str, Any]:
    return dict(zip(_PARAMETERS, call.args, strict=False)) | dict(call.kwargs)


def _adds_no_dimension(call: fx.Node) -> bool:
    """Returns whether the result has the queries' batch. A mask with a larger one would broadcast it."""
    query, result = dynamo.example_of(_arguments(call)["query"]), dynamo.example_of(call)
    return repr(query.shape[:-1]) == repr(result.shape[:-1])


def _made_from_sizes(graph: fx.Graph) -> set[fx.Node]:
    """Returns the nodes that read no input's contents."""
    sized: set[fx.Node] = set()
    for node in graph.nodes:
        is_call = node.op in ("call_function", "call_method")
        is_factory = node.op == "call_method" and str(node.target).startswith("new_")
        reads = node.all_input_nodes[1:] if is_factory else node.all_input_nodes
        is_size = isinstance(dynamo.example_of(node), torch.SymInt)
        if is_size or (is_call and sized.issuperset(reads)):
            sized.add(node)
    return sized


def _patterns(calls: list[fx.Node], sized: set[fx.Node]) -> dict[fx.Node, Pattern]:
    """Runs the code that builds the masks again, on fake tensors, and follows what it computes."""
    masks = {call: _arguments(call)["attn_mask"] for call in calls}
    builders = _with_what_touches(masks.values(), sized)
    values: dict[fx.Node, Any] = {}
    found = {}
    with dynamo.example_of(calls[0]).fake_mode, Formulas() as formulas:
        for node in sorted({*builders, *calls}):
            if node in builders:
                values[node] = dynamo.run_on_fakes(node, values)
            else:
                arguments = _arguments(node)
                lengths = (dynamo.example_of(arguments[n]).shape[-2] for n in ("query", "key"))
                found[node] = formulas.pattern(values[masks[node]], *lengths)
    # An op that was left out here may have written to a tensor, which its version shows.
    stale = {node for node in builders if dynamo.has_another_version(node, values[node])}
    return {
        call: pattern
        for call, pattern in found.items()
        if pattern and not (stale and stale & _with_what_touches([masks[call]], sized))
    }


def _with_what_touches(masks: Iterable[fx.Node], sized: set[fx.Node]) -> set[fx.Node]:
    """Returns these nodes, those that share their memory, and all that those are made from."""
    sharers: dict[int | None, list[fx.Node]] = {}
    for node in sized:
        for storage in _storages(node):
            sharers.setdefault(storage, []).append(node)
    found: set[fx.Node] = set()
    pending = list(masks)
    while pending:
        node = pending.pop()
        if node in sized and node not in found:
            found.add(node)
            if not isinstance(dynamo.example_of(node), torch.SymInt):
                pending += node.all_input_nodes
            pending += [each for storage in _storages(node) for each in sharers[storage]]
    return found


def _storages(node: fx.Node) -> list[int | None]:
    values = tree_leaves(dynamo.example_of(node))
    return [storage_id(value) for value in values if isinstance(value, torch.Tensor)]
