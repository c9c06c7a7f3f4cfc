"""Retrieval metrics: each way to log queries, and their slices and resamples."""

import functools

import numpy as np
import pytest
import torch
from scipy.stats import bootstrap
from torchmetrics.retrieval import RetrievalMAP, RetrievalMRR, RetrievalRecall

from aggregator import api
from aggregator.analysis.intervals import Bootstrap
from tests.support.jobs import evaluate, only_result, share_out, write_ranks
from tests.support.references import scipy_interval

QUERIES, DOCUMENTS, RESAMPLES = 7, 4, 20
random = np.random.default_rng(0)
SCORES = random.random((QUERIES, DOCUMENTS), np.float32)
GRADES = random.integers(2, size=(QUERIES, DOCUMENTS))
QUERY_OF = np.repeat(np.arange(QUERIES), DOCUMENTS)


def expected(queries):
    indexes = torch.arange(len(queries))[:, None].expand(-1, DOCUMENTS)
    return float(RetrievalMAP()(*map(torch.tensor, (SCORES[queries], GRADES[queries])), indexes))


def log(root, form):
    ids, columns = None, {"scores": SCORES, "relevance": GRADES, "odd": np.arange(QUERIES) % 2}
    if form != "rows":
        columns = {"scores": SCORES.ravel(), "relevance": GRADES.ravel(), "odd": QUERY_OF % 2}
    if form == "pairs":
        ids = [(f"q{query}", f"d{at}") for at, query in enumerate(QUERY_OF)]
    if form == "indexes":
        columns["indexes"] = QUERY_OF
    size = len(columns["odd"])
    ranks = share_out(columns, np.random.default_rng(1).permutation(size), 3, 5, ids)
    write_ranks(root, ranks, size=size, task=None if form == "pairs" else "none")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["rows", "pairs", "indexes"])
def test_values_slices_and_intervals(root, monkeypatch, form):
    monkeypatch.setattr(api, "Bootstrap", functools.partial(Bootstrap, RESAMPLES))
    log(root, form)
    result = only_result(root, {"m": RetrievalMAP()}, by="odd", ci=True)
    everything = np.arange(QUERIES)
    assert result.metrics["m"] == expected(everything)
    found = [one["metrics"]["m"] for one in result.slices["odd"]]
    assert found == [expected(everything[::2]), expected(everything[1::2])]
    options = {"n_resamples": RESAMPLES, "method": "percentile", "rng": np.random.default_rng(0)}
    interval = pytest.approx(bootstrap([everything], expected, **options).confidence_interval)
    # Resampling a query's rows one by one would give an interval of something else.
    assert result.intervals.get("m") == (None if form == "indexes" else interval)


def test_judgments_are_looked_up_and_padding_is_dropped(root):
    columns = {
        "ids": [[7, 8, -1], [7, 8, 9]],
        "scores": [[0.1, 0.2, 0.9], [0.3, 0.2, 0.1]],
        "relevance": [{"7": 1}, {"9": 1, "5": 1}],
    }
    result = evaluate(root, columns, {"m": RetrievalMRR(), "r": RetrievalRecall()}, world_size=2)
    assert result.metrics == {"m": pytest.approx((1 / 2 + 1 / 3) / 2), "r": None}
    assert ("m" in result.notes, "were not retrieved" in result.notes["r"]) == (False, True)


@pytest.mark.slow
def test_resample_by_draws_the_queries_of_an_indexes_column(root, monkeypatch):
    monkeypatch.setattr(api, "Bootstrap", functools.partial(Bootstrap, RESAMPLES))
    evaluate(root, {"scores": SCORES.ravel(), "target": GRADES.ravel(), "indexes": QUERY_OF})
    result = only_result(root, {"m": RetrievalMAP()}, resample_by="indexes")
    assert result.intervals["m"] == scipy_interval(
        expected, np.arange(QUERIES), resamples=RESAMPLES
    )
