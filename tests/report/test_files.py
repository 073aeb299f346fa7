"""Reports as JSON, and as pages in a real browser."""

import json
import os
import re
import shutil
import subprocess
from html import unescape

import pytest
import torch
from torch import nn

import remat
from tests.support import Block

HOSTILE = '<img src=x onerror="document title">&amp;</table><script>alert(1)</script>'

PROBE = """<script>document.body.textContent = JSON.stringify({
  injected: document.querySelectorAll("img, script").length - 1,
  fetched: performance.getEntriesByType("resource").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
  drawn: [...document.querySelectorAll(".before, .after, .curve, .chosen, .bar")].map(
    (shape) => shape.getBoundingClientRect().width),
  broken: [...document.querySelectorAll("span.whole")].map((each) => each.getClientRects().length),
  text: document.body.innerText,
})</script>"""


@pytest.fixture(scope="module")
def report():
    model = nn.Sequential(Block(16), Block(16))
    model.add_module(HOSTILE, Block(16))
    return remat.explain(model, torch.randn(512, 16), budget=0.8, compiler="aten")


def test_a_saved_report_loads_whole(report, tmp_path):
    report.save(tmp_path / "report.json")
    assert remat.Report.load(tmp_path / "report.json") == report


def test_a_report_from_a_windows_editor_loads(report, tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(report.to_dict()), encoding="utf-16")
    assert remat.Report.load(tmp_path / "report.json") == report


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "Upgrade remat"),
        ("[]", "no format version"),
        ("<html>", "as a JSON report"),
        ('{"version": 1}', "not a report that remat saved"),
        ('{"version": 1, "graphs": [{"peak_bytes": "<b>"}]}', "expected int"),
        ('{"version": 1, "graphs": [{"added_compute": NaN}]}', "found the number nan"),
    ],
)
def test_another_file_is_refused(text, message, tmp_path):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        remat.Report.load(tmp_path / "report.json")


def test_a_notebook_gets_the_same_as_the_page(report):
    assert report._repr_html_() in report.to_html()
    assert "<script" not in report.to_html()
    assert "no training graph" in remat.remat_backend().report().to_html()


def test_the_page_in_a_browser(report, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if browser is None:
        assert not os.environ.get("REMAT_NEEDS_BROWSER"), "there is no Chromium on the PATH"
        pytest.skip("needs Chromium on the PATH")
    report.save(page := tmp_path / "report.html")
    page.write_text(page.read_text() + PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync dump-dom window-size=800,600"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    shown = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, check=True)
    seen = json.loads(unescape(re.search(r"<body[^>]*>(.*)</body>", shown.stdout, re.DOTALL)[1]))
    assert (seen["injected"], seen["fetched"], seen["overflows"]) == (0, 0, False)
    assert len(seen["drawn"]) > 8
    assert min(seen["drawn"]) > 0
    assert set(seen["broken"]) == {1}
    assert seen["text"].startswith("Fits: ")
    for expected in (HOSTILE, "What makes up the peak", "optimizer state", "to fit the budget"):
        assert expected in seen["text"]
