"""`aggregate=True` in a worker of real Ray Train, which kills the worker and its children."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import eventually, started
from tests.support.ray_environment import ray_environment

pytestmark = pytest.mark.slow

# The result is held back until the worker is gone, so that the outcome is no race.
METRIC = """\
import pathlib, time

def largest(frame):
    while not pathlib.Path(__file__).with_name("go").exists():
        time.sleep(0.05)
    return frame["x"].max()
"""
JOB = """\
import os, sys, time
import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from writer import Writer

folder = os.getcwd()

def train():
    with Writer(f"{folder}/evals", size=2, aggregate=["--metrics", "held:largest"]) as writer:
        writer.log([0, 1], x=[3.0, 7.0])
    with open(f"{folder}/pid", "w") as file:
        print(os.getpid(), file=file)

ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
DataParallelTrainer(
    train, scaling_config=ScalingConfig(num_workers=1), run_config=RunConfig(storage_path=folder)
).fit()
with open("pid") as file:
    worker = f"/proc/{int(file.read())}"
while os.path.exists(worker):
    time.sleep(0.05)
ray.shutdown()
"""


@pytest.mark.fresh
def test_the_last_result_outlives_the_worker(root, tmp_path):
    (tmp_path / "held.py").write_text(METRIC)
    log = tmp_path / "log"
    with ray_environment(tmp_path) as environment, log.open("w") as output:
        options = {"cwd": tmp_path, "stdout": output, "stderr": subprocess.STDOUT}
        try:
            with started([sys.executable, "-c", JOB], environment, **options) as job:
                assert job.wait(240) == 0, log.read_text()
        finally:
            (tmp_path / "go").touch()
        (file,) = eventually(lambda: list(root.glob("eval/0/*/metrics.json")))
    assert json.loads(file.read_text())["metrics"] == {"held:largest": 7}
