"""A rerun's curve is never continued by an earlier run's, and hiding is said."""

import json
import shutil
import time
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aggregator import aggregate, history
from aggregator.settings import Settings
from aggregator.watch.watcher import Watcher
from tests.support.launches import Launch, curve_of
from tests.support.processes import REPOSITORY, cli, json_lines
from writer import Writer
from writer.format.standing import Place, Standings
from writer.storage.folder import Folder

FIRST = [10, 60, 92, 94, 93]


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_shorter_rerun_ends_the_curve(root, caplog, world_size):
    Launch(world_size).train(root, FIRST)
    assert (curve_of(aggregate(root)), caplog.messages) == (dict(enumerate(FIRST)), [])
    second = Launch(world_size).train(root, [30, 49])
    frame = history(root)
    assert frame[["step", "launch", "accuracy"]].to_numpy().tolist() == [
        [0, second.token, 0.3],
        [1, second.token, 0.49],
    ]
    assert cli("run", root, "--require", "accuracy>=0.9").returncode == 4
    assert len(json_lines(cli("run", root, "--all", "--json"))) == 7
    first_line, second_line = caplog.messages
    assert "finished evaluation of step 0 in" in first_line
    assert "finished evaluations of steps 1, 2, 3, 4 in" in second_line
    assert "\n" not in first_line + second_line


def test_the_warning_does_not_promise_the_samples_that_keep_last_removes(root, caplog):
    for curve in (FIRST, [30, 49]):
        Launch().train(root, curve)
        aggregate(root)
    assert "--keep-last may remove superseded samples" in caplog.messages[-1]
    cli("clean", root, "--keep-last", 2)
    (old_best,) = aggregate(root / "eval" / "3")
    assert (old_best.metrics["accuracy"], list(root.glob("eval/3/**/*.parquet"))) == (0.94, [])


def test_a_superseded_step_says_so_when_it_is_named(root):
    for curve in (FIRST, [30, 49]):
        Launch().train(root, curve)
    (result,) = aggregate(root / "eval" / "3")
    assert (result.state, result.metrics["accuracy"]) == ("superseded", 0.94)
    done = cli("run", root / "eval" / "3", "--require", "accuracy>=0.9")
    assert (done.returncode, "it is superseded" in done.stderr) == (4, True)


def test_a_lone_step_that_a_rerun_leaves_on_the_curve_is_named(root, caplog):
    for curve in ([10, 20, 30], {3: 94}, [30, 49]):
        Launch().train(root, curve)
    assert "The steps 3 are of no series, and are still shown" in caplog.messages[-1]


def test_a_restart_from_an_earlier_checkpoint_supersedes_the_abandoned_epochs(root):
    Launch().train(root, {0: 10, 1: 20, 2: 30})
    Launch().train(root, {3: 40, 4: 50, 5: 60})
    Launch().train(root, {1: 21, 2: 31})
    assert curve_of(aggregate(root)) == {0: 10, 1: 21, 2: 31}


def test_a_restart_after_a_crash_hides_nothing(root, caplog):
    first = Launch().train(root, [10, 20])
    first.open(root, step=2).abort(MemoryError())
    Launch().train(root, {2: 30, 3: 40})
    assert (curve_of(aggregate(root)), caplog.messages) == ({0: 10, 1: 20, 2: 30, 3: 40}, [])


def test_two_runs_in_one_process_are_two_series(root):
    Launch().train(root, FIRST).train(root, [30, 49])
    assert curve_of(aggregate(root)) == {0: 30, 1: 49}


def test_one_step_done_again_replaces_only_itself_and_is_judged(root):
    Launch().train(root, FIRST)
    Launch().train(root, {1: 50})
    assert curve_of(aggregate(root)) == {**dict(enumerate(FIRST)), 1: 50}
    done = cli("run", root, "--require", "accuracy>=0.9")
    assert (done.returncode, done.stderr.count("fails"), "step 1 fails" in done.stderr) == (
        4,
        1,
        True,
    )
    Launch().train(root, {4: 20})
    Launch().train(root, {2: 99})
    assert "step 4 fails" in cli("run", root, "--require", "accuracy>=0.9").stderr


