"""The `remat` command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import remat
from remat.cli.main import main
from tests.backend.test_explain import Branching
from tests.support import Stack


def stack(batch):
    print("building")
    return Stack(), torch.randn(batch, 16)


def branching():
    return Branching(4, 4), (torch.randn(4),)


def run(capsys, *arguments):
    try:
        status = main(["explain", *map(str, arguments), "--compiler", "aten"])
    except SystemExit as refused:
        status = refused.code
    return status, *capsys.readouterr()


def test_a_config_is_planned_for_what_a_device_has_left(tmp_path, capsys):
    config = transformers.LlamaConfig(
        num_hidden_layers=1, hidden_size=64, intermediate_size=128, num_attention_heads=2
    )
    config.save_pretrained(tmp_path)
    page = tmp_path / "report.html"
    options = [
        "--batch",
        "4",
        "--seq",
        "512",
        "--device-memory",
        "100MiB",
        "--slicing",
        "--json",
        "--html",
    ]
    status, out, progress = run(capsys, tmp_path, *options, page)
    report = remat.Report.from_dict(json.loads(out))
    held = report.outlook.weight_bytes + report.outlook.optimizer_bytes
    assert (status, report.graphs[0].budget_bytes) == (0, 100 * 2**20 - held)
    assert report.sliced[0].bytes == 4 * 512 * 32000 * 4
    assert "planning" in progress
    assert page.read_text(encoding="utf-8") == report.to_html()


def test_a_function_gets_the_batch_size_and_cannot_spoil_the_json(capsys):
    status, out, _ = run(
        capsys, "tests.test_cli:stack", "--batch", 1024, "--budget", "50%", "--json"
    )
    report = json.loads(out)
    assert status == 0
    assert 2**20 < report["peak_bytes"] <= report["baseline_peak_bytes"] / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./no/such/model", "cannot read a model's config"),
        ("no_such_module:build", "No module named 'no_such_module'"),
        ("os:getcwd", "has to return"),
        ("tests.test_cli:branching", "cannot be traced"),
        ("tests.test_cli:stack --batch 512 --budget 4KiB", "the least reachable peak"),
        ("tests.test_cli:stack --device-memory 4KiB", "leave nothing"),
        ("tests.test_cli:stack --budget 6", 'did you mean "6GiB"'),
        ("tests.test_cli:stack --batch 0", "not a positive"),
        ("tests.test_cli:stack --html no/such/page.html", "folder that exists"),
    ],
)
def test_a_failure_is_a_short_message(arguments, message, capsys):
    status, out, error = run(capsys, *arguments.split())
    assert (status != 0, out) == (True, "")
    assert message in error
    assert len(error.splitlines()) < 16


def test_the_command_is_installed():
    command = [Path(sys.executable).with_name("remat"), "explain", "--help"]
    assert "--device-memory" in subprocess.check_output(command, text=True)
