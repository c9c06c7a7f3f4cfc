"""What the reference libraries give, for tests in more than one folder."""

import numpy as np
import pytest
from scipy import stats

ROUGES = ["rouge1", "rouge2", "rougeL", "rougeLsum"]


def references_of(columns):
    return [[one] if isinstance(one, str) else one for one in columns["target"]]


def rouge_score(columns, suffix="", **options):
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(ROUGES, **options)
    scores = list(map(scorer.score_multi, references_of(columns), columns["pred"]))
    return {name + suffix: np.mean([one[name].fmeasure for one in scores]) for name in ROUGES}


def lines_of(path):
    return path.read_text(encoding="utf-8").splitlines()


def scipy_interval(statistic, *columns, resamples=1000):
    options = {"paired": True, "vectorized": False, "method": "percentile"}
    found = stats.bootstrap(
        columns, statistic, n_resamples=resamples, rng=np.random.default_rng(0), **options
    )
    return pytest.approx(list(found.confidence_interval), rel=1e-9)


def wilson_interval(right, samples):
    found = stats.binomtest(int(right), samples).proportion_ci(method="wilson")
    return pytest.approx(list(found), rel=1e-9)
