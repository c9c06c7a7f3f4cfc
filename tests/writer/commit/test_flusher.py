"""The thread that writes shards: how far the loop may run ahead, and how its errors surface."""

import errno
import os
import threading

import numpy as np
import pytest

from tests.support.jobs import failure_of, only_result
from tests.support.processes import eventually
from writer import WriteError, Writer
from writer.commit import rank_files


def test_log_returns_while_storage_is_stuck_until_the_buffer_is_full(root, monkeypatch):
    works, logged = threading.Event(), []
    encode = rank_files.encode_batches
    monkeypatch.setattr(rank_files, "encode_batches", lambda *a: works.wait() and encode(*a))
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
    works.set()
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
    assert not list(root.rglob("*.tmp"))
