import numpy as np
import pytest
from sklearn import metrics as sk

from aggregator.metrics import segmentation
from tests.support.jobs import evaluate, only_result
from tests.support.metric_harness import check_metrics


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("ignore", [255, -1, 0])
@pytest.mark.sweep
def test_maps_of_differing_sizes(root, ignore, weighted):
    rng = np.random.default_rng(0)
    shapes = [tuple(rng.integers(1, 9, 2)) for _ in range(30)]
    targets = [rng.choice([ignore, 1, 2, 3, 5], shape) for shape in shapes]
    preds = [
        np.where(rng.random(t.shape) < 0.4, rng.choice([ignore, 1, 2, 4], t.shape), t)
        for t in targets
    ]
    weight = rng.random(30) if weighted else np.ones(30)
    target, pred = (np.concatenate([one.ravel() for one in maps]) for maps in (targets, preds))
    kept, each = target != ignore, np.repeat(weight, [t.size for t in targets])
    expected = {
        "pixel_accuracy": sk.accuracy_score(target[kept], pred[kept], sample_weight=each[kept])
    }
    names = [f"{name}(ignore={ignore})" for name in ("iou_per_class", "dice_per_class")]
    parts = {}
    for mean, name, score in zip(
        ("miou", "dice"), names, (sk.jaccard_score, sk.f1_score), strict=True
    ):
        values = score(
            target[kept], pred[kept], labels=range(1, 6), average=None, sample_weight=each[kept]
        )
        expected[mean] = values.mean()
        parts |= {f"{name}/{label}": value for label, value in enumerate(values, 1)}
    expected = {f"{name}(ignore={ignore})": value for name, value in expected.items()}
    columns = {"pred": preds, "target": targets, **({"weight": weight} if weighted else {})}
    check_metrics(root, columns, expected | parts, metrics=[*expected, *names], task="segmentation")


