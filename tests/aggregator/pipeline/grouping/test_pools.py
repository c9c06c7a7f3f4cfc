"""`group=` and `pool=` equal pandas' group-by, and then the reference."""

import math
import re
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import pytrec_eval
from scipy.special import softmax
from sklearn import metrics as sk

from aggregator import Metric
from aggregator.metrics.groups import Groups
from aggregator.pipeline.grouping.pools import combine
from tests.support.evaluations import columns_of, log
from tests.support.jobs import evaluate, failure_of, only_result, share_out, write_ranks
from tests.support.metric_harness import check_metrics
from writer import InputError, Mean


def pooled(frame, by, how):
    return frame.groupby(by).agg(probs=("probs", how), target=("target", "first"))


def test_mean_max_and_best(root, frame):
    mean, most = pooled(frame, "slide", "mean"), pooled(frame, "patient", "max")
    best = frame.loc[frame.groupby("slide")["loss"].idxmax()]
    expected = {
        "auroc(group=slide)": sk.roc_auc_score(mean.target, mean.probs),
        "accuracy(threshold=0.52, group=slide)": sk.accuracy_score(mean.target, mean.probs > 0.52),
        "log_loss(group=patient, pool=max)": sk.log_loss(most.target, most.probs),
        "brier(group=slide, pool=best:loss)": sk.brier_score_loss(best.target, best.probs),
        "mean:loss(group=slide)": frame.groupby("slide")["loss"].mean().mean(),
        "stderr:loss(group=patient)": frame.groupby("patient")["loss"].mean().sem(),
        "auroc": sk.roc_auc_score(frame.target, frame.probs),
    }
    check_metrics(root, columns_of(frame), expected)


def test_the_same_scores_in_any_order_have_one_mean():
    scores = np.random.default_rng(0).integers(-10, 11, (500, 9)) / 10
    means = combine(pa.array(scores.ravel()), Groups(np.full(500, 9)), "mean", skips_nan=False)
    assert means.to_pylist() == [math.fsum(row) / 9 for row in scores]


def test_groups_that_span_the_chunks_that_are_read_with_a_second_pass(root, monkeypatch):
    monkeypatch.setattr("aggregator.pipeline.grouping.pooled._CHUNK_BYTES", 300)
    monkeypatch.setattr("aggregator.metrics.classification.negatives._SCORES_PER_CHUNK", 28)
    rng = np.random.default_rng(0)
    video = rng.permutation(np.append(np.zeros(60, int), rng.integers(30, size=140)))
    logits, weight = rng.normal(size=(200, 4)), 1.0 + video % 3
    log(
        root,
        {"logits": logits, "target": video % 4, "meta": {"video": video}, "weight": weight},
        200,
    )
    means = pd.DataFrame(logits).groupby(video).mean()
    wanted = sk.roc_auc_score(
        means.index % 4, softmax(means, 1), multi_class="ovr", sample_weight=1 + means.index % 3
    )
    assert only_result(root, {"it": "auroc(group=meta/video)"}).metrics == {
        "it": pytest.approx(wanted)
    }


def test_a_vote_over_draws_goes_to_the_first_of_the_commonest(root):
    answers = [["7", "3", "3", "7"], ["1", "2", "2", None], [None, None, "5", "4"], ["9"] * 4]
    truth = np.repeat(["7", "2", "5", "8"], 4).tolist()
    pred = [answer for draws in answers for answer in draws]
    columns = {"pred": pred, "target": truth, "draw": np.tile(np.arange(4), 4)}
    columns["correct"] = np.equal(pred, truth)
    votes = [Counter(filter(None, draws)).most_common(1)[0][0] for draws in answers]
    share = np.mean(np.equal(votes, truth[::4]))
    expected = {
        f"{m}(group=index, pool=vote)": share for m in ("exact_match", "mean:correct", "pass@1")
    }
    result = check_metrics(root, columns, expected, ids=np.repeat(np.arange(4), 4))
    assert "had no vote" in result.notes["exact_match(group=index, pool=vote)"]
    assert "draws" not in result.notes


