"""A writer's life: the buffer, committing, failing, and reading the result."""

import errno
import fcntl
import gc
import os
import threading

import numpy as np
import pytest
import torch

from aggregator import aggregate
from tests.support.jobs import failure_of, only_result, write_ranks
from tests.support.processes import eventually
from writer import EvaluationFailed, InputError, ResultTimeout, WriteError, Writer
from writer.commit import flusher

RIGHT_AND_WRONG = [[([0], {"pred": [1], "target": [1]})], [([1], {"pred": [0], "target": [1]})]]


def test_an_exception_does_not_commit(root):
    def job():
        with Writer(root, size=1) as writer:
            writer.log([0], x=[1.0])
            raise RuntimeError("CUDA out of memory")

    with pytest.raises(RuntimeError):
        job()
    assert not list(root.rglob("*.marker.json"))
    assert "RuntimeError: CUDA out of memory" in failure_of(root)


def test_a_forgotten_writer_does_not_commit(root):
    writer = Writer(root, size=1)
    writer.log([0], x=[1.0])
    with pytest.warns(UserWarning, match="never closed"):
        del writer
    gc.collect()
    assert "never closed" in failure_of(root)


def test_log_returns_while_storage_is_stuck_until_the_buffer_is_full(root, monkeypatch):
    storage_works, logged = threading.Event(), []
    encode = flusher.encode_batches
    monkeypatch.setattr(flusher, "encode_batches", lambda *a: storage_works.wait() and encode(*a))
    writer = Writer(root, size=30, buffer_bytes=2_100_000)

    def loop():
        for number in range(30):
            writer.log([number], x=np.zeros((1, 100_000), np.uint8))
            logged.append(number)

    thread = threading.Thread(target=loop)
    thread.start()
    eventually(lambda: len(logged) >= 10)
    thread.join(0.3)
    held = len(logged)
    storage_works.set()
    thread.join()
    writer.close()
    assert held == 10
    assert only_result(root).samples == 30


@pytest.mark.parametrize("noticed_by", ["log", "close"])
def test_a_background_error_is_raised_and_nothing_commits(root, monkeypatch, noticed_by):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = Writer(root, size=3, buffer_bytes=1)
    monkeypatch.setattr(os, "replace", full_disk)
    writer.log([0], x=[1.0])
    if noticed_by == "log":
        with pytest.raises(WriteError, match="No space left"):
            writer.log([1], x=[1.0])
    with pytest.raises(WriteError, match="No space left"):
        writer.close()
    monkeypatch.undo()
    assert "No space left" in failure_of(root)
    assert not list(root.rglob(".*"))


def test_nothing_depends_on_locks_or_hard_links(root, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    for module, name in ((fcntl, "flock"), (fcntl, "lockf"), (os, "lockf"), (os, "link")):
        monkeypatch.setattr(module, name, unsupported)
    write_ranks(root, RIGHT_AND_WRONG, size=2)
    assert only_result(root).metrics["accuracy"] == 0.5


def test_result_and_poll(root):
    first, second = write_ranks(root, RIGHT_AND_WRONG, size=2, step=3, meta={"checkpoint": "c.pt"})
    assert first.poll() is None
    with pytest.raises(ResultTimeout, match="no aggregator is running"):
        first.result(timeout=0.05)
    aggregator = threading.Timer(0.1, aggregate, [root])
    aggregator.start()
    result = second.result(timeout=120)
    assert (result.step, result.meta, result.metrics["accuracy"]) == (
        3,
        {"checkpoint": "c.pt"},
        0.5,
    )
    assert result.to_pandas()["pred"].tolist() == [1, 0]
    aggregator.join()
    assert first.poll() == only_result(root)


def test_result_names_a_missing_rank(root):
    with Writer(root, size=2, rank=0, world_size=2, attempt="a") as writer:
        with pytest.raises(InputError, match="has not committed"):
            writer.result()
        writer.log([0], x=[1.0])
    with pytest.raises(ResultTimeout, match="Missing the marker of rank 1"):
        writer.result(timeout=0)


def test_result_of_a_failed_evaluation(root):
    (writer,) = write_ranks(root, RIGHT_AND_WRONG[:1], size=2)
    aggregate(root)
    with pytest.raises(EvaluationFailed, match="Missing ids: 1"):
        writer.result(timeout=60)


def test_result_does_not_wait_for_a_rank_that_aborted(root):
    with pytest.raises(KeyError), Writer(root, size=1, rank=1, world_size=2, attempt="a"):
        raise KeyError("label")
    writer = Writer(root, size=1, rank=0, world_size=2, attempt="a")
    writer.close()
    with pytest.raises(EvaluationFailed, match=r"rank 1 .* KeyError"):
        writer.result(timeout=60)


def test_each_attempt_gets_its_own_result(root):
    (old,) = write_ranks(root, [[([0], {"x": [1.0]})]], size=1, attempt=None)
    (new,) = write_ranks(root, [[([0], {"x": [2.0]})]], size=1, attempt=None)
    assert only_result(root).metrics == new.result(0).metrics == {"mean:x": 2.0}
    assert old.result(0).metrics == {"mean:x": 1.0}


def test_batches_like_the_last_are_copied_and_others_still_checked(root):
    index, x = torch.arange(2), torch.zeros(2, 3)
    with Writer(root, size=9) as writer:
        for _ in range(3):
            writer.log(index, x=x)
            index += 2
            x += 1
        for changed in ({"x": x.double()}, {"x": x[:1]}, {"y": x}, {"x": x.to("meta")}):
            with pytest.raises(InputError):
                writer.log(index, **changed)
        writer.log(index, x=x.clone().requires_grad_())
        writer.log(index[:1] + 2, x=x[:1] + 1)
    assert [row[0] for row in only_result(root).to_pandas()["x"]] == [0, 0, 1, 1, 2, 2, 3, 3, 4]
