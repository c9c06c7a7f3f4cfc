"""What the commands say of, and do with, an evaluation that can be resumed."""

import json
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from aggregator.report.live_state import LiveState
from aggregator.results import status
from aggregator.settings import Settings
from aggregator.watch import watcher as watch
from tests.support.clock import Clock
from tests.support.counted_bucket import Watching
from tests.support.jobs import only_result
from tests.support.processes import cli, eventually, json_lines, started
from tests.support.resuming import (
    SIZE,
    attempt_of,
    commit,
    exact_result,
    join,
    kill,
    log_squares,
    run,
)
from writer.format.records import read_record, replace_record
from writer.format.resumable import workers
from writer.format.resumable.records import Heartbeat
from writer.resume.heartbeat import Lease
from writer.storage.folder import Folder

pytestmark = pytest.mark.usefixtures("fast_heartbeats")


@pytest.fixture
def half_done(root, lasting_heartbeats):
    """One worker has done 8 samples and left. Another has done 4, and is live."""
    run(root, batches=2)
    with join(root, recheck=False) as writer:
        loop = writer.remaining(range(SIZE), batch_size=4)
        log_squares(writer, next(loop))
        commit(writer)
        eventually(lambda: only_result(root).progress["samples_per_second"])
        yield writer


def test_status_shows_what_is_done_the_rate_the_time_left_and_each_worker(root, half_done):
    shown = cli("status", root).stdout
    assert "12 of 24 samples (50%) are done, at " in shown
    assert " left. Workers: 1 live, 1 gone." in shown
    first, second = (line for line in shown.splitlines() if line.startswith("  worker"))
    assert ": gone, 8 samples" in first
    assert ": live, 4 samples" in second
    progress = json_lines(cli("status", root, "--json"))[0]["progress"]
    assert progress["seconds_left"] == pytest.approx(12 / progress["samples_per_second"])


def test_the_api_shows_the_same(root, half_done):
    state = LiveState(Folder.at(root), Settings())
    list(watch.Watcher(state.top, Settings(), page=state).scan())
    (summary,) = state.changes("")["changed"]
    assert (summary["resumable"], summary["size"]) == (True, SIZE)
    assert summary["resume"] == 'resume="key"'
    assert (summary["progress"]["done"], summary["progress"]["size"]) == (12, SIZE)
    assert [one["state"] for one in summary["ranks"]] == ["live", "gone"]  # it left of its own will


def test_watch_tells_of_progress_and_then_publishes(root):
    told, clock = [], Clock()
    watcher = watch.Watcher(Folder.at(root), Settings(), on_advance=told.append, clock=clock)
    run(root, batches=2)
    assert list(watcher.scan()) == []
    assert [one.progress["done"] for one in told] == [8]
    run(root)
    (result,) = eventually(lambda: list(watcher.scan()))
    assert (result.state, result.workers) == ("complete", 2)
    assert "workers 2, redone 0" in cli("run", root).stdout


def test_allow_partial_gives_what_is_durable_and_publishes_nothing(root, half_done, tmp_path):
    with join(root) as reader:
        durable = sorted(reader.done)
    log_squares(half_done, [min(set(range(SIZE)) - set(durable))])
    done = cli("run", root, "--allow-partial", "--json")
    (result,) = json_lines(done)
    assert (done.returncode, result["state"], result["samples"]) == (3, "partial", 12)
    assert result["metrics"] == {"mean:value": sum(n * n for n in durable) / 12}
    assert "12 of 24 samples" in result["notes"]["partial"]
    file = tmp_path / "rows.jsonl"
    assert (cli("export", root, "-o", file).returncode, file.exists()) == (3, False)
    assert cli("export", root, "-o", file, "--allow-partial").returncode == 3
    rows = list(map(json.loads, file.read_text().splitlines()))
    assert rows == [{"index": n, "value": n * n} for n in durable]
    assert not (attempt_of(root) / "metrics.json").exists()


def kill_before_the_seal(root):
    writer = join(root)
    writer.remaining(range(SIZE))
    log_squares(writer, list(range(SIZE)))
    commit(writer)
    kill(writer)


def test_the_aggregator_seals_for_a_last_worker_that_was_killed(root):
    kill_before_the_seal(root)
    exact_result(root)


def test_a_seal_that_cannot_be_made_is_tried_ever_more_rarely(root, tmp_path):
    kill_before_the_seal(root)
    (shard,) = attempt_of(root).glob("shards/*")
    hidden, watching = shard.rename(root / "hidden"), Watching(root)
    assert watching.run(600) == []
    assert 2 < watching.requests.count(("read", str(shard))) < 12
    assert "shards are missing. Run the job again" in only_result(root).error
    assert "without --output" in cli("run", root, "--output", tmp_path / "results").stdout
    hidden.rename(shard)
    assert [one.state for one in watching.run(800)] == ["complete"]


