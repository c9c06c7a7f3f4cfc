"""What the live page knows, as a watcher on an injected clock tells it."""

import errno
import shutil
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from aggregator.report import live_state, summaries
from aggregator.report.scrape import prometheus_text
from aggregator.results import publish
from aggregator.settings import Settings
from aggregator.watch import watcher as watch
from tests.support.clock import Clock
from tests.support.counted_bucket import Counted, MemoryBucket
from tests.support.jobs import write_ranks
from tests.support.open_ranks import open_ranks, report_rows
from writer.commit import announcer
from writer.format import paths
from writer.storage import object_store
from writer.storage.folder import Folder

DAY = 86_400


class Served:
    """A watcher with its feed, and a reader that asks only for what has changed."""

    def __init__(self, root):
        top, settings = Folder.at(root), Settings(predictions=False)
        self.clock, self.store, self.token = Clock(), Counted(top.store), ""
        self.state = live_state.LiveState(Folder(top.path, self.store), settings)
        self.watcher = watch.Watcher(self.state.top, settings, page=self.state, clock=self.clock)

    def run(self, seconds=watch.SCAN_SECONDS):
        """Returns the changes of so many seconds."""
        self.store.requests.clear()
        for _ in range(round(seconds / watch.SCAN_SECONDS)):
            list(self.watcher.scan())
            self.clock.now += watch.SCAN_SECONDS
        changes = self.state.changes(self.token)
        self.token = changes["token"]
        return changes

    def only(self, seconds=watch.SCAN_SECONDS):
        self.run(seconds)
        (entry,) = self.state.entries()
        return entry.summary.fields

    def scraped(self, name, **labels):
        families = text_string_to_metric_families(prometheus_text(self.state).decode())
        return [
            one.value
            for family in families
            for one in family.samples
            if one.name == f"gatherless_{name}" and labels.items() <= one.labels.items()
        ]


def write(root, losses=(1.0,), **options):
    batch = (list(range(len(losses))), {"loss": list(losses)})
    write_ranks(root, [[batch]], size=len(losses), **options)


def test_an_update_has_only_what_changed(root):
    for step in range(3):
        write(root, step=step)
    served = Served(root)
    first = served.run()
    assert (first["reset"], first["loading"]) == (True, False)
    assert first["directions"] == {"eval": {"mean:loss": False}}
    keys = [one["key"] for one in first["changed"]]
    assert [(one["step"], one["size"]) for one in first["changed"]] == [(0, 1), (1, 1), (2, 1)]
    idle = served.run(2)
    assert (idle["reset"], idle["changed"], idle["removed"]) == (False, [], [])

    write(root, [5.0], step=1, attempt="b")
    rerun = served.run(2)
    assert [(one["attempt"], one["metrics"]) for one in rerun["changed"]] == [
        ("b", {"mean:loss": 5})
    ]
    assert rerun["removed"] == [keys[1]]
    shutil.rmtree(root / "eval/2")
    removal = served.run(2)
    assert (removal["changed"], removal["removed"]) == ([], [keys[2]])
    assert (served.scraped("step"), served.scraped("metric")) == ([1], [5])
    shutil.rmtree(root / "eval/1/b")
    assert [one["key"] for one in served.run(2)["changed"]] == [keys[1]]


def test_a_token_that_cannot_be_answered_gives_everything(root, monkeypatch):
    monkeypatch.setattr(live_state, "_REMEMBERED_REMOVALS", 1)
    for step in range(3):
        write(root, step=step)
    served = Served(root)
    old, foreign = served.run()["token"], Served(root).run()["token"]
    for step in range(2):
        shutil.rmtree(root / f"eval/{step}")
    current = served.run(2)["token"]
    for token in (old, foreign, f"{current}9", f"{current}x", current + "9" * 5000, "-"):
        changes = served.state.changes(token)
        assert (changes["reset"], len(changes["changed"]), changes["removed"]) == (True, 1, [])


def test_new_samples_have_a_new_version_even_with_the_same_metrics(root):
    write(root, [1.0, 3.0])
    served = Served(root)
    before = served.only()
    assert Served(root).only()["version"] == before["version"]
    shutil.rmtree(root)
    write(root, [3.0, 1.0])
    after = served.only()
    assert [name for name in after if after[name] != before[name]] == ["version"]


