"""Silent ranks, partial results and `clean`."""

import json
import time

import pytest

from aggregator import aggregate
from aggregator.directory import liveness
from aggregator.directory.discovery import find_attempts
from aggregator.settings import Settings
from aggregator.watch import watcher as watch
from tests.faults.forks import exact, write_rank
from tests.faults.test_damage import forge
from tests.support.clock import Clock
from tests.support.jobs import only_result, write_ranks
from tests.support.processes import cli, eventually, json_lines
from writer import EvaluationFailed, Writer
from writer.commit import rank_files
from writer.storage.folder import Folder


def die(root, value, rank, step=0, seconds_ago=0):
    """Leaves what a killed rank leaves. Returns a function by which it commits after all."""
    write_rank(root, value, rank, step=step)
    folder = root / f"eval/{step}/{value}"
    marker = (folder / f"rank-0000{rank}.marker.json").rename(folder / ".late")
    for file in folder.glob("rank-*.json"):
        forge(
            file, lambda record: record.update(written_at=time.time() - seconds_ago, host="node-7")
        )
    return lambda: marker.rename(folder / f"rank-0000{rank}.marker.json")


def write_all(root, value, step=0):
    for rank in range(2):
        write_rank(root, value, rank, step=step)


@pytest.mark.slow
def test_status_tells_slow_from_silent_even_if_a_clock_is_hours_behind(root, monkeypatch):
    write_rank(root, 100, 0)
    die(root, 100, 1, seconds_ago=2000)
    die(root, 200, 0, step=1, seconds_ago=100)
    real = rank_files.Progress
    monkeypatch.setattr(
        rank_files, "Progress", lambda **f: real(**f, written_at=time.time() - 9000)
    )
    monkeypatch.setattr(rank_files, "PROGRESS_SECONDS", 0.2)
    with Writer(root, size=0, step=2):
        eventually(lambda: list(root.rglob("*.progress.json")))
        done = cli("status", root, "--json")
    dead, silent, slow = json_lines(done)
    assert [one["state"] for one in (dead, silent, slow)] == ["abandoned", "waiting", "waiting"]
    assert "Rank 1 on node-7 has been silent for 2,0" in dead["error"]
    assert [one["ranks"][0]["state"] for one in (silent, slow)] == ["silent", "running"]
    assert done.returncode == 3


@pytest.mark.parametrize("allow_partial", [False, True])
def test_watch_abandons_and_a_late_marker_revives(root, monkeypatch, allow_partial):
    monkeypatch.setattr(liveness, "CONFIRM_SECONDS", 0.05)
    write_rank(root, 100, 0)
    commit = die(root, 100, 1)
    watcher = watch.Watcher(Folder.at(root), Settings(allow_partial=allow_partial), stale_after=0.2)
    (first,) = eventually(lambda: list(watcher.scan()))
    assert first.state == ("partial" if allow_partial else "abandoned")
    assert "Rank 1 on node-7" in (first.error or first.notes["partial"])
    assert not list(watcher.scan())
    commit()
    assert [(one.state, one.metrics) for one in watcher.scan()] == [("complete", exact(100))]


def test_a_rank_that_never_starts(root, monkeypatch):
    monkeypatch.setattr(liveness, "CONFIRM_SECONDS", 0)
    write_rank(root, 100, 0)
    (attempt,) = find_attempts(Folder.at(root))
    patient, hasty = (
        liveness.AttemptWatch(attempt.folder, seconds).look_at_ranks(attempt, use_stamps=True)
        for seconds in (900, 0)
    )
    assert patient.abandoned_because is None
    assert "no trace of rank 1" in hasty.abandoned_because


