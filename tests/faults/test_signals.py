"""SIGTERM keeps what was logged, and a handler may close a Writer at any moment."""

import signal

import pytest

from tests.faults import IN_FULL
from tests.faults.signalled_job import BATCHES, Job, durable_ids
from tests.faults.signals import WAYS
from tests.faults.test_crashes import script
from tests.support.launch import GLOO
from tests.support.processes import PROGRAMS, REPOSITORY, eventually, started

pytestmark = pytest.mark.slow


def test_sigterm_keeps_every_row_and_then_takes_its_course(tmp_path):
    assert script("signals", tmp_path, "sigterm") == dict.fromkeys(WAYS, 1)


def test_sigterm_to_torchrun_keeps_the_rows_of_a_rank_that_is_in_a_collective(tmp_path, root):
    command = [PROGRAMS / "torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "tests.faults.signalled_job"]
    with started([*command, tmp_path], GLOO, cwd=REPOSITORY) as agent:
        eventually(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        agent.send_signal(signal.SIGTERM)
        printed = agent.communicate(timeout=120)[1]
    assert "forcefully" not in printed  # as it says before it sends SIGKILL
    assert durable_ids(root) == Job(tmp_path).logged()
    assert len(durable_ids(root)) == 2 * 4 * BATCHES


def test_a_handler_that_closes_the_writer_never_hangs_and_loses_nothing(tmp_path):
    tries = 600 if IN_FULL else 12
    counts = script("signals", tmp_path, "close", tries)
    print(f"close() in a signal handler: {counts}")
    assert counts["tries"] == tries
    assert counts["interrupted"] > tries / 3
