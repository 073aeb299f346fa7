"""Offloads from any device to files in a folder, which a background thread writes and reads.

The files have no names. So nobody else can open them, ranks can share the folder, and the system frees
them when they are closed, however the process ends.
"""

import ctypes
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from remat.errors import OffloadError
from remat.offload import host

_TENSORS_PER_FILE = 32  # so that a large model stays within the limit on open files
_SEAL_BYTES = 8
_PAGE_BYTES = 4096


def checked_folder(folder: object) -> str | None:
    """Returns an `offload_dir` argument as an absolute path, or raises if it cannot be written to."""
    if folder is None:
        return None
    if not isinstance(folder, (str, os.PathLike)):
        raise TypeError(f"offload_dir must be the path of a folder, not {folder!r}")
    path = os.path.abspath(os.fsdecode(folder))
    if not os.fspath(folder) or not os.path.isdir(path):
        raise ValueError(f"offload_dir={os.fspath(folder)!r} is not a folder. Create it first.")
    try:
        if not os.stat(path).st_mode & 0o222:  # the superuser could, but is not meant to
            raise PermissionError("it is read-only")
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        message = f"offload_dir={path!r} cannot be written to ({error}). Pass another folder."
        raise ValueError(message) from error
    return path


class _File:
    def __init__(self, folder: str) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.descriptor = self._file.fileno()
        self.end = self.tensors = 0


@dataclass(frozen=True)
class _Place:
    """A tensor's bytes in a file, then a seal, since a later write fills a truncated part with zeros."""

    file: _File
    offset: int
    seal: bytes

    def write(self, parts: Sequence[memoryview]) -> None:
        offset = self.offset
        for rest in (*parts, memoryview(self.seal)):
            while rest:
                written = os.pwrite(self.file.descriptor, rest, offset)
                if not written:
                    raise OSError("nothing could be written")
                rest, offset = rest[written:], offset + written

    def read(self, parts: Sequence[memoryview]) -> None:
        offset = self.offset
        for into in parts:
            while into and (count := os.preadv(self.file.descriptor, [into], offset)):
                into, offset = into[count:], offset + count
        is_whole = offset == self.offset + sum(map(len, parts))
        if not is_whole or os.pread(self.file.descriptor, _SEAL_BYTES, offset) != self.seal:
            raise OSError("the file was truncated or overwritten")


class _Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.worker = ThreadPoolExecutor(1, "remat-offload")  # one, so a read follows its write
        self._latest: Callable[[], _File | None] = lambda: None
        self._lock = threading.Lock()

    def reserve(self, count: int) -> _Place:
        with self._lock:
            file = self._latest()
            if file is None or file.tensors == _TENSORS_PER_FILE:
                file = _File(self.path)
                self._latest = weakref.ref(file)
            place = _Place(file, file.end, os.urandom(_SEAL_BYTES))
            file.end += -(-(count + _SEAL_BYTES) // _PAGE_BYTES) * _PAGE_BYTES
            file.tensors += 1
            return place


@functools.cache
def _folder(path: str, process: int) -> _Folder:
    """Returns one worker per folder and process, since a fork has none of its parent's threads."""
    return _Folder(path)


class _Job:
    """A read or write. The worker sees only addresses, and the thread that waits drops the tensors."""

    def __init__(
        self,
        folder: _Folder,
        verb: str,
        action: Callable[[Sequence[memoryview]], None],
        tensors: Sequence[torch.Tensor],
        then: Callable[[], None] | None,
    ) -> None:
        self._folder, self._verb, self._then = folder, verb, then
        self._held = list(tensors)
        arrays = ((ctypes.c_char * len(each)).from_address(each.data_ptr()) for each in tensors)
        memory = [memoryview(array).cast("B") for array in arrays]
        # If nobody waits, as after an exception, the worker's reference keeps the memory valid.
        self._future = folder.worker.submit(lambda held: action(memory), self._held)

    def wait(self) -> None:
        error = self._future.exception()
        then, self._then = self._then, None
        self._held.clear()
        if error is not None:
            raise _failure(self._verb, self._folder.path, error) from error
        if then is not None:
            then()


class FileCopy:
    """Starts to copy flat bytes to a file. An accelerator's bytes pass through pinned memory."""

    def __init__(self, data: torch.Tensor, folder: str) -> None:
        self._folder = _folder(folder, os.getpid())
        try:
            self._place = place = self._folder.reserve(len(data))
        except OSError as error:
            raise _failure("write", folder, error) from error
        if not _needs_staging(data):
            self.sending = _Job(self._folder, "write", place.write, [data], None)
            return
        staged = host.HostCopy(data)
        copied = staged.sending.done

        def write(memory: Sequence[memoryview]) -> None:
            copied.synchronize()
            place.write(memory)

        self.sending = _Job(self._folder, "write", write, staged.pages, staged.sending.wait)

    def load(self, into: torch.Tensor) -> _Job:
        read = self._place.read
        if not _needs_staging(into):
            return _Job(self._folder, "read", read, [into], None)
        pages = host.pages_for(into)
        return _Job(self._folder, "read", read, pages, lambda: host.upload(pages, into).wait())


def _needs_staging(data: torch.Tensor) -> bool:
    return data.device.type != "cpu"


def _failure(verb: str, folder: str, error: BaseException) -> OffloadError:
    return OffloadError(
        f"could not {verb} an offloaded tensor in {folder!r}: {error}. Check that the folder exists "
        "and has room, or pass another offload_dir. Then clear the gradients and repeat the step."
    )
