"""Imports point one way, and importing remat costs and changes little."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "remat"
MAY_IMPORT = {
    "_torch": {"errors"},
    "plan": set(),
    "device": {"_torch", "errors"},
    "policy": {"_torch", "errors", "ops"},
    "offload": {"device", "errors"},
    "report": {"_torch", "plan"},
    "eager": {"_torch", "device", "errors", "offload", "plan", "policy", "versions"},
    "cli": {"api", "backend", "errors", "huggingface", "plan"},
    "graph": {"_torch", "device", "errors", "offload", "ops", "plan", "policy", "report"},
    "backend": {"_torch", "api", "device", "errors", "graph", "ops", "plan", "policy", "report"},
    "errors": set(),
    "versions": set(),
    "ops": {"_torch"},
    "policies": {"ops", "policy"},
    "api": {"backend", "device", "graph", "offload", "plan", "policy", "report", "versions"},
    "huggingface": {"_torch", "api", "backend", "eager", "policy"},
    "testing": {"_torch", "api", "device", "eager", "plan", "report"},
}


def test_every_part_of_the_package_has_its_place():
    parts = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert parts - {"__init__", "__main__"} == MAY_IMPORT.keys()


def imports(layer):
    for file in [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    assert {path[1] for path in imports(layer) if path[0] == "remat"} <= {layer, *MAY_IMPORT[layer]}


def test_the_planner_imports_no_torch():
    assert "torch" not in {path[0] for path in imports("plan")}


@pytest.mark.parametrize("layer", sorted(MAY_IMPORT.keys() - {"_torch"}))
def test_private_torch_imports_stay_in_one_place(layer):
    from_torch = [path for path in imports(layer) if path[0] == "torch"]
    assert not [path for path in from_torch if any(part.startswith("_") for part in path)]


def test_importing_remat_does_not_load_the_compiler():
    program = (
        "import sys, remat; sys.exit('torch._dynamo' in sys.modules or 'sympy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
