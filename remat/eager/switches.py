"""Per-thread settings and state."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch


class _Local(threading.local):
    debug: bool | None = None
    early_stop: bool | None = None
    recomputing: bool = False
    run_part: Any = None  # what `auto_checkpoint` runs the children of the present block with
    on_save: Any = None  # is told of each tensor that autograd saves in a region
    last_region: Any = None  # a weak reference
    selections: tuple[Any, ...] = ()  # of the selective regions now in forward, outermost first


local = _Local()


@contextlib.contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    before = getattr(local, name)
    setattr(local, name, value)
    try:
        yield
    finally:
        setattr(local, name, before)


def set_checkpoint_debug_enabled(enabled: bool | None) -> contextlib.AbstractContextManager[None]:
    """Overrules `debug=` for the regions that this thread starts inside the block."""
    return setting("debug", enabled)


def set_checkpoint_early_stop(enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Sets the default of `early_stop=` for the regions that this thread starts inside the block."""
    return setting("early_stop", enabled)


def is_recomputing() -> bool:
    """Returns whether a region is being replayed. A hook can use it to act only once per step.

    Compiled code never reruns Python, so there it is always False.
    """
    return not torch.compiler.is_dynamo_compiling() and local.recomputing
