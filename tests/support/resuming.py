"""Workers of a resumable evaluation in this process, with heartbeats fast enough for a test."""

import numpy as np
import pytest

from tests.support.jobs import only_result
from writer import Writer
from writer.format.resumable import workers
from writer.resume import sigterm
from writer.resume import worker as worker_module

SIZE = 24


@pytest.fixture
def fast_heartbeats(monkeypatch):
    monkeypatch.setattr(workers, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(workers, "GONE_AFTER_SECONDS", 0.1)


@pytest.fixture
def lasting_heartbeats(monkeypatch):
    """For tests in which a live worker must never pass for gone, however busy the machine."""
    monkeypatch.setattr(workers, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(workers, "GONE_AFTER_SECONDS", 60)


def join(root, size=SIZE, resume="key", **options):
    return Writer(root, size=size, resume=resume, **{"metrics": "mean:value", **options})


def log_squares(writer, ids):
    writer.log(ids, value=np.square(np.array(ids, float)))


def work(writer, batches=None, size=SIZE, batch_size=4, **options):
    """Logs the squares of what is left, or of only so many batches. Returns the new ids."""
    logged, count = [], 0
    for ids in writer.remaining(range(size), batch_size=batch_size, **options):
        is_new = not writer._member.gate.is_copy(ids[0])
        log_squares(writer, ids)
        logged, count = logged + ids * is_new, count + is_new
        if count == batches:
            break
    return logged


def run(root, batches=None, size=SIZE, batch_size=4, **options):
    with join(root, size, **options) as writer:
        return work(writer, batches, size, batch_size)


def commit(writer):
    """Does now what `commit_seconds` would."""
    writer._member.flusher.flush()


def kill(writer):
    """Leaves the files as SIGKILL would: nothing more is written, and nothing is released."""
    worker = writer._member
    worker_module._open_workers.discard(worker)
    sigterm.forget(worker._save)
    worker.heartbeat.pulse._write = lambda: None
    worker.heartbeat.pulse.beat()  # any write that was under way has now ended
    worker.heartbeat.pulse.stop()
    worker.flusher.discard()
    writer._is_open = False


def attempt_of(root):
    (folder,) = root.glob("eval/0/resume-*")
    return folder


def exact_result(root, size=SIZE):
    result = only_result(root)
    assert (result.state, result.coverage, result.samples) == ("complete", "verified", size)
    assert result.metrics == {"mean:value": sum(n * n for n in range(size)) / size}
    return result
