"""Which columns an object is given, and in what form."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics as tm
from sklearn.metrics import roc_auc_score
from torchmetrics import classification as c
from torchmetrics.detection import mean_ap
from torchmetrics.image.fid import FrechetInceptionDistance as FID
from torchmetrics.segmentation import DiceScore
from torchmetrics.wrappers import LambdaInputTransformer

from aggregator.custom.torch_objects import updating
from tests.aggregator.custom.torch_objects.catalogue import Features
from tests.support.evaluations import columns_of, patches
from tests.support.jobs import evaluate


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def score(root, metric, task=None, **columns):
    """The value, or the reason why there is none."""
    result = evaluate(root, columns, {"m": metric}, world_size=2, batch_size=3, task=task)
    return result.notes["m"] if result.metrics["m"] is None else result.metrics["m"]


def test_logits_that_look_like_probabilities_are_still_logits(root):
    logits, target = torch.tensor([0.2, 0.4, 0.9, 0.1]), torch.tensor([1, 1, 1, 0])
    transformed = LambdaInputTransformer(c.BinaryAccuracy(), transform_pred=lambda x: x - 0.1)
    metrics = {"plain": c.BinaryAccuracy(), "sum": c.BinaryAccuracy() + 1, "own": transformed}
    result = evaluate(root, {"logits": logits, "target": target}, metrics)
    assert result.metrics == {"plain": 0.75, "sum": 1.75, "own": 0.5}


def test_probabilities_logged_as_logits_are_null_unless_they_go_in_unchanged(tmp_path):
    probs, target = torch.linspace(0.005, 0.995, 8), torch.arange(8) // 4
    why = score(tmp_path / "a", c.BinaryAccuracy(), logits=probs, target=target)
    assert "as `probs`. This applies" in why
    both = {"logits": torch.stack([1 - probs, probs], 1), "target": target}
    assert "as `probs`" in score(tmp_path / "b", c.MulticlassCalibrationError(2), **both)
    assert score(tmp_path / "c", c.MulticlassAccuracy(2), **both) == 1


@pytest.mark.parametrize("spread", [1, 40, 1000])
def test_large_logits_keep_their_order(tmp_path, spread):
    logits, target = torch.randn(60) * spread, torch.randint(2, (60,))
    expected = pytest.approx(roc_auc_score(target, logits))
    assert score(tmp_path / "a", c.BinaryAUROC(), logits=logits, target=target) == expected
    both = torch.stack([torch.zeros(60), logits], 1)
    assert score(tmp_path / "b", c.MulticlassAUROC(2), logits=both, target=target) == expected


def test_a_target_of_minus_100_is_never_scored_as_a_value(tmp_path):
    labels = {"pred": torch.tensor([0, 1, 1]), "target": torch.tensor([0, 1, -100])}
    assert "ignore_index=-100" in score(tmp_path / "a", c.MulticlassAccuracy(2), **labels)
    assert score(tmp_path / "b", c.MulticlassAccuracy(2, ignore_index=-100), **labels) == 1
    padded = {"pred": torch.zeros(2, 3), "target": torch.tensor([[1, 2, -100.0]] * 2)}
    assert "so it is padding" in score(tmp_path / "c", tm.MeanAbsoluteError(), **padded)
    values = {"pred": torch.zeros(3), "target": torch.tensor([-100.0, -95, -90])}
    assert score(tmp_path / "d", tm.MeanAbsoluteError(), **values) == 95


def test_probabilities_are_never_taken_for_logits(tmp_path):
    target, probs = torch.tensor([0, 1]), torch.tensor([0.1, 1.0005])
    assert score(tmp_path / "a", c.BinaryAccuracy(), probs=probs, target=target) == 1
    why = score(tmp_path / "b", c.BinaryAccuracy(), "none", pred=probs * 3, target=target)
    assert "Log logits as `logits`" in why


def test_a_binary_metric_refuses_two_columns_of_scores_or_labels(tmp_path):
    logits, target = torch.tensor([-2.0, 2, 1, -1]), torch.tensor([0, 1, 1, 0])
    one_hot, both = torch.nn.functional.one_hot(target), torch.stack([-logits, logits], 1)
    for name, scores, labels in [("labels", logits, one_hot), ("scores", both, target)]:
        why = score(tmp_path / name, c.BinaryAUROC(), "none", logits=scores, target=labels)
        assert "one score for each label" in why
    assert score(tmp_path / "one", c.BinaryAUROC(), logits=logits[:, None], target=target) == 1


def test_token_logits_have_their_classes_last_and_may_be_ragged(root):
    logits = [torch.randn(length, 3) for length in (3, 3, 5, 1, 3)]
    target = [torch.randint(3, (len(row),)) for row in logits]
    target[2][0] = -100
    metric = c.MulticlassAUROC(3, ignore_index=-100)
    found = score(root, metric, "tokens", logits=logits, target=target)
    assert found == float(metric(torch.cat(logits), torch.cat(target)))


def test_ragged_numbers_form_one_pool(root):
    pred, target = ([torch.randn(length) for length in (2, 2, 1, 4)] for _ in range(2))
    expected = float(tm.R2Score()(torch.cat(pred), torch.cat(target)))
    assert score(root, tm.R2Score(), pred=pred, target=target) == pytest.approx(expected)


def test_bleu_takes_a_string_as_one_reference(root):
    pred, target = ["the cat sat on a mat", "a b c d"], ["the cat sat on the mat", "a b c d"]
    expected = float(tm.text.BLEUScore()(pred, [[one] for one in target]))
    assert score(root, tm.text.BLEUScore(), pred=pred, target=target) == expected > 0


def test_squad_takes_its_own_dicts(root):
    pred = [{"id": "q", "prediction_text": text} for text in ("1976", "no")]
    target = [{"id": "q", "answers": {"answer_start": [3], "text": ["1976"]}}] * 2
    result = evaluate(root, {"pred": pred, "target": target}, tm.text.SQuAD(), task="none")
    assert result.metrics == {"SQuAD/exact_match": 50, "SQuAD/f1": 50}


BITS, MAPS = torch.tensor([0, 1, 1]), torch.randint(3, (3, 3, 4))
LABELS = {"pred": BITS, "target": BITS}
REASONS = {
    "Log it as the column `groups`": (c.BinaryFairness(2), LABELS),
    "It needs a column value": (tm.MeanMetric(), LABELS),
    "It needs a column p.": (tm.KLDivergence(), LABELS),
    "writer.token_nll": (tm.text.Perplexity(), {"nll": torch.rand(3), "tokens": BITS}),
    "no weighted form": (c.BinaryAccuracy(), {**LABELS, "weight": torch.rand(3)}),
    "`probs` at id 1.": (c.BinaryAccuracy(), {"probs": [0.1, np.nan, 0.3], "target": BITS}),
    "`pred` at id 1.": (tm.text.WordErrorRate(), {"pred": ["a", None], "target": ["a", "b"]}),
    "one reference a sample": (tm.text.WordErrorRate(), {"pred": ["a"], "target": [["a", "b"]]}),
    "input_format='index'": (DiceScore(3), {"pred": MAPS, "target": MAPS}),
    "last few batches": (tm.aggregation.RunningMean(), {"value": BITS}),
    "It needs each row's query": (tm.retrieval.RetrievalMAP(), LABELS),
    "It was given `pred` int64 [B], `target`": (c.MulticlassAccuracy(3, top_k=2), LABELS),
}


@pytest.mark.parametrize("reason", REASONS)
def test_what_cannot_be_scored_is_null_with_a_reason(root, reason):
    metric, columns = REASONS[reason]
    assert reason in score(root, metric, "none", **columns)


def test_a_metric_with_a_rule_for_nan_applies_it(root):
    assert score(root, tm.MeanMetric(nan_strategy="ignore"), value=[1.0, np.nan, 2.0]) == 1.5


def test_fid_takes_a_flag_for_each_image_and_none_of_its_earlier_features(root):
    images, real = torch.rand(20, 3, 2, 2), torch.arange(20) % 3 == 0
    used, fresh = (FID(Features(), reset_real_features=False) for _ in range(2))
    used.update(images + 1, real=True)
    fresh.update(images[real], real=True)
    fresh.update(images[~real], real=False)
    assert score(root, used, imgs=images, real=real) == pytest.approx(float(fresh.compute()))


class Seen(tm.Metric):
    calls = []

    def update(self, guess, labels, mask=None, *, site):
        self.calls.append((guess, labels, mask, site))

    def compute(self):
        return len(self.calls)


def test_a_users_class_gets_its_columns_in_index_order_and_bounded_chunks(root, monkeypatch):
    monkeypatch.setattr(updating, "VALUES_PER_UPDATE", 35)
    monkeypatch.setattr(Seen, "calls", [])
    logits, target, sites = torch.randn(7, 8), torch.arange(7), list("abcdefg")
    columns = {"logits": logits, "target": target, "site": sites}
    result = evaluate(root, columns, Seen(), world_size=3, batch_size=2)
    guesses, labels, masks, seen_sites = zip(*Seen.calls, strict=True)
    assert torch.equal(torch.cat(guesses), logits)
    assert torch.equal(torch.cat(labels), target)
    assert (masks, seen_sites) == ((None,) * 3, (sites[:3], sites[3:6], sites[6:]))
    assert "No column is called `guess`" in result.notes["Seen"]


def test_each_head_is_scored_by_the_metrics_of_its_kind(root):
    age = {"pred": torch.tensor([1.0, 2.0]), "target": torch.tensor([1.0, 4.0])}
    sex = {"logits": torch.tensor([0.2, -1.0]), "target": torch.tensor([1, 0])}
    each = tm.MultitaskWrapper({"age": tm.MeanSquaredError(), "sex": c.BinaryAccuracy()})
    result = evaluate(root, {"age": age, "sex": sex}, {"mae": tm.MeanAbsoluteError(), "each": each})
    assert result.metrics == {"age/mae": 1, "sex/mae": None, "each/age": 2, "each/sex": 1}
    assert "this head's task is classification" in result.notes["sex/mae"]


def detections(count):
    corners = torch.randint(10, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(25, 30, (count, 2))], 1)
    masks = torch.zeros(count, 40, 50, dtype=torch.bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = torch.rand(bottom - top, right - left) < 0.97
    return {"boxes": boxes.float(), "masks": masks, "labels": torch.randint(2, (count,)) * 4 + 3}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_mean_average_precision_of_boxes_and_masks(root, monkeypatch, kind):
    def box_convert(boxes, in_fmt, out_fmt):  # all that it uses of torchvision
        return torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1)

    monkeypatch.setattr(mean_ap, "_TORCHVISION_AVAILABLE", True)
    monkeypatch.setitem(sys.modules, "torchvision.ops", SimpleNamespace(box_convert=box_convert))
    pred = [{**detections(n), "scores": torch.rand(n)} for n in (0, 3, 4, 0, 5, 2, 6)]
    target = [detections(n) for n in (2, 3, 0, 0, 4, 1, 3)]
    target[4]["iscrowd"] = torch.tensor([0, 1, 0, 0])
    metric = mean_ap.MeanAveragePrecision(iou_type=kind, class_metrics=True)
    columns = {"pred": pred, "target": target}
    found = evaluate(root, columns, {"m": metric}, world_size=3, batch_size=1).metrics
    expected = metric(pred, target)
    assert found["m/map"] == float(expected["map"]) > 0
    assert [found[f"m/map_per_class/{n}"] for n in (3, 7)] == expected["map_per_class"].tolist()
    assert (float(expected["map_large"]), found["m/map_large"]) == (-1, None)


def test_groups_are_pooled_before_the_object_sees_them(root):
    frame = patches().assign(pred=lambda frame: (frame.probs > 0.5).astype(int))
    metrics = {
        "auroc": (c.BinaryAUROC(), {"group": "slide", "per": "site"}),
        "votes": (c.BinaryAccuracy(), {"group": "slide", "pool": "vote"}),
    }
    built_in = ["auroc(group=slide, per=site)", "accuracy(group=slide, pool=vote)"]
    found = evaluate(root, columns_of(frame), [metrics, *built_in], world_size=3).metrics
    assert [found[name] for name in metrics] == pytest.approx([found[name] for name in built_in])