def test_a_partial_result_says_so_and_is_never_published(root):
    write_rank(root / "lacks-a-rank", 100, 0)
    write_ranks(root / "lacks-samples", [[([0], {"x": [3]})]], size=4)
    write_ranks(root / "too-many", [[([0, 1], {"x": [3, 4]})]], size=1)
    rank, samples, other = json_lines(cli("run", root, "--json", "--allow-partial"))
    assert (rank["state"], rank["metrics"], samples["metrics"]) == (
        "partial",
        {"mean:x": 105},
        {"mean:x": 3},
    )
    assert "only 6 of 12 samples (50.0%), from 1 of 2 ranks" in rank["notes"]["partial"]
    assert other["state"] == "failed"
    done = cli("run", root / "lacks-a-rank", "--allow-partial")
    assert (done.returncode, "step 0: partial" in done.stdout) == (3, True)
    assert all(json.loads(file.read_text())["metrics"] == {} for file in root.rglob("metrics.json"))


@pytest.mark.slow
def test_clean(root):
    for value, step in [(100, 0), (200, 0), (300, 1), (400, 2), (600, 4)]:
        write_all(root, value, step)
    die(root, 500, 0, step=3, seconds_ago=2000)
    aggregate(root)
    write_all(root, 800, step=5)  # not scored yet
    (root / "eval/0/200/mine.parquet").write_text("not ours")

    def files():
        return {str(file.relative_to(root / "eval")) for file in root.rglob("[!.]*.*")}

    flags = ["--keep-last", "1", "--superseded"]
    with Writer(root, size=None, step=4, attempt="700"):
        before = files()
        dry = cli("clean", root, *flags, "--dry-run", "--stale-after", "1e9")
        assert (dry.stdout.count("Would remove"), files() >= before) == (3, True)
        cli("clean", root, *flags)
    assert {name.rpartition("/")[0] for name in files()} == {
        "0/200",
        "1/300",
        "2/400",
        "4/600",
        "4/700",
        "5/800",
    }
    with_samples = {
        name.rpartition("/")[0] for name in files() if "rank" in name and "parquet" in name
    }
    assert with_samples == {"2/400", "4/600", "5/800"}
    assert (root / "eval/0/200/mine.parquet").exists()
    cleaned = only_result(root / "eval/0", "sum:x")
    assert (cleaned.state, cleaned.metrics) == ("complete", {**exact(200), "sum:x": None})
    with pytest.raises(EvaluationFailed, match="removed the samples"):
        cleaned.to_pandas()


def test_watch_applies_the_same_rule(root):
    watcher = watch.Watcher(Folder.at(root), Settings(), keep_last=2)
    for step in range(5):
        write_all(root, 100, step)
        assert [result.step for result in watcher.scan()] == [step]
    assert sorted({file.parts[-3] for file in root.rglob("*.parquet")}) == ["3", "4"]
    assert [result.metrics for result in aggregate(root)] == [exact(100)] * 5


def test_clean_spares_a_steps_only_numbers_and_what_it_cannot_read(root, monkeypatch):
    monkeypatch.setattr(liveness, "CONFIRM_SECONDS", 0)
    write_all(root, 100)
    aggregate(root)
    die(root, 200, 0)
    die(root, 300, 0, step=1)
    (root / "eval/1/300/rank-00000.start.json").write_text("unreadable")
    flags = ["--stale-after", "0", "--keep-last", "0", "--superseded"]
    assert "Nothing to remove" in cli("clean", root, *flags).stdout


def test_watching_one_step_cleans_no_other(root):
    for step in range(2):
        write_all(root, 100, step)
    aggregate(root)
    assert len(list(watch.Watcher(Folder.at(root / "eval/1"), Settings(), keep_last=1).scan())) == 1
    assert (root / "eval/0/100/predictions.parquet").exists()


def test_watch_cleans_a_killed_attempt_that_was_superseded_before_it_started(root):
    die(root, 100, 0)
    write_all(root, 200)
    clock = Clock()
    watcher = watch.Watcher(Folder.at(root), Settings(), stale_after=60, keep_last=1, clock=clock)
    assert len(list(watcher.scan())) == 1
    clock.now += 61
    write_all(root, 300, step=1)
    assert len(list(watcher.scan())) == 1
    assert {file.parent.name for file in root.rglob("*.parquet")} == {"300"}
