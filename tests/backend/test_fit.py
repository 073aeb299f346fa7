"""budget="fit", on a machine and a container that the test makes up."""

import pytest
import torch

import remat
from remat.device import memory
from tests.backend.training import Training, per_block, whole
from tests.support import Stack, needs_cuda

MIB = 2**20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(available, files=None, groups="0::/"):
        files = {"meminfo": f"MemAvailable: {available // 1024} kB", "own": groups, **(files or {})}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    return build


V2 = {"job/memory.max": 50 * MIB, "job/memory.current": 30 * MIB, "job/task/memory.max": "max"}
V1 = {"memory/memory.limit_in_bytes": 50 * MIB, "memory/memory.usage_in_bytes": 45 * MIB}


@pytest.mark.parametrize(
    ("files", "groups", "free"),
    [
        ({}, "0::/", 100),
        (V2, "0::/job/task", 20),
        (V2 | {"job/memory.stat": f"inactive_file {8 * MIB}"}, "0::/job/task", 28),
        (V2 | {"job/memory.high": 40 * MIB}, "0::/job/task", 10),
        ({f"cpu,{name}": text for name, text in V1.items()}, "4:cpu,memory:/", 5),
        (V1, "4:memory:/seen/from/the/host\n1:cpu:/", 5),
    ],
)
def test_free_memory_is_within_the_containers_limit(machine, files, groups, free):
    machine(100 * MIB, files, groups)
    assert memory.free_bytes(torch.device("cpu")) == free * MIB


def test_the_ranks_on_a_machine_share_its_memory(machine, monkeypatch):
    machine(100 * MIB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.free_bytes(torch.device("cpu")) == 25 * MIB


@pytest.mark.parametrize("wrap", [whole, per_block])
def test_the_step_leaves_a_margin_and_room_for_adams_state(machine, wrap):
    machine(20 * MIB)
    model = Stack(6, width=128)
    room = 18 * MIB - 2 * sum(weight.nbytes for weight in model.parameters())
    peaks = Training(model, wrap, budget="fit").steps(torch.randn(512, 128), 2)
    assert 0.8 * room <= peaks[-1] <= max(peaks) <= room


@pytest.mark.parametrize(
    ("optimizer", "has_stepped", "states"),
    [
        (torch.optim.AdamW, False, 2),
        (torch.optim.AdamW, True, 0),
        (torch.optim.SGD, False, 0),
        (lambda weights: torch.optim.SGD(weights, momentum=0.9), False, 1),
    ],
)
def test_only_the_state_that_is_still_to_come_is_set_aside(machine, optimizer, has_stepped, states):
    machine(20 * MIB)
    model, other, x = Stack(2, width=256), Stack(2, width=256), torch.randn(8, 256)
    optimizers = [optimizer(model.parameters()), torch.optim.SGD(other.parameters())]
    if has_stepped:
        model(x).backward()
        optimizers[0].step()
    backend = remat.remat_backend(budget="fit", compiler="aten")
    whole(model, backend)(x).backward()
    room = 18 * MIB - states * sum(weight.nbytes for weight in model.parameters())
    assert 0.94 * room <= backend.report().graphs[0].budget_bytes <= room


def test_a_system_that_does_not_tell_is_a_clear_error(machine):
    with pytest.raises(remat.RematError, match="Pass a size"):
        Training(Stack(1), budget="fit").step(torch.randn(4, 16))


@needs_cuda
def test_fit_and_a_step_of_several_graphs_on_cuda():
    model, x = Stack(12, width=256).cuda(), torch.randn(16384, 256, device="cuda")
    budget = 50 * x.nbytes
    assert 0 < memory.free_bytes(x.device) <= torch.cuda.mem_get_info()[1]
    per_block(model, remat.remat_backend(budget=budget))
    for _ in range(3):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(x).backward()
    assert 0.7 * budget <= torch.cuda.max_memory_allocated() - before <= budget
