"""The manual's examples run, and its links and reference are whole."""

import importlib
import re
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import remat
from tests.support import Block, Stack

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name} {number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1
    )
}


class Model(Stack):
    @property
    def layers(self):
        return self.blocks

    def forward(self, x):
        return transformers.modeling_outputs.CausalLMOutput(loss=super().forward(x))


def what_examples_assume(code):
    model, x = Model(depth=2), torch.randn(64, 16, requires_grad=True)
    names = {"torch": torch, "nn": nn, "F": nn.functional, "tempfile": tempfile, "remat": remat}
    names |= {"remat_backend": remat.remat_backend, "transformers": transformers, "f": torch.sin}
    names |= {"model": model, "batch": {"x": x}, "x": x, "block": Block(16), "blocks": model.blocks}
    names |= {"meter": nn.Module(), "schedule": {}, "step": lambda: model(x).loss.backward()}
    if "lightning" in code:
        names["lightning"] = pytest.importorskip("lightning")
    if "diffusers" in code:
        names["diffusers"] = pytest.importorskip("diffusers")
    if "from_pretrained" in code:
        pytest.importorskip("accelerate")
        config = transformers.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=1)
        transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
        names |= {"name": "tiny", "dataset": [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]}
    return names


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for function in (remat.remat_backend, remat.explain):
        monkeypatch.setitem(function.__kwdefaults__, "compiler", "aten")
    code = EXAMPLES[example]
    (tmp_path / "example.py").write_text(code)
    names = {} if example.startswith("README") else what_examples_assume(code)
    exec(compile(code, str(tmp_path / "example.py"), "exec"), {"__name__": __name__, **names})


@pytest.mark.parametrize("script", ["finetune", "lora", "resnet", "sft_and_dpo"])
def test_a_script_that_downloads_a_model_at_least_imports(script):
    pytest.importorskip("trl")
    assert callable(importlib.import_module(f"docs.examples.{script}").main)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_worked_example_shows_what_is_emitted(capsys):
    exec(EXAMPLES["architecture.md 1"], {"torch": torch, "remat_backend": remat.remat_backend})
    listing = capsys.readouterr().out
    assert "mm_again" in listing
    assert listing in (ROOT / "docs/architecture.md").read_text()


def test_the_source_files_that_the_manual_names_exist():
    named = {name for page in PAGES for name in re.findall(r"`([\w/]+\.py)`", page.read_text())}
    files = [
        f"/{file}"
        for top in ("remat", "tests", "bench", "docs")
        for file in ROOT.glob(f"{top}/**/*.py")
    ]
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in remat.__all__ if not re.search(rf"\b{name}\b", reference)] == []
