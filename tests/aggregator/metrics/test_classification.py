import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax
from sklearn import metrics as sk
from torchmetrics.functional import calibration_error

from aggregator.metrics.classification import negatives, score_ranges
from tests.support.jobs import evaluate
from tests.support.metric_harness import check_metrics
from writer import top_k

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
RATIOS = {"f1": sk.f1_score, "precision": sk.precision_score, "recall": sk.recall_score}
weighted_or_not = pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])


def ratios(target, pred, weight, averages=("macro", "micro", "weighted")):
    return {
        f"{name}_{average}": score(target, pred, average=average, sample_weight=weight)
        for name, score in RATIOS.items()
        for average in averages
    }


def label_references(target, pred, weight):
    return {
        "accuracy": sk.accuracy_score(target, pred, sample_weight=weight),
        "balanced_accuracy": sk.balanced_accuracy_score(target, pred, sample_weight=weight),
        "mcc": sk.matthews_corrcoef(target, pred, sample_weight=weight),
        "kappa": sk.cohen_kappa_score(target, pred, sample_weight=weight),
        **ratios(target, pred, weight),
    }


def score_references(target, probs, weight):
    one_hot = np.eye(probs.shape[1])[target]
    return {
        **label_references(target, probs.argmax(axis=1), weight),
        "accuracy@2": sk.top_k_accuracy_score(  # reversed, to break ties as argmax does
            probs.shape[1] - 1 - target, probs[:, ::-1], k=2, sample_weight=weight
        ),
        "auroc": sk.roc_auc_score(target, probs, multi_class="ovr", sample_weight=weight),
        "average_precision": sk.average_precision_score(one_hot, probs, sample_weight=weight),
        "log_loss": sk.log_loss(target, probs, sample_weight=weight),
        "brier": sk.brier_score_loss(target, probs, sample_weight=weight),
    }


def random_logits(size=203, classes=6, seed=0):
    """Unbalanced classes, and a model that is better than chance."""
    rng = np.random.default_rng(seed)
    target = rng.choice(classes, size, p=softmax(np.linspace(0, 2, classes)))
    return rng.normal(size=(size, classes)) + 1.5 * np.eye(classes)[target], target


def weights(size, weighted):
    weight = np.random.default_rng(1).random(size) * (np.arange(size) % 11 > 0)
    return (weight, {"weight": weight}) if weighted else (None, {})


@weighted_or_not
@pytest.mark.parametrize("column", ["logits", "probs"])
@pytest.mark.parametrize("tied", [False, True], ids=["distinct", "tied"])
@pytest.mark.sweep
def test_multiclass(root, column, tied, weighted, monkeypatch):
    monkeypatch.setattr(negatives, "_SCORES_PER_CHUNK", 300)  # so the second pass takes several
    logits, target = random_logits()
    logits = logits.round() if tied else logits
    probs, (weight, extra) = softmax(logits, axis=1), weights(len(target), weighted)
    columns = {column: logits if column == "logits" else probs, "target": target, **extra}
    check_metrics(root, columns, score_references(target, probs, weight))


@weighted_or_not
@pytest.mark.parametrize("form", ["logit", "prob", "logit-column", "two-logits", "two-probs"])
@pytest.mark.sweep
def test_binary(root, form, weighted, monkeypatch):
    monkeypatch.setattr(score_ranges, "LEAST_SCORES_PER_RANGE", 40)
    monkeypatch.setattr(score_ranges, "_SAMPLE_STRIDE", 3)
    logits, target = random_logits(classes=2)
    logit = (logits[:, 1] - logits[:, 0]).round(1)
    prob, (weight, extra) = expit(logit), weights(len(target), weighted)
    scores = {
        "logit": {"logits": logit},
        "prob": {"probs": prob},
        "logit-column": {"logits": logit[:, None]},
        "two-logits": {"logits": np.column_stack([0 * logit, logit])},
        "two-probs": {"probs": np.column_stack([1 - prob, prob])},
    }[form]
    expected = {
        **label_references(target, prob > 0.5, weight),
        **ratios(target, prob > 0.5, weight, ["binary"]),
        "auroc": sk.roc_auc_score(target, prob, sample_weight=weight),
        "average_precision": sk.average_precision_score(target, prob, sample_weight=weight),
        "log_loss": sk.log_loss(target, prob, sample_weight=weight),
        "brier": sk.brier_score_loss(target, prob, sample_weight=weight),
        "accuracy(threshold=0.7)": sk.accuracy_score(target, prob > 0.7, sample_weight=weight),
    }
    check_metrics(root, {**scores, "target": target, **extra}, expected)


