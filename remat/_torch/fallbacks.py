"""Finds the functions that Dynamo has given up on, and runs eagerly."""

import time
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import convert_frame, utils


class Fallbacks:
    """A log of the functions that Dynamo has given up on, in the whole process, since it was made."""

    def __init__(self) -> None:
        self._since = time.time_ns() // 1000
        self._refusals_before = _refused_recompiles()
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
        if _refused_recompiles() > self._refusals_before:
            self._note_recompile_limits()
        return [(*function, reason) for function, reason in self._reasons.items()]

    def _note_recompile_limits(self) -> None:
        limit = torch._dynamo.config.recompile_limit
        for code in filter(None, (ref() for ref in convert_frame.input_codes.seen)):
            if _cache_entries(code) >= limit:
                self._reasons[code.co_name, f"{code.co_filename}:{code.co_firstlineno}"] = (
                    f"it was compiled {limit} times, which is torch._dynamo.config.recompile_limit"
                )


def _cache_entries(code: Any) -> int:
    count = getattr(eval_frame, "_get_total_cache_entry_count", None)  # from 2.13
    return count(code) if count else len(eval_frame._debug_get_cache_entry_list(code))


def _refused_recompiles() -> int:
    refusals = utils.counters["unimplemented"].items()
    return sum(count for message, count in refusals if "recompile limit" in message)
