import itertools
import os
import shutil
import signal

import pytest

from aggregator.directory import changes, schedules
from aggregator.results import process
from aggregator.settings import Settings
from aggregator.watch import watcher as watch
from tests.support.clock import Clock
from tests.support.jobs import write_ranks
from tests.support.processes import watching
from writer import Writer
from writer.storage.folder import Folder
from writer.storage.local_store import LocalStore

HALF_RIGHT = [[([rank], {"pred": [rank], "target": [1]})] for rank in range(2)]


@pytest.mark.slow
def test_the_daemon_from_before_the_directory_to_after_a_restart(root):
    with watching(root) as daemon:
        write_ranks(root / "one", HALF_RIGHT, size=3)
        assert daemon.next()["state"] == "failed"
        for run, name, step in [("one", "eval", 1), ("two", "test", 0)]:
            writer, _ = write_ranks(root / run, HALF_RIGHT, size=2, name=name, step=step)
            line = daemon.next()
            assert (line["run"], line["name"], line["step"]) == (run, name, step)
            assert writer.result(60).metrics["accuracy"] == line["metrics"]["accuracy"] == 0.5
        daemon.send_signal(signal.SIGTERM)
        assert (daemon.wait(60), daemon.stderr.read()) == (0, "")
    assert daemon.lines.empty()

    published = {file: file.stat().st_mtime_ns for file in root.rglob("metrics.json")}
    write_ranks(root / "two", HALF_RIGHT, size=2, name="test", step=1)
    with watching(root) as daemon:
        assert [daemon.next()["state"] for _ in range(4)] == ["failed", *["complete"] * 3]
    assert {file: file.stat().st_mtime_ns for file in published} == published


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def scan(root, clock):
    """One timed scan with no file events, as on NFS."""
    watcher = watch.Watcher(Folder.at(root), Settings(), clock=clock)

    def one_scan():
        clock.now += watch.RETRY_SECONDS
        return [(result.step, result.state) for result in watcher.scan()]

    return one_scan


def test_polling_alone_reports_each_outcome_once(root, scan):
    assert scan() == []
    for rank, expected in enumerate([[], [(0, "complete")]]):
        with Writer(root, size=2, rank=rank, world_size=2, attempt="a") as writer:
            writer.log([rank], pred=[rank], target=[1])
        assert scan() == expected
    assert scan() == scan() == []


def test_a_listed_shard_gets_time_to_appear(root, tmp_path, scan, clock):
    write_ranks(root, HALF_RIGHT, size=2)
    shard = next(root.rglob("rank-00001.*.parquet"))
    hidden = shard.rename(tmp_path / "hidden")
    assert scan() == scan() == []
    assert not list(root.rglob("metrics.json"))
    clock.now += process.SHARD_GRACE_SECONDS
    assert scan() == [(0, "failed")]
    hidden.rename(shard)
    assert scan() == [(0, "complete")]


def test_a_rerun_of_a_long_finished_step_is_found(root, scan, monkeypatch):
    monkeypatch.setattr(schedules, "_ACTIVE_FOLDERS", 2)
    monkeypatch.setattr(schedules, "_IN_TURN_PER_LOOK", 1)
    monkeypatch.setattr(schedules, "_STAMPS_PER_LOOK", 0)
    for step in range(4):
        write_ranks(root, HALF_RIGHT, size=2, step=step)
        assert scan() == [(step, "complete")]
    write_ranks(root, HALF_RIGHT, size=2, step=0, attempt="b")
    assert [found for _ in range(12) for found in scan()] == [(0, "complete")]


def test_a_root_that_is_deleted_and_written_again(root, scan):
    for _ in range(2):
        write_ranks(root, HALF_RIGHT, size=2)
        assert scan() == [(0, "complete")]
        shutil.rmtree(root)