@weighted_or_not
@pytest.mark.parametrize("labels", [[0, 1, 2, 5], [-7, 3, 10**12, 4], [0, 1, 2, 5000]])
@pytest.mark.sweep
def test_predicted_labels(root, labels, weighted):
    rng = np.random.default_rng(0)
    target, pred = rng.choice(labels, 150), rng.choice(labels[:3], 150)
    weight, extra = weights(150, weighted)
    expected = {**label_references(target, pred, weight), "auroc": None, "f1_binary": None}
    result = check_metrics(root, {"pred": pred, "target": target, **extra}, expected)
    assert f"never predicted: {labels[3]}" in result.notes["precision_macro"]


@pytest.mark.parametrize("bins", [15, 4])
@pytest.mark.sweep
def test_calibration_error(root, bins):
    logits, target = random_logits(size=500)
    logits[:20] *= 100  # confidences of exactly 1
    probs, truth, name = torch.tensor(logits).softmax(1), torch.tensor(target), f"ece(bins={bins})"
    many = calibration_error(probs, truth, "multiclass", n_bins=bins, num_classes=6).item()
    check_metrics(root / "many", {"logits": logits, "target": target}, {name: many}, tolerance=1e-6)
    two = calibration_error(probs[:, 5], (truth == 5).long(), "binary", n_bins=bins).item()
    check_metrics(
        root / "two", {"probs": probs[:, 5], "target": truth == 5}, {name: two}, tolerance=1e-6
    )


def test_per_class_figures_and_confusion_matrix(root):
    logits, target = random_logits()
    probs, pred = softmax(logits, axis=1), logits.argmax(axis=1)
    by_class = {name: score(target, pred, average=None) for name, score in RATIOS.items()}
    by_class["auroc"] = sk.roc_auc_score(target, probs, multi_class="ovr", average=None)
    by_class["average_precision"] = sk.average_precision_score(
        np.eye(6)[target], probs, average=None
    )
    expected = {
        f"{n}_per_class/{c}": v for n, values in by_class.items() for c, v in enumerate(values)
    }
    metrics = [*(f"{name}_per_class" for name in by_class), "confusion_matrix", "per_class"]
    result = check_metrics(root, {"logits": logits, "target": target}, expected, metrics=metrics)

    cells, matrix = result.tables["confusion_matrix"], np.zeros((6, 6))
    matrix[cells["target"], cells["pred"]] = cells["count"]
    np.testing.assert_array_equal(matrix, sk.confusion_matrix(target, pred))
    table = pd.DataFrame(result.tables["per_class"])
    np.testing.assert_allclose(table["f1"], by_class["f1"], rtol=1e-12)
    np.testing.assert_array_equal(table["support"], np.bincount(target))


@pytest.mark.parametrize(("target", "right"), [(0, [1, 1, 1]), (1, [0, 0, 1]), (2, [0, 0, 0])])
def test_a_tie_goes_to_the_lowest_class(root, target, right):
    names, logits = ["accuracy", "accuracy@1", "accuracy@2"], torch.zeros(2, 30)
    found = evaluate(root / "all", {"logits": logits, "target": [target] * 2}, names).metrics
    assert [found[name] for name in names] == right
    found = evaluate(root / "top", {**top_k(logits, 2), "target": [target] * 2}, names).metrics
    assert [found[name] for name in names] == right


@pytest.mark.parametrize("scale", [1, -1, 100, -100])
def test_large_margins_keep_their_order(root, scale):
    margins = scale * np.array([50.0, 60, 55, 70])
    target = np.array([0, 1, 0, 1]) ^ (scale < 0)
    expected = {"auroc": 1, "average_precision": 1, "sensitivity(specificity=1)": 1}
    columns = {"logits": np.c_[0 * margins, margins], "target": target}
    found = check_metrics(root / "two", columns, expected).metrics
    lowest = expit(margins[target == 1].min())
    assert found["sensitivity(specificity=1)/threshold"] == pytest.approx(lowest, rel=1e-9, abs=0)
    columns["logits"] = np.c_[columns["logits"], 0 * margins - 1]
    check_metrics(root / "three", columns, {"auroc_per_class/1": 1}, metrics=["auroc_per_class"])


