"""Attention masks that follow from sizes alone, against plain eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import remat
from tests.support import assert_matches_eager, observe

INF = float("inf")


class Attention(nn.Module):
    def __init__(self, mask, dropout=0.0):
        super().__init__()
        self.mask, self.dropout, self.project = mask, dropout, nn.Linear(8, 24)

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, -1)
        mask = self.mask(x.shape[2], x)
        return F.scaled_dot_product_attention(query, key, value, mask, self.dropout)


def attention_run(step):
    """Returns how each fused attention of a forward was called: "mask", "causal" or "plain"."""
    calls = []

    class Watch(TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
                is_masked = (kwargs or {}).get("attn_mask") is not None
                calls.append("mask" if is_masked else "causal" if any(args[4:]) else "plain")
            return func(*args, **(kwargs or {}))

    step()
    with Watch():
        step()
    return calls


def gaps(n):
    return torch.arange(n)[:, None] - torch.arange(n)


def lower(n, diagonal=0):
    return torch.ones(n, n, dtype=torch.bool).tril(diagonal)


def filled_in_place(n, x):
    mask = torch.full((n, n), torch.finfo(x.dtype).min)
    mask.masked_fill_(gaps(n) >= 0, 0)
    return mask


def with_a_global_token(n, x):
    mask = lower(n)
    mask[:, -1] = True
    return mask


def written_through_a_view(n, x):
    mask = lower(n)
    mask[0].fill_(True)
    return mask


def written_from_data(n, x):
    mask = lower(n)
    mask.logical_or_(x[0, 0, :, :1] > 0)
    return mask


MASKS = {
    "tril": (lambda n, x: lower(n), "causal"),
    "a comparison": (lambda n, x: (gaps(n) >= 0)[None, None].expand(2, 1, n, n), "causal"),
    "not triu": (lambda n, x: ~x.new_ones(n, n).triu(1).bool(), "causal"),
    "additive": (lambda n, x: nn.Transformer.generate_square_subsequent_mask(n), "causal"),
    "ones less tril": (lambda n, x: (1.0 - lower(n).float()) * torch.finfo().min, "causal"),
    "filled in place": (filled_in_place, "causal"),
    "transposed triu": (lambda n, x: torch.ones(n, n, dtype=torch.bool).triu().t(), "causal"),
    "a wide window": (lambda n, x: lower(n) & (gaps(n) < 12), "causal"),
    "all true": (lambda n, x: torch.ones(1, n, dtype=torch.bool), "plain"),
    "a narrow window": (lambda n, x: lower(n) & (gaps(n) < 11), "mask"),
    "one step ahead": (lambda n, x: lower(n, 1), "mask"),
    "transposed": (lambda n, x: lower(n).t(), "mask"),
    "a float tril, which only adds": (lambda n, x: torch.ones(n, n).tril(), "mask"),
    "a small penalty": (lambda n, x: torch.full((n, n), -5.0).triu(1), "mask"),
    "a slope": (lambda n, x: torch.where(lower(n), -gaps(n), -INF), "mask"),
    "by sample": (lambda n, x: gaps(n) >= -torch.arange(2).view(2, 1, 1, 1), "mask"),
    "blocks": (
        lambda n, x: lower(n) & (torch.arange(n)[:, None] // 4 == gaps(n) // 4) | lower(n),
        "mask",
    ),
    "from data": (lambda n, x: lower(n) | (x[0, 0, :, :1] > 0), "mask"),
    "a global token": (with_a_global_token, "mask"),
    "written through a view": (written_through_a_view, "mask"),
    "written from data": (written_from_data, "mask"),
}


def compiled(model, **options):
    return torch.compile(model, backend=remat.remat_backend(compiler="aten"), **options)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_dropped_only_if_it_is_proved_to_be_causal_or_empty(name):
    mask, expected = MASKS[name]
    model, x = Attention(mask), torch.randn(2, 2, 12, 8)
    ours = copy.deepcopy(model)
    run = compiled(ours, fullgraph=True)
    torch.testing.assert_close(observe(ours, run, [x]), observe(model, model, [x]))
    assert attention_run(lambda: run(x)) == [expected]


def test_a_window_is_dropped_only_for_the_lengths_that_it_covers():
    model = Attention(MASKS["a wide window"][0])
    run = compiled(model, dynamic=True)
    for length, expected in ((5, "causal"), (12, "causal"), (13, "mask"), (7, "causal")):
        x = torch.randn(2, 2, length, 8)
        torch.testing.assert_close(run(x), model(x))
        assert attention_run(lambda x=x: run(x)) == [expected]


def test_dropout_draws_what_it_does_with_the_mask():
    assert_matches_eager(Attention(MASKS["tril"][0], dropout=0.5), torch.randn(2, 2, 12, 8))


IDS = torch.arange(24).view(2, 12)
PACKED = (torch.arange(12) % 5).expand(2, 12)
BATCHES = {
    "no mask": ({}, "causal"),
    "all ones": ({"attention_mask": torch.ones_like(IDS)}, "causal"),
    "padded": ({"attention_mask": (IDS % 12 > 2 * (IDS // 12) - 1).long()}, "mask"),
    "packed": ({"position_ids": PACKED}, "mask"),
    "restarting positions under all ones": (
        {"position_ids": PACKED, "attention_mask": torch.ones_like(IDS)},
        "causal",
    ),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_transformers_batch_keeps_its_meaning(name):
    batch, expected = BATCHES[name]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes)
    plain = transformers.LlamaForCausalLM(config).train()
    ours = copy.deepcopy(plain)
    remat.huggingface.compile_for_training(ours, compiler="aten")
    for model in (plain, ours):
        model(input_ids=IDS, labels=IDS, **batch).loss.backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, plain)))
    assert attention_run(lambda: ours(input_ids=IDS, labels=IDS, **batch)) == [expected]
