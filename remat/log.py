"""The one log channel, and the line on a terminal that shows how a long compile is going.

At DEBUG, the `remat` logger shows each stage of a compile and its time.
"""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

log = logging.getLogger("remat")

_QUIET_SECONDS = 3.0  # for which a compile shows nothing
_PAUSE_SECONDS = 2.0  # between two stages, after which they are of different compiles
_TICK_SECONDS = 0.2
_ERASE = "\r\x1b[K"


class _StatusLine:
    """Names the innermost stage that is running, and the time since its compile began."""

    def __init__(self) -> None:
        self._stages: list[str] = []
        self._began = self._ended = -_PAUSE_SECONDS

    @contextlib.contextmanager
    def showing(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._stages.append(name)
            stack.callback(self._stages.pop)
            if len(self._stages) == 1 and sys.stderr and sys.stderr.isatty():
                stack.enter_context(self._ticking())
            yield

    @contextlib.contextmanager
    def _ticking(self) -> Iterator[None]:
        if time.monotonic() - self._ended > _PAUSE_SECONDS:
            self._began = time.monotonic()
        ticker = threading.Thread(target=self._tick, args=(done := threading.Event(),), daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
            self._ended = time.monotonic()

    def _tick(self, done: threading.Event) -> None:
        is_shown = False
        while not done.wait(_TICK_SECONDS):
            if is_shown := (seconds := time.monotonic() - self._began) >= _QUIET_SECONDS:
                doing = self._stages[-1].partition(" for ")[0]
                print(
                    f"{_ERASE}remat: {doing} ({seconds:.0f} s)", end="", file=sys.stderr, flush=True
                )
        if is_shown:
            print(_ERASE, end="", file=sys.stderr, flush=True)


_status = _StatusLine()


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Logs how long a block or a function takes, and shows it on a terminal if that is long."""
    start = time.perf_counter()
    with _status.showing(name):
        yield
    log.debug("%s: %.3f s", name, time.perf_counter() - start)