def test_log_loss_from_logits_is_not_clipped(root):
    logits, target = random_logits()
    logits = logits * 300
    logits[target != 0, 0] = -np.inf  # a masked class
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(target)).item()
    check_metrics(root, {"logits": logits, "target": target}, {"log_loss": loss})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_loss_from_probs_clips_by_dtype(root, dtype):
    probs, target = np.array([[1, 0], [0.25, 0.75]], dtype), np.array([1, 1])
    expected = {"log_loss": sk.log_loss(target, probs, labels=[0, 1])}
    check_metrics(root, {"probs": probs, "target": target}, expected, tolerance=1e-6)


@weighted_or_not
@pytest.mark.parametrize("column", ["logits", "probs"])
@pytest.mark.sweep
def test_multilabel(root, column, weighted):
    rng = np.random.default_rng(0)
    target = (rng.random((120, 4)) < [0.1, 0.3, 0.5, 0.8]).astype(np.float32)
    logits = (rng.normal(size=(120, 4)) + 2 * target - 1).round(1)
    probs, (weight, extra) = expit(logits), weights(120, weighted)
    each = None if weight is None else np.repeat(weight, 4)
    expected = {
        "accuracy": sk.accuracy_score(target, probs > 0.5, sample_weight=weight),
        **ratios(target, probs > 0.5, weight),
        "auroc": sk.roc_auc_score(target, probs, sample_weight=weight),
        "average_precision": sk.average_precision_score(target, probs, sample_weight=weight),
        "log_loss": sk.log_loss(target.ravel(), probs.ravel(), sample_weight=each),
        "brier": sk.brier_score_loss(target.ravel(), probs.ravel(), sample_weight=each),
        "mcc": None,
    }
    columns = {column: logits if column == "logits" else probs, "target": target, **extra}
    check_metrics(root, columns, expected, task="multilabel")


@weighted_or_not
@pytest.mark.parametrize("column", ["logits", "pred"])
@pytest.mark.sweep
def test_tokens(root, column, weighted):
    logits, target = random_logits(size=400)
    target[np.random.default_rng(2).random(400) < 0.2] = -100
    cuts = np.sort(np.random.default_rng(3).integers(400, size=59))  # some rows are empty
    weight, extra = weights(60, weighted)
    kept = target != -100
    each = None if weight is None else np.repeat(weight, np.diff([0, *cuts, 400]))[kept]
    if column == "logits":
        values, expected = logits, score_references(target[kept], softmax(logits[kept], 1), each)
    else:
        values = logits.argmax(axis=1)
        expected = label_references(target[kept], values[kept], each)
    columns = {column: np.split(values, cuts), "target": np.split(target, cuts), **extra}
    check_metrics(root, columns, expected, task="tokens")


def test_several_heads(root):
    logits, target = random_logits()
    age, weight = np.linspace(1, 80, len(target)), np.arange(len(target)) % 3
    columns = {
        "kind": {"logits": logits, "target": target},
        "age": {"pred": np.sqrt(age), "target": age, "weight": weight},
    }
    expected = {
        "kind/accuracy": sk.accuracy_score(target, logits.argmax(axis=1)),
        "age/mae": sk.mean_absolute_error(age, np.sqrt(age), sample_weight=weight),
        "age/accuracy": None,
    }
    check_metrics(root, columns, expected, metrics=["accuracy", "mae", "age/accuracy"])


def test_usual_metrics(root):
    logits, target = random_logits()
    result = evaluate(
        root, {"logits": logits, "target": target, "loss": target / 2, "site": target}
    )
    assert set(result.metrics) == {
        *("accuracy", "accuracy@5", "balanced_accuracy", "f1_macro", "auroc"),
        *("average_precision", "log_loss", "ece", "mean:loss"),
    }
    assert set(result.tables) == {"confusion_matrix", "per_class"}
    assert f"numpy={np.__version__}" in result.signatures["ece"]
    assert "bins=15" in result.signatures["ece"]
