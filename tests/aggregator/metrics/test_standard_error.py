"""`stderr:` of a metric, and `pass^k`, on ids that have several draws."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from tests.support.jobs import evaluate
from tests.support.metric_harness import check_metrics


def test_errors_are_clustered_by_id_and_by_group(root):
    random = np.random.default_rng(0)
    right = random.random((12, 4)) < random.random((12, 1))
    all_right = [np.mean([all(two) for two in combinations(row, 2)]) for row in right]
    columns = {
        "draw": np.tile(range(4), 12),
        "pred": right.ravel().astype(int),
        "target": np.ones(48, int),
        "correct": right.ravel(),
        "site": np.repeat(range(6), 8),
        "rank_in_site": np.tile(range(8), 6),
    }
    expected = {
        "pass^2": np.mean(all_right),
        "pass^5": None,
        "stderr:pass^2": stats.sem(all_right),
        "stderr:accuracy": stats.sem(right.mean(axis=1)),
        "stderr:mean:correct": stats.sem(right.mean(axis=1)),
        "stderr:accuracy(group=site, pool=best:rank_in_site)": stats.sem(right[1::2, -1] * 1.0),
        "stderr:accuracy(per=site)": None,
        "stderr:mcc": None,
    }
    check_metrics(root, columns, expected, ids=np.repeat(range(12), 4).tolist())


def test_ignored_samples_heads_and_a_column_of_the_same_name(root):
    columns = {"pred": [1, 0, 1, 1], "target": [1, 1, 1, -100]}
    result = evaluate(root / "a", columns, "stderr:accuracy")
    assert result.metrics == pytest.approx({"stderr:accuracy": stats.sem([1, 0, 1])})
    result = evaluate(root / "b", {**columns, "accuracy": [1.0, 5, 2, 9]}, "stderr:accuracy")
    assert result.metrics == pytest.approx({"stderr:accuracy": stats.sem([1, 5, 2, 9])})
    columns = {"age/pred": [1.0, 5, 2], "age/target": [0.0, 0, 0]}
    result = evaluate(root / "c", columns, "stderr:mae")
    assert result.metrics == pytest.approx({"stderr:age/mae": stats.sem([1, 5, 2])})
