"""Steps on a GPU whose values are compared with plain eager's. They need neither pytest nor a network.

`python -m tests.cuda.values` runs them all, and prints one line of JSON for each. On the dry GPU the
steps run, and nothing is compared.
"""

import copy
import functools
import json
import tempfile
import traceback

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import remat
from remat import policies
from tests.cuda import dry
from tests.cuda.support import LanguageModel, Summed, mlp, on_gpu, rows


def assert_close(actual, expected, tolerance):
    if not dry.is_active():
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def step(model, run, x):
    torch.manual_seed(1)
    loss = run(x)
    loss.backward()
    scaled = [weight.grad / weight.grad.abs().max().clamp(min=1) for weight in model.parameters()]
    return loss, scaled, list(model.buffers())


def assert_as_eager(model, x, wrap, tolerance=1e-3):
    ours = copy.deepcopy(model)
    expected, state = step(model, model, x), torch.cuda.get_rng_state()
    with torch._inductor.config.patch(fallback_random=True):  # draws the numbers that eager does
        actual = step(ours, wrap(ours), x)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert_close(actual, expected, tolerance)


def compiled(**options):
    return lambda model: torch.compile(model, backend=remat.remat_backend(**options))


class Attention(nn.Linear):
    """A causal mask of its own, a padding mask, and dropout, at an odd length."""

    def forward(self, x):
        causal = torch.ones(x.shape[2], x.shape[2], dtype=torch.bool, device=x.device).tril()
        for mask in (causal, causal & (torch.arange(x.shape[2], device=x.device) < 200)):
            x = F.scaled_dot_product_attention(super().forward(x), x, x, mask, 0.1)
        return x.sin().mean()


def attention_is_replayed(compiler):
    model, x = on_gpu(lambda: Attention(64, 64), torch.float32), rows(8 * 251, 64, torch.float32)
    wrap = compiled(policy=policies.save_nothing(), compiler=compiler)
    assert_as_eager(model, x.view(2, 4, 251, 64), wrap)


def convolutions_are_recomputed(compiler):
    def layers():
        block = (nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.Tanh())
        return Summed(*block, *copy.deepcopy(block))

    x = torch.randn(16, 8, 33, 33, device="cuda", dtype=torch.float64)
    wrap = compiled(policy=policies.save_nothing(), compiler=compiler)
    assert_as_eager(on_gpu(layers, torch.float64), x, wrap)


def a_head_is_sliced(compiler):
    model, ids = (
        on_gpu(lambda: LanguageModel(8191, 64), torch.float32),
        torch.randint(8191, (7, 1003)),
    )
    assert_as_eager(model, ids.cuda(), compiled(budget="64MiB", slicing=True, compiler=compiler))


class GroupedAttention(nn.Linear):
    def forward(self, x):
        for _ in range(3):
            q, k, v = super().forward(x).unflatten(-1, (-1, 64)).transpose(1, 2).split([4, 2, 2], 1)
            if x.dtype is torch.float32:  # whose kernel knows no groups
                k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            x = x + mixed.transpose(1, 2).flatten(2)
        return x.float().sin().mean()


def attention_runs_in_micro_batches(compiler, kernel):
    dtype = torch.float32 if kernel == "EFFICIENT" else torch.bfloat16
    model, x = on_gpu(lambda: GroupedAttention(256, 512), dtype), rows(16 * 4099, 256, dtype)
    backend = remat.remat_backend(budget=3 * x.nbytes, slicing=True, compiler=compiler)
    with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
        wrap = functools.partial(torch.compile, backend=backend)
        assert_as_eager(model, x.view(16, 4099, 256), wrap, tolerance=3e-2)
    assert [loop.when for loop in backend.report().sliced] == ["forward, with its gradients"]


def tensors_come_back(compiler, to_files):
    model, x = on_gpu(lambda: Summed(mlp(4, 256)), torch.float32), rows(20011, 256, torch.float32)
    offload = remat.CheckpointPolicy.MUST_CPU_OFFLOAD
    with tempfile.TemporaryDirectory() as folder:
        tier = {"offload_dir": folder} if to_files else {}
        assert_as_eager(
            model, x, compiled(policy=lambda *a, **k: offload, compiler=compiler, **tier)
        )


def backward_sees_inductors_own_draws():
    """The loss is linear in the weight, so the gradient that suits forward's mask gives it back."""
    weight = rows(4099, 256, torch.float32).abs().requires_grad_()
    backend = remat.remat_backend(policies.save_nothing())
    loss = torch.compile(lambda w: F.dropout(w).mean(), backend=backend)(weight)
    loss.backward()
    assert_close((weight.grad * weight).sum(), loss, 1e-5)


CHECKS = {
    " ".join([check.__name__, *map(str, options)]): functools.partial(check, *options)
    for compiler in ("aten", "inductor")
    for check, *options in (
        (attention_is_replayed, compiler),
        (convolutions_are_recomputed, compiler),
        (a_head_is_sliced, compiler),
        *((attention_runs_in_micro_batches, compiler, k) for k in ("FLASH", "EFFICIENT", "CUDNN")),
        (tensors_come_back, compiler, False),
        (tensors_come_back, compiler, True),
        (backward_sees_inductors_own_draws,),
    )
}


def main():
    if dry.is_active():
        dry.prepare()
    for name, check in CHECKS.items():
        torch.compiler.reset()
        try:
            check()
            outcome = "ran, with no values to compare" if dry.is_active() else "passed"
        except Exception:
            outcome = f"failed: {traceback.format_exc()}"
        print(json.dumps({name: outcome}), flush=True)


if __name__ == "__main__":
    main()