def test_a_deleted_result_is_made_again(root, scan):
    write_ranks(root, HALF_RIGHT, size=2)
    assert (scan(), scan()) == ([(0, "complete")], [])
    (published,) = root.rglob("metrics.json")
    published.unlink()
    scan()
    assert published.exists()


def test_a_removed_attempt_is_noticed_wherever_the_look_begins(root):
    write_ranks(root, [[([0], {"x": [1]})]], size=1)
    looking = changes.ChangeTracker(Folder.at(root))
    (step,) = looking.changed_steps()
    for file in (root / "eval/0/a").iterdir():
        file.unlink()
    assert looking.changed_steps() == {step}


@pytest.mark.slow
def test_a_rerun_in_a_large_sweep_is_seen_within_three_looks_with_no_events(root, clock):
    write_ranks(root / "0", HALF_RIGHT, size=2)
    for run in range(20):
        for step in range(1, 31):
            (attempt := root / f"run-{run}/eval/{step}/a").mkdir(parents=True)
            (attempt / "attempt.json").touch()
    for folder in root.rglob("*"):
        os.utime(folder, (0, 0))
    tracker = changes.ChangeTracker(Folder.at(root), clock)
    assert len(tracker.changed_steps()) == 601
    clock.now += 60
    for run in (3, 11, 19):
        write_ranks(root / f"run-{run}", HALF_RIGHT, size=2, step=7, attempt="b")
        found = set().union(*(tracker.changed_steps() for _ in range(3)))
        assert Folder.at(root / f"run-{run}/eval/7") in found


@pytest.mark.parametrize(("runs", "steps"), [(1, 2000), (1000, 1)])
def test_where_folders_keep_no_time_a_new_step_is_seen_within_15_seconds(
    root, clock, monkeypatch, runs, steps
):
    monkeypatch.setattr(LocalStore, "changed_at", lambda self, path: 1)
    for run, step in itertools.product(range(runs), range(steps)):
        (attempt := root / f"{run}/eval/{step}/a").mkdir(parents=True)
        (attempt / "attempt.json").touch()
    tracker = changes.ChangeTracker(Folder.at(root), clock)
    assert len(tracker.changed_steps()) == runs * steps

    def changes_of_15_seconds():
        found = set()
        for _ in range(30):
            clock.now += watch.SCAN_SECONDS
            found |= tracker.changed_steps()
        return found

    assert changes_of_15_seconds() == set()
    new = [root / str(run) for run in {0, runs // 2, runs - 1, runs}]
    for rank in range(2):  # the step appears, and later its last marker
        for run in new:
            Writer(run, size=0, step=steps, rank=rank, world_size=2, attempt="a").close()
        assert changes_of_15_seconds() == {Folder.at(run / f"eval/{steps}") for run in new}


def test_keep_last_cleans_a_step_that_ends_late_and_reads_a_failed_one_once(
    root, clock, monkeypatch
):
    watcher = watch.Watcher(Folder.at(root), Settings(), keep_last=2, clock=clock)

    def steps_with_shards_after(step, size=2):
        ranks = [[([rank], {"x": [1.0]})] for rank in range(2)]  # no direction, so no best
        write_ranks(root, ranks, size=size, step=step)
        clock.now += watch.RETRY_SECONDS
        list(watcher.scan({f"{root}/eval/{step}"}))
        return sorted({int(one.parent.parent.name) for one in root.rglob("rank-*.parquet")})

    assert steps_with_shards_after(0, size=3) == [0]
    assert [steps_with_shards_after(step) for step in (2, 3, 4)][-1] == [0, 3, 4]
    read, read_status = [], watch.read_status
    monkeypatch.setattr(
        watch, "read_status", lambda one, *more: read.append(one) or read_status(one, *more)
    )
    assert steps_with_shards_after(1) == [0, 1, 3, 4]
    assert steps_with_shards_after(5) == [0, 1, 4, 5]
    assert steps_with_shards_after(6) == [0, 5, 6]
    assert {one.folder.parent.name for one in read} == {"1", "2", "3", "4"}