def test_a_sweep_of_tasks_over_several_launches_hides_nothing(root, caplog):
    for checkpoints in ([3000], [1000, 4000], [2000, 5000]):
        launch = Launch(2)
        for step in checkpoints:
            for task in ("gsm8k", "mmlu", "arc"):
                launch.evaluate(root, step // 100, name=task, step=step)
    assert [result.state for result in aggregate(root)] == ["complete"] * 15
    assert (caplog.messages, cli("clean", root).stdout) == ([], "Nothing to remove.\n")


def test_history_says_where_a_metric_is_made_another_way(root):
    for step, metric in enumerate(["accuracy", "accuracy", "f1_macro"]):
        Launch().evaluate(root, 50, step=step, metrics={"score": metric})
    with pytest.warns(UserWarning, match="score is made another way from the steps 2 on"):
        history(root)


def import_step(root, step):
    (file := root.parent / "rows.csv").write_text("id,pred,target\n0,1,1\n1,0,1\n")
    assert cli("import", file, "--into", root, "--id", "id", "--step", step).returncode == 0


def resume_step(root, step):
    with Writer(root, size=2, step=step, resume="key") as writer:
        writer.log([0, 1], pred=[1, 0], target=[1, 1])


@pytest.mark.parametrize("write", [import_step, resume_step])
def test_imports_and_resumable_evaluations_are_in_no_series(root, caplog, write):
    Launch().train(root, FIRST)
    for step in (0, 1):
        write(root, step)
    assert curve_of(aggregate(root)) == {**dict(enumerate(FIRST)), 0: 50, 1: 50}
    said = [line for line in caplog.messages if not line.startswith("resume=")]
    assert [line.partition(" in ")[0] for line in said] == [
        f"Step {step} supersedes the finished evaluation of step {step}" for step in (0, 1)
    ]
    cli("clean", root)
    assert len(list(root.rglob("metrics.json"))) == 7


def test_a_job_that_still_runs_does_not_take_its_reruns_steps_back(root):
    old, new = Launch().train(root, [10, 11]), Launch().train(root, [20, 21, 22])
    old.train(root, {2: 12, 3: 13})
    assert curve_of(aggregate(root)) == {0: 20, 1: 21, 2: 22}
    assert set(history(root)["launch"]) == {new.token}


def test_jobs_that_overlap_at_one_step_say_so(root, caplog):
    first, second = Launch().open(root, size=0), Launch().open(root, size=0)
    second.close()
    first.close()
    (line,) = caplog.messages
    assert f"{first.attempt} is superseded by an evaluation that began after it" in line


@pytest.mark.parametrize("fault", ["the clock", "the record"])
def test_the_order_outlives_a_wrong_clock_or_a_lost_record(root, fault):
    ahead = 10**15 * (fault == "the clock")
    Launch().train(root, [10, 20])
    with mock.patch("time.time_ns", lambda now=time.time_ns: now() + ahead):
        Launch().train(root, {2: 30, 3: 40})
    if not ahead:
        (root / "eval" / ".latest.json").unlink()
    Launch().train(root, [11, 21])
    assert curve_of(aggregate(root)) == {0: 11, 1: 21}


def test_watch_takes_back_what_a_rerun_cuts_off_until_the_rerun_is_deleted(root):
    watcher = Watcher(Folder.at(root), Settings())

    def news():
        found = [*watcher.scan({str(step) for step in root.glob("eval/*")}), *watcher.scan()]
        return sorted((one.step, one.state) for one in found)

    Launch().train(root, FIRST)
    assert news() == [(step, "complete") for step in range(5)]
    kept = set(root.glob("eval/*/*"))
    Launch().train(root, [30, 49])
    assert [one for one in news() if one[0] > 1 or one[1] != "superseded"] == [
        *((step, "complete") for step in (0, 1)),
        *((step, "superseded") for step in (2, 3, 4)),
    ]
    assert curve_of(Watcher(Folder.at(root), Settings()).scan()) == {0: 30, 1: 49}
    for folder in set(root.glob("eval/*/*")) - kept:
        shutil.rmtree(folder)
    assert news() == [(step, "complete") for step in range(5)]


def test_a_rerun_supersedes_a_series_of_format_version_2(root):
    shutil.copytree(REPOSITORY / "tests/stored/v2-series", root)
    assert curve_of(aggregate(root)) == {0: 25, 1: 50, 2: 75}
    Launch().train(root, [30, 49])
    assert curve_of(aggregate(root)) == {0: 30, 1: 49}
    stored = [json.loads(file.read_text())["state"] for file in root.rglob("metrics.json")]
    assert stored == ["complete"] * 5


@given(st.lists(st.lists(st.integers(0, 6), min_size=1, max_size=4, unique=True), max_size=5))
def test_the_standings_equal_a_replay_of_the_rule(launches):
    places, shown, series, order = {}, {}, [], 0
    for launch, steps in enumerate(map(sorted, launches)):
        redone = [step for step in steps if any(step in earlier for _, earlier in series)]
        if len(steps) > 1:
            earlier = {token for token, _ in series}
            cut = redone[0] if redone else 99
            shown = {s: one for s, one in shown.items() if s < cut or one not in earlier}
            series.append((str(launch), steps))
        for step in steps:
            order += 1
            shown[step] = str(launch)
            places.setdefault(step, {})[str(launch)] = Place(order, order, str(launch))
    standings = Standings(Folder.at("unused"))
    for step, of_step in places.items():
        standings.put(step, of_step)
    assert standings.all_current() == set(shown.items())
