"""Wraps the private state of eager autograd, and its border with Dynamo."""

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint as stock
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from remat._torch import OpOverload, inner_tensors, tree_leaves

F = TypeVar("F", bound=Callable[..., Any])

MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_ACCUMULATE_GRAD = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
MODULE_TABLES = (
    *("_parameters", "_buffers", "_modules", "_backward_hooks", "_backward_pre_hooks"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
)

children_of = operator.attrgetter("_modules")
forward_hooks_of = operator.attrgetter("_forward_hooks")
backward_id = torch._C._current_graph_task_id
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
current_node = torch._C._current_autograd_node
next_node_number = torch._C._autograd._get_sequence_nr
exec_group = torch._C._get_graph_exec_group
is_implicit_zero = torch.Tensor._is_zerotensor  # forward-mode autograd's, with no memory
_will_run = torch._C._will_engine_execute_node


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def push_mode_for_this_node(mode: Any) -> None:
    """Turns on a dispatch mode from a node's pre-hook. The engine turns it off once the node has run."""
    if mode not in _get_current_dispatch_mode_stack():
        torch._C._push_on_torch_dispatch_stack(mode)


def running_backward(thread: int) -> tuple[list[Any], list[torch.Tensor]]:
    """Returns the nodes that the running backward started from, and the tensors that it returns
    gradients for, as `autograd.grad` does. It has to have been called by this thread or by `thread`.

    The engine cannot say, once it has begun. It calls hooks in a thread of its own for each device.
    """
    for frame in (sys._getframe(), sys._current_frames().get(thread)):
        while frame is not None and frame.f_code is not _RUN_BACKWARD:
            frame = frame.f_back
        if frame is not None:
            given = frame.f_locals
            roots = [
                r.grad_fn if isinstance(r, torch.Tensor) else r.node for r in given["t_outputs"]
            ]
            wanted = () if given["kwargs"].get("accumulate_grad", True) else given["args"][3]
            return roots, [each for each in wanted if isinstance(each, torch.Tensor)]
    return [], []


def node_number(node: Any) -> int:
    return node._sequence_nr()


def is_compiled_node(node: Any) -> bool:
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


def compiled_node_behind(values: Iterable[object], first: int) -> Any:
    """Returns the compiled graph's node that made these, among the nodes from number `first` on."""
    pending = [value.grad_fn for value in values if isinstance(value, torch.Tensor)]
    while pending:
        if (node := pending.pop()) is None or is_leaf(node) or node_number(node) < first:
            continue
        if is_compiled_node(node):
            return node
        pending += [parent for parent, _ in node.next_functions]
    return None


def is_leaf(node: Any) -> bool:
    """Returns whether the node stores the gradient of a weight or an input."""
    return type(node) is _ACCUMULATE_GRAD


def post_accumulate_hooks(weight: torch.Tensor) -> dict[int, Any]:
    return weight._post_accumulate_grad_hooks or {}


def has_optimizer_hook(weight: torch.Tensor) -> bool:
    """Returns whether a hook, such as an optimizer in backward, runs once this has its gradient."""
    return bool(post_accumulate_hooks(weight)) or hasattr(weight, "_in_backward_optimizers")


def has_gradient_hook(weight: torch.Tensor) -> bool:
    return bool(weight._backward_hooks) or has_optimizer_hook(weight)


def is_passed_by(accumulator: Any) -> bool:
    """Returns whether the running backward has no use for this leaf's gradient."""
    with contextlib.suppress(RuntimeError):  # `autograd.grad` returns it
        return not _will_run(accumulator)
    return False


def will_run_unhooked(accumulator: Any) -> bool:
    """Returns whether the running backward stores this leaf's gradient, with no Python hook there."""
    try:
        if not _will_run(accumulator):
            return False
    except RuntimeError:  # `autograd.grad` returns it
        return False
    # Nothing lists a node's hooks, but a new one joins the table of the others.
    with accumulator.register_prehook(id) as before, accumulator.register_hook(id) as after:
        return len(before.hooks_dict_ref()) == len(after.hooks_dict_ref()) == 1


def is_unshared(tensor: torch.Tensor) -> bool:
    """Returns whether Python alone holds this tensor, and no other tensor has its memory."""
    if tensor._use_count() > 1:  # type: ignore[attr-defined]
        return False
    storage = tensor.untyped_storage()  # which is the second user
    return torch._C._storage_Use_Count(storage._cdata) <= 2


def saved_by(node: Any) -> list[Any]:
    """Returns what an autograd node holds for backward, without running an unpack hook."""
    saved = []
    for name in saved_names(node):
        with contextlib.suppress(RuntimeError):  # an earlier backward has freed it
            saved += [each.data for each in tree_leaves(getattr(node, name)) if each is not None]
    return [*saved, *tree_leaves(list(getattr(node, "__dict__", {}).values()))]


def saved_names(node: Any) -> list[str]:
    """Returns the attributes in which this kind of node saves tensors, such as `_raw_saved_self`."""
    return _saved_names(node.__class__)


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def result_bytes(node: Any, device: torch.device) -> list[int]:
    """Returns the size of each result of a node's forward op, or 0 for one that is not on `device`."""
    return [
        math.prod(each.shape) * each.dtype.itemsize
        if each.device == device and not each.is_nested_tensor
        else 0
        for each in node._input_metadata
    ]


def result_shapes(node: Any) -> list[list[int]]:
    return [each.shape for each in node._input_metadata if not each.is_nested_tensor]


def result_dtypes(node: Any) -> list[torch.dtype]:
    return [each.dtype for each in node._input_metadata]


def is_resharded(weight: torch.Tensor) -> bool:
    """Returns whether FSDP has freed the memory of this gathered weight."""
    return any(t.numel() and not t.untyped_storage().nbytes() for t in inner_tensors([weight]))


def can_hook_saved_tensors() -> bool:
    """Returns whether saved-tensor hooks work here. Under torch.func's transforms they do not."""
    enabled = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    return enabled and not torch._C._are_functorch_transforms_active()


def active_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def users_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Returns the innermost saved-tensor hooks that are not a checkpoint's."""
    hooks = active_hooks()
    return hooks and getattr(hooks[0], "_user_hooks", hooks)


def checkpoint_hooks(pack: Callable[..., Any], unpack: Callable[..., Any]) -> Any:
    """Makes hooks marked as a checkpoint's. From 2.14, a selective checkpoint objects to any others."""
    marked: Any = functools.partial(pack)
    marked._checkpoint_internal, marked._user_hooks = True, users_hooks()
    return torch.autograd.graph.saved_tensors_hooks(marked, unpack)


def save_input(tensor: torch.Tensor) -> Any:
    """Saves a tensor as an op would, through the active hooks. The result has `unpack()`."""
    make = getattr(torch._C._autograd, "_make_saved_tensor", None)  # not in 2.11
    return make(tensor, is_output=False) if make else _SavedByNode(tensor)


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor]) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        with torch._C._DisableTorchDispatch():
            return anchor.new_empty(0)


