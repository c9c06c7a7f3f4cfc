"""Rules of the real services: conflicts, limited roles, and the rate of writes to one object."""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Barrier

import numpy as np
import pytest

from aggregator import Scorer
from tests.support import resuming
from tests.support.jobs import evaluate
from tests.support.resuming import exact_result
from tests.writer.storage.buckets.resumed import check_resuming
from writer import SetupError, WriteError, Writer
from writer.commit import claim
from writer.format import paths
from writer.resume import commits
from writer.storage.buckets import clients
from writer.storage.folder import Folder

pytestmark = pytest.mark.slow

ROOT = "s3://evals/run"
CONFLICT, DENIED = (409, "ConditionalRequestConflict"), (403, "AccessDenied")


def test_a_put_that_is_answered_with_409_is_sent_again(faulty):
    puts = Counter()

    def conflict_at_first(method, key):
        puts[key] += method == "PUT"
        return method == "PUT" and puts[key] == 1 and CONFLICT

    faulty.fault = conflict_at_first
    assert evaluate(f"{ROOT}/ranks", {"x": np.arange(5.0)}).metrics == {"mean:x": 2}
    resuming.run(f"{ROOT}/workers", batch_size=resuming.SIZE)
    exact_result(f"{ROOT}/workers")


def test_a_409_for_an_object_that_exists_is_a_lost_race(faulty):
    with Writer(ROOT, size=1, attempt="a") as writer:
        writer.log([0], x=[1.0])
    faulty.fault = lambda method, key: method == "PUT" and key in faulty.objects and CONFLICT
    with pytest.raises(SetupError, match="already claimed"):
        Writer(ROOT, size=1, attempt="a")


def test_a_role_that_may_not_delete(faulty, monkeypatch):
    faulty.may_delete = False
    for x in (1.0, 2.0):
        result = evaluate(f"{ROOT}/ranks", {"x": np.array([x])}, attempt=None)
        assert result.metrics == {"mean:x": x}
    check_resuming(f"{ROOT}/resumed")

    monkeypatch.setattr(commits, "KEEP_MERGED_SECONDS", 0)
    with resuming.join(f"{ROOT}/merged") as writer:
        for ids in np.arange(resuming.SIZE).reshape(-1, 2):
            resuming.log_squares(writer, ids)
            resuming.commit(writer)
    exact_result(f"{ROOT}/merged")
    assert sum("/merged/" in key and "/shards/" in key for key in faulty.objects) == 12
    with pytest.raises(OSError, match="AccessDenied"):
        Folder.at(ROOT).delete("file")


def doubled(sample):
    return 2 * sample["x"]


def test_a_scorer_needs_no_right_to_delete(faulty):
    faulty.may_delete = False
    result = evaluate(ROOT, {"x": np.arange(5.0)}, [Scorer(doubled, version="1")])
    assert result.metrics == {"mean:doubled": 4}


def test_workers_that_start_together_write_each_shared_object_once(faulty, monkeypatch):
    monkeypatch.setattr("writer.commit.claim.TICKET_LOOKS", 1000)  # however busy the machine is

    def open_together(resume, count=6):
        def open_one(_):
            barrier.wait()
            return resuming.join(ROOT, resume=resume)

        barrier = Barrier(count)
        faulty.writes.clear()
        with ThreadPoolExecutor(count) as pool:
            writers = list(pool.map(open_one, range(count)))
        for writer in writers:
            writer.close()
        written = Counter(key for key, _ in faulty.writes if f"/{paths.WORKERS}/" not in key)
        assert set(written.values()) == {1}, written
        return sum(key.endswith(f"/{paths.ATTEMPT}") for key in written)

    # The third has to become the newest again, and the fourth already is.
    assert [open_together(resume) for resume in ("a", "b", "a", "a")] == [1, 1, 1, 0]


def test_a_worker_that_dies_before_it_puts_its_attempt_first_holds_nobody_up(faulty, monkeypatch):
    monkeypatch.setattr(claim, "TICKET_LOOKS", 1)
    for resume in ("a", "b"):
        resuming.join(ROOT, resume=resume).close()
    faulty.fault = lambda method, key: method == "PUT" and key.endswith(paths.ATTEMPT) and DENIED
    with pytest.raises(WriteError):
        resuming.join(ROOT, resume="a")
    faulty.fault = lambda method, key: None
    resuming.run(ROOT, resume="a", batch_size=resuming.SIZE)
    exact_result(ROOT)


def test_writes_to_one_object_are_spaced_where_the_service_limits_them(faulty):
    """Heartbeats, leases and records of commits are all written again at once when a run ends."""
    assert clients.Bucket("gs://evals").seconds_between_writes == 1
    clients.bucket_at("s3://evals").seconds_between_writes = gap = 0.2
    resuming.run(ROOT, buffer_bytes=1, batch_size=8)
    exact_result(ROOT)
    times = defaultdict(list)
    for key, at in faulty.writes:
        times[key].append(at)
    rewritten = {key.split("/")[-2] for key in times if len(times[key]) > 1}
    assert rewritten >= {paths.WORKERS, paths.COMMITS, paths.LEASES}
    assert min(b - a for some in times.values() for a, b in pairwise(some)) >= gap
