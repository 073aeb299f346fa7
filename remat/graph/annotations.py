"""Where each node of a joint graph came from, and what the policy said of it."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from remat._torch import SAC_IGNORED_OPS, HigherOrderOperator, OpOverload, aot, signature
from remat.graph import nodes
from remat.policy.answers import MUSTS, RUNS_ONCE, Answer, Policy, ask, with_name
from remat.policy.fqn import textual_path
from remat.policy.naming import NAME_KEY
from remat.policy.source import LIBRARIES

SITE_KEY = "remat_site"

_FRAME = re.compile(r'File "(.+)", line (\d+)')


@dataclass(frozen=True)
class Annotation:
    """Where an op is in the user's model, and what the policy said of it."""

    op: str = ""
    module: str = ""
    source: str = ""  # the user's file and line
    name: str | None = None
    region: int | None = None  # the outermost checkpointed region around it
    answer: Answer = None
    folder: str | None = None  # of a region that offloads its inputs, or "" for the host's memory
    input_folder: str | None = None  # the same, of a region that this is an input of


@dataclass
class Site:
    """One call in the user's code, and the ops that it dispatched, in order."""

    annotation: Annotation
    ops: list[Annotation]
    is_backward: bool = False  # whether it is a call of `autograd.grad`
    input_name: str = ""  # if it is one of the graph's inputs, as the user's code has it


Annotations: TypeAlias = defaultdict[fx.Node, Annotation]


def source_line(node: fx.Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(LIBRARIES)]
    return ":".join(outside[-1]) if outside else ""


def propagate_annotations(
    graph: fx.Graph,
    sites: Sequence[Site],
    is_forward: Callable[[fx.Node], bool] = aot.traced_in_forward,
) -> Annotations:
    """Gives each traced node the annotation of the eager op that it is a piece of."""
    pieces = defaultdict(list)
    annotations: Annotations = defaultdict(Annotation)
    for node in graph.nodes:
        site = node.meta.get("custom", {}).get(SITE_KEY)
        if node.op != "call_function":
            continue
        if site is None or not is_forward(node):
            shared = Annotation() if site is None else sites[site].annotation
            annotations[node] = replace(shared, op=_traced_op(node), answer=None)
        elif not nodes.is_part(node):
            pieces[site].append(node)
    names = [site.input_name for site in sites if site.input_name]
    for node in graph.find_nodes(op="placeholder"):
        if (position := signature.input_position(node)) is not None and position < len(names):
            annotations[node] = Annotation(name=names[position])
    for site, found in pieces.items():
        annotations.update(_align(found, sites[site]))
    for node in graph.nodes:
        if nodes.is_part(node):
            annotations[node] = annotations[nodes.first_input(node)]
        elif annotations[node].answer is None and "ac_graph_id" in node.meta:
            annotations[node] = _with_stock_tag(annotations[node], node)
    return annotations


def _align(pieces: list[fx.Node], site: Site) -> dict[fx.Node, Annotation]:
    """Matches nodes to the site's ops by name and order. Tracing may swap an op for others."""
    matched: dict[fx.Node, int] = {}
    position, previous = -1, None
    for node in pieces:
        identity = _stem(_traced_op(node)), node.meta.get("seq_nr")
        same = [i for i, op in enumerate(site.ops) if _stem(op.op) == identity[0]]
        if same:
            decomposed = node.target is not node.meta.get("original_aten")
            if not (decomposed and identity == previous):
                position = next((i for i in same if i > position), same[-1])
            matched[node], previous = position, identity
    taken = set(matched.values())
    swapped = [op for i, op in enumerate(site.ops) if i not in taken] or site.ops
    stand_in = max(reversed(swapped), key=_precedence, default=site.annotation)
    others = {node: replace(stand_in, op=_traced_op(node)) for node in pieces}
    return others | {node: site.ops[position] for node, position in matched.items()}


def _precedence(annotation: Annotation) -> tuple[bool, bool, bool]:
    return annotation.answer in RUNS_ONCE, annotation.answer in MUSTS, annotation.answer is not None


def _traced_op(node: fx.Node) -> str:
    if node.target is torch.ops.higher_order.with_effects:
        return str(node.args[1])
    return str(node.meta.get("original_aten") or node.target)


def _stem(op: str) -> str:
    """Returns the part of a name that `aten.add_.Tensor` and `aten.add.Tensor` have in common."""
    return re.sub(r"^\w+\._?|(_legit)?(_functional|_no_training)?_?(\.\w+)?$", "", op)


def ask_about_graph(graph: fx.Graph, policy: Policy | None) -> Annotations:
    """Annotates a joint graph that came without Dynamo's, by asking about the traced ops."""
    annotations: Annotations = defaultdict(Annotation)
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if nodes.is_part(node):
            annotations[node] = annotations[nodes.first_input(node)]
            continue
        stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
        module = textual_path([path for path, _ in stack.values()])
        annotation = Annotation(str(node.target), module, source_line(node))
        if aot.traced_in_forward(node):
            annotation = replace(annotation, name=node.meta.get("custom", {}).get(NAME_KEY))
            annotation = replace(annotation, answer=_ask_about_node(policy, node, annotation))
        annotations[node] = _with_stock_tag(annotation, node)
        if annotation.name is not None:
            producer = nodes.producer_of(nodes.base_of(node))
            for made in (producer, *nodes.parts(producer)):
                answer = with_name(annotations[made].answer, annotation.answer)
                annotations[made] = replace(annotations[made], name=annotation.name, answer=answer)
    return annotations


def _ask_about_node(policy: Policy | None, node: fx.Node, annotation: Annotation) -> Answer:
    is_op = isinstance(node.target, (OpOverload, HigherOrderOperator))
    if policy is None or not is_op or node.target in SAC_IGNORED_OPS:
        return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
    asked = [(policy, annotation.module)]
    return ask(asked, node.target, args, kwargs, node.meta.get("val"), annotation.name)


def _with_stock_tag(annotation: Annotation, node: fx.Node) -> Annotation:
    """Honours the tags that PyTorch's own `checkpoint` leaves on a region's nodes."""
    region, tag = node.meta.get("ac_graph_id"), node.meta.get("recompute")
    if region is None and tag is None:
        return annotation
    answer = with_name(annotation.answer, tag or CheckpointPolicy.PREFER_RECOMPUTE)
    region = None if region is None else -1 - region  # apart from remat's own numbers
    answer = answer if aot.traced_in_forward(node) else None
    return replace(annotation, region=region, answer=answer)
