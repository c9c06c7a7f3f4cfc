"""Sensitivity, specificity and weighted kappa, against scikit-learn and torchmetrics."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

from aggregator.analysis.rescore import Rescorer
from aggregator.report.chart_data import charts_of, extras_for_charts
from aggregator.settings import Execution, Settings
from tests.support.jobs import evaluate, only_result
from tests.support.metric_harness import check_metrics

RNG = np.random.default_rng(0)
GRADES = RNG.integers(4, size=120)
LOGITS = RNG.normal(size=(120, 4)) + np.eye(4)[GRADES]


def at_specificity(target, scores, least, weight=None):
    false, true, thresholds = sk.roc_curve(
        target, scores, sample_weight=weight, drop_intermediate=False
    )
    best = np.argmax(np.where(1 - false >= least, true, -1))
    return true[best], thresholds[best]


@pytest.mark.parametrize("weight", [None, 1.0 + GRADES % 3])
def test_binary(root, weight):
    target, logits = (GRADES == 1).astype(int), LOGITS[:, 1].round(1)
    value, threshold = at_specificity(target, expit(logits), 0.9, weight)
    expected = {
        "specificity": sk.recall_score(target, logits > 0, pos_label=0, sample_weight=weight),
        "sensitivity": sk.recall_score(target, logits > 0, sample_weight=weight),
        "sensitivity(specificity=0.9)": value,
    }
    columns = {"logits": logits, "target": target, **({} if weight is None else {"weight": weight})}
    result = check_metrics(root, columns, expected)
    assert result.metrics["sensitivity(specificity=0.9)/threshold"] == pytest.approx(threshold)


@pytest.mark.slow
def test_several_classes_and_labels_equal_torchmetrics(root):
    import torch
    from torchmetrics.functional import classification as tm

    probs, target = torch.tensor(softmax(LOGITS, 1)), torch.tensor(GRADES)
    values, thresholds = tm.multiclass_sensitivity_at_specificity(probs, target, 4, 0.8)
    expected = {
        "specificity": tm.multiclass_specificity(probs, target, 4).item(),
        "sensitivity": tm.multiclass_recall(probs, target, 4).item(),
        "sensitivity(specificity=0.8)": values.mean().item(),
    }
    result = check_metrics(
        root / "a", {"logits": LOGITS, "target": GRADES}, expected, tolerance=1e-6
    )
    found = [result.metrics[f"sensitivity(specificity=0.8)/threshold/{c}"] for c in range(4)]
    assert found == pytest.approx(thresholds.tolist())
    labels = np.where(
        np.arange(120)[:, None] % 7 == np.arange(4), -100, np.eye(4, dtype=int)[GRADES]
    )
    each = tm.multilabel_specificity(
        torch.tensor(expit(LOGITS)), torch.tensor(labels), 4, ignore_index=-100
    )
    columns = {"logits": LOGITS, "target": labels}
    check_metrics(
        root / "b", columns, {"specificity": each.item()}, task="multilabel", tolerance=1e-6
    )


def test_with_labels_alone_a_slice_of_two_classes_is_not_taken_for_binary(root):
    columns = {"pred": [0, 0, 1, 2], "target": [0, 1, 1, 2], "site": [0, 0, 0, 1]}
    evaluate(root, columns, "specificity")
    assert only_result(root, "specificity", by="site").slices["site"][0]["metrics"] == {
        "specificity": 0.75
    }
    result = evaluate(root / "b", {"pred": [1, 2], "target": [1, 2]}, "specificity")
    assert "which class is positive" in result.notes["specificity"]


@pytest.mark.parametrize("grades", [[0, 1, 2, 3], [0, 1, 2, 5]])
def test_weighted_kappa_goes_by_the_distance_between_labels(root, grades):
    target, pred = np.take(grades, GRADES), np.take(grades, LOGITS.argmax(1))
    expected = {
        f"kappa(weights={how})": sk.cohen_kappa_score(target, pred, labels=range(6), weights=how)
        for how in ("linear", "quadratic")
    }
    assert not check_metrics(root, {"pred": pred, "target": target}, expected).notes


def test_a_threshold_beside_a_specificity_is_refused(root):
    evaluate(root, {"probs": [0.25, 0.4], "target": [0, 1]})
    with pytest.raises(ValueError, match="takes specificity= or threshold=, not both"):
        only_result(root, "sensitivity(specificity=0.9, threshold=0.3)")


def test_a_confusion_matrix_has_its_own_threshold_and_its_chart_the_first_metrics(root):
    names = ["accuracy(threshold=0.3)", "confusion_matrix", "confusion_matrix(threshold=0.3)"]
    result = evaluate(root, {"probs": [0.25, 0.4], "target": [0, 1]}, names)
    assert [result.tables[name]["pred"] for name in names[1:]] == [[0, 0], [0, 1]]
    rescorer = Rescorer(result, Settings(), Execution(), extras=extras_for_charts(result.tasks))
    cells = next(charts_of(rescorer))["rows"]
    assert [(one["target"], one["pred"]) for one in cells] == [("0", "0"), ("1", "1")]


def test_a_score_equal_to_the_threshold_is_negative(root):
    result = evaluate(root, {"probs": [0.25], "target": [1]}, "sensitivity(threshold=0.25)")
    assert result.metrics == {"sensitivity(threshold=0.25)": 0}


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_a_huge_weight_does_not_swamp_a_specificity(root, task):
    columns = {"pred": [1, 1, 0, 0, 0], "target": [1, 0, 0, 0, 0]}
    if task == "multilabel":
        columns = {name: np.tile(values, (2, 1)).T for name, values in columns.items()}
    columns["weight"] = [1e17, 0.5, 0.25, 0.25, 1]
    assert evaluate(root, columns, "specificity", task=task).metrics == {"specificity": 0.75}