def test_outer_spaces_split_no_vote_and_an_empty_answer_has_none(root):
    columns = {
        "pred": ["8", "7\n", " 7", "", " ", "7"],
        "target": ["7"] * 6,
        "q": [0] * 3 + [1] * 3,
    }
    check_metrics(root, columns, {"exact_match(group=q, pool=vote)": 1})


def test_choices_that_vary_are_pooled_one_by_one(root):
    logits = [[1.0, 0.0], [0.0, 1.0, 0.5], [0.0, 3.0], [0.0, 0.0, 2.0], [1.0, 0.0, 0.0]]
    columns = {"logits": logits, "target": [1, 2, 1, 2, 1], "q": ["a", "b", "a", "b", "c"]}
    result = evaluate(root, columns, "accuracy(group=q)")
    assert result.metrics == {"accuracy(group=q)": pytest.approx(2 / 3)}
    columns["target"] = [1] * 5
    result = evaluate(root / "other", {**columns, "q": ["a"] * 5}, "accuracy(group=q)")
    assert "several shapes" in result.notes["accuracy(group=q)"]


@pytest.mark.parametrize("judged_by_id", [True, False])
def test_merged_shards_equal_trec_eval_on_the_whole_corpus(root, judged_by_id):
    rng = np.random.default_rng(0)
    scores, grades = (
        rng.random((6, 30)),
        rng.integers(3, size=(6, 30)) * (rng.random((6, 30)) < 0.4),
    )
    qrels = {str(q): {str(d): int(g) for d, g in enumerate(grades[q])} for q in range(6)}
    run = {str(q): {str(d): float(s) for d, s in enumerate(scores[q])} for q in range(6)}
    pairs = [(q, shard) for q in range(6) for shard in range(3)]
    depth = 5 if judged_by_id else 10
    tops = [10 * shard + np.argsort(-scores[q, 10 * shard :][:10])[:depth] for q, shard in pairs]
    rows = list(zip(pairs, tops, strict=True))
    columns = {
        "ids": np.array(tops),
        "scores": np.array([scores[q, top] for (q, _), top in rows]),
        "relevance": [
            dict(enumerate(grades[q].tolist())) if judged_by_id else grades[q, top].tolist()
            for (q, _), top in rows
        ],
        "draw": np.array([shard for _, shard in pairs]),
    }
    found = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.5", "recall.5"}).evaluate(run)
    means, merged = pd.DataFrame(found).mean(axis=1), "(group=index, pool=merge)"
    expected = {f"ndcg@5{merged}": means["ndcg_cut_5"], f"recall@5{merged}": means["recall_5"]}
    names, ids = [*expected, "map(group=index)"], np.repeat(np.arange(6), 3)
    result = check_metrics(root, columns, expected, ids=ids, metrics=names)
    assert not result.notes.keys() & expected.keys()
    assert result.metrics["map(group=index)"] is None
    assert "pool=merge" in result.notes["map(group=index)"]


def test_users_metrics_see_one_row_a_group(root, frame):
    seen = []
    mean_score = Metric("m", lambda rows, _: {"p": rows.array("probs")}, lambda s, _: s.mean("p"))
    log(root, columns_of(frame.assign(x=np.arange(len(frame)))), len(frame))
    metrics = [
        (lambda rows: seen.append(rows) or 0, {"group": "slide"}),
        (mean_score, {"group": "slide"}),
    ]
    result = only_result(root, metrics)
    wanted = frame.groupby("slide").mean()
    assert seen[0]["index"].tolist() == seen[0]["slide"].tolist() == wanted.index.tolist()
    assert np.allclose(seen[0][wanted.columns], wanted, 1e-15, 0)
    assert seen[0]["x"].notna().tolist() == (frame.groupby("slide").size() == 1).tolist()
    assert result.metrics["m(group=slide)"] == pytest.approx(wanted.probs.mean())


