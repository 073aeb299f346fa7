"""What users wrote and stored with a release still works. `released/` has samples from each."""

import copy
import inspect
import io
import json
import operator
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import remat
from remat import pickling, policies
from tests.support import aten, ops_in_backward

RELEASED = Path(__file__).parent / "released"
SIGNATURES = json.loads((RELEASED / "api.json").read_text())


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_name_keeps_its_arguments_in_their_order(name):
    found, released = operator.attrgetter(name)(remat), SIGNATURES[name]
    names = inspect.signature(found).parameters if released else ()
    assert [each for each in names if each in released] == released


def test_a_released_report_loads_whole():
    stored = json.loads((RELEASED / "report-v1.json").read_text())
    assert remat.Report.load(RELEASED / "report-v1.json").to_dict() == stored


def assert_trains(model):
    x = torch.randn(8, next(model.parameters()).shape[1])
    plain = nn.Sequential(*(layer for layer in model.modules() if not list(layer.children())))
    gradients = [torch.autograd.grad(each(x).sum(), model.parameters()) for each in (model, plain)]
    torch.testing.assert_close(*gradients)


def test_released_models_load_and_train():
    models = torch.load(RELEASED / "models.pt", weights_only=False)
    for model in models.values():
        assert_trains(model)
    backend = models["compiled for training"].forward._backend
    assert backend.report().graphs[0].compiler == "aten"
    assert backend.report().step.budget_bytes > 0


def test_released_models_load_before_remat_is_imported():
    program = f"import torch; torch.load({str(RELEASED / 'models.pt')!r}, weights_only=False)"
    subprocess.run([sys.executable, "-c", program], check=True)


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))


def compiled_for_training(policy=None, **options):
    remat.huggingface.compile_for_training(model := layers(), policy, compiler="aten", **options)
    return model


def checkpointed(**options):
    remat.CheckpointConfig(remat.CheckpointStrategy.all(), **options).apply(model := layers())
    return model


def holding(value):
    (model := layers()).held = value
    return model


MODELS = {
    "matmuls": lambda: compiled_for_training(policies.save_matmuls() | policies.save_nothing()),
    "a list of ops": lambda: compiled_for_training([aten.addmm.default], budget="1GiB"),
    "patterns": lambda: compiled_for_training(policies.save_modules("0"), budget="min"),
    "options": lambda: compiled_for_training(budget=1.0, slicing=True, cpu_offload=True),
    "checkpointed": checkpointed,
    "offloading": lambda: checkpointed(cpu_offload=True),
    "a config": lambda: holding(remat.CheckpointConfig.every_n(2)),
    "checkpoint itself": lambda: holding(remat.checkpoint),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_pickle_names_only_stable_entry_points(name):
    data = pickle.dumps(MODELS[name](), protocol=2)
    named = {arg for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {each.split()[0] for each in named if each.startswith("remat")} in (
        {"remat"},
        {"remat.pickling"},
    )
    assert_trains(pickle.load(io.BytesIO(data)))


@pytest.mark.parametrize("policy", [policies.save_matmuls(), [aten.addmm], [aten.addmm.default]])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copied_policy_still_knows_its_ops(policy, copied):
    policy = copied(policy | policies.save_nothing())
    ran = ops_in_backward(layers(), torch.randn(2, 4), policy=policy)
    assert (ran["addmm"], ran["tanh"]) == (0, 2)


def test_a_pickle_from_a_later_release_asks_for_an_upgrade():
    with pytest.raises(remat.RematError, match="Upgrade remat"):
        pickling.load(pickling.FORMAT_VERSION + 1, "backend")
