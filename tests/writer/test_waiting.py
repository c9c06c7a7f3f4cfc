"""`writer.result` and `writer.poll`."""

import shutil
import threading

import pytest

from aggregator import aggregate
from aggregator.settings import Settings
from aggregator.watch.watcher import Watcher
from tests.support.clock import Clock
from tests.support.jobs import only_result, write_ranks
from tests.support.processes import eventually, watching
from tests.support.two_ranks import RIGHT_AND_WRONG
from writer import EvaluationFailed, InputError, ResultTimeout, Writer
from writer.format.records import replace_record
from writer.format.result import read_published
from writer.storage.folder import Folder


def test_result_and_poll(root):
    first, second = write_ranks(root, RIGHT_AND_WRONG, size=2, step=3, meta={"checkpoint": "c.pt"})
    assert first.poll() is None
    with pytest.raises(ResultTimeout, match="no aggregator is running"):
        first.result(timeout=0.05)
    aggregator = threading.Timer(0.1, aggregate, [root])
    aggregator.start()
    result = second.result(timeout=120)
    assert (result.step, result.meta, result.metrics["accuracy"]) == (
        3,
        {"checkpoint": "c.pt"},
        0.5,
    )
    assert result.to_pandas()["pred"].tolist() == [1, 0]
    aggregator.join()
    assert first.poll() == only_result(root)


def test_result_names_a_missing_rank(root):
    with Writer(root, size=2, rank=0, world_size=2, attempt="a") as writer:
        with pytest.raises(InputError, match="has not committed"):
            writer.result()
        writer.log([0], x=[1.0])
    with pytest.raises(ResultTimeout, match="Missing the marker of rank 1"):
        writer.result(timeout=0)


def test_result_of_a_failed_evaluation(root):
    (writer,) = write_ranks(root, RIGHT_AND_WRONG[:1], size=2)
    aggregate(root)
    with pytest.raises(EvaluationFailed, match="Missing ids: 1"):
        writer.result(timeout=60)


def test_result_does_not_wait_for_a_rank_that_aborted(root):
    with pytest.raises(KeyError), Writer(root, size=1, rank=1, world_size=2, attempt="a"):
        raise KeyError("label")
    writer = Writer(root, size=1, rank=0, world_size=2, attempt="a")
    writer.close()
    with pytest.raises(EvaluationFailed, match=r"rank 1 .* KeyError"):
        writer.result(timeout=60)


def test_each_attempt_gets_its_own_result(root):
    (old,) = write_ranks(root, [[([0], {"x": [1.0]})]], size=1, attempt=None)
    (new,) = write_ranks(root, [[([0], {"x": [2.0]})]], size=1, attempt=None)
    assert only_result(root).metrics == new.result(0).metrics == {"mean:x": 2.0}
    assert old.result(0).metrics == {"mean:x": 1.0}


def test_a_result_counts_only_for_its_own_markers(root):
    (old,) = write_ranks(root, [[([0], {"x": [1.0]})]], size=1)
    folder = only_result(root).folder
    stale = read_published(folder)
    shutil.rmtree(root)
    with pytest.raises(EvaluationFailed, match="have been deleted"):
        old.result()
    (new,) = write_ranks(root, [[([0], {"x": [2.0]})]], size=1)
    replace_record(folder, "metrics.json", stale)
    assert new.poll() is None
    aggregate(root)
    assert new.result(0).metrics == {"mean:x": 2}
    with pytest.raises(EvaluationFailed, match="replaced by a rerun's"):
        old.poll()


def test_a_deleted_runs_numbers_do_not_hide_the_reruns_failure(root):
    write_ranks(root, [[([0], {"x": [1.0]})]], size=1)
    folder = only_result(root).folder
    stale = read_published(folder)
    shutil.rmtree(root)
    (new,) = write_ranks(root, [[([0], {"x": [2.0]})]], size=2)
    replace_record(folder, "metrics.json", stale)
    aggregate(root)
    with pytest.raises(EvaluationFailed, match="Missing ids"):
        new.result(0)


SLOW_METRIC = """
import pathlib, time

def held(frame):
    pathlib.Path("scoring").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.02)
    return frame["x"].mean()
"""


@pytest.mark.slow
def test_a_root_that_is_deleted_while_watch_scores_it(root, tmp_path):
    (tmp_path / "mine.py").write_text(SLOW_METRIC)
    with watching(root, "--metrics", "mine:held", cwd=tmp_path) as daemon:
        write_ranks(root, [[([0], {"x": [1.0]})]], size=1)
        eventually((tmp_path / "scoring").exists)
        shutil.rmtree(root)
        (rerun,) = write_ranks(root, [[([0], {"x": [2.0]})]], size=1)
        (tmp_path / "go").touch()
        assert set(rerun.result(120).metrics.values()) == {2}
        assert set(daemon.next()["metrics"].values()) == {2}


def test_result_stops_waiting_once_split_ranks_are_abandoned(root):
    def write(rank, attempt):
        with Writer(root, size=2, rank=rank, world_size=2, attempt=attempt) as writer:
            writer.log([rank], x=[1.0])
        return writer

    writer, _ = write(0, "ours"), write(1, "theirs")
    with pytest.raises(ResultTimeout, match="Rank 1 did open the attempt 'theirs'") as caught:
        writer.result(0)
    assert "not shared" not in str(caught.value)
    clock = Clock()
    watcher = Watcher(Folder.at(root), Settings(), stale_after=60, clock=clock)
    for _ in range(3):
        list(watcher.scan())
        clock.now += 61
    with pytest.raises(EvaluationFailed, match=r"is abandoned.*the attempt 'theirs'"):
        writer.result(5)
    write(1, "ours")  # a late rank still revives it
    with pytest.raises(ResultTimeout):
        writer.result(0)
    aggregate(root)
    assert writer.result(0).metrics == {"mean:x": 1}