@pytest.mark.parametrize("labels", [[0, 1, 2], [0, 7, 900]])
@pytest.mark.parametrize("run_length", [1, 50])
@pytest.mark.parametrize("ignore", [-100, 255, 2**40])
def test_volumes_of_several_blocks(root, monkeypatch, ignore, run_length, labels):
    monkeypatch.setattr(segmentation, "_BLOCK_PIXELS", 1024)
    runs = np.random.default_rng(0).choice([*labels, ignore], (2, 6000 // run_length))
    pred, target = runs.repeat(run_length, axis=1).reshape(2, 2, 5, 20, 30)
    pred = np.roll(pred, 7)
    kept = target != ignore
    expected = sk.jaccard_score(target[kept], pred[kept], labels=labels, average="macro")
    name = f"miou(ignore={ignore},classes=901)"
    found = evaluate(root, {"pred": pred, "target": target}, name, task="segmentation")
    assert found.metrics[name] == pytest.approx(expected, rel=1e-12)


def test_void_pixels(root):
    columns = {"target": np.array([[[0, 0, 1, 255]]], np.uint8), "pred": np.array([[[0, 1, 1, 0]]])}
    undeclared = evaluate(root, columns, task="segmentation")
    assert "id 0: column 'target' holds 255" in undeclared.error
    assert "holds 255" in only_result(root, "miou(classes=3)").error
    result = only_result(root, "miou(ignore=255), iou_per_class(ignore=255,classes=3)")
    assert list(result.metrics.values()) == [0.5, 0.5, 0.5, None]
    as_a_class = evaluate(root / "class", columns, "miou(classes=256)", task="segmentation")
    assert as_a_class.metrics["miou(classes=256)"] == pytest.approx(5 / 18)


def test_maps_that_differ_in_shape(root):
    columns = {"pred": np.zeros((1, 2, 3), int), "target": np.zeros((1, 3, 2), int)}
    assert "same shape" in evaluate(root, columns, task="segmentation").error


def test_one_metric_declares_the_void_for_its_head_alone(root):
    maps = {"target": np.array([[0, 2, 1, 2]]), "pred": np.array([[1, 2, 1, 1]])}
    named = ["a/miou(ignore=0)", "pixel_accuracy"]
    found = evaluate(root, {"a": maps, "b": maps}, named, task="segmentation").metrics
    assert (found["a/pixel_accuracy"], found["b/pixel_accuracy"]) == (2 / 3, 0.5)
    assert only_result(root, "a/dice").metrics["a/dice"] == pytest.approx(2 / 3)


def test_slices_keep_each_published_metric_as_it_was_computed(root):
    columns = {"target": np.array([[0, 2, 1, 2]]), "pred": np.array([[1, 2, 1, 1]]), "site": ["x"]}
    evaluate(root, columns, "pixel_accuracy", task="segmentation")
    result = only_result(root, "miou(ignore=0)", by="site")
    assert result.metrics == {"pixel_accuracy": 0.5, "miou(ignore=0)": 0.5}
    assert [one["metrics"] for one in result.slices["site"]] == [result.metrics]


TARGET, PRED = np.array([[[0, 0, 1, 2], [0, 0, 0, 1]]]), np.array([[[0, 0, 2, 1], [0, 0, 0, 1]]])


@pytest.mark.parametrize("axis", [1, -1])
def test_one_hot_masks_are_null(root, axis):
    labels = {"pred": PRED, "target": TARGET}
    assert not check_metrics(root, labels, {"miou": 4 / 9}, task="segmentation").notes
    hot = {name: np.moveaxis(np.eye(3, dtype=int)[one], -1, axis) for name, one in labels.items()}
    result = evaluate(root / "hot", hot, "miou, miou(classes=3)", task="segmentation")
    assert list(result.metrics.values()) == [None, None]
    assert ["one-hot" in note for note in result.notes.values()] == [True, True]


def test_ignoring_the_background_differs_from_leaving_it_out_of_the_mean(root):
    target = np.zeros((2, 4, 4, 4), int)
    target[:, 1, 1, 1] = 1
    columns = {"pred": np.ones_like(target), "target": target}
    ignored = evaluate(root / "ignored", columns, "dice(ignore=0)", task="segmentation")
    assert ignored.metrics == {"dice(ignore=0)": 1}
    dice = sk.f1_score(target.ravel(), columns["pred"].ravel())
    assert round(dice, 3) == 0.031
    assert not check_metrics(
        root, columns, {"dice(background=false)": dice}, task="segmentation"
    ).notes


def test_means_without_the_background(root):
    pred, target = np.random.default_rng(0).integers(4, size=(2, 9, 5, 6))
    expected = {
        f"{name}(background={kept})": score(
            target.ravel(), pred.ravel(), labels=range(not kept, 4), average="macro"
        )
        for name, score in (("miou", sk.jaccard_score), ("dice", sk.f1_score))
        for kept in (True, False)
    }
    check_metrics(root, {"pred": pred, "target": target}, expected, task="segmentation")
    empty = {"pred": 0 * pred, "target": 0 * target}
    result = evaluate(root / "empty", empty, "dice(background=false)", task="segmentation")
    assert "No class but the background" in result.notes["dice(background=false)"]


BINARY = (TARGET > 0).astype(int)
RGB = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]])


@pytest.mark.parametrize(
    ("pred", "target", "name", "words"),
    [
        (BINARY, 255 * BINARY, "dice(ignore=255)", "is 0 or 255"),
        (BINARY, 255 * BINARY, "dice(ignore=255, as_logged=true)", None),
        (RGB[PRED], RGB[TARGET], "miou", "RGB"),
        (*[np.ones((1, 2, 3, 3, 3), int)] * 2, "dice", "a channel for each class"),
        (*[BINARY[:, None]] * 2, "dice", None),
        (*[np.stack([BINARY] * 4, axis=1)] * 2, "dice", None),
        (np.ones((1, 2, 4), int), 1 - BINARY, "miou(ignore=0)", None),
    ],
)
def test_other_forms_of_masks_are_null(root, pred, target, name, words):
    result = evaluate(root, {"pred": pred, "target": target}, name, task="segmentation")
    assert (result.metrics[name] is None) == bool(words)
    assert words in result.notes[name] if words else not result.notes