class _SavedByNode:
    def __init__(self, tensor: torch.Tensor) -> None:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.enable_grad():
            anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._result = _Save.apply(anchor, [tensor])

    def unpack(self) -> torch.Tensor:
        return self._result.grad_fn.saved_tensors[0]


def version(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # made under inference_mode
        return 0


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def detach(tensor: torch.Tensor, layout: Any = None) -> torch.Tensor:
    """Detaches a tensor and shares its version, which a plain detach does not in a dispatch mode.

    `layout` is a size, strides and offset to view its storage with.
    """
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach().as_strided(*layout) if layout else tensor.detach()


def has_memory(tensor: torch.Tensor) -> bool:
    """Returns whether a dense tensor's elements are stored."""
    is_stored = torch._C._has_storage(tensor) and not is_implicit_zero(tensor)
    return is_stored and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())


class _Touch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor


def writable_alias(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Returns a tensor with this one's memory, but a version and a history of its own."""
    with Unobserved():
        alias, anchor = tensor.data, torch.empty(0, device="cpu", requires_grad=True)
    return _Touch.apply(alias, anchor) if requires_grad else alias


def version_witness(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an empty tensor that shares the version counter of this one, and none of its memory."""
    witness = detach(tensor)
    witness.data = tensor.new_empty(0)
    return witness


def with_flags(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> torch.Tensor:
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)
    return tensor


def without_history(tensor: torch.Tensor) -> torch.Tensor:
    """Detaches a tensor if it has a history, bypassing dispatch modes where that is possible."""
    if type(tensor) is torch.nn.Parameter or not tensor.requires_grad:
        return tensor
    if type(tensor) is not torch.Tensor:
        return tensor.detach()
    with torch._C._DisableTorchDispatch():
        return tensor.detach()


class Unobserved:
    """Hides bookkeeping on plain tensors from autograd, and from the user's modes and policies."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards = (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowAutograd(),
        )
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)


def written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    given = [args[i] if i < len(args) else kwargs.get(name) for i, name in _written_arguments(op)]
    return given and [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]


@functools.lru_cache(maxsize=2048)
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    declared = enumerate(op._schema.arguments if isinstance(op, OpOverload) else ())
    return [(i, a.name) for i, a in declared if a.alias_info is not None and a.alias_info.is_write]


def stock_switches() -> tuple[bool | None, bool | None]:
    """Returns the `debug` and `early_stop` values that PyTorch's own context managers have set."""
    return stock._checkpoint_debug_enabled, stock._enable_checkpoint_early_stop


def stock_selection(forward: object, replay: object) -> tuple[Any, bool] | None:
    """Returns the arguments from which PyTorch made this pair of selective contexts, if it did."""
    if isinstance(forward, stock._CachingTorchDispatchMode):
        return forward.policy_fn, getattr(replay, "allow_cache_entry_mutation", False)
    return None


def is_tracing() -> bool:
    """Returns whether AOTAutograd is running this code, to study it or to record it."""
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FUNCTIONAL))
    return any(mode is not None for mode in modes)


def never_a_frame(function: F) -> F:
    """Marks a function that Dynamo may inline into a graph, but never compiles on its own."""
    return _skipped(function, callees=eval_frame._FrameAction.DEFAULT)


def hidden_from_dynamo(function: F) -> F:
    """Keeps Dynamo from a function and its callees. `torch.compiler.disable` would import Dynamo."""
    return _skipped(function, callees=eval_frame._FrameAction.SKIP)


def _skipped(function: F, callees: Any) -> F:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@never_a_frame
def dynamo_is_watching() -> bool:
    """Returns whether the caller is code that torch.compile has left to run eagerly."""
    return bool(eval_frame.get_eval_frame_callback())


def last_graph_break() -> str:
    reasons = sys.modules["torch._dynamo.utils"].graph_break_reasons
    return describe_graph_break(reasons[-1]) if reasons else "TORCH_LOGS=graph_breaks shows where"


def describe_graph_break(record: Any) -> str:
    frames = record.user_stack
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return record.reason.strip().splitlines()[0] + where


def unless_sharded(tables: Iterable[dict[str, Any]]) -> Iterable[dict[str, Any]]:
    """Returns those of the parameter dicts that hold no DTensor."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None:
        return tables
    return [table for table in tables if module.DTensor not in map(type, table.values())]


@contextlib.contextmanager
def autocast_cache(enabled: bool) -> Iterator[None]:
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(enabled)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
