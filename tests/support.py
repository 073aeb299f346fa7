"""Steps to test on, and ways to observe them from outside."""

import copy
import gc
import os
from collections import Counter
from itertools import accumulate

import pytest
import torch
from functorch.compile import aot_function, make_boxed_func
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import remat
from tests.cuda import dry

aten = torch.ops.aten
MUST_SAVE = remat.CheckpointPolicy.MUST_SAVE
PREFER_SAVE = remat.CheckpointPolicy.PREFER_SAVE
MUST_RECOMPUTE = remat.CheckpointPolicy.MUST_RECOMPUTE
PREFER_RECOMPUTE = remat.CheckpointPolicy.PREFER_RECOMPUTE

both_compilers = pytest.mark.parametrize("compiler", ["aten", "inductor"])
needs_cuda = pytest.mark.cuda
needs_values = pytest.mark.skipif(dry.is_active(), reason="the dry GPU does no arithmetic")


def always(answer):
    return lambda ctx, op, *args, **kwargs: answer


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.act = nn.GELU()
        self.drop = nn.Dropout(dropout)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.drop(self.act(self.up(x))))


class Stack(nn.Module):
    """Residual blocks and a loss. With many rows, activations dwarf its gradients."""

    def __init__(self, depth=6, width=16, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def loss_of(output):
    outputs = output if isinstance(output, (tuple, list)) else [output]
    return sum(o.float().square().sum() for o in outputs if o.requires_grad)


def observe(model, run, inputs):
    """Everything that a step leaves behind."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    torch.manual_seed(1)
    output = run(*inputs)
    loss_of(output).backward()
    seen = {"output": output, "rng": torch.get_rng_state(), "inputs": inputs}
    seen["input gradients"] = [x.grad for x in inputs]
    if isinstance(model, nn.Module):
        seen["gradients"] = {name: p.grad for name, p in model.named_parameters()}
        seen["buffers"] = dict(model.named_buffers())
    return seen


def assert_matches_eager(model, *inputs, tolerance=1e-4, dynamic=False, **options):
    """Take a step through remat and a plain one, and compare them. Returns remat's report."""
    backend = remat.remat_backend(**{"compiler": "aten", **options})
    plain, ours = copy.deepcopy(model), copy.deepcopy(model)
    expected = observe(plain, plain, inputs)
    with torch._inductor.config.patch(fallback_random=True):  # draws the numbers that eager does
        compiled = torch.compile(ours, backend=backend, dynamic=dynamic, fullgraph=True)
        actual = observe(ours, compiled, inputs)
    torch.testing.assert_close(actual.pop("rng"), expected.pop("rng"), rtol=0, atol=0)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return backend.report()


def peak_bytes(step):
    """The most that the CPU allocator holds during `step`, above what it held before."""
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def scalar_environment(**more):
    """For a process of a test's own. Probing for vector instructions would take it half a minute."""
    return os.environ | {"TORCHINDUCTOR_VEC_ISA_OK": "0"} | more


def measured_peak(model, x, loss=lambda output: output, **options):
    """The allocator's peak for a step through remat, and remat's report."""
    torch.compiler.reset()
    backend = remat.remat_backend(**{"compiler": "aten", **options})
    compiled = torch.compile(model, backend=backend)

    def step():
        output = compiled(x)
        loss(output).backward()
        model.zero_grad()

    step()
    return peak_bytes(step), backend.report()


def ops_run(action):
    """How often each op ran during `action`."""
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        action()
    return Counter(event.name.removeprefix("aten::") for event in trace.events())


def matmuls_in_backward(output):
    return runs_in_backward(output, aten.addmm.default)


def measure_steps(trainer):
    """Returns a list that gets the peak of each pass that a `transformers.Trainer` takes."""
    peaks, training_step = [], trainer.training_step

    def measured(*args, **kwargs):
        losses = []
        peaks.append(peak_bytes(lambda: losses.append(training_step(*args, **kwargs))))
        return losses[0]

    trainer.training_step = measured
    return peaks


def runs_in_backward(output, op):
    """How often `op` really runs. The profiler also counts a call that is cut short."""

    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is op
            return func(*args, **(kwargs or {}))

    with Counting() as runs:
        output.sum().backward()
    return runs.count


def ops_in_backward(function, *inputs, **options):
    backend = remat.remat_backend(**{"compiler": "aten", **options})
    output = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    return ops_run(loss_of(output).backward)


def emitted(function, *inputs, policy=None, budget=None, dynamic=False):
    """The two graphs that the pass emits, one op to a line."""
    listings = []

    def record(gm, example_inputs):
        listings.append(_listing(gm.graph, "backward" if listings else "forward"))
        return make_boxed_func(gm)

    partition_fn = remat.remat_partition_fn(policy, budget=budget)
    compiled = aot_function(function, record, record, partition_fn=partition_fn, dynamic=dynamic)
    compiled(*inputs).sum().backward()
    return "\n".join(listings)


def _listing(graph, title):
    lines = [f"{title}({', '.join(node.name for node in graph.find_nodes(op='placeholder'))}):"]
    for node in graph.nodes:
        if node.op == "call_function":
            name = getattr(node.target, "overloadpacket", node.target).__name__
            lines.append(f"  {node.name} = {name}({', '.join(map(str, node.args))})")
        elif node.op == "output":
            lines.append(f"  return {', '.join(map(str, node.args[0]))}")
    return "\n".join(lines)
