"""Makes fake CPU tensors trace as CUDA's would, on a machine that has no GPU.

Autograd cannot take fake CUDA tensors there. But the two devices' graphs differ in only a few choices:
the attention kernel, and which ops autocast widens. Those are made here as on CUDA. The overrides live
in the Python dispatcher, which only tracing uses, and they apply to one thread for as long as
`remat.explain` runs.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher

from remat._torch import OpOverload, aot, tree_map_only

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256
_ALIGNMENT = 8  # of a head's width, and of a mask's rows


def autocast_dtype() -> torch.dtype | None:
    """Returns the dtype of the autocast that the caller is in, for either device.

    With no GPU, `torch.autocast("cuda", ...)` switches itself off. It still sets its dtype, which
    gives it away unless that dtype is the default.
    """
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    return torch.bfloat16 if torch.get_autocast_dtype("cuda") is torch.bfloat16 else None


@contextlib.contextmanager
def tracing_as_on_cuda(widened: Iterable[Any]) -> Iterator[None]:
    """Applies the overrides. CUDA's autocast, unlike the CPU's, runs `widened` ops in float32."""
    overloads = (getattr(packet, name) for packet in widened for name in packet.overloads())
    kernels: dict[OpOverload, Callable[..., Any]] = {
        op: functools.partial(_in_float32, op) for op in overloads if _is_dispatched(op)
    }
    kernels[aten.scaled_dot_product_attention.default] = _attention
    dtype = autocast_dtype()
    with contextlib.ExitStack() as stack:
        for op, kernel in kernels.items():
            stack.enter_context(_overridden(op, DispatchKey.AutogradCPU, kernel))
        loss = aten.cross_entropy_loss.default  # which only the CPU's autocast widens as a whole
        stack.enter_context(_overridden(loss, DispatchKey.AutocastCPU, _decomposing(loss)))
        stack.enter_context(_cuda_autocast_on_the_cpu())
        stack.enter_context(torch.autocast("cpu", dtype, enabled=dtype is not None))
        yield


def with_overrides() -> contextlib.AbstractContextManager[Any]:
    """Lets the overrides apply to code that runs on fake tensors without being traced."""
    return enable_python_dispatcher()


def _is_dispatched(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and not aot.is_mutable(op)


@contextlib.contextmanager
def _overridden(op: OpOverload, key: DispatchKey, kernel: Callable[..., Any]) -> Iterator[None]:
    """Replaces an op's kernel for this thread. `kernel` gets the original as its first argument."""
    op._dispatch_cache.clear()
    found, thread = op._get_dispatch(key), threading.get_ident()
    stock = found if callable(found) else functools.partial(op._op_dk, found)

    def run(*args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread
        return kernel(stock, *args, **kwargs) if is_ours else stock(*args, **kwargs)

    try:
        with mock.patch.dict(op.py_kernels, {key: run}):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


def _decomposing(op: OpOverload) -> Callable[..., Any]:
    return lambda stock, *args, **kwargs: op.decompose(*args, **kwargs)


def _cuda_autocast_on_the_cpu() -> contextlib.AbstractContextManager[Any]:
    stock, thread = torch.autocast.__init__, threading.get_ident()

    @functools.wraps(stock)
    def init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda" and threading.get_ident() == thread:
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        stock(self, device_type, dtype, *args, **kwargs)

    return mock.patch.object(torch.autocast, "__init__", init)


def _in_float32(op: OpOverload, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.is_autocast_enabled("cpu") and aot.by_name(op, args, kwargs).get("dtype") is None:
        args = tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype in _HALVES else t, args)
    return stock(*args, **kwargs)


def _attention(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Chooses flash attention, else the memory-efficient kernel, and else plain matmuls."""
    given = aot.by_name(aten.scaled_dot_product_attention.default, args, kwargs)
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    options = {name: given[name] for name in ("dropout_p", "is_causal", "scale")}
    width, backends = query.shape[-1], torch.backends.cuda
    is_batched = query.dim() == key.dim() == 4 and len(query) == len(key)
    is_square = not given["is_causal"] or query.shape[-2] == key.shape[-2]
    suits_flash = query.dtype in _HALVES and width == value.shape[-1] <= _WIDEST_FLASH_HEAD
    if is_batched and is_square and suits_flash and mask is None and backends.flash_sdp_enabled():
        return aten._scaled_dot_product_flash_attention(query, key, value, **options)[0]
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    suits_efficient = is_batched and query.shape[1] == key.shape[1] and width % _ALIGNMENT == 0
    is_enabled = backends.mem_efficient_sdp_enabled()
    if suits_efficient and query.dtype is not torch.float64 and is_enabled:
        bias = None if mask is None else _aligned(mask).expand(*query.shape[:-1], key.shape[-2])
        kernel = aten._scaled_dot_product_efficient_attention
        return kernel(query, key, value, bias, torch.is_grad_enabled(), **options)[0]
    math = aten._scaled_dot_product_attention_math
    return math(query, key, value, mask, **options, enable_gqa=given["enable_gqa"])[0]


def _aligned(mask: torch.Tensor) -> torch.Tensor:
    padding = -mask.shape[-1] % _ALIGNMENT
    return F.pad(mask, (0, padding))[..., : mask.shape[-1]] if padding else mask