def test_clean_removes_resumable_work_only_when_asked(root):
    run(root, batches=1, resume="old")
    run(root, resume="new")
    exact_result(root)
    assert "can be resumed" in cli("clean", root, "--stale-after", "0.01").stdout
    assert len(run(root, batches=1, resume="old") + run(root, resume="new")) == 4
    with join(root, resume="old") as writer:
        assert len(writer.done) == 8
    run(root, resume="new")
    assert "silent for --stale-after" in cli("clean", root, "--resumable").stdout
    cli("clean", root, "--resumable", "--stale-after", "0.01")
    assert attempt_of(root).name == exact_result(root).attempt


def test_finished_evaluations_of_three_resume_values_are_kept(root):
    for value in "abc":
        run(root, resume=value)
    exact_result(root)
    before = set(root.rglob("*"))
    cli("clean", root, "--resumable", "--stale-after", "0")
    assert set(root.rglob("*")) == before
    cli("clean", root, "--superseded")
    assert attempt_of(root).name == exact_result(root).attempt


PAUSED = """
import os, signal, sys
from writer import Writer
with Writer(sys.argv[1], size=24, resume="key", metrics="mean:value", buffer_bytes=1) as writer:
    for ids in writer.remaining(range(24), batch_size=4):
        writer.log(ids, value=[float(one**2) for one in ids])
        if len(os.listdir(os.path.join(sys.argv[1], "eval/0", writer.attempt, ".claims"))) == 3:
            print(flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.mark.slow
def test_a_paused_workers_evaluation_is_kept(root):
    with started([sys.executable, "-c", PAUSED, root]) as worker:
        worker.stdout.readline()
        assert "Nothing to remove" in cli("clean", root, "--resumable").stdout
        while worker.poll() is None:
            worker.send_signal(signal.SIGCONT)
            time.sleep(0.05)
    exact_result(root)


@pytest.mark.parametrize(
    "name", [".claims", ".workers", ".verdicts", "shards", "commits", "commits/0123456789ab"]
)
def test_clean_follows_no_link(root, tmp_path, name):
    run(root, batches=1)
    (theirs := tmp_path / "theirs").mkdir()
    names = ["config.json", f"{'0' * 16}.{'0' * 16}.json", f"worker-{'0' * 12}.000000.parquet"]
    files = [theirs / name for name in names]
    for file in files:
        file.write_text("{}")
    shutil.rmtree(link := attempt_of(root) / name, ignore_errors=True)
    link.symlink_to(theirs)
    time.sleep(0.02)
    assert "Removed" in cli("clean", root, "--resumable", "--stale-after", "0.01").stdout
    assert all(file.exists() for file in files)


def test_clean_never_removes_a_live_workers_attempt(root, half_done):
    cli("clean", root, "--resumable", "--stale-after", "0.01")
    assert only_result(root).progress["done"] == 12


def test_an_evaluation_whose_samples_were_cleaned_is_not_done_again(root):
    for step in (0, 1):
        run(root, step=step)
    cli("run", root)
    cli("clean", root, "--keep-last", "1")
    assert not list(attempt_of(root).rglob("*.parquet"))
    with join(root) as writer:
        assert list(writer.remaining(range(SIZE))) == []
    assert writer.result(5).metrics == exact_result(root / "eval/1").metrics


def commit_one_by_one(root, count, **options):
    """Commits so often that shards are merged."""
    with join(root, **options) as writer:
        writer.remaining(range(SIZE))
        for sample in range(count):
            log_squares(writer, [sample])
            commit(writer)
    return root / "eval/0" / writer.attempt


def test_every_command_reads_merged_and_reused_shards(root, tmp_path):
    commit_one_by_one(root, 19, resume="old")
    (some,) = json_lines(cli("run", root, "--allow-partial", "--json"))
    assert (some["duplicates"], some["resume"]) == (0, "old")
    assert "only 19 of 24 samples" in some["notes"]["partial"]
    run(root, batches=1, batch_size=1, resume="new", reuse="old")
    assert 'resume="new": waiting\n  20 of 24 samples' in cli("status", root).stdout
    run(root, resume="new", reuse="old")
    assert exact_result(root).resume == "new"
    assert 'resume="new": complete' in cli("run", root).stdout
    file = tmp_path / "rows.jsonl"
    assert cli("export", root, "-o", file).returncode == 0
    rows = list(map(json.loads, file.read_text().splitlines()))
    assert rows == [{"index": n, "value": n * n} for n in range(SIZE)]
    commit_one_by_one(tmp_path / "other", SIZE)
    exact_result(tmp_path / "other")
    assert "Verdict: identical" in cli("compare", root, tmp_path / "other").stdout


def test_clean_leaves_nothing_of_merged_or_reused_shards(root):
    first = commit_one_by_one(root, 19, resume="first")
    (first / "shards" / f".worker-{'0' * 12}.000000.parquet.0123abcd.tmp").touch()
    run(root, batches=1, batch_size=1, resume="second", reuse="first")
    run(root, resume="third", reuse="second")
    exact_result(root)
    run(root, resume="last", reuse="third")
    exact_result(root)
    cli("clean", root, "--resumable", "--superseded", "--stale-after", "0.01")
    assert attempt_of(root).name == exact_result(root).attempt
    run(root, step=1)
    cli("run", root)
    cli("clean", root, "--keep-last", "1")
    left = {file.name.partition(".")[0] for file in attempt_of(root).iterdir()}
    assert left == {"attempt", "terms", "reused", "commits", "seal", "metrics"}
    with join(root, resume="last", reuse="third") as writer:
        assert list(writer.remaining(range(SIZE))) == []


def test_clean_removes_what_a_worker_left_before_its_first_heartbeat(root, monkeypatch):
    join(root).close()
    shutil.rmtree(attempt_of(root) / ".workers")
    flags = ["--resumable", "--stale-after", "0.01"]
    with monkeypatch.context() as patch:
        patch.setattr(workers, "GONE_AFTER_SECONDS", 1)
        with Lease(Folder.at(attempt_of(root)), "reuse").taken(lambda: False):
            assert "Nothing to remove" in cli("clean", root, *flags).stdout
    cli("clean", root, *flags)
    assert not list(root.glob("eval/0/*"))


def test_workers_whose_heartbeats_had_slowed_down_are_found_gone(root, monkeypatch):
    run(root, batches=1)
    folder, clock = Folder.at(attempt_of(root) / ".workers"), Clock()
    (file,) = folder.list().files
    beat = read_record(folder, file, Heartbeat)
    replace_record(folder, file, replace(beat, state="open", slowness=16, written_at=1))

    def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(workers, "GONE_AFTER_SECONDS", 5)
    monkeypatch.setattr(workers, "HEARTBEAT_SECONDS", 1)
    monkeypatch.setattr(status, "time", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(status, "AttemptWatch", partial(status.AttemptWatch, clock=clock))
    (shown,) = json_lines(cli("status", root, "--json"))
    assert (shown["state"], shown["progress"]["gone"], clock.now) == ("abandoned", 1, 80)


def test_status_names_the_ids_that_were_left_unlogged(root):
    writer = join(root)
    for ids in writer.remaining(range(SIZE), batch_size=4):
        log_squares(writer, [one for one in ids if one not in (3, 17, 22)])
    with pytest.warns(UserWarning, match="not logged"):
        writer.close()
    assert "left unlogged are 3, 17, 22." in cli("status", root).stdout
    with join(root, recheck=False) as writer:
        log_squares(writer, [17])
    assert "left unlogged are 3, 22." in cli("status", root).stdout


def test_the_error_for_a_shard_lost_after_the_seal_offers_reuse(root):
    run(root, batches=5)
    before = set(root.rglob("*.parquet"))
    lost = run(root)
    (shard,) = set(root.rglob("*.parquet")) - before
    shard.unlink()
    failed = only_result(root)
    assert (failed.state, failed.resume, "reuse=" in failed.error) == ("failed", "key", True)
    assert 'resume="key": failed' in cli("status", root).stdout
    assert run(root, resume="again", reuse="key") == lost
    exact_result(root)


def test_the_commands_work_on_version_2(root):
    shutil.copytree(Path(__file__).parents[2] / "stored/v2", root)
    for step in root.glob("eval/*"):
        if step.name not in ("0", "1", "2"):
            shutil.rmtree(step)
    told = []
    watcher = watch.Watcher(Folder.at(root), Settings(), on_advance=told.append)
    assert [(one.step, one.state) for one in watcher.scan()] == [(0, "complete"), (1, "complete")]
    *_, some = json_lines(cli("run", root, "--allow-partial", "--json"))
    assert (some["state"], some["samples"]) == ("partial", told[0].progress["done"])
    cli("clean", root, "--resumable", "--stale-after", "0.01", "--keep-last", "1")
    assert not list(root.glob("eval/2/*"))
    assert {file.parts[-3] for file in root.rglob("*.parquet")} == {"1"}
