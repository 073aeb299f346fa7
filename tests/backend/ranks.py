"""What each of two processes runs, for test_distributed.py. It writes what it saw as JSON."""

import copy
import json
import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import remat
from tests.backend.training import per_block
from tests.support import Stack

WIDTH, ROWS = 128, 1024
UNIT = ROWS * WIDTH * 4


def ddp(model, backend):
    """The buckets are small, so that Dynamo cuts the graph at each."""
    wrapped = DistributedDataParallel(model, bucket_cap_mb=1, gradient_as_bucket_view=True)
    return torch.compile(wrapped, backend=backend) if backend else wrapped


def fsdp(model, backend):
    mesh = init_device_mesh("cpu", (2,))
    if backend:
        per_block(model, backend)
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


def tensor_parallel(model, backend):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return torch.compile(model, backend=backend) if backend else model


def train(wrap, budget, compiler="aten", rows=(ROWS,) * 6):
    torch.compiler.reset()
    torch.manual_seed(0)
    ours = Stack(6, WIDTH)
    plain = copy.deepcopy(ours)
    backend = remat.remat_backend(budget=budget, compiler=compiler)
    run, run_plain = wrap(ours, backend), wrap(plain, None)
    torch.manual_seed(0 if wrap is tensor_parallel else dist.get_rank())
    peaks = []
    for count in rows:
        x = torch.randn(count, WIDTH)
        peaks.append(remat.measure(lambda x=x: run(x).backward()).peak_bytes)
        run_plain(x).backward()
        torch.testing.assert_close(_gradients(ours), _gradients(plain), rtol=1e-4, atol=1e-4)
        ours.zero_grad()
        plain.zero_grad()
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        run(x).backward()
    return {
        "use": [peak / budget for peak in peaks],
        "calls": sum(graph.calls for graph in backend.report().graphs),
        "collectives": [event.name for event in trace.events() if event.name.startswith("c10d::")],
    }


def pipeline(schedule_type, budget):
    """Each rank runs three blocks, on four micro-batches."""
    torch.compiler.reset()
    torch.manual_seed(0)
    rank, plain = dist.get_rank(), torch.nn.Sequential(*Stack(6, WIDTH).blocks)
    own = plain[3 * rank : 3 * rank + 3]
    ours = copy.deepcopy(own)
    backend = remat.remat_backend(budget=budget, compiler="aten")
    stage = PipelineStage(torch.compile(ours, backend=backend), rank, 2, torch.device("cpu"))
    schedule = schedule_type(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    peaks = []
    for _ in range(5):
        x, target = torch.randn(2, 4 * ROWS, WIDTH)
        step = partial(schedule.step, target=target) if rank else partial(schedule.step, x)
        peaks.append(remat.measure(step).peak_bytes)
        torch.nn.functional.mse_loss(plain(x), target).backward()
        torch.testing.assert_close(_gradients(ours), _gradients(own), rtol=1e-4, atol=1e-4)
        ours.zero_grad()
        plain.zero_grad()
    unplanned = backend.report().step.baseline_peak_bytes
    return {"use": [peak / budget for peak in peaks], "unplanned": unplanned / budget}


def fail(wrap):
    """Only rank 1 is short of memory."""
    torch.compiler.reset()
    budget = 4 * UNIT if dist.get_rank() else 100 * UNIT
    run = wrap(Stack(2, WIDTH), remat.remat_backend(budget=budget, compiler="aten"))
    try:
        run(torch.randn(ROWS, WIDTH)).backward()
    except remat.BudgetError as error:
        dist.barrier()  # the group is still in step
        return {"text": str(error), "least": error.least_bytes}
    return None


def _gradients(model):
    gradients = (parameter.grad for parameter in model.parameters())
    return [g.to_local() if isinstance(g, DTensor) else g for g in gradients]


def main(rank, folder):
    warnings.filterwarnings("error", "remat")
    torch.set_num_threads(1)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=300), world_size=2, rank=rank)
    uneven = (ROWS, 700, *[900] * 4) if rank else (600,) * 6
    results = {
        "ddp": train(ddp, 35 * UNIT),
        "fsdp": train(fsdp, 35 * UNIT),
        "tensor parallel": train(tensor_parallel, (18 + 6 * rank) * UNIT),
        "ddp through Inductor": train(ddp, 35 * UNIT, "inductor"),
        "uneven": train(fsdp, (25 + 8 * rank) * UNIT, rows=uneven),
        "GPipe": pipeline(ScheduleGPipe, 60 * UNIT),
        "1F1B": pipeline(Schedule1F1B, (35 if rank else 45) * UNIT),
        "ddp fails": fail(ddp),
        "fsdp fails": fail(fsdp),
    }
    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
