"""The backend as a whole: its arguments, graphs with no backward, and PyTorch's caches."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from functorch.compile import aot_function, nop

import remat
from tests.support import Stack, aten, both_compilers, ops_run, scalar_environment


@pytest.mark.parametrize(
    ("arguments", "error", "advice"),
    [
        ({"compiler": "triton"}, ValueError, '"inductor" or "aten"'),
        ({"budget": 6}, ValueError, "6GiB"),
        ({"policy": "save"}, TypeError, "Pass a function"),
        ({"policy": aten.mm.default}, TypeError, "pass a list"),
        ({"policy": [torch.mm]}, ValueError, "torch.ops.aten.mm.default"),
        ({"model": "net"}, TypeError, "torch.nn.Module"),
    ],
)
def test_a_wrong_argument_is_refused_at_the_call(arguments, error, advice):
    with pytest.raises(error, match=advice):
        remat.remat_backend(**arguments)


@both_compilers
def test_inference_passes_through_whatever_the_policy_and_budget(compiler):
    model, x, asked = Stack(depth=1), torch.randn(512, 16), []
    backend = remat.remat_backend(
        lambda *args, **kwargs: asked.append(1), budget="1KiB", compiler=compiler
    )
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))
    model.requires_grad_(False)
    torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))
    assert not asked
    assert "has seen no training graph" in str(backend.report())


def test_a_missing_cpp_compiler_points_to_aten():
    compiled = torch.compile(Stack(depth=1), backend=remat.remat_backend())
    missing = torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})
    with missing, pytest.raises(remat.RematError, match='compiler="aten"'):
        compiled(torch.randn(4, 16))


def test_the_pass_alone_honours_names():
    def function(x):
        h = remat.checkpoint_name(x.sin(), "kept")
        return h.cos().tan().sum()

    partition_fn = remat.remat_partition_fn(
        remat.policies.save_names("kept") | remat.policies.save_nothing()
    )
    loss = aot_function(function, nop, partition_fn=partition_fn)(
        torch.randn(4, requires_grad=True)
    )
    assert ops_run(loss.backward)["tan"] == 1
    assert [t.name for t in partition_fn.report().tensors if t.action == "saved"] == ["kept"]


PROGRAM = """
import json, sys, torch, remat
from torch._dynamo.utils import counters
from tests.support import Stack, ops_run

def policy(ctx, op, *args, **kwargs):
    return False if op is torch.ops.aten.addmm.default and recompute else None

for recompute, budget in json.loads(sys.argv[1]):
    torch.compiler.reset()
    counters.clear()
    backend = remat.remat_backend(policy, budget=budget)
    loss = torch.compile(Stack(depth=2), backend=backend)(torch.randn(512, 16))
    seen = {"hits": counters["aot_autograd"]["autograd_cache_hit"], "report": backend.report().to_dict()}
    print(json.dumps({**seen, "matmuls": ops_run(loss.backward)["addmm"]}))
"""


def test_a_second_process_hits_the_cache_and_is_never_served_a_stale_graph(tmp_path):
    def run(*compiles):
        environment = scalar_environment(TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        command = [sys.executable, "-c", PROGRAM, json.dumps(compiles)]
        output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
        return [json.loads(line) for line in output.splitlines()]

    plain, budgeted = run([False, None], [False, 0.8])
    again, budgeted_again, edited = run([False, None], [False, 0.8], [True, None])
    assert [each["hits"] for each in (plain, budgeted, again, budgeted_again, edited)] == [
        0,
        0,
        1,
        1,
        0,
    ]
    assert (again["report"], budgeted_again["report"]) == (plain["report"], budgeted["report"])
    assert budgeted["report"]["peak_bytes"] <= 0.8 * plain["report"]["peak_bytes"]
    assert again["matmuls"] == 0 < edited["matmuls"]

    for record in (tmp_path / "remat").iterdir():
        record.write_text("{")
    (rebuilt,) = run([False, None])
    assert rebuilt["report"]["peak_bytes"] == plain["report"]["peak_bytes"]


def test_under_distributed_data_parallel_with_a_policy():
    model, x = Stack(depth=3, width=256), torch.randn(8, 256)
    expected = torch.autograd.grad(model(x), model.parameters())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        backend = remat.remat_backend(remat.policies.save_nothing(), compiler="aten")
        parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        torch.compile(parallel, backend=backend)(x).backward()
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)
    assert len(backend.report().graphs) > 1
    assert {t.action for t in backend.report().tensors} == {"recomputed"}
