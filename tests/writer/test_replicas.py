"""Two real ranks with BatchNorm give the number of rank 0's checkpoint, or none."""

import json

import pytest
import torch
from sklearn.metrics import log_loss

from aggregator import aggregate
from tests.support.jobs import failure_of, only_result
from tests.support.processes import REPOSITORY, torchrun
from tests.writer import replicas_job as job
from writer.format.weights import digest_of_weights
from writer.identity.weights import Fingerprint

pytestmark = pytest.mark.slow


def check_numbers(root, steps, *, is_whole=True):
    results = aggregate(root, ["log_loss"])
    assert [(one.step, one.state) for one in results] == [(step, "complete") for step in steps]
    for result in results:
        layers = job.network().eval()
        layers.load_state_dict(torch.load(root.with_name(f"{root.name}-{result.step}.pt")))
        expected = log_loss(job.Y, layers(job.X).detach().double().softmax(1))
        assert result.metrics["log_loss"] == pytest.approx(expected, rel=1e-6), root.name
        if is_whole:
            assert result.weights == digest_of_weights(Fingerprint(layers).read().values())


def test_ranks_give_the_number_of_rank_zero_s_checkpoint_or_none(tmp_path):
    top = tmp_path
    torchrun(2, "-m", job.__name__, top, cwd=REPOSITORY)
    for name in ("trainer", "lightning", "lightning-averaged"):
        check_numbers(top / name, [1, 2])
    for name in ("ddp-module-shared", "trainer-resumed", "lightning-idle-rank"):
        check_numbers(top / name, [0])
    assert "running_mean" in failure_of(top / "ddp-module")
    if job.CAN_SHARD:
        check_numbers(top / "fsdp-shared", [0], is_whole=False)
        check_numbers(top / "lightning-fsdp", [1, 2], is_whole=False)
        assert "running_mean" in failure_of(top / "fsdp")

    for framework in ("trainer", "lightning"):
        assert "layers.2.bias" in failure_of(top / f"{framework}-nudged")
        unchecked = only_result(top / f"{framework}-unchecked")
        assert (unchecked.state, unchecked.weights) == ("complete", None)
    first, second = (json.loads((top / f"seen-{rank}.json").read_text()) for rank in range(2))
    for seen in (first, second):
        assert seen["trainer-nudged-resumed"].startswith("InputError")
        assert "layers.2.bias" in seen["trainer-nudged-resumed"]
    assert not (top / "trainer-nudged-resumed").exists()
    for name in ("trainer-statistics", "lightning-statistics"):
        assert first[name] != second[name], "each rank gets its own buffers back"
