"""Metrics that are passed to `aggregate` as objects."""

import signal
import threading

import numpy as np
import pytest
from scipy import stats

from aggregator import Metric
from tests.support import evaluations, references
from tests.support.jobs import evaluate, only_result

MAE = Metric(
    "my_mae",
    statistics=lambda rows, context: {"error": abs(rows.array("pred") - rows.array("target"))},
    reduce=lambda samples, context: samples.mean("error"),
)


def test_a_closure_is_always_computed(root):
    def above(cut):
        def share(frame):
            return (frame["x"] > cut).mean()

        return share

    assert evaluate(root, {"x": np.arange(10)}, [above(1)]).metrics == {"share": 0.8}
    assert only_result(root, [above(8)]).metrics == {"share": 0.1}


@pytest.mark.parametrize("weights", [{}, {"weight": np.ones(4)}, {"weight": np.arange(4.0)}])
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 4), (4, 2, 3)])
def test_the_documented_mae_equals_the_built_in(root, shape, weights):
    pred = np.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    found = evaluate(root, {"pred": pred, "target": 0 * pred, **weights}, [MAE, "mae"]).metrics
    expected = np.average(pred.reshape(4, -1).mean(axis=1), weights=weights.get("weight"))
    assert found == pytest.approx({"my_mae": expected, "mae": expected})


def test_a_statistic_that_pairs_every_two_samples_is_refused(root):
    result = evaluate(root, {"pred": np.arange(4.0)[:, None], "target": np.arange(4.0)}, [MAE])
    assert result.metrics == {"my_mae": None}
    assert "mixes samples" in result.notes["my_mae"]


def test_they_run_on_the_calling_thread_even_for_intervals(root):
    threads = set()

    def statistics(rows, context):
        threads.add(threading.current_thread())
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))  # only the main one may
        return {"x": rows.array("x")}

    class Stateful:
        def __call__(self, samples, context):
            threads.add(threading.current_thread())
            self.total = samples.total("x")
            threading.Event().wait(0.0001)
            return self.total / len(samples)

    evaluations.log(root, {"x": np.arange(30.0)}, 30)
    found = only_result(root, [Metric("mine", statistics, Stateful()), "mean:x"], ci=True).intervals
    assert found["mine"] == found["mean:x"]
    assert threads == {threading.current_thread()}


def scipy_interval(values):
    options = {"method": "percentile", "n_resamples": 1000, "rng": np.random.default_rng(0)}
    return pytest.approx(list(stats.bootstrap((values,), np.mean, **options).confidence_interval))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patches", "name"),
    [
        (3, int),
        pytest.param(1, "p{:02}".format, marks=pytest.mark.slow),
        pytest.param(2, lambda n: (n // 5, n), marks=pytest.mark.slow),
    ],
)
def test_a_patient_drawn_twice_counts_as_two(root, patches, name):
    scores = np.random.default_rng(0).random((20, patches))
    columns = {"x": scores.ravel(), "draw": np.tile(range(patches), 20)}
    columns = columns if patches > 1 else {"x": columns["x"]}
    ids = [name(n) for n in range(20) for _ in range(patches)]
    evaluations.log(root, columns, scores.size, ids, world_size=1)

    def by_patient(frame):
        return frame.groupby("index")["x"].max().mean()

    assert only_result(root, [by_patient], ci=True).intervals == {
        "by_patient": scipy_interval(scores.max(axis=1))
    }


def test_a_metric_that_looks_ids_up_keeps_them(root):
    costs = np.random.default_rng(0).random(10)
    lookup = Metric("cost", lambda *_: {}, lambda samples, _: costs[samples.ids()].mean())
    evaluations.log(root, {"draw": [0, 1] * 10}, 20, [n // 2 for n in range(20)], world_size=1)
    result = only_result(root, [lookup], ci=True)
    assert result.intervals == {"cost": scipy_interval(costs)}
    assert "intervals:cost" not in result.notes


READING_IDS = {
    "residue": lambda ids, x: x[ids % 2 == 0].mean() - x[ids % 2 == 1].mean(),
    "equal blocks": lambda ids, x: np.mean([x[ids // 4 == k].mean() for k in set(ids // 4)]),
    "order": lambda ids, x: np.abs(np.diff(x[np.argsort(ids)])).mean(),
    "best of a range": lambda ids, x: x[ids >= 30].max(initial=0),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", READING_IDS)
def test_the_interval_of_a_metric_that_reads_ids(root, kind):
    ids, function = np.arange(64), READING_IDS[kind]
    x = np.random.default_rng(0).permutation(64) + 64.0 * (ids % 2 == 0)
    x[40] = 200
    metric = Metric(
        "mine",
        lambda rows, _: {"x": rows.array("x")},
        lambda samples, _: function(np.array(samples.ids()), samples["x"]),
    )
    evaluations.log(root, {"x": x}, 64, ids.tolist(), world_size=1)
    result = only_result(root, [metric], ci=True)
    assert result.intervals == {"mine": references.scipy_interval(function, ids, x)}
