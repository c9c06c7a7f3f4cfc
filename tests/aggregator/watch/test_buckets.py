"""What `watch` and `result` ask of a bucket, counted on an injected clock."""

import copy
import errno
import itertools
import math
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from aggregator.directory.overlay import with_output
from aggregator.sidecar.parent_job import ParentJob
from tests.support.clock import Clock
from tests.support.counted_bucket import Counted, MemoryBucket, Watching
from tests.support.in_process import call_main
from tests.support.jobs import write_ranks
from tests.support.resuming import join, run, work
from writer import ResultTimeout, SetupError, Writer, waiting
from writer.commit import announcer
from writer.format import notices, paths
from writer.format.records import (
    Abandoned,
    AttemptRecord,
    Progress,
    Start,
    read_record,
    replace_record,
)
from writer.format.resumable import workers
from writer.format.resumable.records import Heartbeat
from writer.resume import outcome
from writer.storage import object_store
from writer.storage.folder import Folder

pytestmark = pytest.mark.slow
TOP = "s3://bucket/sweep"


@pytest.fixture(autouse=True)
def _notices_are_waited_for(monkeypatch):
    monkeypatch.setattr(announcer, "WAIT_SECONDS", None)


@pytest.fixture
def bucket(monkeypatch):
    bucket = MemoryBucket()
    monkeypatch.setattr(object_store, "ObjectStore", lambda budget: bucket)
    return bucket


def write(root, step=0, attempt="a", size=1, **options):
    write_ranks(root, [[([0], {"x": [1]})]], size=size, step=step, attempt=attempt, **options)


def open_ranks(root, step, ranks, world_size):
    """Leaves what ranks that were killed after opening would."""
    attempt = Folder.at(root) / "eval" / str(step) / "a"
    replace_record(attempt, paths.ATTEMPT, AttemptRecord(sequence=1))
    for rank in ranks:
        start = Start(rank=rank, world_size=world_size, sequence=1, host="h", nonce=f"{rank:012x}")
        replace_record(attempt, paths.record_file(rank, "start"), start)
    return attempt


def report(attempt, ranks, now):
    for rank in ranks:
        progress = Progress(rows=1, elapsed_seconds=now, written_at=now)
        replace_record(attempt, paths.record_file(rank, "progress"), progress)


def seen(results):
    return [(result.step, result.attempt, result.state) for result in results]


@pytest.mark.parametrize(("roots", "steps"), [(1, 30), (100, 5)])
def test_idling_is_cheap_and_news_is_seen(bucket, roots, steps):
    runs = [f"{TOP}/run-{number}" for number in range(roots)] if roots > 1 else [TOP]
    for root, step in itertools.product(runs, range(steps)):
        write(root, step)
    for step in range(100, 120, 4):
        write(runs[0], step, size=2)
        open_ranks(runs[0], step + 1, [0, 1], 2)
        with Writer(runs[0], size=2, step=step + 2, rank=0, world_size=2, attempt="a") as writer:
            writer.log([0], x=[1])
        run(runs[0], batches=1, step=step + 3)
    watching = Watching(TOP)
    assert len(watching.run(90)) == roots * steps + 5
    assert watching.busiest_minute(12) <= 12
    assert [result.state for result in watching.run(180)] == ["abandoned"] * 15
    assert watching.busiest_minute(20) <= 12
    for root, step, attempt in [(runs[-1], 50, "a"), (runs[0], 1, "b")]:
        write(root, step, attempt)
        assert (step, attempt, "complete") in seen(watching.run(11))
        watching.run(60)
        assert watching.busiest_minute(2) <= 12


@pytest.mark.parametrize("below", ["", "/run", "/run/eval", "/run/eval/0"])
@pytest.mark.parametrize("starts_empty", [True, False])
def test_two_watchers_at_any_depth(bucket, below, starts_empty):
    if not starts_empty:
        write(f"{TOP}/run")
    watchers = [Watching(TOP + below) for _ in range(2)]
    for attempt in "bc":
        for watching in watchers:
            watching.run(100)
            assert watching.busiest_minute(2) <= 12
        write(f"{TOP}/run", attempt=attempt)
        write(f"{TOP}-other/run", attempt=attempt)
        for watching in watchers:
            assert seen(watching.run(13))[-1] == (0, attempt, "complete")


