"""PyTorch's selective checkpointing, as it tags the nodes of a graph that is being traced."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint as stock

from remat._torch import SAC_IGNORED_OPS, TorchDispatchMode


def tagging_contexts(policy: Callable[..., Any]) -> tuple[Any, Any]:
    """Returns contexts that ask the policy once, after each op. 2.11's would ask before, and twice."""
    if hasattr(stock.SelectiveCheckpointContext(is_recompute=False), "op_output"):
        return stock.create_selective_checkpoint_contexts(policy)
    forward, replay = stock.create_selective_checkpoint_contexts([])
    return _AskingAfterwards(policy, forward), replay


def traced_node(tensor: torch.Tensor) -> torch.fx.Node | None:
    """Returns the node that stands for `tensor` in the graph that AOTAutograd is tracing, if any."""
    tracer = _tracer()
    if tracer is None:
        return None
    from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
    from torch.fx.experimental.proxy_tensor import get_proxy_slot

    slot = get_proxy_slot(mb_unwrap_functional_tensor(tensor), tracer, None)
    return None if slot is None else slot.proxy.node


def _tracer() -> Any:
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return getattr(mode, "tracer", None)


class _AskingAfterwards(TorchDispatchMode):
    def __init__(self, policy: Callable[..., Any], inner: TorchDispatchMode) -> None:
        super().__init__()
        self._policy, self._inner = policy, inner

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        traced = tracer.graph.nodes if (tracer := _tracer()) else []
        before = len(traced)
        result = self._inner.__torch_dispatch__(func, kinds, args, kwargs)
        if func not in SAC_IGNORED_OPS:
            tag = self._policy(types.SimpleNamespace(op_output=result), func, *args, **kwargs or {})
            for node in itertools.islice(reversed(traced), len(traced) - before):
                node.meta["recompute"] = tag
        return result
