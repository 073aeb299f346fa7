"""A long compile shows its progress on a terminal, and nowhere else."""

import io
import sys
import threading

import pytest

from remat import log


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.has_text = lambda: is_terminal, threading.Event()

    def flush(self):
        self.has_text.set()


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(log, "_TICK_SECONDS", 0.001)


def shown(monkeypatch, *, is_terminal, quiet, wait):
    monkeypatch.setattr(log, "_QUIET_SECONDS", quiet)
    monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal))
    with log.stage("solve for MinPeak()"):
        screen.has_text.wait(wait)
    return screen.getvalue()


def test_a_terminal_shows_the_stage_and_is_left_clean(monkeypatch):
    text = shown(monkeypatch, is_terminal=True, quiet=0, wait=60)
    assert "remat: solve (" in text
    assert text.endswith("\r\x1b[K")
    assert "\n" not in text


@pytest.mark.parametrize(("is_terminal", "quiet"), [(False, 0), (True, 3600)])
def test_a_file_or_a_short_compile_gets_nothing(monkeypatch, is_terminal, quiet):
    assert not shown(monkeypatch, is_terminal=is_terminal, quiet=quiet, wait=0.05)
