"""Registers the ops that remat adds to the graphs that it emits."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from remat.errors import RematError


def define(
    run: Callable[..., Any],
    schema: str,
    fake: Callable[..., Any],
    *,
    name: str = "",
    layout: torch.Tag = torch.Tag.flexible_layout,
    batch_error: str = "",
) -> Any:
    """Returns a new op, named after `run`. Given a batch of gradients, it raises `batch_error`."""

    def refuse(*args: Any) -> NoReturn:
        raise RematError(batch_error)

    name = name or run.__name__.lstrip("_")
    torch.library.define(f"remat::{name}", schema, tags=[layout])
    torch.library.impl(f"remat::{name}", "default", run)
    torch.library.register_fake(f"remat::{name}", fake)
    if batch_error:
        torch.library.impl(f"remat::{name}", "Batched", refuse)
    return getattr(torch.ops.remat, name).default
