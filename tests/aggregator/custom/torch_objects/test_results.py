"""How an object's result is reported."""

import pytest
import torch
import torchmetrics as tm
from torchmetrics import classification as c
from torchmetrics.segmentation import DiceScore

from aggregator.custom.torch_objects import results, updating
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


def test_too_long_a_table_and_nan_are_null(root, monkeypatch):
    monkeypatch.setattr(results, "MAX_TABLE_ROWS", 3)
    result = evaluate(root / "long", BINARY, {"roc": c.BinaryROC()})
    assert (result.metrics, "table of 5 rows" in result.notes["roc"]) == ({"roc": None}, True)
    result = evaluate(root / "nan", {**BINARY, "target": [0] * 4}, {"k": c.BinaryCohenKappa(1.0)})
    assert (result.metrics, "computed nan" in result.notes["k"]) == ({"k": None}, True)


def test_a_value_that_torchmetrics_makes_up_is_null(root):
    metrics = {"auroc": c.BinaryAUROC(), "ap": c.BinaryAveragePrecision()}
    result = evaluate(root / "binary", {**BINARY, "target": [0] * 4}, metrics)
    assert result.metrics == {"auroc": None, "ap": None}
    assert all("No positive samples" in result.notes[name] for name in metrics)
    # A perfect model, whose mean over the classes would be 2/3.
    columns = {"probs": [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]], "target": [0, 1]}
    result = evaluate(
        root / "absent", columns, {"m": c.MulticlassAUROC(3), "w": c.MulticlassAUROC(3, "weighted")}
    )
    assert (result.metrics, "w" in result.notes) == ({"m": None, "w": 1}, False)


def test_image_metrics_do_not_depend_on_the_batches(root, monkeypatch):
    monkeypatch.setattr(updating, "ROWS_PER_UPDATE", 1)
    noise = torch.rand(2, 2, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    pred, target = noise * torch.tensor([0.01, 1.0]).view(2, 1, 1, 1)
    ssim = tm.image.StructuralSimilarityIndexMeasure
    blocked = tm.image.PeakSignalNoiseRatioWithBlockedEffect(data_range=1.0)
    metrics = {"free": ssim(), "fixed": ssim(data_range=1.0), "blocked": blocked}
    result = evaluate(root, {"pred": pred, "target": target}, metrics)
    assert result.metrics["free"] == pytest.approx(float(ssim()(pred, target)))
    assert "the range of all the images" in result.notes["free"]
    assert (result.metrics["blocked"], "fixed" in result.notes) == (None, False)
