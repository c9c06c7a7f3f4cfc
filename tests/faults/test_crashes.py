import json
import sys
from pathlib import Path

import pytest

from tests.faults import IN_FULL
from tests.faults.forks import write_rank
from tests.support import launch
from tests.support.jobs import only_result
from tests.support.processes import PROGRAMS, REPOSITORY, eventually, run, started, watching

pytestmark = pytest.mark.slow


def script(name, *arguments):
    command = [sys.executable, "-m", f"tests.faults.{name}", *arguments]
    return json.loads(run(command, cwd=REPOSITORY, timeout=1500).stdout)


@pytest.mark.parametrize(("part", "stride"), [("writer", 4), ("aggregator", 5), ("clean", 22)])
def test_a_crash_at_every_step(tmp_path, part, stride):
    faults = script("crash_points", tmp_path, part, 1 if IN_FULL else stride)
    print(f"{part}: {faults} faults")
    assert faults > 15


def test_real_kills(tmp_path):
    rounds, each = (40, 25) if IN_FULL else (3, 6)
    kills = script("random_kills", tmp_path, rounds, each)
    print(f"SIGKILLs: {kills}")
    assert sum(kills.values()) >= rounds * each
    assert min(kills[kind] for kind in ("rank", "worker", "daemon", "spilling daemon")) > 0


def test_an_elastic_restart_with_another_world_size(tmp_path, root):
    command = [PROGRAMS / "torchrun", "--nnodes=1:2", "--max-restarts=2", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint=127.0.0.1:{launch.free_port()}", "--local-addr=127.0.0.1"]
    environment = {**launch.GLOO, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def node(ranks, is_host):
        role = [
            f"--nproc-per-node={ranks}",
            f"--rdzv-conf=is_host={is_host},last_call_timeout={1 if is_host else 30}",
        ]
        return started(
            [*command, *role, *launch.script("growing", tmp_path)], environment, cwd=REPOSITORY
        )

    with node(2, True):
        eventually((tmp_path / "first.json").exists)
        with node(1, False):
            eventually(lambda: len(list(tmp_path.glob("second-*.json"))) == 3, 240)
    result = only_result(root)
    assert (result.world_size, result.metrics) == (3, {"mean:value": 2})
    assert result.attempt != launch.read_report(tmp_path, "first")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_soak(root):
    count, usage = 2000 if IN_FULL else 150, []
    with watching(root) as daemon:
        process = Path(f"/proc/{daemon.pid}")
        for step in range(count):
            for rank in range(2):
                write_rank(root, step, rank, step=step)
            assert daemon.next()["metrics"] == {"mean:x": step + 5.5}
            resident = int((process / "statm").read_text().split()[1]) * 4096 / 2**20
            usage.append(
                [resident, *(len(list((process / part).iterdir())) for part in ("task", "fd"))]
            )
    # The least of a stretch, since the daemon may be in the middle of something.
    early, late = (
        [min(column) for column in zip(*part, strict=True)] for part in (usage[30:50], usage[-20:])
    )
    print(f"{count} evaluations; MiB, threads, descriptors: {early} early, {late} late")
    assert late[0] < early[0] + 5 + 0.005 * count
    assert late[1] <= early[1], "threads leak"
    assert late[2] <= early[2], "descriptors leak"
