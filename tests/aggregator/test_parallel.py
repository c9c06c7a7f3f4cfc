import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.jobs import only_result, share_out, write_ranks
from tests.support.processes import REPOSITORY, cli, json_lines, started
from tests.support.ray_environment import ray_environment

pytestmark = pytest.mark.slow

SABOTEUR = """\
import os, pathlib, signal, ray
from aggregator import Metric

def statistics(rows, context):
    here = pathlib.Path(__file__).parent
    (here / f"node-{ray.get_runtime_context().get_node_id()}").touch()
    if 300 in rows.index.to_pylist() and not (here / "killed").exists():
        (here / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return {"target": rows.array("target")}

total = Metric("total", statistics, lambda samples, context: samples.total("target"))
"""


@pytest.fixture
def environment(tmp_path):
    with ray_environment(tmp_path) as settings:
        yield settings


def test_two_nodes_give_the_same_bits_though_a_worker_dies(root, tmp_path, environment):
    rng = np.random.default_rng(0)
    columns = {"logits": rng.normal(size=(601, 7)), "target": rng.integers(7, size=601)}
    write_ranks(root, share_out(columns, np.arange(601), 3, 20), size=601, buffer_bytes=1)
    damaged = shutil.copytree(root, tmp_path / "damaged")
    next(damaged.rglob("rank-00001.*.000003.parquet")).write_bytes(b"short")
    threads = only_result(shutil.copytree(root, tmp_path / "threads"))
    (tmp_path / "saboteur.py").write_text(SABOTEUR)

    command = [sys.executable, REPOSITORY / "tests/support/ray_cluster.py"]
    with started(command, environment, stdin=subprocess.PIPE, stderr=None) as cluster:
        on_ray = {"env": {**environment, "RAY_ADDRESS": cluster.stdout.readline().strip()}}
        names = ",".join([*threads.metrics, "saboteur:total"])
        (line,) = json_lines(cli("run", root, "--json", "--engine", "ray", "-m", names, **on_ray))
        (failed,) = json_lines(cli("run", damaged, "--json", "--engine", "ray", **on_ray))
        cluster.stdin.close()
        cluster.wait(60)
    assert line["metrics"] == {**threads.metrics, "saboteur:total": columns["target"].sum()}
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert failed["error"] == only_result(damaged).error


def test_no_cluster(root, environment):
    done = cli("run", root, "--engine", "ray", env=environment)
    assert (done.returncode, "ray start --head" in done.stderr) == (2, True)
