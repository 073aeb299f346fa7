"""The accelerator tier's order of copies, waits and frees, on streams that only keep a log."""

import weakref

import pytest
import torch

from remat.offload import files, host
from remat.offload.pinned import PinnedMemory
from remat.offload.storage import OffloadedStorage


class Stream:
    def __init__(self, name, log):
        self.name, self.log = name, log

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")

    def wait_event(self, event):
        self.log.append(f"{self.name} waits for the copy")

    def record_event(self):
        return self

    def synchronize(self):
        self.log.append("the worker waits for the copy")

    def __enter__(self):
        self.log.append(f"{self.name} copies")

    def __exit__(self, *error):
        pass


@pytest.fixture
def log(monkeypatch):
    log = []
    step, side = Stream("step", log), Stream("side", log)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: step)
    monkeypatch.setattr(host, "_side_stream", lambda device: side)
    monkeypatch.setattr(host, "pinned_bytes", lambda count: torch.empty(count, dtype=torch.uint8))
    monkeypatch.setattr(files, "_needs_staging", lambda data: True)
    return log


def sent(log, folder=None):
    data = torch.arange(100, dtype=torch.uint8)
    weakref.finalize(data.untyped_storage(), log.append, "freed")
    return OffloadedStorage(data, folder)


COPY = ["side waits for step", "side copies"]


def test_memory_is_freed_or_read_only_after_the_step_has_waited_for_its_copy(log):
    parcel = sent(log)
    assert log == COPY
    parcel.release()
    assert log == [*COPY, "step waits for the copy", "freed"]
    log.clear()
    arrival = parcel.fetch()
    assert log == COPY
    assert arrival.wait().tolist() == list(range(100))
    assert log == [*COPY, "step waits for the copy"]


def test_a_transfer_that_is_abandoned_is_waited_for_before_its_memory_is_freed(log):
    sent(log)
    assert log == [*COPY, "step waits for the copy", "freed"]
    parcel = sent(log)
    parcel.release()
    log.clear()
    parcel.fetch()
    assert log == [*COPY, "step waits for the copy"]


def test_a_file_is_written_only_after_its_bytes_have_reached_the_host(log, tmp_path):
    parcel = sent(log, str(tmp_path))
    parcel.release()
    assert log == [*COPY, "the worker waits for the copy", "step waits for the copy", "freed"]
    log.clear()
    arrival = parcel.fetch()
    assert log == []
    assert arrival.wait().tolist() == list(range(100))
    assert log == [*COPY, "step waits for the copy"]


@pytest.mark.parametrize("to_files", [False, True])
def test_a_tensor_of_several_pages_comes_back_whole(log, to_files, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "PAGE_BYTES", 32)
    parcel = sent(log, str(tmp_path) if to_files else None)
    parcel.release()
    assert parcel.fetch().wait().tolist() == list(range(100))


def test_memory_that_cannot_be_pinned_is_pageable(monkeypatch):
    empty = torch.empty

    def refusing(*args, pin_memory=False, **kwargs):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*args, **kwargs)

    monkeypatch.setattr(torch, "empty", refusing)
    with pytest.warns(UserWarning, match="pageable"):
        assert len(PinnedMemory().allocate(100)) == 100
