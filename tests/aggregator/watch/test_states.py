"""What is shown of ranks and workers that hang, die and come back, and how soon."""

import time

import pytest
from msgspec.structs import replace

from aggregator.results.status import read_all_statuses
from tests.aggregator.watch.test_live_feed import DAY, Served, write
from tests.support.clock import Clock
from tests.support.open_ranks import open_ranks, report_rows
from tests.support.processes import cli, eventually
from tests.support.resuming import SIZE, attempt_of, join, kill, log_squares, run
from writer import Writer
from writer.commit import pulse, rank_files
from writer.format import paths
from writer.format.records import Abort, read_record, replace_record
from writer.format.resumable import workers
from writer.format.resumable.records import Heartbeat
from writer.storage.folder import Folder


def states(summary):
    return [one["state"] for one in summary["ranks"]]


@pytest.mark.parametrize(("gap", "told_after"), [(1, 5), (60, 180)])
def test_a_loop_is_idle_only_after_much_more_than_its_usual_gap(monkeypatch, gap, told_after):
    clock = Clock()
    monkeypatch.setattr(pulse, "time", type("Time", (), {"monotonic": clock}))
    idleness = pulse.Idleness()
    for count in range(1, 4):
        clock.now += gap
        assert idleness.seconds(count) is None
    clock.now += told_after - 1
    assert idleness.seconds(3) is None
    clock.now += 1
    assert (idleness.seconds(3), idleness.seconds(4)) == (told_after, None)


@pytest.mark.parametrize(("options", "who"), [({}, "rank"), ({"resume": "key"}, "worker")])
def test_a_hung_loop_has_no_time_left(root, monkeypatch, options, who):
    monkeypatch.setattr(pulse, "IDLE_AFTER_SECONDS", 0.1)
    monkeypatch.setattr(rank_files, "PROGRESS_SECONDS", 0.02)
    monkeypatch.setattr(workers, "HEARTBEAT_SECONDS", 0.02)

    def hung():
        summary = Served(root).only()
        return any(one["rows"] and one["idle_seconds"] for one in summary["ranks"]) and summary

    with Writer(root, size=SIZE, metrics="mean:value", **options) as writer:
        log_squares(writer, [0, 1])
        summary = eventually(hung)
        assert summary["progress"]["seconds_left"] is None
        for said in (summary["error"], cli("status", root).stdout):
            assert "Nothing logged for " in said
            assert f" s: {who} 0." in said


def test_the_other_ranks_of_a_failed_job_are_stopped(root):
    attempt, served = open_ranks(root, [1, 2]), Served(root)
    served.run()
    replace_record(attempt, paths.record_file(1, "abort"), Abort(host="h", reason="ValueError"))
    assert states(served.only(1)) == ["aborted", "running"]
    summary = served.only(6)
    assert (summary["state"], states(summary)) == ("failed", ["aborted", "stopped"])


def test_ranks_with_old_heartbeats_are_never_shown_as_running(root):
    attempt, served = open_ranks(root, [1, 2], written_at=time.time() - 60), Served(root)
    summary = served.only()
    assert (states(summary), summary["progress"]["seconds_left"]) == (["unknown"] * 2, None)
    summary = served.only(6)
    assert (states(summary), summary["quiet_seconds"] > 60) == (["silent"] * 2, True)
    assert summary["error"].startswith("No heartbeat: ranks 0, 1.")
    report_rows(attempt, [3, 4], 70, written_at=time.time())
    assert states(served.only(2)) == ["running"] * 2


def test_dead_workers_come_first_with_why(root, monkeypatch):
    monkeypatch.setattr(workers, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(workers, "GONE_AFTER_SECONDS", 0.1)
    run(root, batches=1)
    with pytest.raises(ZeroDivisionError), join(root, recheck=False) as writer:
        next(writer.remaining(range(SIZE), batch_size=4))[0] / 0
    kill(join(root))
    (status,) = read_all_statuses(Folder.at(root), 900, everything=False)
    summary = Served(root).only()
    reasons = ["Ended by an exception", "Killed or cut off", None]
    assert [one["reason"] for one in summary["ranks"]] == reasons
    assert summary["error"] == status.record.error
    assert "Ended by an exception: worker 1. Killed or cut off: worker 2." in summary["error"]


def test_a_worker_is_not_live_before_its_heartbeat_moves_nor_abandoned_after(root):
    run(root, batches=1)
    folder = Folder.at(attempt_of(root)) / paths.WORKERS
    (file,) = folder.list().files
    last = replace(read_record(folder, file, Heartbeat), state="open", written_at=time.time() - DAY)
    replace_record(folder, file, last)
    served, told = Served(root), []
    served.watcher._on_advance = told.append
    assert served.only()["state"] == "waiting"
    assert "Workers: 0 live, 0 gone, 1 not known yet." in told[0].error
    assert served.only(12)["state"] == "abandoned"
    replace_record(folder, file, replace(last, beat=99, written_at=time.time()))
    summary = served.only(2.5)
    assert (summary["state"], states(summary)) == ("waiting", ["live"])


def test_a_shard_that_goes_and_comes_back_changes_the_version(root, tmp_path):
    write(root)
    served = Served(root)
    whole = served.only(2)
    (shard,) = root.rglob("rank-*.parquet")
    aside = shard.rename(tmp_path / "aside")
    assert served.only(2)["version"] != whole["version"]
    assert shard.name in served.state.result(whole["key"]).notes["shards"]
    aside.rename(shard)
    assert served.only(2) == whole
