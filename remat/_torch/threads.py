"""Reads the CPU's peak when tensors are also freed in other threads, such as gloo's."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C._profiler import _ExtraFields_Allocation
from torch.profiler import ProfilerActivity, profile


def peak_of_process(run: Callable[[], object]) -> int:
    """Returns the most that all threads hold, above what they held before, whenever `run` allocates.

    A profiler has events only for its own thread, but each carries the allocator's running total. A
    flag of c10's makes the threads that are not profiled keep that total up to date too.
    """
    library = ctypes.CDLL(torch._C.__file__)
    counts_all = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        before, counts_all.value = counts_all.value, True
        try:
            run()
        finally:
            counts_all.value = before
    tree = trace.profiler.kineto_results.experimental_event_tree()
    events = [e.extra_fields for e in sorted(_allocations(tree), key=lambda e: e.start_time_ns)]
    start = events[0].total_allocated - events[0].alloc_size if events else 0
    return max([start, *(event.total_allocated for event in events)]) - start


def _allocations(events: Sequence[Any]) -> Iterator[Any]:
    for event in events:
        fields = event.extra_fields
        if isinstance(fields, _ExtraFields_Allocation) and fields.device.type == "cpu":
            yield event
        yield from _allocations(event.children)
