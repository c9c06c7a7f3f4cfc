"""An early look uses only the start of the random order, and its interval covers the end."""

import heapq
import os
import shutil
from itertools import islice

import numpy as np
import pytest

from aggregator import Scorer, aggregate
from aggregator.analysis import estimate
from aggregator.analysis.estimate import with_few_gaps
from aggregator.analysis.means import WeightedMean
from aggregator.analysis.resampling import Resampling
from aggregator.directory.fair_share import Share, fair_share
from aggregator.metrics.groups import Keys
from aggregator.planning.requests import parse_requests
from aggregator.report.live_state import LiveState
from aggregator.settings import IN_THREADS, Settings
from aggregator.verdicts.early import EarlyScoring
from aggregator.verdicts.named import scorers_of
from aggregator.watch.estimates import Estimates
from aggregator.watch.watcher import Watcher
from tests.support.processes import cli, json_lines
from tests.support.resuming import commit
from writer import Mean, Writer
from writer.format.resumable.order import Order, stored_orders
from writer.storage.folder import Folder

pytestmark = pytest.mark.usefixtures("lasting_heartbeats")

SIZE = 400


def join(root):
    metrics = ["accuracy", "mean:value", "sum:value", "stderr:accuracy"]
    return Writer(root, size=SIZE, resume="key", recheck=False, metrics=metrics)


def log(writer, batches):
    """Logs and commits batches of ids. Those from 200 on are wrong. Returns their numbers."""
    numbers = []
    for ids in batches:
        numbers += (new := [int(one) for one in ids])
        writer.log(ids, pred=[int(n < 200) for n in new], target=[1] * len(new), value=new)
    commit(writer)
    return numbers


def look(root, metrics=None):
    (result,) = aggregate(root, metrics, allow_partial=True)
    assert result.state == "partial"
    assert not list(root.rglob("metrics.json"))
    return result


@pytest.mark.parametrize(
    ("ids", "options"),
    [
        (range(SIZE), {"batch_size": 4}),
        (range(SIZE)[::-1], {"batch_size": 4, "lockstep": True}),
        ([*map(str, range(SIZE))], {"batches": np.arange(SIZE).reshape(4, -1).T.tolist()}),
    ],
)
def test_it_stops_at_a_batch_that_is_still_in_hand(root, ids, options):
    with join(root) as writer:
        loop = writer.remaining(ids, **options)
        start, slow = log(writer, islice(loop, 25)), next(loop)
        log(writer, islice(loop, 5))
        result = look(root)
        log(writer, [slow])
    assert (result.samples, result.metrics["mean:value"]) == (100, pytest.approx(np.mean(start)))
    assert list(result.intervals) == ["accuracy", "mean:value"]
    assert result.metrics["sum:value"] is result.metrics["stderr:accuracy"] is None
    assert result.notes["partial"].count("of 400") == 1
    low, high = result.intervals["accuracy"]
    assert low < result.metrics["accuracy"] < high
    assert (high - low > 0.3) == ("batch_size" in options)  # 25 neighbourhoods, or 100 samples


def test_what_a_gone_worker_left_is_skipped_and_counted(root):
    with pytest.warns(UserWarning, match="not logged"), join(root) as writer:  # noqa: PT031
        loop = writer.remaining(range(SIZE), batch_size=4)
        next(loop)
        done = log(writer, islice(loop, 5))
    result = look(root)
    assert (result.samples, result.intervals) == (20, {})
    assert result.metrics["mean:value"] == pytest.approx(np.mean(done))
    assert "4 others in that stretch are missing. An interval needs 20" in result.notes["estimate"]


def test_there_is_no_number_while_the_first_batch_is_in_hand(root):
    with join(root) as writer:
        loop = writer.remaining(range(SIZE), batch_size=4)
        slow = next(loop)
        log(writer, islice(loop, 25))
        result = look(root)
        log(writer, [slow])
    assert set(result.metrics.values()) == {None}
    assert "No batch at the start" in result.notes["accuracy"]


def test_the_quick_samples_of_an_interrupted_worker_are_left_out(root):
    with pytest.warns(UserWarning, match="not logged"), join(root) as writer:  # noqa: PT031
        loop = writer.remaining(range(SIZE), batch_size=4)
        start = log(writer, islice(loop, 25))
        log(writer, [*islice(loop, 40)][3::4])
    result = look(root)
    assert (result.samples, result.metrics["mean:value"]) == (100, pytest.approx(np.mean(start)))
    assert "100 samples at the start of the random order. Samples among" in result.notes["estimate"]


