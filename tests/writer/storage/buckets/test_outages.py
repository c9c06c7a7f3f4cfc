"""A real server is paused or killed. No request has a limit but the one under test."""

import sys
import warnings

import pytest

from aggregator import aggregate
from tests.support.processes import REPOSITORY, run, watching
from tests.writer.storage.buckets import fork_job
from writer import EvaluationFailed, ResultTimeout, Writer
from writer.storage.buckets import limits


@pytest.mark.slow
def test_on_a_real_server(server, monkeypatch):
    """One test, because the server takes seconds to start."""
    monkeypatch.setattr(limits, "RETRY_SECONDS", 3600)
    check_forks("s3://evals/forks")
    check_timeouts("s3://evals/timeouts", server, monkeypatch)
    check_warnings("s3://evals/warnings", server, monkeypatch)


def check_forks(root):
    done = run([sys.executable, "-m", fork_job.__name__, root], cwd=REPOSITORY)
    assert done.stdout.splitlines() == [
        "early-child wrote",
        "early-parent wrote",
        "late-child was told to spawn",
        "late-parent wrote",
    ]


def check_timeouts(root, server, monkeypatch):
    writers = [Writer(root, size=1, name="plain"), Writer(root, size=1, resume="key")]
    for writer in writers:
        with writer:
            writer.log([0], x=[1.0])
    result = aggregate(root)[0]
    with watching(root) as daemon:
        daemon.next()
        with server.paused(), monkeypatch.context() as patch:
            patch.setattr(limits, "GRACE_SECONDS", 0.1)
            for wait in (*(writer.result for writer in writers), result.to_pandas):
                with pytest.raises(ResultTimeout, match="does not answer"):
                    wait(timeout=0.2)
            assert [writer.poll() for writer in writers] == [None, None]
            daemon.terminate()
            assert daemon.wait(40) == 0  # a request of its own would take 60 s
    assert [writer.result(120).metrics for writer in writers] == [{"mean:x": 1}] * 2


def check_warnings(root, server, monkeypatch):
    def opened(step, resume):
        return Writer(root, size=9, step=step, resume=resume, on_error="warn", buffer_bytes=1)

    def finish(writer, resume):
        with writer:
            for ids in writer.remaining(range(9), batch_size=1) if resume else ([0], [1], [2]):
                writer.log(ids, x=[1.0])
        with pytest.raises((EvaluationFailed, ResultTimeout), match="does not answer"):
            writer.result(0)

    early = [(opened(step, resume), resume) for step, resume in enumerate([None, "key"] * 2)]

    def check(writers):
        for writer, resume in [*writers, (None, None), (None, "key")]:
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                finish(writer or opened(9, resume), resume)
            assert ["The job goes on" in str(one.message) for one in said] == [True]

    for name in ("BRIEF_SECONDS", "BUDGET_SECONDS", "GRACE_SECONDS"):
        monkeypatch.setattr(limits, name, 0.1)
    with server.paused():
        for writer, _ in early:
            budget_of(writer).seconds_left = 0.1
        check(early[:2])
    server.kill()
    check(early[2:])


def budget_of(writer):
    folder = writer._folder
    return folder.store._budget


@pytest.mark.slow
def test_done_only_warns_of_a_store_that_refuses(faulty):
    """It asks the store only when all are done, to look for damage."""
    with Writer("s3://bucket/run", size=1, resume="key") as first:
        first.log([0], x=[1.0])
    with Writer("s3://bucket/run", size=1, resume="key", on_error="warn") as second:
        faulty.fault = lambda method, key: (403, "ExpiredToken")
        with pytest.warns(UserWarning, match="The job goes on"):
            assert 0 not in second.done