def test_nanmean_skips_within_a_group_and_mean_names_the_ids(root):
    columns = {"x": np.array([1, np.nan, 3, np.nan, 8]), "g": np.array([0, 0, 0, 1, 2])}
    result = evaluate(root, columns, "nanmean:x(group=g), mean:x(group=g)")
    assert result.metrics == {"nanmean:x(group=g)": 5, "mean:x(group=g)": None}
    assert "where 'g' is 0, 1, among ids 0, 1, 2, 3" in result.notes["mean:x(group=g)"]


@pytest.mark.parametrize(
    ("change", "metric", "message"),
    [
        ({}, "accuracy(group=gg)", "group=gg names no column.* Did you mean 'g'"),
        ({}, "accuracy(per=probz)", "per=probz names no column"),
        ({"g": ["a", None, "b", "b"]}, "accuracy(group=g)", "'g' is None.* at ids 1\\."),
        ({"g": [0.0, 0.0, np.nan, 1.0]}, "accuracy(per=g)", "'g' is None.* at ids 2\\."),
        ({"target": [0, 0, 0, 1]}, "accuracy(group=g)", "'target' has two .* is 'b': see ids 2, 3"),
        ({"weight": [1, 2, 1, 1]}, "accuracy(group=g)", "'weight' has two .* is 'a': see ids 0, 1"),
        ({"s": [1, 1, 1, 2]}, "accuracy(group=g, per=s)", "'s' has two .* is 'b': see ids 2, 3"),
    ],
)
def test_a_grouping_that_the_data_does_not_allow_fails(root, change, metric, message):
    columns = {"probs": [0.1, 0.7, 0.8, 0.4], "target": [0, 0, 1, 1], "g": ["a", "a", "b", "b"]}
    log(root, {**columns, **change}, 4)
    assert re.search(message, failure_of(root, metric))
    assert only_result(root, "accuracy").state == "complete"


@pytest.mark.parametrize(
    ("metric", "reason"),
    [
        ("accuracy(group=g)", "Use pool=vote"),
        ("accuracy(group=g, pool=max)", "Use pool=vote"),
        ("accuracy(group=g, pool=merge)", "is for retrieval"),
        ("accuracy(pool=vote)", "needs group= too"),
        ("confusion_matrix(per=g)", "It is a table"),
        ("mean:loss(per=g)", "whole batches"),
    ],
)
def test_a_pool_that_cannot_apply_is_null_with_the_reason(root, metric, reason):
    columns = {"pred": [0, 2], "target": [1, 1], "g": [0, 0], "loss": Mean(1.0)}
    write_ranks(root, [[([0, 1], columns)]], size=2)
    result = only_result(root, metric)
    assert result.metrics[metric] is None
    assert reason in result.notes[metric]


def test_labels_come_from_the_pooled_scores_and_a_note_says_so(root):
    columns = {"probs": [0.1, 0.6, 0.6], "pred": [0, 1, 1], "target": [1] * 3, "g": [0] * 3}
    names = {"mean": "accuracy(group=g)", "vote": "accuracy(group=g, pool=vote)"}
    result = evaluate(root, columns, {**names, "no": "log_loss(group=g, pool=vote)"})
    assert result.metrics == {"mean": 0, "vote": 1, "no": None}
    assert "'pred' was not used" in result.notes["mean"]


def test_the_config_groups_what_it_can_until_it_no_longer_says_so(root, tmp_path, frame):
    config, by_slide = tmp_path / "config.toml", pooled(frame, "slide", "mean")
    config.write_text(
        'options = { group = "slide" }\n'
        'metrics = ["auroc", { all = "auroc(group=none)" }, "pass@1"]'
    )
    ranks = share_out(columns_of(frame.assign(correct=frame.loss > 0.5)), np.arange(240), 2, 50)
    write_ranks(root, ranks, size=240)
    by_patch = sk.roc_auc_score(frame.target, frame.probs)
    expected = {"auroc": sk.roc_auc_score(by_slide.target, by_slide.probs), "all": by_patch}
    expected["pass@1"] = np.mean(frame.loss > 0.5)
    assert only_result(root, config=config).metrics == pytest.approx(expected)
    again = only_result(root, recompute=True)
    assert {key: again.metrics[key] for key in expected} == pytest.approx(expected)
    assert "group=slide" in again.signatures["auroc"]
    config.write_text("")
    assert only_result(root, config=config).metrics["auroc"] == pytest.approx(by_patch)