def test_a_failed_publish_is_failed_until_it_succeeds(root, monkeypatch):
    def full_disk(evaluation, record):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(root)
    served = Served(root)
    with monkeypatch.context() as patch:
        patch.setattr(publish, "_store", full_disk)
        summary = served.only()
        assert (summary["state"], "No space left" in summary["error"]) == ("failed", True)
        assert served.run(10)["changed"] == []
        assert served.state.result(summary["key"]).error == summary["error"]
        assert served.scraped("evaluations", state="failed") == [1]
    assert served.only(watch.RETRY_SECONDS + 1)["state"] == "complete"
    assert served.scraped("evaluations", state="failed") == [0]


def test_all_is_listed_before_any_is_scored_and_nothing_is_scraped_before_that(root):
    for step in range(3):
        write(root, step=step)
    served = Served(root)
    assert served.state.changes("")["loading"]
    assert (served.scraped("loading"), served.scraped("evaluations")) == ([1], [])
    next(served.watcher.scan())
    listed = [one.summary.fields for one in served.state.entries()]
    assert [one["state"] for one in listed] == ["complete", "waiting", "waiting"]
    assert "being scored" in listed[-1]["error"]
    assert served.scraped("loading") == [0]


def test_a_job_that_died_a_day_before_the_daemon_began_is_abandoned(root):
    attempt = open_ranks(root, [10, 20], written_at=time.time() - DAY)
    served = Served(root)
    assert served.only()["state"] == "waiting"
    summary = served.only(7)
    assert summary["state"] == "abandoned"
    assert DAY <= summary["quiet_seconds"] < DAY + 600
    assert served.only(120)["quiet_seconds"] >= summary["quiet_seconds"] + 90
    assert served.scraped("evaluations", state="abandoned") == [1]
    assert paths.ABANDONED not in attempt.list().files  # only our own clock may end a job's wait


def test_a_live_job_whose_clock_is_a_day_behind_is_followed(root):
    began = time.time() - DAY
    attempt, served = open_ranks(root, [0, 0], written_at=began), Served(root)
    for seconds in range(2, 40, 2):
        report_rows(attempt, [seconds, seconds], seconds, written_at=began + seconds)
        summary = served.only(2)
        assert (summary["state"], summary["quiet_seconds"]) == ("waiting", None)
        assert summary["progress"]["done"] == 2 * seconds


def test_metrics_that_are_left_out_are_counted(root, monkeypatch):
    monkeypatch.setattr(live_state, "_MAX_SCRAPED_METRICS", 43)
    columns = {f"c{number}": [1.0] for number in range(45)}
    write_ranks(root, [[([0], columns)]], size=1, metrics=[f"mean:{name}" for name in columns])
    served = Served(root)
    summary = served.only()
    assert (len(summary["metrics"]), summary["more_metrics"]) == (40, 5)
    assert (len(served.scraped("metric")), served.scraped("metrics_left_out")) == (43, [2])


def test_the_slowest_ranks_are_kept(root, monkeypatch):
    monkeypatch.setattr(summaries, "MAX_RANKS", 3)
    open_ranks(root, [9, 2, 8, 1, 7], world_size=6, size=60)
    summary = Served(root).only()
    assert [(one["rank"], one["expected"]) for one in summary["ranks"]] == [
        (5, 10),
        (3, 10),
        (1, 10),
    ]
    assert (summary["more_ranks"], summary["progress"]["done"]) == (3, 27)


@pytest.mark.slow
def test_serving_an_idle_bucket_costs_no_request(monkeypatch):
    bucket, top = MemoryBucket(), "s3://bucket/sweep"
    monkeypatch.setattr(object_store, "ObjectStore", lambda budget: bucket)
    monkeypatch.setattr(announcer, "WAIT_SECONDS", None)
    for step in range(10):
        write(top, step=step)
    open_ranks(top, [1, 2], step=10)
    open_ranks(top, [1, 2], step=11, written_at=time.time() - DAY)
    served = Served(top)
    states = [one["state"] for one in served.run(90)["changed"]]
    assert states == ["complete"] * 10 + ["waiting", "abandoned"]
    for _ in range(2):  # before and after the watcher has given both up
        for _ in range(10):
            served.run(60)
            assert len(served.store.requests) <= 12
        served.run(400)
    first, second = (one.summary.fields["quiet_seconds"] for one in served.state.entries()[-2:])
    assert (first > 2000, second > DAY + 2000) == (True, True)


@pytest.mark.parametrize("code", [errno.EACCES, errno.ETIMEDOUT])
def test_an_evaluation_that_cannot_be_read_is_listed_until_it_can(root, code):
    write(root)
    served = Served(root)
    served.store.cut = lambda name, path: name == "read" and code
    summary = served.only(3)
    assert (summary["metrics"], "the request was cut" in summary["error"]) == ({}, True)
    served.store.cut = lambda name, path: None
    assert served.only(15)["state"] == "complete"
