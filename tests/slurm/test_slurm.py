"""Runs jobs, and the Slurm files in examples/launchers, under real Slurm."""

import json
import shlex
import sys

import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.naive_bayes import GaussianNB

from aggregator import aggregate
from examples import train_digits
from tests.end_to_end.test_launcher_examples import LAUNCHERS, SMALL_JOB, Cluster, check_digits
from tests.faults.signalled_job import durable_ids
from tests.slurm.job import SIZE
from tests.support.jobs import only_result
from tests.support.launch import free_port
from tests.support.processes import eventually
from tests.support.slurm import slurm_cluster

pytestmark = pytest.mark.slow

MEAN_SQUARE = sum(n * n for n in range(SIZE)) / SIZE
WITH_RANKS = ["bash", "-c", 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec "$@"', "bash"]


@pytest.fixture(scope="module")
def running_cluster():
    with slurm_cluster() as slurm:
        yield slurm


@pytest.fixture
def slurm(running_cluster):
    yield running_cluster
    running_cluster.cancel_all()


def job(folder, *resume):
    return [sys.executable, "-m", "tests.slurm.job", str(folder), *resume]


def requeue(slurm, number, folder):
    (folder / "again").touch()
    slurm("scontrol", "requeue", number)


def test_the_example_trains_and_scores_every_epoch(slurm, tmp_path):
    local = Cluster(tmp_path)
    status, printed = slurm.finish(slurm.submit(LAUNCHERS / "slurm.sbatch", env=local.env))
    assert status == 0
    assert "step 3: complete" in printed
    check_digits(local.root)


@pytest.mark.parametrize(
    ("size", "job_status", "expected"), [(3, 0, 1), (2, 7, 7)], ids=["evaluation", "training"]
)
def test_a_failure_is_the_examples_exit_status(slurm, tmp_path, size, job_status, expected):
    local = Cluster(tmp_path)
    local.install("torchrun", SMALL_JOB)
    env = {**local.env, "SIZE": str(size), "STATUS": str(job_status)}
    status, printed = slurm.finish(slurm.submit(LAUNCHERS / "slurm.sbatch", env=env))
    assert status == expected
    assert ("step 0: failed" in printed) == (size == 3)


def test_tasks_with_a_process_group_give_one_processs_answer(slurm, root, tmp_path):
    script = ["python", "examples/train_digits.py", root, "--weights", tmp_path / "weights"]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    slurm("srun", "--nodes=2", "--ntasks=3", *WITH_RANKS, *script, env=env)
    model, (x, y) = train_digits.make_model(), train_digits.load_split()[1].tensors
    model.load_state_dict(torch.load(tmp_path / "weights"))
    (result,) = aggregate(root / "eval" / "3")
    loss = torch.nn.functional.cross_entropy(model(x), y).item()
    assert (result.world_size, result.samples) == (3, 400)
    assert result.metrics["accuracy"] == (model(x).argmax(1) == y).sum().item() / 400
    assert result.metrics["log_loss"] == pytest.approx(loss, abs=1e-9)


def test_tasks_with_no_rank_are_refused(slurm, root, tmp_path):
    done = slurm("srun", "--ntasks=2", *job(tmp_path), check=False)
    assert done.returncode == 1
    assert "one of 2 Slurm tasks, with no rank" in done.stderr
    assert not root.exists()


def test_each_step_of_a_job_is_its_own_attempt(slurm, root, tmp_path):
    step = shlex.join(["srun", *WITH_RANKS, *job(tmp_path)])
    (tmp_path / "again").touch()
    number = slurm.submit("--nodes=2", "--ntasks=3", "--wrap", f"{step} && {step}")
    assert slurm.finish(number)[0] == 0
    assert len(list(root.glob("eval/0/*"))) == 2
    result = only_result(root)
    assert (result.attempt, result.world_size) == (f"slurm{number}.1.0-3-1", 3)
    assert result.metrics["mean:square"] == MEAN_SQUARE


@pytest.mark.parametrize(
    "inherited", [{}, {"SLURM_RESTART_COUNT": "1"}], ids=["plain", "submitted by a requeued job"]
)
def test_a_requeued_job_never_joins_its_first_run(slurm, root, tmp_path, inherited):
    step = shlex.join(["srun", *WITH_RANKS, *job(tmp_path)])
    number = slurm.submit("--nodes=2", "--ntasks=2", "--wrap", step, env=inherited)
    eventually(lambda: (tmp_path / "stopped").exists() and list(root.rglob("*0.marker.json")))
    (first,) = root.glob("eval/0/*")
    requeue(slurm, number, tmp_path)
    assert slurm.finish(number)[0] == 0
    assert only_result(root).metrics == {"mean:square": MEAN_SQUARE, "mean:run": 1}
    assert [file.name for file in first.glob("*.marker.json")] == ["rank-00000.marker.json"]
    assert not (first / "metrics.json").exists()


def test_a_requeued_task_resumes(slurm, root, tmp_path):
    number = slurm.submit("--array=0", "--wrap", shlex.join(job(tmp_path, "weights")))
    eventually(lambda: (tmp_path / "stopped").exists() and len(durable_ids(root)) == 12)
    requeue(slurm, number, tmp_path)
    assert slurm.finish(number)[0] == 0
    result = only_result(root)
    assert (result.samples, result.workers) == (SIZE, 2)
    assert result.metrics == {"mean:square": MEAN_SQUARE, "mean:run": (SIZE - 12) / SIZE}


def test_the_array_example_gives_one_processs_answer(slurm, root):
    example = LAUNCHERS / "slurm_array.sbatch"
    status, printed = slurm.finish(slurm.submit(example, env={"ROOT": str(root)}))
    images, labels = load_digits(return_X_y=True)
    model = GaussianNB().fit(images[:1000], labels[:1000])
    (attempt,) = root.glob("eval/0/*")
    rows = pd.read_parquet(attempt / "predictions.parquet")
    accuracy = json.loads((attempt / "metrics.json").read_text())["metrics"]["accuracy"]
    assert status == 0
    assert rows["pred"].tolist() == model.predict(images[1000:]).tolist()
    assert accuracy == pytest.approx(model.score(images[1000:], labels[1000:]), abs=1e-12)
    assert printed.count(f"'accuracy': {accuracy}") == 4
