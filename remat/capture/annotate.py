"""Puts each op of a Dynamo graph to the policies, as eager PyTorch would dispatch it.

This runs before tracing, so that policies see ops before they are decomposed, and so that their
answers can be part of the cache key.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from remat._torch import (
    SAC_IGNORED_OPS,
    HigherOrderOperator,
    TorchDispatchMode,
    dynamo,
    is_view_op,
    signature,
    storage_id,
    tree_leaves,
)
from remat.capture.masks import drop_causal_masks
from remat.capture.regions import Region, dissolve_regions
from remat.capture.remap import FqnRemap
from remat.graph.annotations import SITE_KEY, Annotation, Site, source_line
from remat.graph.nodes import subgraphs
from remat.log import stage
from remat.policy.answers import CheckpointPolicy, Policy, ask, with_name
from remat.policy.fqn import FqnResolver
from remat.policy.naming import NAME_KEY
from remat.policy.rules import warn_unmatched

# These only wrap ordinary code, whose ops the policy sees as it does eagerly.
_TRANSPARENT = {
    "autograd_function_apply",
    "tag_activation_checkpoint",
    "wrap",
    "wrap_with_autocast",
    "wrap_with_set_grad_enabled",
}


class Annotator:
    """Prepares a graph in place, and makes a site for each node, whose number the node carries."""

    def __init__(
        self,
        gm: fx.GraphModule,
        inputs: Sequence[Any],
        policy: Policy | None,
        model: nn.Module | None,
        *,
        draws_as_eager: bool,
    ) -> None:
        self._gm, self._policy = gm, policy
        self._regions, self._paths = dissolve_regions(gm), FqnResolver(model, dynamo.frame_variable)
        self.may_need_gradients = _may_need_gradients(gm)
        drop_causal_masks(gm, keeps_draws=draws_as_eager)
        gm.graph.lint()
        self._annotations: dict[fx.Node, Annotation] = {}
        for node in gm.graph.nodes:
            around = self._regions.get(node, ())
            tag(node, len(self._annotations))
            self._annotations[node] = Annotation(
                module=self._paths.of_node(node),
                source=source_line(node),
                region=around[0].number if around else None,
                answer=CheckpointPolicy.PREFER_RECOMPUTE if around else None,
                folder=next((r.folder for r in reversed(around) if r.folder is not None), None),
            )
        self._names = {n: signature.input_name(n) for n in gm.graph.find_nodes(op="placeholder")}
        regional = (region.policy for around in self._regions.values() for region in around)
        policies = dict.fromkeys((policy, *regional) if self.may_need_gradients else ())
        self._policies = [each for each in policies if each is not None]
        self._is_whole = not dynamo.ends_in_graph_break(gm)
        with dynamo.scratch_fake_mode() as fake:
            asked = dynamo.concrete_inputs(gm, inputs) if self._policies else ()
            self._inputs = [fake(value) for value in asked]

    @stage("annotate")
    def sites(self, remap: FqnRemap) -> list[Site]:
        """Returns the sites, with the policies' answers for a call at this place in the model."""
        sites = {
            node: Site(
                annotation, [], node.target is torch.autograd.grad, self._names.get(node, "")
            )
            for node, annotation in self._annotations.items()
        }
        if self._policies:
            with dynamo.scratch_fake_mode() as fake:
                interpreter = _PolicyInterpreter(
                    self._gm, sites, self._regions, self._paths, self._policy, remap
                )
                interpreter.run(*map(fake, self._inputs))
        for each in self._policies if self._is_whole else ():
            warn_unmatched(each, self._paths.known() if each is self._policy else ())
        return list(sites.values())


def _may_need_gradients(gm: fx.GraphModule) -> bool:
    made = (dynamo.example_of(n) for n in gm.graph.nodes if n.op.startswith("call_"))
    return any(getattr(value, "requires_grad", False) for value in tree_leaves(list(made)))


def tag(node: fx.Node, site: int) -> None:
    """Gives a node, and all that is inside it, the number of its site."""
    node.meta["custom"] = {**node.meta.get("custom", {}), SITE_KEY: site}
    for body in subgraphs(node):
        for inner in body.nodes:
            tag(inner, site)


class _PolicyInterpreter(fx.Interpreter):
    """Runs a graph on fake tensors, and adds each op that it dispatches to its node's site."""

    def __init__(
        self,
        gm: fx.GraphModule,
        sites: dict[fx.Node, Site],
        regions: dict[fx.Node, tuple[Region, ...]],
        paths: FqnResolver,
        policy: Policy | None,
        remap: FqnRemap,
    ) -> None:
        super().__init__(gm)
        self.extra_traceback = False
        self._sites, self._regions, self._paths, self._policy = sites, regions, paths, policy
        self._remap = remap
        # The op that last wrote each storage. Holding the tensor keeps its id from being reused.
        self._writers: dict[int | None, tuple[Site, int, torch.Tensor]] = {}

    def run_node(self, n: fx.Node) -> Any:
        if (number := dynamo.traced_number(n)) is not None:
            return number
        if isinstance(n.target, HigherOrderOperator) and n.target.name() not in _TRANSPARENT:
            result = super().run_node(n)
            self._see(n, n.target, *self.fetch_args_kwargs_from_env(n), result)
            return result
        with _Recorder() as recorder:
            result = super().run_node(n)
        for call in recorder.calls:
            self._see(n, *call)
        return result

    def _see(self, node: fx.Node, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        site = self._sites[node]
        name = node.meta["custom"].get(NAME_KEY)
        regions = reversed(self._regions.get(node, ()))
        askable = [(r.policy, self._paths.within(node, r.depth, r.owner_type)) for r in regions]
        askable.append((self._policy, self._remap.path(site.annotation.module)))
        with torch.no_grad():
            answer = ask(askable, op, args, kwargs, result, name) or site.annotation.answer
        site.ops.append(replace(site.annotation, op=str(op), answer=answer))

        for tensor in tree_leaves(result):
            if not isinstance(tensor, torch.Tensor):
                continue
            if not is_view_op(op):
                self._writers[storage_id(tensor)] = site, len(site.ops) - 1, tensor
            elif name is not None and storage_id(tensor) in self._writers:
                writer, index, _ = self._writers[storage_id(tensor)]
                made = writer.ops[index]
                writer.ops[index] = replace(made, name=name, answer=with_name(made.answer, answer))


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in SAC_IGNORED_OPS:
            self.calls.append((func, args, kwargs or {}, result))
        return result
