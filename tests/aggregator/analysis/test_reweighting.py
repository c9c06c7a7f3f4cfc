"""Intervals of AUROC and average precision over many classes, which come from one ranking."""

import numpy as np
import pytest
from sklearn import metrics as reference

from aggregator.metrics.classification import ranking
from tests.support.jobs import share_out, write_ranks
from tests.support.processes import cli, json_lines
from tests.support.references import scipy_interval

SIZE, CLASSES, RESAMPLES = 150, 3, 5
MEASURES = {
    "auroc": reference.roc_auc_score,
    "average_precision": reference.average_precision_score,
}


@pytest.fixture
def rankings(monkeypatch):
    found, rank_once = [], ranking.rank_once

    def recorded(*arguments):
        found.append(rank_once(*arguments))
        return found[-1]

    monkeypatch.setattr(ranking, "rank_once", recorded)
    return found


def tied_columns(task, weighted):
    rng, tokens = np.random.default_rng(0), [4] * (task == "tokens")
    probs = rng.multinomial(8, [1 / CLASSES] * CLASSES, (SIZE, *tokens)) / 8
    if task == "multilabel":
        target = (rng.random(probs.shape) < probs).astype(int)
    else:
        target = (probs + rng.random(probs.shape)).argmax(-1)
    target[rng.random(target.shape) < 0.1] = -100
    weight = {"weight": rng.random(SIZE) * (rng.random(SIZE) > 0.1)} if weighted else {}
    if weighted == "one huge":
        weight["weight"][1] = 1e17
    return {"probs": probs, "target": target, **weight}


def macro(measure, task, columns, drawn):
    probs, target = columns["probs"][drawn].reshape(-1, CLASSES), columns["target"][drawn]
    weight = columns.get("weight", np.ones(SIZE))[drawn].repeat(len(probs) // SIZE)
    values = []
    for label in range(CLASSES):
        truth = target[:, label] if task == "multilabel" else target.ravel()
        known, positive = truth != -100, truth == (1 if task == "multilabel" else label)
        values.append(measure(positive[known], probs[known, label], sample_weight=weight[known]))
    return np.mean(values)


def check_intervals(root, task, weighted):
    columns = tied_columns(task, weighted)
    write_ranks(root, share_out(columns, np.arange(SIZE), 4, 16), size=SIZE, task=task)
    flags = ["--json", "--metrics", ",".join(MEASURES), "--ci", "--resamples", RESAMPLES]
    (line,) = json_lines(cli("run", root, *flags))
    for name, measure in MEASURES.items():
        assert line["metrics"][name] == pytest.approx(macro(measure, task, columns, ...), 1e-12)
        assert line["intervals"][name] == scipy_interval(
            lambda drawn, measure=measure: macro(measure, task, columns, drawn),
            np.arange(SIZE),
            resamples=RESAMPLES,
        )


@pytest.mark.parametrize("weighted", ["one huge", True, False])
@pytest.mark.parametrize("task", ["classification", "multilabel", "tokens"])
@pytest.mark.sweep
def test_they_equal_scikit_learn_on_each_resample(root, rankings, task, weighted):
    check_intervals(root, task, weighted)
    assert len(rankings) == 1
    assert rankings[0] is not None


def test_a_ranking_that_does_not_fit_is_done_without(root, rankings, monkeypatch):
    monkeypatch.setattr("aggregator.metrics.classification.reweighting._BYTES_PER_ENTRY", 1 << 50)
    check_intervals(root, "classification", True)
    assert rankings == [None]
