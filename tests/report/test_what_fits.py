"""`explain` for a device's memory: the training around a model, and the largest size that fits."""

import pytest
import torch
from torch import nn

import remat
from remat.dry_run import depth
from remat.dry_run.largest import largest
from tests.support import Stack, measured_peak

MIB = 2**20


def outlook(model, **options):
    return remat.explain(model, torch.empty(64, 128), compiler="aten", **options).outlook


def linears():
    return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(4)))


def test_what_is_held_beside_the_step_follows_the_set_up():
    count = 4 * 128 * 128
    assert outlook(linears(), optimizer="adam8bit").optimizer_bytes == 2 * (count + count // 64)
    sharded = outlook(linears(), shards=4)
    assert (sharded.weight_bytes, sharded.optimizer_bytes) == (count, 2 * count)
    model = linears()
    model[:3].requires_grad_(False)
    packed = 3 * count // 4 * 9 // 16
    assert outlook(model, quantize=4).weight_bytes == packed + count


def test_accumulating_and_autocast_change_the_peak():
    def peak(rows, **options):
        return remat.explain(
            linears(), torch.empty(rows, 128), compiler="aten", **options
        ).peak_bytes

    assert peak(4096, accumulate=True) > peak(4096) > 1.2 * peak(4096, autocast=torch.bfloat16)


def test_lora_by_rank_and_from_a_folder_are_what_peft_makes(tmp_path):
    peft = pytest.importorskip("peft")
    model = linears()
    assert outlook(model, lora=2).optimizer_bytes == 2 * 4 * (4 * 2 * 2 * 128)
    adapted = peft.get_peft_model(linears(), peft.LoraConfig(r=3, target_modules=["1"]))
    adapted.save_pretrained(tmp_path)
    assert outlook(model, lora=tmp_path) == outlook(adapted.base_model.model)
    assert all(weight.requires_grad for weight in model.parameters())


def test_when_nothing_fits_it_says_what_would():
    with pytest.raises(remat.BudgetError, match=r"(?s)leave nothing.*adam8bit.*lora=16.*shards=2"):
        outlook(linears(), device_memory="760KiB")
    with pytest.raises(remat.BudgetError, match=r"would fit on a device of 1\.\d MiB"):
        outlook(linears(), device_memory="800KiB")


def test_an_answer_for_a_card_asks_for_expandable_segments():
    assert "expandable_segments" in outlook(linears(), device="cuda", device_memory="1GiB").notes[0]
    assert "expandable_segments" not in str(outlook(linears(), device_memory="1GiB").notes)


@pytest.mark.parametrize("blocks", [2, 14])
def test_the_largest_batch_trains_within_the_budget_and_nearly_fills_it(blocks):
    model, options = Stack(depth=blocks), {"budget": 4 * MIB, "compiler": "aten"}
    found = remat.explain(model, torch.empty(1, 16), largest="batch", **options).outlook.largest
    assert found.with_remat > 1.1 * found.without_remat > 0
    x = torch.randn(found.with_remat, 16)
    assert 0.75 * 4 * MIB < measured_peak(model, x, **options)[0] <= 4 * MIB
    plain = measured_peak(model, torch.randn(found.without_remat, 16), compiler="aten")[0]
    assert 0.8 * 4 * MIB < plain <= 4 * MIB


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_deep_model_traced_by_its_first_blocks_gives_the_same_answer(accumulate, monkeypatch):
    def report():
        options = {"budget": 4 * MIB, "largest": "batch", "accumulate": accumulate}
        return remat.explain(Stack(depth=14), torch.empty(8, 16), compiler="aten", **options)

    short = report()
    monkeypatch.setattr(depth, "_DEEP", 100)
    whole = report()
    assert (short.outlook.largest, short.peak_bytes) == (whole.outlook.largest, whole.peak_bytes)
    assert {t.module for t in short.tensors} == {t.module for t in whole.tensors}


def test_blocks_that_differ_are_all_traced():
    model = Stack(depth=14)
    assert depth.shortened(model)[1] == {"blocks": 14}
    model.blocks[9].act.approximate = "tanh"
    assert depth.shortened(model)[1] == {}


@pytest.mark.parametrize("limit", [0, 1000, 10**6, 10**9, 10**15])
@pytest.mark.parametrize(
    "peak_at", [lambda n: 7 * n + 900, lambda n: n * n + 1, lambda n: max(5 * 10**5, 300 * n)]
)
def test_the_search_ends_just_under_the_limit(peak_at, limit):
    size = largest(peak_at, limit, start=512, most=2**20)
    assert size == 0 or peak_at(size) <= limit
    assert size == 2**20 or peak_at(int(1.1 * size) + 1) > limit