def test_a_few_failed_requests_in_large_batches_are_skipped():
    order = Order(range(2500), "seed", 25)
    at = np.setdiff1d(range(2500), range(0, 2500, 250))
    share = with_few_gaps(Share(np.arange(len(at)), Keys(order.numbers()[at], 100), 0), order, at)
    assert (len(share.rows), share.skipped) == (2490, 10)


def test_only_what_the_share_can_tell_is_given(root):
    with Writer(root, size=SIZE, resume="key") as writer:
        for ids in islice(writer.remaining(range(SIZE), batch_size=4), 30):
            columns = {"subject": [n // 20 for n in ids], "side": [n % 2 for n in ids]}
            writer.log(ids, value=ids, mark=[5.0] * 4, loss=Mean(1.0), **columns)
    some = ["mean:value(per=side)", "mean:mark"]
    none = ["mean:value(per=subject)", "mean:value(group=subject)"]
    result = look(root, some + none)
    assert [key for key, value in result.metrics.items() if value is not None] == some
    assert all(result.notes[key] for key in [*none, "mean:loss", "intervals:mean:mark"])
    assert list(result.intervals) == ["mean:value(per=side)"]


def test_a_stream_is_no_random_share(root):
    with join(root) as writer:
        log(writer, [[n] for n in range(50)])
    result = look(root)
    assert (result.samples, result.intervals) == (50, {})
    assert "not a random share" in result.notes["estimate"]


@pytest.mark.parametrize(("size", "shuffle"), [(103, True), (400_003, False)])
def test_a_stored_order_gives_each_samples_place(tmp_path, size, shuffle):
    order = Order(range(size), "seed", 3, shuffle=shuffle)
    order.store(Folder.at(tmp_path))
    (numbers,) = (one.numbers() for one in stored_orders(Folder.at(tmp_path)))
    for number in (*range(30), order.count - 1):
        assert np.flatnonzero(numbers == number).tolist() == sorted(order.positions(number))


def test_watch_puts_it_in_the_api_until_there_is_a_result(root):
    state = LiveState(Folder.at(root), Settings())
    estimates = Estimates(Settings(), IN_THREADS, state.put_estimate)
    watcher = Watcher(state.top, Settings(), page=state, on_advance=estimates.note_advance)
    with join(root) as writer:
        loop = writer.remaining(range(SIZE), batch_size=4)
        log(writer, islice(loop, 25))
        assert list(watcher.scan()) == []
        assert estimates.refresh_next() > 0
        (summary,) = state.changes("")["changed"]
        assert (summary["metrics"], summary["estimate"]["samples"]) == ({}, 100)
        assert summary["estimate"]["intervals"] == look(root).intervals
        log(writer, loop)
    list(Watcher(state.top, Settings(), page=state).scan())
    assert "estimate" not in state.changes("")["changed"][0]


@pytest.mark.parametrize(("most_rows", "samples"), [(122, 120), (10, 80), (200, 200)])
def test_watch_uses_only_so_many_whole_batches(root, monkeypatch, most_rows, samples):
    monkeypatch.setattr(estimate, "_MOST_ROWS", most_rows)
    monkeypatch.setattr(estimate, "_ENOUGH_BATCHES", 20)
    estimates = Estimates(Settings(), IN_THREADS, (told := []).append)
    with join(root) as writer:
        loop = writer.remaining(range(SIZE), batch_size=4)
        done = log(writer, islice(loop, 50))
        list(Watcher(Folder.at(root), Settings(), on_advance=estimates.note_advance).scan())
        estimates.refresh_next()
        assert look(root).samples == 200
        log(writer, loop)
    (result,) = told
    assert result.samples == samples
    assert result.metrics["mean:value"] == pytest.approx(np.mean(done[:samples]))
    assert ("uses more" in result.notes["estimate"]) == (samples < 200)


def test_watch_estimates_from_the_stored_verdicts_and_calls_no_judge(root):
    calls, told = [], []
    judge = Scorer(lambda sample: calls.append(sample) or sample["value"] < 100, version="1")
    settings = Settings(metrics=parse_requests({"judge": judge}))
    estimates = Estimates(settings, IN_THREADS, told.append)

    def judge_what_is_committed():
        EarlyScoring(folder, scorers_of("eval", settings))._score(folder.list().files)

    with join(root) as writer:
        loop = writer.remaining(range(SIZE), batch_size=4)
        folder = Folder.at(root / "eval/0" / writer.attempt)
        start, slow = log(writer, islice(loop, 25)), next(loop)
        log(writer, islice(loop, 5))
        judge_what_is_committed()
        log(writer, [slow])
        estimates.note_advance(*aggregate(root))
        files = set(root.rglob("*verdicts*/*"))
        estimates.refresh_next()
        assert (len(calls), set(root.rglob("*verdicts*/*"))) == (120, files)
        judge_what_is_committed()
        estimates.refresh_next()  # with no advance
    assert [one.samples for one in told] == [100, 124]
    assert told[0].metrics["mean:judge"] == pytest.approx(np.mean(np.less(start, 100)))
    assert "no verdict yet" in told[0].notes["estimate"]
    (again,) = aggregate(root, {"judge": judge}, allow_partial=True)
    assert (again.metrics, again.intervals, len(calls)) == (told[1].metrics, told[1].intervals, 124)


def test_watch_estimates_a_run_that_was_removed_and_begun_again(root):
    told = []
    estimates = Estimates(Settings(), IN_THREADS, told.append)
    for batches in (10, 5):
        shutil.rmtree(root, ignore_errors=True)
        with join(root) as writer:
            log(writer, islice(writer.remaining(range(SIZE), batch_size=4), batches))
        estimates.note_advance(*aggregate(root))
        estimates.refresh_next()
    assert [one.samples for one in told] == [40, 20]


def test_compare_pairs_the_start_with_a_finished_baseline(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    with Writer(a, size=SIZE) as writer:
        writer.log([*range(SIZE)], pred=[0] * SIZE, target=[1] * SIZE, value=[*range(SIZE)])
    with join(b) as writer:
        loop = writer.remaining(range(SIZE), batch_size=4)
        start = log(writer, islice(loop, 5))
        assert "too soon" in cli("compare", a, b, "--allow-partial").stderr
        start, slow = start + log(writer, islice(loop, 20)), next(loop)
        log(writer, islice(loop, 5))
        done = cli("compare", a, b, "--allow-partial", "--json", "--by", "target")
        assert "Verdict so far: same data" in cli("compare", a, b, "--allow-partial").stdout
        assert "sliced once" in cli("run", b, "--allow-partial", "--by", "target").stdout
        log(writer, [slow])
    (found,), right = json_lines(done), sum(n < 200 for n in start)
    assert (done.returncode, found["passed"], found["better"]) == (3, False, "b")
    assert (found["shared"], found["fixed"], found["only_in_a"]) == (100, right, 0)
    assert found["metrics"]["mean:value"]["a"] == pytest.approx(np.mean(start))
    low, high = found["metrics"]["accuracy"]["interval"]
    assert low + 0.1 < right / 100 < high - 0.1
    assert found["slices"]["target"][0]["interval"] == [low, high]


def covers_at_a_tenth(folder, seed, is_stopped, size=4000, workers=16):
    """Twenty subjects lie in order, and a wrong answer takes ten times as long."""
    random = np.random.default_rng(seed)
    right = random.random(size) < random.uniform(0.2, 1, 20).repeat(size // 20)
    order = Order(range(size), str(seed), 8)
    seconds = np.bincount(order.numbers(), np.where(right, 1, 10) * random.lognormal(0, 0.3, size))
    free, ends = [0.0] * workers, []
    for one in seconds:
        ends.append(free[0] + one)
        heapq.heapreplace(free, ends[-1])
    at = np.flatnonzero(np.isin(order.numbers(), np.argsort(ends)[: order.count // 10]))
    # Once the workers are gone, no claim ends the share.
    everything = Share(np.arange(len(at)), Keys(order.numbers()[at], order.count), 0)
    share = everything if is_stopped else fair_share(folder, order, at, 1, {})
    share = with_few_gaps(share, order, at)
    count = len(share.rows)
    resampling = Resampling.of(count, None, share.units.take(share.rows), None)
    values, weights = right[at[share.rows]].astype(float), np.full(count, 1 / count)
    low, high = WeightedMean(values, weights, np.zeros(count, int), resampling).wilson_interval()
    return low <= right.mean() <= high


@pytest.mark.parametrize("is_stopped", [False, True])
def test_the_interval_at_a_tenth_covers_the_final_value(tmp_path, is_stopped):
    runs = 1000 if os.environ.get("GATHERLESS_TORTURE") else 200
    covered = sum(covers_at_a_tenth(Folder.at(tmp_path), seed, is_stopped) for seed in range(runs))
    print(f"covered {covered} of {runs:,}")
    assert covered >= 0.93 * runs
