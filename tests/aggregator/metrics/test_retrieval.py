from itertools import permutations

import numpy as np
import pytest
import pytrec_eval

from tests.support.jobs import evaluate, only_result, write_ranks
from tests.support.metric_harness import check_metrics

MEASURES = {"ndcg": "ndcg", "ndcg@5": "ndcg_cut_5", "mrr": "recip_rank", "map": "map"}
MEASURES |= {"map@5": "map_cut_5", "recall@5": "recall_5", "precision@5": "P_5"}


def reference(runs, judgments):
    def by_query(rows):
        return {str(q): {str(doc): v for doc, v in row.items()} for q, row in enumerate(rows)}

    scored = pytrec_eval.RelevanceEvaluator(by_query(judgments), set(MEASURES.values())).evaluate(
        by_query(runs)
    )
    return {
        ours: np.mean([q[theirs] for q in scored.values()]) for ours, theirs in MEASURES.items()
    }


def as_columns(runs, judgments):
    return {
        "ids": [list(r) for r in runs],
        "scores": [list(r.values()) for r in runs],
        "relevance": judgments,
    }


def random_queries(name):
    """Ties, graded and negative judgments, and queries with no results or no judgments."""
    rng = np.random.default_rng(0)

    def documents(most):
        return map(name, rng.choice(30, rng.integers(most), replace=False).tolist())

    runs = [{doc: rng.integers(5) / 4 for doc in documents(20)} for _ in range(80)]
    return runs, [{doc: int(rng.integers(-1, 4)) for doc in documents(12)} for _ in runs]


@pytest.mark.parametrize("name", [int, "dé{}".format], ids=["integers", "strings"])
@pytest.mark.sweep
def test_one_row_a_query(root, name):
    runs, judgments = random_queries(name)
    assert not all(runs)
    result = check_metrics(root, as_columns(runs, judgments), reference(runs, judgments))
    assert "no judgments" in result.notes["map"]


@pytest.mark.slow
def test_grades_beside_the_ids_and_one_row_a_document(root):
    runs, judgments = random_queries(int)
    runs = [run for run in runs if run]
    judgments = [
        {d: grades.get(d, 0) for d in run} for run, grades in zip(runs, judgments, strict=False)
    ]
    expected, aligned = reference(runs, judgments), [list(one.values()) for one in judgments]
    check_metrics(root / "aligned", as_columns(runs, aligned), expected)
    pairs = [(query, doc) for query, run in enumerate(runs) for doc in run]
    columns = {
        "scores": [runs[q][d] for q, d in pairs],
        "relevance": [judgments[q][d] for q, d in pairs],
    }
    check_metrics(root / "pairs", columns, expected, ids=pairs)


@pytest.mark.parametrize("order", list(permutations(["d1", "d2", "d3"])))
def test_ties_in_every_order_and_across_ranks(root, order):
    expected = {"mrr": 1 / 3, "ndcg": 0.5}
    columns = {"ids": [order], "scores": [[0.5] * 3], "relevance": [{"d1": 1}]}
    assert evaluate(root / "list", columns, list(expected)).metrics == expected
    ranks = [[([("q", doc)], {"scores": [0.5], "relevance": [doc == "d1"]})] for doc in order]
    write_ranks(root / "ranks", ranks, size=3)
    assert only_result(root / "ranks", list(expected)).metrics == expected


def test_padding_duplicates_and_nan(root):
    def result(name, ids, scores):
        return evaluate(
            root / name, {"ids": [ids], "scores": [scores], "relevance": [{7: 1}]}, "mrr"
        )

    assert result("padded", [-1, -1, 7], [9.0, np.nan, 1.0]).metrics == {"mrr": 1}
    assert "id 0: column 'ids' lists a document twice" in result("twice", [7, 7], [1.0, 2.0]).error
    assert "NaN" in result("nan", [7, 8], [1.0, np.nan]).notes["mrr"]


def test_trec(root, data):
    with open(data / "trec/qrels.test") as qrels, open(data / "trec/results.test") as results:
        judgments, runs = pytrec_eval.parse_qrel(qrels), pytrec_eval.parse_run(results)
    expected = {"map": 0.17854506039656948, "mrr": 0.4064327485380117, "precision@10": 0.3}
    expected |= {"ndcg@10": 0.30157719921022785, "recall@100": 0.49799258406853336}
    columns = as_columns(list(runs.values()), [judgments[query] for query in runs])
    assert not check_metrics(root, columns, expected, ids=list(runs), tolerance=1e-12).notes
    usual = evaluate(root / "usual", columns)
    assert (None in usual.metrics.values(), usual.notes) == (False, {})


def test_scores_that_are_equal_in_float32_tie(root):
    runs, judgments = [{"a": 0.1 + 0.2, "b": 0.3}, {"a": 0.31, "b": 0.3}], [{"a": 1}] * 2
    result = check_metrics(root, as_columns(runs, judgments), reference(runs, judgments))
    assert result.metrics["mrr"] == 0.75


def test_a_pair_with_several_draws_must_be_pooled(root):
    ids = [("q", "a"), ("q", "a"), ("q", "b"), ("q", "b")]
    columns = {"scores": [0.9, 0.3, 0.4, 0.4], "relevance": [1, 1, 0, 0], "draw": [0, 1, 0, 1]}
    write_ranks(root, [[(ids, columns)]], size=2)
    result = only_result(root, "mrr, mrr(group=index)")
    assert result.metrics == {"mrr": None, "mrr(group=index)": 1}
    assert "group=index" in result.notes["mrr"]


@pytest.mark.parametrize(
    ("scores", "relevant", "name", "value"),
    [
        ([0.1, 0.2, 0.3, 0.4, 0.5], 0, "mrr", None),
        ([0.1, 0.2, 0.3, 0.4, 0.5], 0, "mrr(as_logged=true)", 0.2),
        ([0.1, 0.2, 0.3, 0.4, 0.5], 4, "mrr", 1),
        ([0.1, 0.3, 0.2, 0.4, 0.5], 0, "mrr", 0.2),
        ([0.1, 0.2, 0.3, 0.4, 0.5], 9, "mrr", 0),
    ],
)
def test_distances_are_null_with_the_fix(root, scores, relevant, name, value):
    columns = {"ids": [[*range(5)]], "scores": [scores], "relevance": [{relevant: 1}]}
    result = evaluate(root, columns, name)
    assert result.metrics == {name: value}
    assert "Negate" in result.notes[name] if value is None else not result.notes
