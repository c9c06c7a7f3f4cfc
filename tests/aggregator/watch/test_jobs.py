"""A slow evaluation holds up no other, and the daemon knows when it is stuck."""

import shutil
import threading

import pytest

from aggregator.results import process, status
from aggregator.settings import Settings
from aggregator.watch import jobs
from aggregator.watch import watcher as watch
from tests.support.clock import Clock
from tests.support.jobs import write_ranks
from tests.support.processes import eventually
from writer.storage.folder import Folder


@pytest.fixture
def release(monkeypatch):
    """Evaluations named "slow" are not published until this is set."""
    event, publish = threading.Event(), process.publish

    def publish_slowly(evaluation, *arguments):
        assert evaluation.name != "slow" or event.wait(60)
        return publish(evaluation, *arguments)

    monkeypatch.setattr(process, "publish", publish_slowly)
    yield event
    event.set()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def watcher(root, clock):
    return watch.Watcher(Folder.at(root), Settings(), jobs=jobs.Jobs(0.01), clock=clock)


def write(root, name, value, rows=1, **options):
    write_ranks(root, [[(range(rows), {"x": [value] * rows})]], size=rows, name=name, **options)


def results(watcher, count):
    found = []
    eventually(lambda: found.extend(watcher.scan()) or len(found) >= count)
    return sorted((one.name, one.state, one.metrics["mean:x"]) for one in found)


def test_a_tiny_one_passes_a_large_one_and_large_ones_take_turns(
    root, watcher, release, monkeypatch
):
    monkeypatch.setattr(status, "_LARGE_ROWS", 1)
    write(root, "slow", 1, rows=2)
    write(root, "tall", 2, rows=2)
    write(root, "tiny", 3)
    assert results(watcher, 1) == [("tiny", "complete", 3)]
    assert not list((root / "tall").rglob("metrics.json"))
    release.set()
    assert results(watcher, 2) == [("slow", "complete", 1), ("tall", "complete", 2)]


def test_an_attempt_that_is_superseded_during_scoring_is_reported_so(root, watcher, release):
    write(root, "slow", 1)
    assert not list(watcher.scan())
    write(root, "slow", 2, attempt="b")
    release.set()
    assert results(watcher, 2) == [("slow", "complete", 2), ("slow", "superseded", 1)]


def test_a_root_that_is_written_anew_during_scoring_gets_its_own_number(root, watcher, release):
    write(root, "slow", 1)
    assert not list(watcher.scan())
    shutil.rmtree(root, ignore_errors=True)
    write(root, "slow", 2)
    release.set()
    assert results(watcher, 1) == [("slow", "complete", 2)]


def test_it_reports_a_stalled_scan_and_threads_that_are_all_stuck(
    root, watcher, release, clock, monkeypatch
):
    monkeypatch.setattr(jobs, "MAX_JOBS", 1)
    write(root, "slow", 1)
    assert (list(watcher.scan()), watcher.trouble()) == ([], None)
    clock.now += watch.STUCK_SECONDS + 1
    assert "scan has made no progress" in watcher.trouble()
    assert not list(watcher.scan())
    assert "Every scoring thread has been busy" in watcher.trouble()
    release.set()
    assert results(watcher, 1) == [("slow", "complete", 1)]
    assert watcher.trouble() is None
