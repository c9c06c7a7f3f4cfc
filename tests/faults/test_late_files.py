"""What a worker of a resumable evaluation does about a file that it cannot see just yet."""

import errno
import os
import threading
from collections import Counter
from fnmatch import fnmatch

import pytest

from tests.support.processes import eventually
from tests.support.resuming import (
    SIZE,
    exact_result,
    fast_heartbeats,  # noqa: F401
    join,
    kill,
    lasting_heartbeats,  # noqa: F401
    log_squares,
    run,
    work,
)
from writer import InputError
from writer.format.resumable import workers
from writer.storage.local_store import LocalStore

pytestmark = pytest.mark.usefixtures("fast_heartbeats")


@pytest.fixture
def hide(monkeypatch):
    """Makes the first reads of each file that matches fail, though it is listed."""

    def start(pattern, reads):
        tries, read = Counter(), LocalStore.read

        def late_read(self, path, max_bytes):
            tries[path] += os.path.exists(path)
            if fnmatch(path, pattern) and tries[path] <= reads:
                raise FileNotFoundError(errno.ENOENT, "not yet", path)
            return read(self, path, max_bytes)

        monkeypatch.setattr(LocalStore, "read", late_read)

    return start


def holding_a_chunk(root):
    writer = join(root)
    loop = writer.remaining(range(SIZE), batch_size=4)
    return writer, loop, next(loop)


def test_a_late_shard_is_awaited_and_not_declared_damaged(root, hide):
    first = run(root, batches=2)
    hide("*.parquet", 4)
    assert sorted(first + run(root)) == list(range(SIZE))
    assert not list(root.rglob("*.void.json"))


def test_a_late_shard_is_checked_all_the_same(root, hide):
    run(root, batches=4)
    hide("*.parquet", 4)

    def changed():
        with join(root) as writer:
            for ids in writer.remaining(range(SIZE), batch_size=4):
                writer.log(ids, value=[-1.0 - one for one in ids])

    with pytest.raises(InputError, match="has changed"):
        changed()


def test_late_terms_still_refuse_a_worker_that_disagrees(root, hide):
    join(root).close()
    hide("*/terms.*", 3)
    with pytest.raises(InputError, match="begun with size=24"):
        join(root, SIZE + 1)
    run(root)
    exact_result(root)


def test_a_late_plan_is_awaited(root, hide, monkeypatch):
    monkeypatch.setattr("writer.resume.lockstep.job_token", lambda: "job")
    hide("*/.plans/*", 3)
    shares = []
    for rank in range(2):
        monkeypatch.setattr("writer.resume.lockstep._loops", Counter())
        with join(root, rank=rank, world_size=2) as writer:
            shares.append(work(writer, lockstep=True))
    assert len(shares[0]) == len(shares[1])
    assert sorted(shares[0] + shares[1]) == list(range(SIZE))


def test_a_late_seal_is_no_error_for_poll(root, hide):
    with join(root) as writer:
        work(writer)
    result = exact_result(root)
    hide("*/seal.json", 1)
    assert writer.poll() is None
    assert writer.poll().metrics == result.metrics


@pytest.mark.usefixtures("lasting_heartbeats")
def test_a_late_claim_of_a_live_worker_is_not_raced(root, hide):
    slow, _loop, held = holding_a_chunk(root)
    hide("*/.claims/*", 2)
    with slow:
        assert sorted(run(root) + held) == list(range(SIZE))
        log_squares(slow, held)


def test_a_dead_workers_late_heartbeat_is_no_sign_of_life(root, hide):
    dead, _loop, _ = holding_a_chunk(root)
    kill(dead)
    hide("*/.workers/*", 2)
    assert sorted(run(root)) == list(range(SIZE))


def test_a_worker_leaves_a_chunk_only_to_one_that_moves_after_its_own_last_batch(root, monkeypatch):
    monkeypatch.setattr(workers, "GONE_AFTER_SECONDS", 0.5)
    doomed, _loop, _ = holding_a_chunk(root)
    heartbeat = doomed._member.heartbeat
    with join(root) as writer:
        for number, ids in enumerate(writer.remaining(range(SIZE), batch_size=4)):
            if number == 0:
                heartbeat._write()
                kill(doomed)
            log_squares(writer, ids)
    exact_result(root)


@pytest.mark.usefixtures("lasting_heartbeats")
def test_claims_that_were_asked_for_ahead_are_not_made_after_a_break(root, monkeypatch):
    size = 2 * SIZE + 4  # near the end, none are asked for ahead
    create, has_left, claims = LocalStore.create, threading.Event(), []
    earlier_threads = set(threading.enumerate())

    def slow_create(self, path, data):
        if ".claims" in path and not path.endswith("page.json"):
            claims.append(threading.current_thread())
            has_left.wait(0.05 if len(claims) <= 2 else 60)
        create(self, path, data)

    monkeypatch.setattr(LocalStore, "create", slow_create)
    with join(root, size) as first:
        loop = first.remaining(range(size), batch_size=4)
        log_squares(first, next(loop))
        has_left.wait(0.03)  # so that claiming is a large share of the work
        log_squares(first, next(loop))
        eventually(lambda: len(claims) == 3)
        loop.close()
        has_left.set()
        for thread in set(threading.enumerate()) - earlier_threads:
            if thread.name == "gatherless-claims":
                thread.join()
        assert len(run(root, size=size)) == size - 8
