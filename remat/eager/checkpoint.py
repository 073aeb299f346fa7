"""Checks the arguments of `checkpoint`, and sends each call down the eager or the compiled path."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.utils.checkpoint as stock

from remat._torch import autograd
from remat.eager.determinism import Check
from remat.eager.offload import HOST, Offloader
from remat.eager.region import Options, Region
from remat.eager.selective import CachingMode, selective_contexts
from remat.eager.switches import local
from remat.eager.traced import trace_region
from remat.offload.files import checked_folder
from remat.policy.answers import PolicyLike, as_policy
from remat.policy.fqn import call_with, owner_of
from remat.policy.source import user_line
from remat.versions import check_torch

_CHECKS: dict[str, Check] = {"default": "samples", "values": "values", "none": "none"}


@autograd.never_a_frame
def checkpoint(
    function: Callable[..., Any] | None = None,
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], tuple[Any, Any]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool | None = None,
    respect_saved_tensors_hooks: bool | None = None,
    policy: PolicyLike = None,
    offload_dir: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Any:
    """Calls `function(*args, **kwargs)`, and recomputes its activations in backward.

    Without `function`, returns a decorator. Under torch.compile the call becomes a region of the graph.

    Args:
        use_reentrant: True replays the whole function, where False stops at the last saved tensor.
        preserve_rng_state: Whether the replay draws the random numbers that forward drew.
        context_fn: Returns two context managers: one for forward, one for the replay.
        determinism_check: How the replay's saved tensors are compared with forward's. "default" takes
            shape, dtype, device and a sample of the values, "values" every value, "none" nothing.
        debug: Whether a mismatch lists the ops of both runs.
        early_stop: Whether the replay ends at the last saved tensor. By default it does.
        respect_saved_tensors_hooks: Whether what a policy saves goes through the caller's hooks.
        policy: Which ops to save after all: `policy(ctx, op, *args, **kwargs)`, or a list of ops.
        offload_dir: A folder for what the policy offloads, and for the region's inputs.
    """
    if context_fn is stock.noop_context_fn:
        context_fn = None
    settings: dict[str, Any] = {
        "use_reentrant": use_reentrant,
        "preserve_rng_state": preserve_rng_state,
        "context_fn": context_fn,
        "determinism_check": determinism_check,
        "debug": debug,
        "early_stop": early_stop,
        "respect_saved_tensors_hooks": respect_saved_tensors_hooks,
        "policy": policy,
        "offload_dir": offload_dir,
    }
    _validate(function, args, kwargs, settings)
    if function is None:
        as_policy(policy)
        _folder(offload_dir)
        return functools.partial(_decorate, settings)
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        return trace_region(function, args, kwargs, policy, context_fn, offload_dir)
    if autograd.dynamo_is_watching():
        return _run_after_graph_break(function, args, kwargs, settings)
    return _run(function, args, kwargs, **settings)


@autograd.never_a_frame
def _validate(function: Any, args: Any, kwargs: Any, settings: dict[str, Any]) -> None:
    if not callable(function) and (function is not None or args or kwargs):
        raise TypeError(
            f"checkpoint needs a function or module first, not a {type(function).__name__}: "
            "write checkpoint(block, x), not checkpoint(block(x))"
        )
    if settings["determinism_check"] not in _CHECKS:
        given = settings["determinism_check"]
        raise ValueError(f'determinism_check must be "default", "values" or "none", not {given!r}')
    if settings["context_fn"] is not None and not callable(settings["context_fn"]):
        raise TypeError("context_fn must be a function that returns two context managers")
    if settings["context_fn"] is not None and settings["policy"] is not None:
        raise ValueError("pass either policy or context_fn, not both")
    if settings["use_reentrant"] and settings["respect_saved_tensors_hooks"] is not None:
        raise ValueError("respect_saved_tensors_hooks needs use_reentrant=False")


def _decorate(settings: dict[str, Any], function: Callable[..., Any]) -> Callable[..., Any]:
    _validate(function, (None,), {}, settings)

    @functools.wraps(function, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(call_with, function, args, kwargs, **settings)

    return checkpointed


@autograd.hidden_from_dynamo
def _run_after_graph_break(function: Any, args: Any, kwargs: Any, settings: dict[str, Any]) -> Any:
    warnings.warn(
        f"remat: the region at {user_line()} runs eagerly because of a graph break "
        f"({autograd.last_graph_break()}). It still saves its memory.",
        stacklevel=2,
    )
    return _run(function, args, kwargs, **settings)


def _run(
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    *,
    use_reentrant: bool | None,
    preserve_rng_state: bool,
    context_fn: Callable[[], tuple[Any, Any]] | None,
    determinism_check: str,
    debug: bool,
    early_stop: bool | None,
    respect_saved_tensors_hooks: bool | None,
    policy: PolicyLike,
    offload_dir: Any,
) -> Any:
    check_torch()
    folder = _folder(offload_dir)
    if function is call_with:
        function, args, kwargs = args
    if not autograd.can_hook_saved_tensors():
        warnings.warn(
            f"remat: the region at {user_line()} saves no memory, because saved-tensor hooks are "
            "not available here, as under torch.func's transforms.",
            stacklevel=3,
        )
        return function(*args, **kwargs)
    stock_debug, stock_early_stop = autograd.stock_switches()
    check = _CHECKS[determinism_check]
    options = Options(
        preserve_rng_state=preserve_rng_state,
        check="metadata" if check == "samples" and not preserve_rng_state else check,
        debug=_first_given(local.debug, stock_debug, debug),
        early_stop=_first_given(early_stop, local.early_stop, stock_early_stop, not use_reentrant),
        offloads_inputs=folder is not None,
    )
    forward, replay = _contexts(policy, context_fn)
    if not isinstance(forward, CachingMode):
        options = replace(options, has_own_context=True) if context_fn else options
        region = Region(function, args, kwargs, options, replay, Offloader(folder))
        return region.forward(args, kwargs, forward)

    cache = forward.cache
    cache.root, cache.offloader.folder, cache.sees_saves = owner_of(function, args), folder, True
    cache.hooks = autograd.active_hooks() if respect_saved_tensors_hooks else None
    cache.warn_of_hooks = respect_saved_tensors_hooks is None and autograd.users_hooks() is not None
    region = Region(function, args, kwargs, options, replay, cache.offloader, cache)
    return region.forward(args, kwargs, forward)


def _folder(offload_dir: Any) -> str | None:
    return "" if offload_dir is HOST else checked_folder(offload_dir)


def _contexts(policy: PolicyLike, context_fn: Callable[[], Any] | None) -> tuple[Any, Any]:
    if context_fn is None:
        if policy is not None or local.selections:  # an enclosing region's policy reaches in
            return selective_contexts(as_policy(policy))
        return contextlib.nullcontext(), contextlib.nullcontext()
    contexts = context_fn()
    if not isinstance(contexts, (tuple, list)) or len(contexts) != 2:
        raise TypeError(f"context_fn must return two context managers, not {contexts!r}")
    arguments = autograd.stock_selection(*contexts)
    return selective_contexts(*arguments) if arguments else (contexts[0], contexts[1])


def _first_given(*choices: bool | None) -> bool:
    return next(bool(choice) for choice in choices if choice is not None)
