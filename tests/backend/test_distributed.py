"""Two real processes over gloo on loopback. They check their gradients against runs without remat."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import scalar_environment

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.backend.ranks", str(rank), folder],
            cwd=Path(__file__).parents[2],
            env=scalar_environment(**loopback),
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    "run", ["ddp", "ddp through Inductor", "fsdp", "tensor parallel", "uneven"]
)
def test_each_rank_keeps_its_own_budget_and_all_issue_the_same_collectives(ranks, run):
    first, second = (rank[run] for rank in ranks)
    for use in (first["use"], second["use"]):
        assert max(use) <= 1
        assert min(use[3:]) >= 0.7
    assert first["collectives"] == second["collectives"] != []


@pytest.mark.parametrize("schedule", ["GPipe", "1F1B"])
def test_the_micro_batches_of_a_pipeline_share_the_budget(ranks, schedule):
    for stage in (rank[schedule] for rank in ranks):
        assert max(stage["use"]) <= 1 < stage["unplanned"]
        assert stage["use"][-1] >= 0.7


def test_ddp_cuts_the_graph_at_its_buckets(ranks):
    assert ranks[0]["ddp"]["calls"] > 1


@pytest.mark.parametrize("run", ["ddp fails", "fsdp fails"])
def test_when_one_rank_cannot_fit_all_raise(ranks, run):
    first, second = (rank[run] for rank in ranks)
    assert first == second
    assert first["text"].startswith("on rank 1, no plan fits in 2.0 MiB")
