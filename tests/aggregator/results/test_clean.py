"""Nothing finished is deleted unless it is asked for, and `clean` works on a full disk."""

import errno
from unittest.mock import Mock

import numpy as np
import pytest

from aggregator import Scorer, aggregate
from aggregator.directory import liveness
from aggregator.planning.requests import parse_requests
from aggregator.results import publish
from aggregator.settings import Settings
from aggregator.watch import retention
from aggregator.watch.watcher import Watcher
from tests.support.jobs import only_result, write_ranks
from tests.support.launches import Launch, curve_of, steps_with_samples
from tests.support.processes import cli, cli_process, json_lines
from writer import SetupError
from writer.storage.folder import Folder

FIRST = [10, 60, 92, 94, 93]


@pytest.fixture(autouse=True)
def _no_second_look(monkeypatch):
    monkeypatch.setattr(liveness, "CONFIRM_SECONDS", 0)


def files(root):
    return set(root.rglob("*"))


@pytest.mark.parametrize("is_scored", [True, False])
def test_nine_evaluations_with_no_step_are_said_and_kept(root, caplog, is_scored):
    launch = Launch()
    for right in range(9):
        launch.evaluate(root, right)
    assert len(caplog.messages) == 8
    if is_scored:
        aggregate(root)
    before = files(root)
    said = cli("clean", root, "--resumable", "--stale-after", "0").stdout
    assert (said.count("--superseded removes it"), files(root)) == (8, before)
    found = json_lines(cli("run", root, "--all", "--json"))
    assert [one["metrics"]["accuracy"] for one in found] == [right / 100 for right in range(9)]
    cli("clean", root, "--superseded")
    assert [one.parent.name for one in root.rglob("metrics.json")] == [found[-1]["attempt"]]


def test_a_withdrawn_attempt_stays(root):
    first = Launch(2)
    first.evaluate(root, 10, ranks=[0])
    with pytest.raises(SetupError):
        first.evaluate(root, 20)
    Launch(2).evaluate(root, 30)
    aggregate(root)
    before = files(root)
    cli("clean", root, "--stale-after", "0")
    assert files(root) == before


def test_clean_says_how_to_clear_a_finished_attempt_that_failed(root):
    write_ranks(root, [[([0], {"x": [1.0]})]], size=2)
    assert only_result(root).state == "failed"
    before, said = files(root), cli("clean", root, "--superseded").stdout
    assert (files(root), said.count("To clear that, delete this folder")) == (before, 1)


def test_a_finished_attempt_that_has_lost_a_marker_stays(root):
    Launch(2).evaluate(root, 10)
    aggregate(root)
    next(root.rglob("rank-00001.marker.json")).unlink()
    before = files(root)
    cli("clean", root, "--stale-after", "0")
    assert files(root) == before


def test_an_attempt_that_never_finished_goes_unless_that_would_splice_two_runs(root):
    Launch(2).train(root, FIRST).evaluate(root, 0, ranks=[0], step=5)
    Launch(2).train(root, [30]).evaluate(root, 0, ranks=[0], step=1)
    aggregate(root)
    said = cli("clean", root, "--stale-after", "0").stdout
    assert (said.count("Removed the unfinished"), list(root.glob("eval/5/*"))) == (1, [])
    assert "would pass for a current one" in said
    assert curve_of(aggregate(root)) == {0: 30}


def test_removing_superseded_attempts_never_brings_one_back(root):
    Launch().train(root, FIRST)
    Launch().train(root, [30, 49])
    aggregate(root)
    (busy,) = root.glob("eval/4/*")
    (busy / ".scoring.json").touch()
    assert "it is being scored" in cli("clean", root, "--superseded").stdout
    assert curve_of(aggregate(root)) == {0: 30, 1: 49}
    (busy / ".scoring.json").unlink()
    cli("clean", root, "--superseded")
    assert len(list(root.glob("eval/*/*"))) == 2


def test_a_rerun_with_no_result_costs_the_earlier_run_nothing(root):
    Launch().train(root, FIRST)
    aggregate(root)
    crashing = Launch()
    for step in range(2):
        crashing.open(root, step=step).abort(MemoryError())
    before = files(root)
    said = cli("clean", root, "--superseded", "--keep-last", "1").stdout
    assert (files(root), said.count("To clear that, delete this folder")) == (before, 2)


