"""The one log channel. At DEBUG, the `remat` logger shows each stage of a compile and its time."""

import contextlib
import logging
import time
from collections.abc import Iterator

log = logging.getLogger("remat")


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Logs how long a block or a function takes."""
    start = time.perf_counter()
    yield
    log.debug("%s: %.3f s", name, time.perf_counter() - start)
