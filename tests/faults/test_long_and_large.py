"""The situations in which a gather would hang, or run out of memory."""

import sys
from pathlib import Path

import pytest

from tests.faults import IN_FULL
from tests.support.jobs import only_result, write_ranks
from tests.support.processes import run, torchrun, watching

pytestmark = pytest.mark.slow

COLLECTIVE_TIMEOUT = 5
# Scoring outlasts the timeout, and ends only after the job's collectives have gone through.
SLOW_METRIC = f"""
import pathlib, time
def accuracy(frame):
    time.sleep({20 if IN_FULL else COLLECTIVE_TIMEOUT + 1})
    pathlib.Path("outlasted").touch()
    while not pathlib.Path("stepped").exists():
        time.sleep(0.05)
    return (frame["pred"] == frame["target"]).mean()
"""
TRAINS_ON = f"""
import datetime, os, time, torch, torch.distributed as dist
from writer import Writer
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds={COLLECTIVE_TIMEOUT}))
dist.barrier()
with Writer("evals", size=2) as writer:
    writer.log([dist.get_rank()], pred=[1], target=[1])
dist.all_reduce(torch.ones(1), group=group)
while not os.path.exists("outlasted"):
    time.sleep(0.05)
dist.all_reduce(torch.ones(1), group=group)
assert dist.get_rank() or writer.poll() is None
if dist.get_rank() == 0:
    open("stepped", "w")
dist.barrier()
dist.destroy_process_group()
"""
HALF_A_GIGABYTE = """
import sys, numpy as np
from writer import Writer
def peak_mib():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
rank, logits, before = int(sys.argv[2]), np.zeros((64, 1000), np.float32), peak_mib()
logits[:, 0] = 1
with Writer(sys.argv[1], size=256_000, rank=rank, world_size=2, attempt="a") as writer:
    for batch in range(2000):
        index = np.arange(64) + 64 * (2 * batch + rank)
        writer.log(index, logits=logits, target=index % 2)
print(peak_mib() - before)
"""


def test_scoring_outlasts_the_collective_timeout(root, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_METRIC)
    (tmp_path / "job.py").write_text(TRAINS_ON)
    with watching(root, "-m", "slow:accuracy", cwd=tmp_path) as daemon:
        torchrun(2, "job.py", cwd=tmp_path)
        assert daemon.next()["metrics"] == {"slow:accuracy": 1}


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads /proc")
def test_predictions_outgrow_the_buffer(root):
    for rank in range(2):
        assert float(run([sys.executable, "-c", HALF_A_GIGABYTE, root, rank]).stdout) < 300
    with watching(root, "-m", "accuracy", "--no-predictions") as daemon:
        line = daemon.next()
    for shard in root.rglob("*.parquet"):
        shard.unlink()
    assert (line["samples"], line["metrics"]) == (256_000, {"accuracy": 0.5})


def test_ranks_that_make_different_numbers_of_calls(root):
    truth = {"boxes": [[0, 0, 10, 10]], "labels": [1]}
    image = {"pred": [{**truth, "scores": [0.9]}], "target": [truth]}
    write_ranks(root, [[([0], image), ([2], image)], [([1], image)]], size=3)
    result = only_result(root)
    assert (result.samples, result.metrics["coco_ap"]) == (3, pytest.approx(1))


def test_strings_and_dicts(root):
    rows = [("a b", "a b c", {"doc": "x", "page": 1}), ("d", "d", {"doc": "y", "page": 2})]
    ranks = [
        [([n], {"pred": [p], "target": [t], "extra": [e]})] for n, (p, t, e) in enumerate(rows)
    ]
    write_ranks(root, ranks, size=2)
    result = only_result(root)
    assert result.metrics["wer"] == 0.25
    assert list(result.to_pandas().set_index("index").itertuples(index=False, name=None)) == rows
