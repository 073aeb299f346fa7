"""Choosing layers: by a config, and by measured memory."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from torch import nn

from remat import AutoCheckpointer, CheckpointConfig, CheckpointStrategy, MemoryStats
from remat.strategies.blocks import find_blocks
from tests.support import Block, Stack, ops_run, peak_bytes


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (CheckpointConfig(), [0, 2, 4, 6, 8]),
        (CheckpointConfig.every_n(3), [0, 3, 6, 9]),
        (CheckpointConfig.selective([7, 1]), [1, 7]),
        (CheckpointConfig.all(), list(range(10))),
        (CheckpointConfig(CheckpointStrategy.none()), []),
        (CheckpointConfig(CheckpointStrategy.logarithmic(2)), [0, 1, 2, 4, 8]),
        (CheckpointConfig(CheckpointStrategy.logarithmic(3)), [0, 1, 3, 9]),
        (CheckpointConfig(CheckpointStrategy.custom([False, True, True])), [1, 2]),
        (CheckpointConfig(CheckpointStrategy.memory_aware(0.5)), [6, 7, 8, 9]),
    ],
)
def test_the_layers_that_a_config_picks(config, layers):
    assert [i for i in range(10) if config.should_checkpoint(i, usage=i / 10)] == layers


def replays(model):
    return ops_run(model(torch.randn(4, 16)).backward)["gelu"]


def test_apply_survives_copies_and_pickles_and_can_be_removed():
    model = Stack(depth=4)
    keys = list(model.state_dict())
    CheckpointConfig.all().apply(model)
    handle = CheckpointConfig.every_n(2).apply(model)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert (list(model.state_dict()), replays(model)) == (keys, 2)
    handle.remove()
    model.zero_grad()
    assert [replays(each) for each in copies] == [2, 2]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert replays(model) == 0


@pytest.mark.parametrize(("threshold", "count"), [(1e-9, 2), (1.0, 0)])
def test_memory_aware_looks_at_the_device(threshold, count):
    model = Stack(depth=2)
    CheckpointConfig(CheckpointStrategy.memory_aware(threshold)).apply(model)
    assert replays(model) == count


@pytest.mark.parametrize(
    ("build", "kind", "count"),
    [
        (
            lambda: transformers.ResNetModel(transformers.ResNetConfig(depths=[2, 1, 3, 2])),
            "ResNetBottleNeckLayer",
            8,
        ),
        (lambda: transformers.T5Model(transformers.T5Config(num_layers=2)), "T5Block", 4),
        (lambda: transformers.GPT2Model(transformers.GPT2Config(n_layer=3)), "GPT2Block", 3),
        (
            lambda: nn.Sequential(
                *(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3))
            ),
            "Sequential",
            3,
        ),
        (lambda: nn.Sequential(*(nn.Sequential(Block(2), Block(2)) for _ in range(2))), "Block", 4),
        (
            lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.ReLU()),
            "Linear",
            2,
        ),
    ],
)
def test_the_repeated_blocks_of_a_model(build, kind, count):
    with torch.device("meta"):
        assert [type(block).__name__ for block in find_blocks(build())] == [kind] * count


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: CheckpointConfig.every_n(0), "at least 1"),
        (lambda: CheckpointConfig.selective([-1]), "at least 0"),
        (lambda: CheckpointConfig.selective([2]).apply(Stack(depth=2)), "out of range"),
        (lambda: CheckpointConfig().apply(Block(2)), "no repeated blocks"),
        (lambda: CheckpointStrategy.logarithmic(1), "greater than 1"),
        (lambda: CheckpointStrategy.memory_aware(0), r"in \(0, 1\]"),
        (lambda: AutoCheckpointer(None, 80), r"in \(0, 1\]"),
        (lambda: AutoCheckpointer(capacity="40%"), "must be a size"),
        (lambda: AutoCheckpointer().with_adaptation_frequency(0), "at least 1"),
    ],
)
def test_bad_input(call, advice):
    with pytest.raises(ValueError, match=advice):
        call()


def test_stats():
    stats = MemoryStats(0.9, 0.9, 0.9, target_usage=0.6, checkpoints_stored=1)
    assert (stats.is_within_target(0.1), stats.is_within_target(0.4)) == (False, True)
    assert stats.efficiency_score() == pytest.approx(2 / 3)


@pytest.mark.parametrize("initial", [CheckpointStrategy.none(), CheckpointStrategy.all()])
def test_a_training_loop_settles_under_its_target_and_follows_the_batch(initial):
    model = Stack(depth=16)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    capacity = peak_bytes(lambda: model(torch.randn(4096, 16)).backward())
    auto = AutoCheckpointer(initial, 0.7, capacity=capacity)

    def step(batch):
        h = torch.randn(batch, 16)
        for depth, block in enumerate(model.blocks):
            h = auto.auto_step(depth, h, block)
        h.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    counts = []
    for batch in (4096, 8192, 4096):
        for _ in range(6):
            step(batch)
        settled = auto.checkpointer().strategy
        for _ in range(3):
            assert 0.45 * capacity < peak_bytes(functools.partial(step, batch)) <= 0.7 * capacity
        assert auto.checkpointer().strategy == settled
        assert auto.get_memory_stats().is_within_target()
        counts.append(auto.get_memory_stats().checkpoints_stored)
    assert counts[0] < counts[1] > counts[2]
