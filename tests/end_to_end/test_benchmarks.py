"""Every benchmark runs at a tiny scale. Each checks its own answers, and no time is looked at."""

import os
import sys

import pytest

from benchmarks.__main__ import BENCHMARKS
from tests.support.processes import REPOSITORY, run

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_runs_and_its_answers_agree(tmp_path, name):
    if name == "nuscenes" and not os.environ.get("GATHERLESS_NUSCENES_PYTHON"):
        pytest.skip("GATHERLESS_NUSCENES_PYTHON is not set: source .ci/nuscenes-devkit.sh")
    flags = ["--scale", 0.001, "--runs", 1, "--folder", tmp_path]
    done = run([sys.executable, "-m", "benchmarks", name, *flags], cwd=REPOSITORY)
    _heading, _rule, *rows = done.stdout.splitlines()
    assert rows
    assert all(row.startswith("| ") and row.endswith(" |") for row in rows), rows
    if left_out := [row for row in rows if "| not run |" in row]:
        pytest.skip(left_out[0])
