"""Names for tensors, so that a policy can pick one out."""

from __future__ import annotations

import threading

import torch
import torch.fx.traceback

from remat._torch.tagging import traced_node

NAME_KEY = "remat_name"


class _Naming(threading.local):
    name: str | None = None


_naming = _Naming()


def checkpoint_name(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Return `tensor` under a name, without a copy.

    A policy sees one `aten.alias` op with `ctx.name` set, and its answer is for the tensor.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"checkpoint_name names a tensor, not a {type(tensor).__name__}")
    if not isinstance(name, str):
        raise TypeError(f"the name must be a str, not {name!r}")
    if torch.compiler.is_dynamo_compiling():
        with torch.fx.traceback.annotate({NAME_KEY: name}):
            return torch.ops.aten.alias.default(tensor)
    _naming.name = name
    try:
        alias = torch.ops.aten.alias.default(tensor)
    finally:
        _naming.name = None
    if (node := traced_node(alias)) is not None:
        node.meta["custom"] = {**node.meta.get("custom", {}), NAME_KEY: name}
    return alias


def name_being_given() -> str | None:
    """Returns the name that an eager `checkpoint_name` is giving in this thread, if one is."""
    return _naming.name
