"""An early look uses only the start of the random order, and its interval covers the end."""

import heapq
import os
from itertools import islice

import numpy as np
import pytest

from aggregator import aggregate
from aggregator.analysis.means import WeightedMean
from aggregator.analysis.resampling import Resampling
from aggregator.directory.fair_share import fair_share
from aggregator.report.live_state import LiveState
from aggregator.settings import IN_THREADS, Settings
from aggregator.watch.estimates import Estimates
from aggregator.watch.watcher import Watcher
from tests.support.processes import cli, json_lines
from tests.support.resuming import commit
from writer import Writer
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


def look(root):
    (result,) = aggregate(root, allow_partial=True)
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
        log(writer, [slow])
    (found,), right = json_lines(done), sum(n < 200 for n in start)
    assert (done.returncode, found["passed"], found["better"]) == (3, False, "b")
    assert (found["shared"], found["fixed"], found["only_in_a"]) == (100, right, 0)
    assert found["metrics"]["mean:value"]["a"] == pytest.approx(np.mean(start))
    low, high = found["metrics"]["accuracy"]["interval"]
    assert low + 0.1 < right / 100 < high - 0.1
    assert found["slices"]["target"][0]["interval"] == [low, high]


def covers_at_a_tenth(folder, seed, size=4000, workers=16):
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
    share = fair_share(folder, order, at, 1, {})
    count = len(share.rows)
    resampling = Resampling.of(count, None, share.units.take(share.rows), None)
    values, weights = right[at[share.rows]].astype(float), np.full(count, 1 / count)
    low, high = WeightedMean(values, weights, np.zeros(count, int), resampling).wilson_interval()
    return low <= right.mean() <= high


def test_the_interval_at_a_tenth_covers_the_final_value(tmp_path):
    runs = 1000 if os.environ.get("GATHERLESS_TORTURE") else 200
    covered = sum(covers_at_a_tenth(Folder.at(tmp_path), seed) for seed in range(runs))
    assert covered >= 0.93 * runs
