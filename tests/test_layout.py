"""Imports point one way, and importing remat costs and changes little."""

import ast
import graphlib
import subprocess
import sys
from importlib import import_module
from inspect import ismodule
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "remat"
FILES = sorted(PACKAGE.rglob("*.py"))
# From the bottom up. Each part may import those before it, and no others, so there is no circle.
LAYERS = [
    *("errors", "versions", "log", "pickling", "budget", "cache_files", "plan", "_torch", "ops"),
    *("device", "policy", "policies", "offload", "report", "eager", "strategies"),
    *("graph", "cost", "passes", "chunking", "capture", "splitting", "compile", "runtime"),
    *("auto", "backend", "dry_run", "api", "registered", "entry_point", "huggingface", "testing"),
    "cli",
]


def test_every_part_of_the_package_has_its_place():
    parts = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert parts - {"__init__", "__main__"} == set(LAYERS)


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def imports(layer):
    files = [*(PACKAGE / layer).rglob("*.py"), *PACKAGE.glob(f"{layer}.py")]
    assert files
    return [path for file in files for path in imports_of(file)]


def parts_imported_by(layer):
    return {path[1] for path in imports(layer) if path[0] == "remat"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    assert parts_imported_by(layer) <= set(LAYERS[: LAYERS.index(layer) + 1])


@pytest.mark.parametrize("layer", LAYERS[LAYERS.index("graph") : LAYERS.index("auto")])
def test_the_compiled_path_does_not_use_the_eager_one(layer):
    assert not parts_imported_by(layer) & {"eager", "strategies"}


def test_no_modules_import_each_other():
    names = {".".join(f.relative_to(PACKAGE.parent).with_suffix("").parts) for f in FILES}
    graph = {}
    for file, name in ((PACKAGE.parent / f"{name.replace('.', '/')}.py", name) for name in names):
        found = {".".join(path[:length]) for path in imports_of(file) for length in (-1, None)}
        graph[name] = found & names
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError


def test_no_module_of_pytorchs_is_reached_through_the_private_folder():
    reached = []
    for file in (file for file in FILES if "_torch" not in file.parts):
        private = {
            path[-1]: getattr(import_module(".".join(path[:-1])), path[-1], None)
            or import_module(".".join(path))
            for path in imports_of(file)
            if path[:2] == ["remat", "_torch"]
        }
        reached += private.values()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in private:
                reached.append(getattr(private[node.value.id], node.attr))
    assert len(reached) > 100
    assert [each for each in reached if ismodule(each) and "remat" not in each.__name__] == []


def test_the_planner_imports_no_torch():
    assert "torch" not in {path[0] for path in imports("plan")}


@pytest.mark.parametrize("layer", sorted(set(LAYERS) - {"_torch"}))
def test_private_torch_imports_stay_in_one_place(layer):
    from_torch = [path for path in imports(layer) if path[0] == "torch"]
    assert not [path for path in from_torch if any(part.startswith("_") for part in path)]


def test_importing_remat_does_not_load_the_compiler():
    program = (
        "import sys, remat; sys.exit('torch._dynamo' in sys.modules or 'sympy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
