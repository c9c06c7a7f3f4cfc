"""Wilson's interval and the exact paired test, for every mean of the samples' own values."""

import numpy as np
import pytest
from scipy import stats

from aggregator.analysis.intervals import Bootstrap
from aggregator.analysis.means import WeightedMean
from aggregator.analysis.resampling import Resampling
from tests.support.evaluations import log
from tests.support.jobs import count_rows, only_result
from tests.support.processes import cli, json_lines
from tests.support.references import wilson_interval

ONES = np.ones(30, int)
# For a metric, the columns of 30 samples, from which of them are right.
TASKS = {
    "accuracy": lambda right: {"pred": 1 * right, "target": ONES},
    "accuracy@1": lambda right: {"logits": np.eye(3)[1 * right], "target": ONES},
    "recall_binary": lambda right: {"pred": 1 * right, "target": ONES},
    "precision_binary": lambda right: {"pred": ONES, "target": 1 * right},
    "specificity": lambda right: {"pred": 1 - right, "target": 0 * ONES},
    "exact_match": lambda right: {
        "pred": np.where(right, "yes", "no").tolist(),
        "target": ["yes"] * 30,
    },
    "mean:correct": lambda right: {"correct": right},
    "recall@1": lambda right: {
        "ids": [["a", "b"]] * 30,
        "scores": [[2.0 * one, 1.0] for one in right.tolist()],
        "relevance": [{"a": 1}] * 30,
    },
}


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("aggregator.api.Bootstrap", lambda by: Bootstrap(40, by=by))


def analysed(root, columns, metrics, ids=None, **options):
    log(root, columns, count_rows(columns), ids, world_size=1)
    return only_result(root, metrics, ci=True, **options)


def compared(root, a, b, metrics, *flags):
    for side, columns in (("a", a), ("b", b)):
        log(root / side, columns, count_rows(columns), world_size=1, metrics=metrics)
    return json_lines(cli("compare", root / "a", root / "b", "--json", *flags))[0]


@pytest.mark.parametrize("metric", TASKS)
def test_a_share_has_wilsons_interval(root, metric):
    for count in (0, 7, 30):
        found = analysed(root / str(count), TASKS[metric](np.arange(30) < count), metric)
        assert found.intervals == {metric: wilson_interval(count, 30)}


def test_what_does_not_count_is_not_a_sample(root):
    columns = {
        "pred": [0] * 42,
        "target": [1] * 30 + [-100] * 5 + [1] * 5 + [0] * 2,
        "weight": [2] * 35 + [0] * 5 + [2] * 2,
    }
    assert analysed(root, columns, "sensitivity, accuracy").intervals == {
        "sensitivity": pytest.approx([0, 0.1135], abs=1e-4),
        "accuracy": wilson_interval(2, 32),
    }


@pytest.mark.parametrize("count", [0, 7])
def test_draws_that_agree_count_as_one_sample(root, count):
    columns = {"draw": [0, 1, 2] * 30, "correct": np.repeat(np.arange(30) < count, 3)}
    found = analysed(root, columns, "mean:correct, pass@2", np.repeat(range(30), 3).tolist())
    assert list(found.intervals.values()) == [wilson_interval(count, 30)] * 2


def test_a_share_of_patients_rows_varies_as_their_bootstrap_does(root):
    random = np.random.default_rng(0)
    right = random.random((200, 10)) < random.random((200, 1))
    columns = {"correct": right.ravel(), "patient": np.repeat(range(200), 10)}
    found = analysed(root, columns, "mean:correct", resample_by="patient").intervals
    wanted = stats.bootstrap([right.mean(axis=1)], np.mean, method="percentile", rng=random)
    assert found["mean:correct"] == pytest.approx(list(wanted.confidence_interval), abs=0.002)


def test_a_tasks_metric_is_never_called_certain(root):
    found = analysed(root, {"probs": np.arange(30) / 30, "target": [0] * 15 + [1] * 15}, "auroc")
    assert (found.metrics, found.intervals) == ({"auroc": 1}, {})
    assert "same in every resample" in found.notes["intervals:auroc"]


@pytest.mark.parametrize(
    ("metric", "more", "is_told_apart"),
    [
        ("accuracy@1", 4, False),
        ("exact_match", 5, False),
        ("mean:correct", 6, True),
    ],
)
def test_a_few_flips_are_not_told_apart(root, metric, more, is_told_apart):
    a, b = (TASKS[metric](np.arange(30) < count) for count in (6, 6 + more))
    # Every row differs in this, so only the samples' own values can show how few flipped.
    found = compared(root, a | {"seconds": ONES}, b | {"seconds": 2 * ONES}, metric)
    low, high = found["metrics"][metric]["interval"]
    assert (low > 0, high > more / 30) == (is_told_apart, True)
    assert ("exact paired test" in str(found["findings"])) != is_told_apart


def test_four_changed_rows_tell_no_metric_apart(root):
    a, b = (TASKS["accuracy"](np.arange(30) < count) for count in (6, 10))
    found = compared(root, a, b, "accuracy, f1_macro", "--resamples", "300")["metrics"]
    assert [one["interval"][0] for one in found.values()] == [0, 0]


def p_value(differences):
    size = len(differences)
    a, b = (
        WeightedMean(values, np.full(size, 1 / size), np.zeros(size, int), Resampling(size))
        for values in (np.zeros(size), np.array(differences, float))
    )
    return a.paired_p_value(b)


@pytest.mark.parametrize(("up", "down"), [(4, 0), (9, 2), (3, 3), (30, 16), (2000, 2130)])
def test_the_p_value_of_flips_is_mcnemars(up, down):
    wanted = stats.binomtest(up, up + down).pvalue
    assert p_value([1] * up + [-1] * down + [0] * 26) == pytest.approx(wanted)


@pytest.mark.parametrize(("size", "within"), [(12, 1e-12), (60, 0.01)])
def test_the_p_value_of_other_differences_is_a_permutation_tests(size, within):
    random = np.random.default_rng(0)
    differences = random.normal(0.15, size=size)
    wanted = stats.permutation_test([differences], np.mean, permutation_type="samples", rng=random)
    assert p_value(differences) == pytest.approx(wanted.pvalue, abs=within)
