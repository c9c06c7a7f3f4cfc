import numpy as np
import pytest
from scipy import stats

from tests.support.evaluations import log
from tests.support.jobs import evaluate, only_result
from tests.support.metric_harness import check_metrics


def test_statistics_of_a_column_equal_numpy_and_scipy(root):
    x = np.random.default_rng(0).normal(1e6, size=50)
    gaps, lists = np.where(x > 1e6, np.nan, x), [x[:n].tolist() for n in range(50)]
    expected = {
        "median:x": np.median(x),
        "std:x": np.std(x, ddof=1),
        "stderr:x": stats.sem(x),
        "nanmean:gaps": np.nanmean(gaps),
        "median:gaps": None,
        "median:lists": np.median(np.concatenate(lists)),
    }
    result = check_metrics(root, {"x": x, "gaps": gaps, "lists": lists}, expected)
    assert f"{np.isnan(gaps).sum()} of 50 rows" in result.notes["nanmean:gaps"]
    assert "stderr:x" not in result.notes


def test_the_standard_error_is_clustered_by_id(root):
    random = np.random.default_rng(0)
    correct = random.random((40, 8)) < random.random((40, 1))
    columns = {"draw": np.tile(range(8), 40), "correct": correct.ravel()}
    log(root / "draws", columns, 320, np.repeat(range(40), 8).tolist())
    evaluate(root / "lists", {"correct": correct})
    for name in ("draws", "lists"):
        result = only_result(root / name, "stderr:correct")
        assert result.metrics["stderr:correct"] == pytest.approx(stats.sem(correct.mean(axis=1)))
        assert "stderr:correct" not in result.notes


def test_what_has_no_sound_value_says_so(root):
    result = evaluate(root / "a", {"x": [1.0], "y": [[1.0, 2.0]]}, "std:x, stderr:y")
    assert result.metrics == {"std:x": None, "stderr:y": None}
    assert "2 or more ids" in result.notes["stderr:y"]
    result = evaluate(root / "b", {"x": [1.0, 3.0], "weight": [1, 3]}, "median:x, nanmean:x")
    assert result.metrics == {"median:x": None, "nanmean:x": 2.5}


def test_standard_errors_are_not_averaged(root):
    columns = {"x": np.arange(8.0) ** 2, "s": np.arange(8) // 2}
    expected = {"stderr:x(per=s)": None, "stderr:x(group=s)": stats.sem([0.5, 6.5, 20.5, 42.5])}
    assert "group=s" in check_metrics(root, columns, expected).notes["stderr:x(per=s)"]
