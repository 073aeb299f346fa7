"""Users' own Triton kernels, as they appear in a functional graph."""

import re
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_functional,
    triton_kernel_wrapper_mutation,
)

# The ways in which a kernel can depend on timing, or reach beyond the tensors that it is given.
_IMPURE = re.compile(
    r"\b(atomic_\w+|device_print|static_print|print|inline_asm\w*|extern_elementwise|pointer_type"
    r"|globaltimer|smid)\s*\("
)


def is_kernel_call(node: fx.Node) -> bool:
    """Returns whether a node is a functional kernel call, which yields a dict of what it writes."""
    return node.target is triton_kernel_wrapper_functional


def is_launch(node: fx.Node) -> bool:
    """Returns whether a node calls a kernel, also in the form that Inductor turns such a call into."""
    return is_kernel_call(node) or node.target is triton_kernel_wrapper_mutation


def kernel_of(node: fx.Node) -> Any:
    """Returns the function that `triton.jit` made, without any autotuner around it."""
    index: Any = node.kwargs["kernel_idx"]
    kernel: Any = kernel_side_table.get_kernel(index)
    while not hasattr(kernel, "src") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def written_operands(node: fx.Node) -> list[fx.Node]:
    """Returns the operands that the kernel's results start out as copies of."""
    given: Any = node.kwargs
    return [given["kwargs"][name] for name in given["tensors_to_clone"]]


def impurity(node: fx.Node) -> str | None:
    """Names what may keep a kernel from being a function of its arguments, or returns None."""
    kernel = kernel_of(node)
    if not hasattr(kernel, "src"):
        return "source that cannot be read"
    found = (_IMPURE.search(each.src) for each in _with_callees(kernel, set()))
    return next((match[1] for match in found if match), None)


def _with_callees(kernel: Any, seen: set[int]) -> Iterator[Any]:
    """Yields a kernel and its callees, but not Triton's own, whose impure ones are known by name."""
    if id(kernel) in seen or not hasattr(kernel, "src") or kernel.__module__.startswith("triton."):
        return
    seen.add(id(kernel))
    yield kernel
    closure = zip(kernel.fn.__code__.co_freevars, kernel.fn.__closure__ or (), strict=True)
    scope = kernel.fn.__globals__ | {name: cell.cell_contents for name, cell in closure}
    for path in set(re.findall(r"([\w.]+)\s*\(", kernel.src)):
        first, *attributes = path.split(".")
        callee = scope.get(first)
        for attribute in attributes:
            callee = getattr(callee, attribute, None)
        yield from _with_callees(callee, seen)
