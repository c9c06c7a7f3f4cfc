import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.jobs import only_result, share_out, write_ranks
from tests.support.processes import REPOSITORY, cli, json_lines, run, started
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

# The command, with one worker killed in each later step. The tasks carry these functions along.
DYING_IN_EACH_STEP = """\
import os, pathlib, signal, ray
from aggregator.cli import main
from aggregator.metrics.classification import score_ranges
from aggregator.pipeline import rereading, sorting

def die_once_in(module, name, driver=os.getpid(), here=pathlib.Path(__file__).parent):
    def dying(*arguments, path=module.__name__):
        assert os.getpid() != driver, f"{name} ran in the driver"
        if not (here / f"killed{name}").exists():
            (here / f"killed{name}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return getattr(__import__(path, fromlist=[name]), name)(*arguments)
    setattr(module, name, dying)

die_once_in(sorting, "_drop_repeats")
die_once_in(score_ranges, "_sums")
die_once_in(rereading, "_in_chunks")
main()
"""


@pytest.fixture
def environment(tmp_path):
    with ray_environment(tmp_path) as settings:
        yield settings


@pytest.fixture
def on_ray(environment):
    command = [sys.executable, REPOSITORY / "tests/support/ray_cluster.py"]
    with started(command, environment, stdin=subprocess.PIPE, stderr=None) as cluster:
        yield {"env": {**environment, "RAY_ADDRESS": cluster.stdout.readline().strip()}}
        cluster.stdin.close()
        cluster.wait(60)


def test_two_nodes_give_the_same_bits_though_a_worker_dies(root, tmp_path, on_ray):
    rng = np.random.default_rng(0)
    columns = {"logits": rng.normal(size=(601, 7)), "target": rng.integers(7, size=601)}
    write_ranks(root, share_out(columns, np.arange(601), 3, 20), size=601, buffer_bytes=1)
    damaged = shutil.copytree(root, tmp_path / "damaged")
    next(damaged.rglob("rank-00001.*.000003.parquet")).write_bytes(b"short")
    threads = only_result(shutil.copytree(root, tmp_path / "threads"))
    (tmp_path / "saboteur.py").write_text(SABOTEUR)

    names = ",".join([*threads.metrics, "saboteur:total"])
    (line,) = json_lines(cli("run", root, "--json", "--engine", "ray", "-m", names, **on_ray))
    (failed,) = json_lines(cli("run", damaged, "--json", "--engine", "ray", **on_ray))
    assert line["metrics"] == {**threads.metrics, "saboteur:total": columns["target"].sum()}
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert failed["error"] == only_result(damaged).error


def test_every_step_runs_on_the_cluster_and_outlives_a_worker(root, tmp_path, on_ray):
    rng, size = np.random.default_rng(0), 1_200_001  # enough for ranges of scores
    columns = {"probs": rng.random(size, np.float32), "target": rng.integers(2, size=size)}
    write_ranks(root, share_out(columns, rng.permutation(size), 3, 1 << 17), size=size)
    threads = only_result(shutil.copytree(root, tmp_path / "threads"))
    (script := tmp_path / "dying.py").write_text(DYING_IN_EACH_STEP)
    done = run([sys.executable, script, "run", root, "--json", "--engine", "ray"], **on_ray)
    assert json_lines(done)[0]["metrics"] == threads.metrics
    assert len(list(tmp_path.glob("killed*"))) == 3
    (merged,) = root.rglob("predictions.parquet")
    assert merged.read_bytes() == threads.folder.read(merged.name, 1 << 30)


def test_no_cluster(root, environment):
    done = cli("run", root, "--engine", "ray", env=environment)
    assert (done.returncode, "ray start --head" in done.stderr) == (2, True)
