"""`watch` beside the workers of an unsealed evaluation, on an injected clock."""

import gc
import time

import pytest
from msgspec.structs import replace

from aggregator import Scorer
from aggregator.planning.requests import parse_requests
from aggregator.settings import Settings
from aggregator.watch import watcher as watch
from tests.support.clock import Clock
from tests.support.counted_bucket import Watching
from tests.support.processes import eventually
from tests.support.resuming import SIZE, attempt_of, commit, join, log_squares, run
from writer.format import paths
from writer.format.records import encode_record, read_record
from writer.format.resumable.ledger import Entry
from writer.format.resumable.records import Commits, Committed, Heartbeat
from writer.resume import commits
from writer.storage.folder import Folder

pytestmark = pytest.mark.usefixtures("lasting_heartbeats")


def with_records(root, count):
    """Leaves one worker's `count` records. Returns a function that makes its heartbeat move."""
    run(root, batches=1, size=10_000, batch_size=1)
    (file,), (beat_file,) = ([*attempt_of(root).glob(f"{n}/*")] for n in ("commits", ".workers"))
    record = read_record(Folder.at(file.parent), file.name, Commits)
    beat = read_record(Folder.at(beat_file.parent), beat_file.name, Heartbeat)
    for part in range(count):
        shard = replace(record.shards[0].shard, file=paths.worker_shard(record.worker, part))
        one = replace(record, shards=[Committed.of(shard, part, [], [2 * part])])
        file.with_name(paths.commits_file(record.worker, part)).write_bytes(encode_record(one))
    return lambda n: beat_file.write_bytes(encode_record(replace(beat, state="open", beat=n)))


def test_an_idle_watch_does_not_grow_with_the_commits(tmp_path):
    def of_commits():
        return sum(f"/{paths.COMMITS}" in path for _, path in watching.requests)

    at_work, still, held = {}, {}, {}
    for count in (200, 800):
        beat, told = with_records(root := tmp_path / str(count), count), []
        beat(0)
        watching, at_work[count] = Watching(root, on_advance=told.append), 0
        watching.run(1)
        assert told[0].progress["done"] == count
        for number in range(20):
            beat(1 + number)
            watching.run(5)
            at_work[count] += of_commits()
        held[count] = sum(type(one) is Entry for one in gc.get_objects())
        watching.run(200)
        watching.run(120)
        still[count] = of_commits()
    assert 0 < at_work[800] <= 16 * 101  # reads in those 100 s
    assert held[800] <= held[200]
    assert still == {200: 0, 800: 0}


def test_a_worker_that_goes_on_after_a_long_pause_is_followed_again(root):
    beat, told = with_records(root, 1), []
    beat(0)
    watching = Watching(root, stale_after=100, on_advance=told.append)
    assert [one.state for one in watching.run(300)] == ["abandoned"]
    for number in range(10):
        beat(1 + number)
        assert watching.run(10) == []
    assert [one.progress["live"] for one in told] == [1, 0, 1]


class Judged:
    """A watcher with a scorer, which gives a sample's value."""

    def __init__(self, root, before_call=lambda: None, stale_after=1e9, **options):
        def judge(sample):
            before_call()
            self.calls.append(sample["index"])
            return sample["value"]

        self.calls, self.clock = [], Clock()
        settings = Settings(metrics=parse_requests(Scorer(judge, concurrency=1)), **options)
        top = Folder.at(root)
        self._watcher = watch.Watcher(top, settings, stale_after=stale_after, clock=self.clock)

    def scan(self, seconds=10):
        self.clock.now += seconds
        return list(self._watcher.scan())

    def wait_for_calls(self, count):
        eventually(lambda: self.scan(1) or len(self.calls) >= count)


@pytest.mark.parametrize("is_behind", [False, True])
def test_no_call_is_made_twice_or_left_for_the_end_when_shards_merge(root, monkeypatch, is_behind):
    monkeypatch.setattr(commits, "KEEP_MERGED_SECONDS", 0)
    begun, holds = [], [is_behind]

    def hold():
        begun.append(True)
        while holds[0]:
            time.sleep(0.01)

    with join(root) as writer:
        writer.remaining(range(SIZE))
        judged = Judged(root, hold)
        for sample in range(SIZE - 1):
            log_squares(writer, [sample])
            commit(writer)
            if sample == 6:  # the next commit merges these seven
                eventually(lambda: judged.scan() or begun)
                judged.wait_for_calls(0 if is_behind else 7)
        assert not list(attempt_of(root).glob("shards/*.000006.parquet"))
        holds[0] = False
        judged.wait_for_calls(SIZE - 1)
        log_squares(writer, [SIZE - 1])
    (result,) = eventually(judged.scan)
    assert result.metrics["mean:judge"] == result.metrics["mean:value"]
    assert sorted(judged.calls) == list(range(SIZE))


def test_work_that_is_resumed_is_scored_early_and_reported_again(root):
    run(root, batches=1)
    judged = Judged(root, stale_after=60, allow_partial=True)
    for done in (4, 8):
        judged.scan()
        judged.scan()
        eventually(lambda: len(judged.calls) == done)  # noqa: B023
        (result,) = eventually(judged.scan)
        assert (result.state, result.samples, result.resume) == ("partial", done, "key")
        run(root, batches=1)
    assert len(judged.calls) == 8


def test_keep_last_leaves_no_samples_of_workers(root):
    watcher = watch.Watcher(Folder.at(root), Settings(), keep_last=1)
    for step in range(3):
        run(root, step=step)
        assert [one.state for one in watcher.scan()] == ["complete"]
    assert {file.relative_to(root).parts[1] for file in root.rglob("*.parquet")} == {"2"}