def test_there_is_a_way_past_a_grouping_that_the_writers_named(root, frame):
    log(root, columns_of(frame), len(frame), metrics="auroc(group=site)")
    assert "two values" in failure_of(root)
    result = only_result(root, "mean:site")
    assert (result.state, result.metrics["auroc(group=site)"]) == ("complete", None)
    assert only_result(root).metrics == result.metrics


def test_an_unknown_pool_is_refused_before_any_work(root):
    with pytest.raises(InputError, match="pool must be mean, max, vote, merge or best:<column>"):
        only_result(root, "auroc(group=slide, pool=median)")


@pytest.mark.parametrize("pool", ["mean", "max", "best:s"])
def test_a_pool_does_not_hide_an_impossible_probability(root, pool):
    columns = {"probs": [0.9, -0.5, 0.2, 0.4], "target": [1, 1, 0, 0], "g": [7, 7, 8, 8]}
    log(root, {**columns, "s": [1, 0, 1, 0]}, 4)
    error = failure_of(root, f"auroc(group=g, pool={pool})")
    assert "id 1: column 'probs' holds -0.5" in error


def test_a_probability_within_rounding_is_pooled(root):
    columns = {"probs": [1.0005, 0.5], "target": [1, 1], "g": [0, 0]}
    assert evaluate(root, columns, {"it": "accuracy(group=g)"}).metrics == {"it": 1}


@pytest.mark.parametrize("name", ["probs", "logits"])
def test_the_max_of_two_classes_is_the_most_positive_row(root, name):
    probs = np.array([[0.99, 0.01], [0.2, 0.8], [0.9, 0.1], [0.7, 0.3]])
    scores = probs if name == "probs" else np.log(probs) + np.c_[[9, 0, 5, -5]]
    columns = {name: scores, "target": [1, 1, 0, 0], "g": [0, 0, 1, 1]}
    expected = {"accuracy": 1, "log_loss": sk.log_loss([1, 0], [0.8, 0.3])}
    expected = {f"{metric}(group=g, pool=max)": value for metric, value in expected.items()}
    assert not check_metrics(root, columns, expected).notes


def test_the_max_of_more_classes_is_null_with_the_fix(root):
    columns = {"probs": np.array([[0.8, 0.1, 0.1], [0.2, 0.7, 0.1]]), "target": [1, 1], "g": [0, 0]}
    result = evaluate(root, columns, {"it": "accuracy(group=g, pool=max)"})
    assert result.metrics == {"it": None}
    assert "pool=best:" in result.notes["it"]


@pytest.mark.parametrize(
    ("answer", "name"), [("a", "exact_match"), ("a", "accuracy"), (0, "accuracy")]
)
def test_a_group_with_no_vote_is_wrong(root, answer, name):
    columns = {"pred": [None, None, None, answer], "target": [answer] * 4, "draw": [0, 1, 0, 1]}
    task = "classification" if name == "accuracy" else None
    log(root, columns, 4, ids=np.array([5, 5, 6, 6]), world_size=1, task=task)
    result = only_result(root, {"it": f"{name}(group=index, pool=vote)"})
    assert result.metrics == {"it": 0.5}
    assert "wrong answer. This applies to 1 of 2 rows: ids 5." in result.notes["it"]


def test_an_id_with_several_draws_is_named_once(root):
    columns = {"pred": [np.nan, np.nan, 1.0, 1.0], "target": [1.0] * 4, "draw": [0, 1, 0, 1]}
    log(root, columns, 4, ids=np.array([5, 5, 6, 6]), world_size=1)
    assert only_result(root, {"it": "mse(group=index)"}).notes["it"].endswith("among ids 5.")
