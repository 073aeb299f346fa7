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


SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
STACKS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}


def saved(folder, encoding="utf-8", **entries):
    entries = {"model_type": "llama", "vocab_size": 512, **SMALL, **entries}
    (folder / "config.json").write_text(json.dumps(entries), encoding=encoding)
    return folder


@pytest.mark.parametrize(
    ("entries", "arguments", "message"),
    [
        ({"hidden_act": "swishy"}, "", '"hidden_act": "swishy"'),
        ({"hidden_size": "32"}, "", "a number in quotes"),
        ({"num_attention_heads": 0}, "", "has to be positive"),
        ({"num_attention_heads": 3}, "", "not a multiple"),
        ({"model_type": "llamma"}, "", "'llamma'"),
        ({}, "--seq 2049", "beyond the model's 2048 positions"),
        ({"model_type": "roberta", "max_position_embeddings": 66}, "--seq 65", "64 positions"),
        ({}, f"--batch {10**30}", "too large"),
        ({}, "--budget 1e400", "finite"),
        ({}, f"--budget {10**30}GiB", "more than any device has"),
        ({}, "--largest seq", "--device-memory 24GiB"),
        ({}, "--quantize 4", "--lora 16"),
        ({}, "--lora no/such/adapter", "no adapter_config.json"),
        ({"model_type": "vit"}, "--largest seq --budget 1GiB", "--largest batch"),
    ],
)
def test_bad_input_gets_one_line(entries, arguments, message, tmp_path, capsys):
    status, out, error = run(capsys, saved(tmp_path, **entries), *arguments.split())
    assert (status != 0, out, len(error.splitlines())) == (True, "", 1)
    assert message in error


def test_a_config_as_people_have_it_is_planned_for_the_longest_sequence(tmp_path, capsys):
    quantized = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    entries = {"attn_implementation": "flash_attention_2", "quantization_config": quantized}
    folder = saved(tmp_path, "utf-8-sig", max_position_embeddings=64, **entries)
    arguments = "--lora 2 --autocast --accumulate 4 --budget 1GiB --largest seq"
    status, out, _ = run(capsys, folder, *arguments.split())
    assert status == 0
    assert out.startswith("The longest sequence is 64, all that the model has positions for.")
    for part in ('compile_for_training(model, budget="1GiB"', "sdpa", "quantized", "accumulates"):
        assert part in out


@pytest.mark.parametrize(
    ("entries", "module"),
    [
        ({"model_type": "clip", "text_config": SMALL, "vision_config": SMALL}, "vision_model"),
        ({"model_type": "whisper", "d_model": 32, "vocab_size": 60000, **STACKS}, "encoder"),
        ({"model_type": "t5", "d_ff": 32, "num_layers": 1, "num_decoder_layers": 1}, "decoder"),
        ({"model_type": "wav2vec2", "conv_dim": [8] * 7}, "feature_extractor"),
    ],
    ids=lambda each: each if isinstance(each, str) else each["model_type"],
)
def test_inputs_are_made_up_for_other_kinds_of_model(entries, module, tmp_path, capsys):
    status, out, _ = run(capsys, saved(tmp_path, **entries), "--batch", 2, "--json")
    assert status == 0
    assert any(
        module in tensor.module for tensor in remat.Report.from_dict(json.loads(out)).tensors
    )


def test_the_command_is_installed():
    command = [Path(sys.executable).with_name("remat"), "explain", "--help"]
    assert "--device-memory" in subprocess.check_output(command, text=True)
