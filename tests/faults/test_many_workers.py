"""What preemptions, a crowd of workers and a mount's cache must not cost."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.resuming import SIZE, attempt_of, commit, exact_result, join, kill, log_squares
from writer.format import paths
from writer.format.resumable import workers
from writer.format.resumable.suspects import explain_suspects
from writer.storage.folder import Folder
from writer.storage.local_store import LocalStore


def blame(root):
    attempt = Folder.at(attempt_of(root))
    return explain_suspects(attempt, set(), workers.WorkerWatch(attempt).look())


@pytest.mark.usefixtures("fast_heartbeats")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("done_first", [0, 3])
def test_three_preemptions_of_the_whole_job_leave_the_batches_whole(root, done_first):
    """With 3 of the 6 batches done, each try loses the very same ones."""
    sizes = []

    def next_new(writer, loop):
        while writer._member.gate.is_copy((ids := next(loop))[0]):
            log_squares(writer, ids)
        sizes.append(len(ids))
        return ids

    for preemption in range(3):
        job = [join(root) for _ in range(3)]
        loops = [writer.remaining(range(SIZE), batch_size=4) for writer in job]
        for _ in range(0 if preemption else done_first):
            log_squares(job[0], next_new(job[0], loops[0]))
            commit(job[0])
        for writer, loop in zip(job, loops, strict=True):
            next_new(writer, loop)
        for writer in job:
            kill(writer)
    with join(root, recheck=False) as writer:
        for ids in writer.remaining(range(SIZE), batch_size=4):
            sizes.append(len(ids))
            log_squares(writer, ids)
    assert sizes == [4] * (9 + 6)
    assert blame(root) is None
    exact_result(root)


@pytest.mark.usefixtures("lasting_heartbeats")
def test_sixteen_workers_that_wait_read_the_shards_once(root, monkeypatch):
    size, read, counts = 256, LocalStore.read, []

    def counted(self, path, max_bytes):
        data = read(self, path, max_bytes)
        counts.append(len(data) * path.endswith(".parquet"))
        return data

    def share(writer):
        with writer:
            for ids in writer.remaining(range(size), batch_size=4, wait=True):
                time.sleep(0.02)
                log_squares(writer, ids)
        assert (attempt_of(root) / paths.SEAL).exists()

    monkeypatch.setattr(workers, "HEARTBEAT_SECONDS", 0.2)
    monkeypatch.setattr(LocalStore, "read", counted)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(share, [join(root, size) for _ in range(16)]))
    assert sum(counts) == sum(file.stat().st_size for file in root.rglob("*.parquet"))
    assert exact_result(root, size).workers > 1


@pytest.mark.usefixtures("fast_heartbeats")
@pytest.mark.parametrize("cached", ["contents", "absence"])
def test_where_a_cache_makes_live_workers_look_dead_no_sample_is_blamed(root, monkeypatch, cached):
    """Each worker in turn takes the last batch from one that is only slow."""
    read, cache = LocalStore.read, {}

    def cached_read(self, path, max_bytes):
        if f"/{paths.WORKERS}/" not in path:
            return read(self, path, max_bytes)
        if cached == "absence":
            raise FileNotFoundError(path)
        return cache.setdefault(path, read(self, path, max_bytes))

    job = [join(root) for _ in range(8)]
    monkeypatch.setattr(LocalStore, "read", cached_read)
    loops = [writer.remaining(range(SIZE), batch_size=4) for writer in job]
    for _ in range(SIZE // 4 - 1):
        log_squares(job[0], next(loops[0]))
    commit(job[0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        held = [next(loop) for loop in loops]
    assert len(held[0]) == 4
    assert held == [held[0]] * len(job)
    assert blame(root) is None
    for writer, loop, ids in zip(job, loops, held, strict=True):
        with writer:
            log_squares(writer, ids)
            assert not list(loop)
    exact_result(root)
