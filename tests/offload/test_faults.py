"""What goes wrong with a folder, and what is left behind."""

import errno
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import remat
from tests.offload.steps import Deep, offloaded, open_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
both_paths = pytest.mark.parametrize("path", ["aten", "regions"])
X = torch.ones(256, 32)


@pytest.mark.parametrize(
    "call",
    [
        lambda folder: remat.remat_backend(offload_dir=folder),
        lambda folder: remat.checkpoint(torch.sin, X, offload_dir=folder),
        lambda folder: remat.checkpoint(offload_dir=folder),
        lambda folder: remat.CheckpointConfig(offload_dir=folder),
    ],
)
def test_a_bad_folder_is_refused_at_the_call(call, tmp_path):
    with pytest.raises(ValueError, match="is not a folder"):
        call(tmp_path / "missing")
    with pytest.raises(TypeError, match="path of a folder"):
        call(True)
    tmp_path.chmod(0o555)
    with pytest.raises(ValueError, match="cannot be written to"):
        call(tmp_path)


@both_paths
def test_a_full_disk_is_an_error_in_that_step_alone(path, tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = offloaded(path, Deep(depth=3), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        with pytest.raises(remat.OffloadError, match="No space left"):
            run(X)
    run(X).backward()
    gc.collect()
    assert open_files(tmp_path) == []


@both_paths
@pytest.mark.parametrize("regrown", [False, True])
def test_a_truncated_file_is_an_error(path, regrown, tmp_path):
    loss = offloaded(path, Deep(depth=3), tmp_path)(X)
    (file,) = open_files(tmp_path)
    size = os.path.getsize(file)
    os.truncate(file, 100)
    os.truncate(file, size if regrown else 100)
    with pytest.raises(remat.OffloadError, match="truncated"):
        loss.backward()


def test_a_folder_that_has_gone_is_an_error(tmp_path):
    run = offloaded("aten", Deep(depth=3), tmp_path)
    loss = run(X)
    tmp_path.rmdir()
    loss.backward()  # its files are still open
    with pytest.raises(remat.OffloadError, match="Check that the folder exists"):
        run(X)


@both_paths
def test_files_are_private_and_last_only_as_long_as_their_step(path, tmp_path):
    run = offloaded(path, Deep(depth=3), tmp_path)
    run(X).backward()
    gc.disable()
    try:
        loss = run(X)
        assert [os.stat(file).st_mode & 0o777 for file in open_files(tmp_path)] == [0o600]
        assert os.listdir(tmp_path) == []
        loss.backward()
        assert open_files(tmp_path) == []
        run(X)  # with no backward
        assert open_files(tmp_path) == []
    finally:
        gc.enable()


@both_paths
def test_no_file_is_left_after_an_exception_in_backward(path, tmp_path):
    model = Deep(depth=3)
    model.blocks[1][0].weight.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        offloaded(path, model, tmp_path)(X).backward()
    torch.ones((), requires_grad=True).backward()  # until this, the engine holds the failed graph
    gc.collect()
    assert open_files(tmp_path) == []


def test_processes_share_a_folder_and_a_killed_one_leaves_nothing(tmp_path):
    program = (
        "import sys, torch; from tests.offload.steps import *\n"
        "loss = offloaded('regions', Deep(depth=3), sys.argv[1])(torch.randn(256, 32))\n"
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    model = Deep(depth=3)
    weight = model.blocks[0][0].weight
    loss = offloaded("regions", model, tmp_path)(X)
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) as other:
        other.stdout.readline()
        assert open_files(tmp_path, other.pid)
        other.send_signal(signal.SIGKILL)
    assert os.listdir(tmp_path) == []
    assert torch.equal(*(torch.autograd.grad(each, weight)[0] for each in (loss, model(X))))