def test_every_kind_of_writer_is_seen(bucket, tmp_path):
    for step in range(20):
        write(f"{TOP}/run", step)
    (file := tmp_path / "rows.csv").write_text("id,pred,target\n0,1,1\n")

    def late_rank(rank):
        with Writer(f"{TOP}/run", size=2, step=21, rank=rank, world_size=2, attempt="a") as writer:
            writer.log([rank], x=[1])

    late_rank(0)
    run(f"{TOP}/run", batches=1, step=22)
    watching = Watching(TOP)
    watching.run(1000)
    for step, act in [
        (21, lambda: late_rank(1)),
        (22, lambda: run(f"{TOP}/run", step=22)),
        (3, lambda: call_main(["import", file, "--into", f"{TOP}/run", "--id", "id", "--step", 3])),
        (7, lambda: write(f"{TOP}/new/deep", 7)),
    ]:
        watching.run(100)
        act()
        assert [(one.step, one.state) for one in watching.run(11)][-1] == (step, "complete")
    watching.run(100)
    with pytest.raises(SetupError):
        late_rank(1)
    watching.run(11)
    assert ("list", f"{TOP}/run/eval/21/a") in watching.requests


def test_a_watcher_that_only_reads_takes_the_roots_in_turn(bucket, tmp_path):
    for number, step in itertools.product(range(3), range(10)):
        write(f"{TOP}/{number}-run", step)
    bucket.refuses = lambda path: True
    watching = Watching(with_output(Folder.at(TOP), Folder.at(tmp_path)))
    assert len(watching.run(100)) == 30
    assert watching.busiest_minute(15) <= 12
    bucket.refuses = lambda path: False
    write(f"{TOP}/1-run", 4, "b")
    assert (4, "b", "complete") in seen(watching.run(41))
    assert bucket.list(f"{TOP}/{paths.NOTICES}") == ([], [])


def test_a_result_that_cannot_be_published_is_tried_ever_more_rarely(bucket):
    write(TOP)
    bucket.refuses = lambda path: True
    watching = Watching(TOP)
    assert [result.state for result in watching.run(2100)] == ["failed"]
    assert watching.busiest_minute(20) <= 12


def test_without_notices_the_slow_scan_finds_everything(bucket):
    bucket.refuses = lambda path: paths.NOTICES in path
    for step in range(5):
        write(TOP, step)
    watching = Watching(TOP)
    assert len(watching.run(100)) == 5
    write(TOP, 5)
    assert seen(watching.run(50)) == [(5, "a", "complete")]
    write(TOP, 2, "b")
    assert (2, "b", "complete") in seen(watching.run(13 * 24))


@pytest.mark.parametrize(("code", "seconds"), [(errno.ETIMEDOUT, 1), (errno.EACCES, 60)])
def test_a_rerun_whose_notice_was_read_before_an_outage_is_seen_after_it(bucket, code, seconds):
    for step in range(40):
        write(TOP, step)
    watching = Watching(TOP)
    watching.run(30)
    write(TOP, 20, "b")
    watching.store.cut = lambda name, path: paths.NOTICES not in path and code
    assert watching.run(60) == []
    watching.store.cut = lambda name, path: None
    assert seen(watching.run(seconds)) == [(20, "b", "complete")]
    watching.run(60)
    assert watching.busiest_minute(2) <= 12


def test_a_watcher_that_starts_in_an_outage_asks_for_notices_after_it(bucket):
    watching = Watching(TOP)
    watching.store.cut = lambda name, path: errno.ETIMEDOUT
    watching.run(60)
    watching.store.cut = lambda name, path: None
    watching.run(11)
    assert bucket.list(f"{TOP}/{paths.NOTICES}") == ([], [paths.NOTICES_WANTED])


def test_a_jobs_own_aggregator_scores_again_after_an_outage(bucket):
    watching = Watching(TOP, parent=ParentJob([]))
    write(TOP)

    def cut(name, path):
        has_begun = any(path.endswith(".parquet") for _, path in watching.requests)
        return has_begun and errno.ETIMEDOUT

    watching.store.cut = cut
    assert watching.run(30) == []
    watching.store.cut = lambda name, path: None
    assert seen(watching.run(60)) == [(0, "a", "complete")]


def test_a_notice_that_hangs_holds_neither_the_loop_nor_the_commit(bucket, monkeypatch):
    monkeypatch.setattr(announcer, "WAIT_SECONDS", 0)
    released = threading.Event()
    bucket.refuses = lambda path: paths.NOTICES in path and released.wait()
    try:
        write(TOP)
        assert seen(Watching(TOP).run(1)) == [(0, "a", "complete")]
    finally:
        released.set()


