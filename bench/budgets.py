"""How much of a budget real architectures use on a GPU, and how near `explain` comes without one.

All count bytes alone, so the dry GPU serves as well as a real one.
"""

import contextlib

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the "fake" backend
import transformers
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard

import remat
from bench.architectures import build
from bench.harness import MIB
from remat.huggingface import compile_for_training

SHARE = 0.7  # of the peak with no budget


def run(name, rounds):
    """Reads the peak with no budget, and then under a budget in bytes, in each of the steps."""
    return _against_a_budget(name, "whole", _whole, [1] * 4)


def loops(name, rounds):
    """Does the same for batches whose size changes, and for one of eight ranks."""
    found = {"shapes": _against_a_budget(name, "shapes", _whole, [0.8, 0.5, 1, 0.9, 1, 1, 1])}
    with _eight_ranks():
        for label, prepare in (("DDP", _ddp), ("FSDP2", _fsdp)):
            found[label] = _against_a_budget(name, label, prepare, [1] * 4)
    return found


def explain(name, rounds):
    """Gives what `run` is to be compared with, from a machine that has no GPU."""
    workload = build(name, "meta")
    peak = remat.explain(workload.model, kwargs=workload.inputs, device="cuda").peak_bytes
    print(f"{name:10}no budget {peak / MIB:8.1f} MiB")
    return {"no budget": peak}


def llama_8b_model():
    config = transformers.LlamaConfig(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192, use_cache=False,
    )  # fmt: skip
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def llama_8b():
    """Reads all that the card holds as an 8B Llama in bfloat16 accumulates two passes for each step."""
    model, ids = llama_8b_model(), torch.zeros(1, 4096, dtype=torch.long, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    beside = 3 * sum(
        weight.nbytes for weight in model.parameters()
    )  # the weights, and Adam's state
    compile_for_training(model, budget=67 * 2**30 - beside)
    peaks = []
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(2):
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated())
        print(f"{peaks[-1] / 2**30:.2f} GiB")
    return peaks


def _against_a_budget(name, label, prepare, batches):
    """Each of `batches` is one step's share of the workload's samples."""
    plain = _peaks(name, prepare, None, [1] * 3)[-1]
    budget = int(SHARE * plain)
    peaks = _peaks(name, prepare, budget, batches)
    uses = " ".join(f"{peak / budget:.3f}" for peak in peaks)
    print(
        f"{name:10}{label:8}no budget {plain / MIB:8.1f} MiB   of {budget / MIB:8.1f} MiB: {uses}"
    )
    return {"no budget": plain, "budget": budget, "peaks": peaks}


def _peaks(name, prepare, budget, batches):
    torch.compiler.reset()
    workload, peaks = build(name, "cuda"), []
    compiled = prepare(workload.model, remat.remat_backend(budget=budget))
    for share in batches:
        inputs = {key: x[: int(share * len(x))].clone() for key, x in workload.inputs.items()}

        def step(inputs=inputs):
            compiled(**inputs).loss.backward()
            workload.model.zero_grad()

        peaks.append(remat.measure(step, "cuda").peak_bytes)
    return peaks


def _whole(model, backend):
    return torch.compile(model, backend=backend)


def _ddp(model, backend):
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel.register_comm_hook(None, noop_hook)  # the fake group's all-reduce has no result
    return torch.compile(parallel, backend=backend)


def _fsdp(model, backend):
    layer = transformers.modeling_layers.GradientCheckpointingLayer
    for block in [module for module in model.modules() if isinstance(module, layer)]:
        fully_shard(block)
    return torch.compile(fully_shard(model), backend=backend)


@contextlib.contextmanager
def _eight_ranks():
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=8)
    try:
        yield
    finally:
        dist.destroy_process_group()
