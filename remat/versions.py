"""The releases of PyTorch that remat's tests have passed on."""

from __future__ import annotations

import functools
import re
import warnings

import torch

OLDEST, NEWEST = (2, 11), (2, 16)


def check_torch() -> None:
    _check(str(torch.__version__))


@functools.cache
def _check(version: str) -> None:
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        releases = [".".join(map(str, release)) for release in sorted({OLDEST, NEWEST})]
        warnings.warn(
            f"remat works with torch {' to '.join(releases)}, and this is torch {version}. It relies on "
            f"PyTorch's internals, so expect failures. Run: pip install 'torch=={releases[-1]}.*'",
            stacklevel=4,
        )
