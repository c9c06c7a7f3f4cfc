"""How an object's result is reported."""

import pytest
import torch
import torchmetrics as tm
from torchmetrics import classification as c
from torchmetrics.segmentation import DiceScore

from aggregator.user_metrics.torch_objects import results
from tests.support.jobs import evaluate, only_result, write_ranks

BINARY = {"probs": torch.tensor([0.25, 0.5, 0.75, 1]), "target": torch.tensor([0, 1, 0, 1])}


def test_per_class_results_take_the_configs_names(root, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('class_names = ["sky", "cat", "dog"]')
    columns = {"pred": torch.tensor([[[0, 1, 1, 2]]]), "target": torch.tensor([[[0, 1, 2, 2]]])}
    write_ranks(root, [[([0], columns)]], size=1, task="segmentation")
    metrics = {
        "recall": c.MulticlassRecall(3, average=None),
        "dice": DiceScore(3, include_background=False, average=None, input_format="index"),
        "matrix": c.MulticlassConfusionMatrix(3),
    }
    result = only_result(root, metrics, config=config)
    recalls = {"recall/sky": 1, "recall/cat": 1, "recall/dog": 0.5}
    assert result.metrics == pytest.approx({**recalls, "dice/cat": 2 / 3, "dice/dog": 2 / 3})
    assert result.tables["matrix"] == {
        "target": ["sky", "cat", "dog", "dog"],
        "pred": ["sky", "cat", "cat", "dog"],
        "value": [1, 1, 1, 1],
    }


def test_pairs_counts_curves_and_values_for_each_sample(root):
    metrics = {
        "at": c.BinaryRecallAtFixedPrecision(0.6),
        "counts": c.BinaryStatScores(),
        "curve": c.BinaryPrecisionRecallCurve(thresholds=[0.3, 0.9]),
        "each": tm.CatMetric(),
    }
    result = evaluate(root, {**BINARY, "value": [4.0, 3.0, 2.0, 1.0]}, metrics, world_size=3)
    counts = {"counts/tp": 1, "counts/fp": 1, "counts/tn": 1, "counts/fn": 1, "counts/support": 2}
    assert result.metrics == {"at": 1, "at/threshold": 0.5, **counts}
    assert result.tables["each"]["value"] == [4, 3, 2, 1]
    assert result.tables["curve"] == {
        "precision": pytest.approx([2 / 3, 1, 1]),
        "recall": [1, 0.5, 0],
        "threshold": [pytest.approx(0.3), pytest.approx(0.9), None],
    }


def test_too_long_a_table_and_nan_are_null_and_a_warning_is_a_note(root, monkeypatch):
    monkeypatch.setattr(results, "MAX_TABLE_ROWS", 3)
    metrics = {"roc": c.BinaryROC(), "kappa": c.BinaryCohenKappa(1.0), "auroc": c.BinaryAUROC()}
    result = evaluate(root, {**BINARY, "target": [0] * 4}, metrics)
    assert result.metrics == {"roc": None, "kappa": None, "auroc": 0}
    assert "table of 5 rows" in result.notes["roc"]
    assert "computed nan" in result.notes["kappa"]
    assert "No positive samples" in result.notes["auroc"]


def test_ssim_says_when_it_depends_on_the_batches(root):
    images = {"pred": torch.rand(2, 1, 12, 12), "target": torch.rand(2, 1, 12, 12)}
    ssim = tm.image.StructuralSimilarityIndexMeasure
    notes = evaluate(root, images, {"free": ssim(), "fixed": ssim(data_range=1.0)}).notes
    assert "changes with the batch size" in notes["free"]
    assert "fixed" not in notes
