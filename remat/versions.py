"""The releases of PyTorch that remat's tests have passed on."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator

import torch

OLDEST, NEWEST = (2, 11), (2, 16)


def check_torch() -> None:
    _warn_once(str(torch.__version__))


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Names an unsupported release as the cause, if remat cannot be imported beside it."""
    try:
        yield
    except Exception as error:
        if complaint := _complaint(str(torch.__version__)):
            raise ImportError(complaint) from error
        raise


@functools.cache
def _warn_once(version: str) -> None:
    if complaint := _complaint(version):
        warnings.warn(complaint, stacklevel=4)


def _complaint(version: str) -> str | None:
    if OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        return None
    oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST))
    return (
        f"remat works with torch {oldest} to {newest}, and this is torch {version}. It relies on "
        f"PyTorch's internals, which differ between releases. Run: pip install 'torch=={newest}.*'"
    )
