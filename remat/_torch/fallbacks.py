"""Finds the functions that Dynamo has given up on, and keeps other backends from being the reason."""

import contextlib
import dis
import sys
import time
from collections.abc import Callable, Container, Iterator
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import callback_handler, convert_frame, utils
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.resume_execution import ContinueExecutionCache

from remat._torch.autograd import describe_graph_break

_LIMITS = "recompile_limit", "accumulated_recompile_limit"


def frames_seen() -> int:
    """Returns a number that changes whenever Dynamo sets out to compile a function."""
    return utils.curr_frame


class Fallbacks:
    """A log of the functions that Dynamo has given up on, in the whole process, since it was made."""

    def __init__(self) -> None:
        self._since = time.time_ns() // 1000
        self._refusals_before = refused_recompiles()
        self._breaks_before = list(utils.graph_break_reasons)
        self._reasons: dict[tuple[str, str], str] = {}

    def collect(self) -> list[tuple[str, str, str]]:
        """Returns each function's name, source and reason. Dynamo keeps only a few dozen records."""
        for record in utils.get_compilation_metrics():
            if record.fail_reason and record.co_name and (record.start_time_us or 0) >= self._since:
                reason = record.fail_reason.strip().splitlines()[0]
                if filename := record.fail_user_frame_filename:
                    reason += f" ({filename}:{record.fail_user_frame_lineno})"
                source = f"{record.co_filename}:{record.co_firstlineno}"
                self._reasons[record.co_name, source] = reason
        if refused_recompiles() > self._refusals_before:
            self._reasons |= {(name, source): why for name, source, why in at_recompile_limit()}
        return [(*function, reason) for function, reason in self._reasons.items()]

    def graph_breaks(self) -> list[str]:
        """Returns the reason for each graph break, with its line."""
        old = set(map(id, self._breaks_before))
        new = (each for each in utils.graph_break_reasons if id(each) not in old)
        return list(dict.fromkeys(map(describe_graph_break, new)))


def source_of(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}"


def left_eager(failed: Container[str]) -> set[CodeType]:
    """Returns the functions that Dynamo runs eagerly, for any backend: whole, or from a graph break on.

    `failed` are the sources of known failures. What follows a break is also skipped if it has no op,
    so it counts only if it has a loop, in which Dynamo cannot break a graph.
    """
    found = set()
    for code in _compiled_functions():
        resumed = ContinueExecutionCache.generated_code_metadata.get(code)
        is_skipped = not _cache_entries(code) and (resumed is None or _has_a_loop(code))
        if is_skipped or source_of(code) in failed:
            found.add(resumed.code if resumed else code)
    return found


def _has_a_loop(code: CodeType) -> bool:
    return any(each.opname == "FOR_ITER" for each in dis.get_instructions(code))


def is_disabled(module: torch.nn.Module) -> bool:
    """Returns whether `torch.compiler.disable` is on a module, on its class or on its `forward`."""
    return any(map(_is_disabled, (module.forward, type(module).__call__, type(module)._call_impl)))


def is_compiled(module: torch.nn.Module) -> bool:
    """Returns whether a module has a `torch.compile` of its own."""
    is_wrapper = isinstance(module, OptimizedModule) and not _is_disabled(module.forward)
    return is_wrapper or module._compiled_call_impl is not None


def _is_disabled(function: object) -> bool:
    is_recursive = getattr(function, "_torchdynamo_disable_recursive", True)
    return is_recursive and getattr(function, "_torchdynamo_disable", False)


@contextlib.contextmanager
def telling_of_failures(tell: Callable[[], None]) -> Iterator[None]:
    """Calls `tell` whenever Dynamo has failed on a function, just before that runs eagerly."""

    def at_end_of_compile(_: object) -> None:
        if sys.exc_info()[1] is not None:
            tell()

    callback_handler.register_end_callback(at_end_of_compile)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # a reset has removed it
            callback_handler.remove_end_callback(at_end_of_compile)


def refused_recompiles() -> int:
    refusals = utils.counters["unimplemented"].items()
    return sum(count for message, count in refusals if "recompile limit" in message)


def at_recompile_limit() -> Iterator[tuple[str, str, str]]:
    """Yields the name and source of each function that Dynamo will not compile again, and why."""
    limit = torch._dynamo.config.recompile_limit
    for code in _compiled_functions():
        if _cache_entries(code) >= limit:
            reason = f"it was compiled {limit} times, which is torch._dynamo.config.recompile_limit"
            yield code.co_name, source_of(code), reason


def compiles_by_others(coverage: object) -> int:
    """Returns the most times that any function was compiled by backends that lack this coverage."""

    def is_foreign(entry: Any) -> bool:
        watcher = getattr(entry.backend, "backend_ctx_ctor", None)
        return getattr(watcher, "coverage", None) is not coverage

    entries = map(eval_frame._debug_get_cache_entry_list, _compiled_functions())
    return max((sum(map(is_foreign, each)) for each in entries), default=0)


def raise_recompile_limits(extra: int) -> Callable[[], None]:
    """Raises Dynamo's limits, which count every backend's compiles. Returns what lowers them again."""
    config: Any = torch._dynamo.config
    raised = {name: getattr(config, name) + extra for name in _LIMITS}
    return config._make_closure_patcher(**raised)()


def _compiled_functions() -> Iterator[CodeType]:
    return filter(None, (ref() for ref in convert_frame.input_codes.seen))


def _cache_entries(code: Any) -> int:
    count = getattr(eval_frame, "_get_total_cache_entry_count", None)  # from 2.13
    return count(code) if count else len(eval_frame._debug_get_cache_entry_list(code))
