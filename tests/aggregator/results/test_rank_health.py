"""What a result says about slow ranks, and about ranks that repeat each other's work."""

import time

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.jobs import only_result
from tests.support.processes import cli
from writer import Writer, indexed


class Slow(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 30

    def __getitem__(self, at):
        time.sleep(self.seconds)
        return float(at)


def run_rank(root, rank, dataset, *, sampled=True):
    sampler = DistributedSampler(dataset, 3, rank) if sampled else None
    with Writer(root, size=30, rank=rank, world_size=3, attempt="a") as writer:
        for index, x in indexed(DataLoader(dataset, 5, sampler=sampler)):
            writer.log(index, x=x)


@pytest.mark.slow
def test_a_slow_loader_on_one_rank(root):
    for rank in range(3):
        run_rank(root, rank, Slow(0.2 * (rank == 1)))
    health = only_result(root).health
    straggler, data_bound = health["findings"]
    assert straggler.startswith("Rank 1 on")
    assert "more waiting for data" in straggler
    assert "data-bound on rank 1:" in data_bound
    assert [rank["samples"] for rank in health["ranks"]] == [10, 10, 10]
    assert health["ranks"][1]["data_seconds"] >= 2
    assert straggler in cli("run", root).stdout
    assert "data_seconds" in cli("status", root, "--health").stdout


def test_no_distributed_sampler(root):
    for rank in range(3):
        run_rank(root / "all", rank, Slow(0), sampled=False)
        run_rank(root / "shared", rank, Slow(0))
    assert "All 3 ranks evaluated the same samples" in str(only_result(root / "all").health)
    assert "same samples" not in str(only_result(root / "shared").health)