def test_a_new_watch_frees_the_samples_of_a_superseded_run(root):
    for curve in (FIRST, [30, 49]):
        Launch().train(root, curve)
    list(Watcher(Folder.at(root), Settings(), keep_last=2).scan())
    assert steps_with_samples(root) == [0, 1]


@pytest.mark.slow
def test_a_backlog_is_cleaned_in_batches_and_to_its_end(root, monkeypatch):
    for step in range(150):
        write_ranks(root, [[([0], {"loss": [abs(step - 120.0)]})]], size=1, step=step)
    monkeypatch.setattr(retention, "steps_to_keep", choose := Mock(wraps=retention.steps_to_keep))
    list(Watcher(Folder.at(root), Settings(), keep_last=2).scan())
    assert (steps_with_samples(root), choose.call_count) == ([120, 148, 149], 125)


def test_keep_last_keeps_the_highest_the_last_written_and_the_best(root):
    Launch().train(root, [10, 95, 20, 30, 40, 50, 60])
    Launch().train(root, {3: 31})
    before = curve_of(aggregate(root))
    assert "it is the best by accuracy" in cli("clean", root, "--keep-last", "1").stdout
    assert (steps_with_samples(root), curve_of(aggregate(root))) == ([1, 3, 6], before)


def test_keep_last_goes_by_the_metric_that_the_job_named(root):
    for step, loss in enumerate([3.0, 1.0, 2.0, 4.0]):
        batch = ([0], {"pred": [1], "target": [int(step == 0)], "loss": [loss]})
        write_ranks(root, [[batch]], size=1, step=step, metrics=["mean:loss", "accuracy"])
    aggregate(root)
    cli("clean", root, "--keep-last", "1")
    assert steps_with_samples(root) == [1, 3]


def test_watch_keeps_the_samples_of_a_running_rerun(root):
    watcher = Watcher(Folder.at(root), Settings(), keep_last=2)
    for curve in (FIRST, [30, 49, 40, 41]):
        launch, written = Launch(), []
        for step, right in enumerate(curve):
            written.append(launch.evaluate(root, right, step=step))
            list(watcher.scan({f"{root}/eval/{step}"}))
            assert [len(one.result(0).to_pandas()) for one in written[-2:]] == [100] * min(
                2, step + 1
            )
    assert len(list(root.rglob("metrics.json"))) == 9
    assert steps_with_samples(root) == [1, 2, 3]


def test_a_merged_file_that_did_not_fit_does_not_keep_the_samples(root, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_ranks(root, [[(range(4), {"x": [1.0] * 4})]], size=4)
    monkeypatch.setattr(publish, "write_predictions", no_space)
    assert "No space left" in only_result(root).error
    cli("clean", root, "--keep-last", "0")
    assert not list(root.rglob("*.parquet"))
    assert only_result(root).metrics == {"mean:x": 1}


def test_a_failed_call_of_a_judge_keeps_the_samples_until_it_is_made_again(root):
    down = {7}

    def judge(sample):
        if sample["x"] in down:
            raise ConnectionError("the judge is down")
        return sample["x"] % 2

    scorer = Scorer(judge, version="1", retries=0)
    watcher = Watcher(Folder.at(root), Settings(metrics=parse_requests(scorer)), keep_last=1)
    for step in range(3):
        write_ranks(root, [[(range(200), {"x": np.arange(200) + 200 * step})]], size=200, step=step)
        list(watcher.scan({f"{root}/eval/{step}"}))
    assert "a scorer still owes it" in cli("clean", root, "--keep-last", "1").stdout
    assert steps_with_samples(root) == [0, 2]
    down.clear()
    assert [one.metrics["mean:judge"] for one in aggregate(root, scorer)] == [0.5] * 3
    verdicts = set(root.rglob(".verdicts/*"))
    cli("clean", root, "--keep-last", "1")
    assert (steps_with_samples(root), set(root.rglob(".verdicts/*"))) == ([2], verdicts)


@pytest.mark.slow
def test_clean_beside_a_judge_that_is_at_work(root):
    for step in range(2):
        write_ranks(root, [[([0], {"x": [step]})]], size=1, step=step)
    aggregate(root)

    def judge(sample):
        return int("it is being scored" in cli_process("clean", root, "--keep-last", "1").stdout)

    result = only_result(root / "eval/0", Scorer(judge, version="1"))
    assert (result.metrics["mean:judge"], steps_with_samples(root)) == (1, [0, 1])
