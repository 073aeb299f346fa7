"""Ranks whose hosts run ahead of their collectives, as under NCCL. Each is a thread here."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import remat
from remat.runtime import ranks

STEPS = 4


@pytest.fixture
def job(monkeypatch):
    """Runs two ranks, of which rank 1 is slow. Returns the step at which each raised, and the store."""
    store, own = dist.HashStore(), threading.local()
    entered = [[threading.Event() for _ in range(2)] for _ in range(STEPS)]

    def wait_for_collectives(device):
        step = own.step
        return lambda: [event.wait(10) for event in entered[step]]

    monkeypatch.setattr(ranks, "default_store", lambda: store)
    monkeypatch.setattr(ranks, "_wait_for_collectives", wait_for_collectives)
    monkeypatch.setattr(ranks, "_jobs", itertools.repeat(0))
    monkeypatch.setattr(dist, "get_rank", lambda: own.rank)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)

    def train(rank, observes, fails):
        own.rank, agreement = rank, ranks.RankConsensus(torch.device("cuda"))
        for own.step in range(STEPS):
            time.sleep(0.05 * rank)
            if (rank, own.step) in observes:
                agreement.announce()
            entered[own.step][rank].set()
            error = remat.BudgetError("too large", 7) if (rank, own.step) == fails else None
            if verdict := agreement.conclude(error):
                return own.step, str(verdict)
        return None

    def run(observes, fails):
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(lambda rank: train(rank, observes, fails), range(2))), store

    return run


def test_a_step_that_all_observe_fails_at_once(job):
    assert job(observes={(0, 0), (1, 0)}, fails=(1, 0))[0] == [(0, "on rank 1, too large")] * 2


def test_a_step_that_one_observes_fails_for_all_after_the_next(job):
    with pytest.warns(UserWarning, match="after the next step"):
        assert job(observes={(1, 1)}, fails=(1, 1))[0] == [(2, "on rank 1, too large")] * 2


def test_verdicts_that_all_have_heard_leave_the_store(job):
    raised, store = job(observes={(0, 0), (1, 0), (0, 2)}, fails=None)
    assert raised == [None, None]
    assert store.num_keys() == 0