def test_notices_stay_few_whatever_the_clocks_and_a_flood_loses_nothing(bucket, monkeypatch):
    monkeypatch.setattr(notices, "KEPT", 4)
    times = itertools.cycle([4e9, 1, 2e9])
    monkeypatch.setattr(notices, "time", SimpleNamespace(time=lambda: next(times)))
    for step in range(12):
        write(TOP, step)
    watching = Watching(TOP)
    watching.run(100)
    for step in range(12):
        write_ranks(TOP, [[([0], {"x": [1]})]] * 5, size=1, step=step, attempt="b")
    assert len(bucket.list(f"{TOP}/{paths.NOTICES}")[1]) == 4
    assert {one.step for one in watching.run(11) if one.attempt == "b"} == set(range(12))


def test_a_rank_that_goes_on_after_a_pause_is_followed_again(bucket, monkeypatch):
    for step in range(1, 30):
        write(TOP, step)
    watching, attempt = Watching(TOP), open_ranks(TOP, 0, [0], 1)
    monkeypatch.setattr(announcer, "time", SimpleNamespace(time=lambda: 1e9 + watching.clock()))
    rank = announcer.Announcer(attempt)
    rank.close()
    assert seen(watching.run(1000))[-1] == (0, "a", "abandoned")
    for _ in range(20):
        report(attempt, [0], watching.clock())
        rank.close()
        assert watching.run(10) == []
    assert watching.requests.count(("list", attempt.path)) >= 2


@pytest.mark.parametrize("ranks", [16, 128])
def test_waiting_does_not_cost_more_with_more_ranks(bucket, ranks):
    attempt, watching = open_ranks(TOP, 0, range(ranks), ranks), Watching(TOP, stale_after=120)
    live = [rank for rank in range(ranks) if rank != ranks - 3]
    results, reads = [], []
    while not results and watching.clock() < 1500:
        report(attempt, live, watching.clock())
        results = watching.run(15)
        reads.append(sum(kind == "read" for kind, _ in watching.requests))
    assert max(reads[:-1]) <= 10
    assert f"Rank {ranks - 3} on h has been silent" in results[0].error


def test_result_reads_the_ranks_once_for_an_outdated_abandonment(bucket, monkeypatch):
    attempt, store, clock = open_ranks(TOP, 0, range(128), 128), Counted(bucket), Clock()
    replace_record(attempt, paths.ABANDONED, Abandoned(reason="It was still.", digest="0"))

    def sleep(seconds):
        clock.now = math.nextafter(clock.now + seconds, math.inf)

    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=clock, sleep=sleep))
    counted = Folder(attempt.path, store)
    no_aggregator = SimpleNamespace(raise_if_stopped=lambda: None)
    of_job = waiting.RanksOutcome(counted, None, no_aggregator)
    with pytest.raises(ResultTimeout, match="Missing the marker"):
        waiting.wait_for(counted, of_job, no_aggregator, 300)
    of_ranks = sum("/rank-" in path for _, path in store.requests)
    assert of_ranks == 2 * 256  # the second time is for the message
    assert len(store.requests) - of_ranks < 400


def test_on_a_real_server(server):
    for number, step in itertools.product(range(3), range(3)):
        write(f"s3://evals/sweep [é]/run-{number}", step)
    watching = Watching("s3://evals/sweep [é]")
    assert len(watching.run(60)) == 9
    for root, step, attempt in [("run-0", 3, "a"), ("run-1", 1, "b"), ("new/run", 0, "a")]:
        assert watching.busiest_minute(2) <= 12
        write(
            f"s3://evals/sweep [é]/{root}", step, attempt, name="val/100%" if not step else "eval"
        )
        assert (step, attempt, "complete") in seen(watching.run(11))
        watching.run(60)


def test_a_resumable_result_reads_one_live_heartbeat_at_each_look(bucket, monkeypatch):
    with join(TOP) as writer:
        work(writer, batches=1)
    beats = Folder.at(TOP) / "eval" / "0" / writer.attempt / paths.WORKERS
    (own,) = (read_record(beats, file, Heartbeat) for file in beats.list().files)
    clock, counted, reads = Clock(), Counted(copy.copy(bucket)), []
    monkeypatch.setattr(bucket, "read", counted.read)

    def sleep(seconds):
        clock.now = math.nextafter(clock.now + seconds, math.inf)
        reads.append(sum(paths.WORKERS in path for _, path in counted.requests))
        counted.requests.clear()
        for number in range(32):
            replace_record(beats, f"{number}.json", replace(own, state="open", beat=len(reads)))

    monkeypatch.setattr(workers, "GONE_AFTER_SECONDS", math.inf)
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=clock, sleep=sleep))
    monkeypatch.setattr(outcome, "time", SimpleNamespace(monotonic=clock))
    with pytest.raises(ResultTimeout, match="Live workers: 32"):
        writer.result(30)
    looks = [count for count in reads if count]
    assert (set(looks[3:]), len(looks) > 10) == ({1}, True)
