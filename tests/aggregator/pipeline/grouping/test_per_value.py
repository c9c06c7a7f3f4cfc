"""`per=` equals the reference within each value, and then a plain mean."""

import numpy as np
import pytest
from sklearn import metrics as sk

from aggregator.metrics.column_totals import COLUMN_METRICS
from aggregator.metrics.registry import all_metrics
from tests.support.evaluations import columns_of, log
from tests.support.jobs import evaluate, only_result
from tests.support.metric_harness import check_metrics


def mean_over(frame, by, score):
    return np.mean([score(part) for _, part in frame.groupby(by)])


def auroc(part):
    return sk.roc_auc_score(part.target, part.probs)


def test_macro_averages(root, frame):
    frame["user"] = np.arange(len(frame)) % 70
    mixed = frame.groupby("user").filter(lambda part: part.target.nunique() == 2)
    slides = frame.groupby("slide").mean()
    expected = {
        "accuracy(per=site)": mean_over(
            frame, "site", lambda p: np.mean((p.probs > 0.5) == p.target)
        ),
        "f1_binary(per=site)": mean_over(
            frame, "site", lambda p: sk.f1_score(p.target, p.probs > 0.5)
        ),
        "auroc(per=user)": mean_over(mixed, "user", auroc),
        "auroc(group=slide, per=site)": mean_over(slides, "site", auroc),
        "median:loss(per=site)": frame.groupby("site")["loss"].median().mean(),
        "auroc(per=patient)": None,
    }
    result = check_metrics(root, columns_of(frame), expected)
    assert f"for {70 - mixed.user.nunique()} of 70 values" in result.notes["auroc(per=user)"]
    assert result.tables["median:loss(per=site)"] == {
        "site": [0, 1, 2],
        "samples": frame.groupby("site").size().tolist(),
        "value": frame.groupby("site")["loss"].median().tolist(),
    }


def test_dice_by_case_leaves_out_a_case_with_nothing_in_it(root):
    rng = np.random.default_rng(0)
    pred, target = rng.random((2, 7, 6, 6)) < np.linspace(0, 0.8, 7)[:, None, None]
    each = [sk.f1_score(t.ravel(), p.ravel()) for p, t in zip(pred[1:], target[1:], strict=True)]
    expected = {"dice(background=false, per=index)": np.mean(each)}
    expected["dice_per_class(per=index)/1"] = np.mean(each)
    names = ["dice(background=false, per=index)", "dice_per_class(per=index)"]
    check_metrics(
        root, {"pred": pred, "target": target}, expected, task="segmentation", metrics=names
    )


def quick_cases():
    rng = np.random.default_rng(0)
    labels, words = rng.integers(2, size=90), rng.choice(["a", "b c"], (2, 90)).tolist()
    ignored = np.where(np.arange(90) % 9 < 2, -100, labels)
    scores, several = rng.normal(size=90).round(), rng.normal(size=(90, 3))
    x = np.where(np.arange(90) % 9 == 0, np.nan, scores)
    ways = ("binary", "micro", "macro", "weighted")
    ratios = [f"{ratio}_{how}" for ratio in ("f1", "precision", "recall") for how in ways]
    counted = ", ".join(["accuracy", "balanced_accuracy", "mcc", "kappa", *ratios])
    labelled = f"{counted}, sensitivity, specificity"
    silent = [None if at % 7 == 0 else int(one) for at, one in enumerate(scores > 0)]
    tokens = np.where(np.arange(90)[:, None] % 18 < np.arange(1, 5), -100, rng.integers(3, size=4))
    uneven = [row[: 2 + at % 2] for at, row in enumerate(several)]
    return [
        (
            {"logits": scores, "target": ignored},
            None,
            f"{labelled}, auroc, average_precision, log_loss, ece, brier",
        ),
        ({"pred": several.argmax(1) - 1, "target": ignored}, None, counted),
        ({"pred": silent, "target": labels}, "classification", labelled),
        ({"pred": rng.integers(3, size=(90, 4)), "target": tokens}, "tokens", counted),
        ({"logits": uneven, "target": labels}, None, "accuracy, mcc"),
        ({"logits": several[:, :2], "target": labels}, None, "auroc, brier"),
        ({"logits": several, "target": ignored}, None, "accuracy@2"),
        (
            {"logits": several, "target": np.where(several > 1, np.nan, 1.0)},
            "multilabel",
            "log_loss",
        ),
        (
            {"pred": words[0], "target": words[1]},
            "classification",
            "accuracy, precision_macro, mcc",
        ),
        (
            {"pred": words[0], "target": words[1]},
            None,
            "exact_match, token_f1, squad, rouge",
        ),
        ({"pred": several, "target": 0 * several, "x": x}, None, "mse, mae, mean:pred, nanmean:x"),
    ]


@pytest.mark.parametrize("weighted", [False, True])
def test_each_quick_form_equals_the_metric_on_each_value(root, monkeypatch, weighted):
    def run(folder):
        found, notes = {}, []
        for number, (columns, task, names) in enumerate(quick_cases()):
            columns = {**columns, "g": np.arange(90) % 18}
            columns |= {"weight": np.arange(90) % 6 / 2} if weighted else {}
            metrics = [f"{name}(per=g)" for name in names.split(", ")]
            result = evaluate(folder / str(number), columns, metrics, task=task)
            found |= {(number, name): table["value"] for name, table in result.tables.items()}
            notes.append(result.notes)
        return found, notes

    quick, quick_notes = run(root / "quick")
    covered = {name.partition("(")[0].partition(":")[0].removesuffix("@2") for _, name in quick}
    assert covered == {
        one.name for one in (*all_metrics(), *COLUMN_METRICS.values()) if one.reduce_parts
    }
    monkeypatch.setattr("aggregator.pipeline.grouping.per_value._all_at_once", lambda *_: None)
    slow, slow_notes = run(root / "slow")
    assert quick == {key: pytest.approx(values) for key, values in slow.items()}
    assert quick_notes == slow_notes


def test_an_error_on_one_value_is_not_left_out_as_undefined(root, frame):
    def fragile(rows):
        return 1 / int(rows["site"][0])

    def undefined_at_zero(rows):
        return rows["site"][0] or np.nan

    log(root, columns_of(frame), len(frame))
    result = only_result(root, [(one, {"per": "site"}) for one in (fragile, undefined_at_zero)])
    assert result.metrics == {"fragile(per=site)": None, "undefined_at_zero(per=site)": 1.5}


def test_a_column_with_the_very_name_wins(root):
    columns = {"x": [1.0, 1.0, 4.0], "g": [0, 0, 1]}
    assert evaluate(root / "a", columns, "mean:x(per=g)").metrics == {"mean:x(per=g)": 2.5}
    columns["x(per=g)"] = [7.0] * 3
    assert evaluate(root / "b", columns, "mean:x(per=g)").metrics == {"mean:x(per=g)": 7}
