"""The other forms in which labels and scores are held: each is scored rightly, refused or null."""

import json

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn import metrics as sk
from torch.nn import functional

from tests.aggregator.metrics.test_classification import label_references, ratios, score_references
from tests.aggregator.report.test_runs_page import data_of
from tests.support.jobs import evaluate, only_result
from tests.support.metric_harness import check_metrics
from tests.support.processes import cli
from writer import InputError
from writer.format.records import Marker, encode_record, read_record
from writer.storage.folder import Folder

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:sklearn")]

_RANDOM = np.random.default_rng(0)
TARGET = _RANDOM.integers(3, size=40)
ONE_HOT = np.eye(3)[TARGET]
LOGITS = _RANDOM.standard_normal((40, 3)) + 2 * ONE_HOT
PROBS, PRED = softmax(LOGITS, axis=1), LOGITS.argmax(axis=1)
TAGS = (_RANDOM.random((40, 3)) < expit(LOGITS)).astype(int)
WEIGHT = _RANDOM.random(40)
TOKENS = _RANDOM.integers(50, size=(6, 12))
VALUES = 100 + 10 * _RANDOM.standard_normal(40)
NAMES = np.array(["spam", "ham", "ü/x"])


def test_a_target_of_minus_100_is_left_out(root):
    kept = np.arange(40) % 4 > 0
    logits, target = np.where(kept[:, None], LOGITS, np.nan), np.where(kept, TARGET, -100)
    expected = score_references(TARGET[kept], PROBS[kept], WEIGHT[kept])
    check_metrics(root / "a", {"logits": logits, "target": target, "weight": WEIGHT}, expected)
    loss = functional.cross_entropy(torch.tensor(LOGITS), torch.tensor(target))
    result = evaluate(root / "b", {"logits": logits, "target": target})
    assert result.metrics["log_loss"] == pytest.approx(loss.item())
    alone = evaluate(root / "c", {"logits": LOGITS[kept], "target": TARGET[kept]})
    assert (result.metrics, result.tables) == (alone.metrics, alone.tables)
    assert "is left out. This applies to 10 of 40 rows: ids 0, 4, 8" in result.notes["accuracy"]
    answers = evaluate(root / "answers", {"pred": [3, -100, 2], "target": [3, -100, 7]}, "accuracy")
    assert answers.metrics == {"accuracy": 0.5}
    assert "1 of 3 rows: ids 1." in answers.notes["accuracy"]
    nothing = evaluate(root / "d", {"logits": LOGITS, "target": np.full(40, -100)})
    assert set(nothing.metrics.values()) == {None}
    assert "every target is ignored" in nothing.notes["auroc"]


@pytest.mark.parametrize(("marker", "weight"), [(np.nan, np.ones(40)), (-100, WEIGHT)])
def test_each_label_is_scored_on_its_known_rows(root, marker, weight):
    known = np.random.default_rng(1).random(TAGS.shape) < 0.7
    known[0], pred, some = False, LOGITS > 0, known.any(axis=1) & (np.arange(40) > 0)

    def by_label(score, output):
        parts = zip(TAGS.T, output.T, known.T, strict=True)
        return np.mean([score(t[k], o[k], sample_weight=weight[k]) for t, o, k in parts])

    pooled = {"sample_weight": np.broadcast_to(weight[:, None], TAGS.shape)[known]}
    expected = {
        "f1_macro": by_label(sk.f1_score, pred),
        "auroc": by_label(sk.roc_auc_score, LOGITS),
        "average_precision": by_label(sk.average_precision_score, LOGITS),
        "f1_micro": sk.f1_score(TAGS[known], pred[known], **pooled),
        "log_loss": sk.log_loss(TAGS[known], expit(LOGITS[known]), **pooled),
        "brier": sk.brier_score_loss(TAGS[known], expit(LOGITS[known]), **pooled),
        "accuracy": sk.accuracy_score(
            (TAGS * known)[some], (pred * known)[some], sample_weight=weight[some]
        ),
    }
    columns = {"logits": np.where(known, LOGITS, np.nan), "target": np.where(known, TAGS, marker)}
    weights = {"weight": weight} if marker == -100 else {}
    check_metrics(root, {**columns, **weights}, expected, task="multilabel")


@pytest.mark.parametrize("column", ["logits", "probs"])
def test_ragged_choices_are_scored_as_if_padded(root, column):
    random, counts = np.random.default_rng(0), [4, 3, 5, 4, 2, 5, 5, 1, 3, 2, 5, 4]
    target = np.array([3, 0, 4, 1, 1, 2, 0, 0, 2, 0, 3, 1])
    padded = np.where(np.arange(5) < np.c_[counts], random.standard_normal((12, 5)), -np.inf)
    scores = padded if column == "logits" else softmax(padded, axis=1)
    rows = [torch.tensor(row[:count]) for row, count in zip(scores, counts, strict=True)]
    expected = score_references(target, softmax(padded, axis=1), None)
    expected |= dict.fromkeys(["auroc", "average_precision", "mcc", "kappa"])
    check_metrics(root / "a", {column: rows, "target": target}, expected)
    one_hot = [np.eye(count)[label] for count, label in zip(counts, target, strict=True)]
    columns = {column: rows, "target": one_hot}
    check_metrics(root / "one-hot", columns, expected, task="classification")
    # Each rank sees rows of one length only.
    apart = evaluate(root / "b", {column: rows, "target": target}, ["brier"], world_size=12)
    assert apart.metrics["brier"] == pytest.approx(expected["brier"])
    assert "auroc" not in evaluate(root / "c", {column: rows, "target": target}).metrics
    assert apart.tasks == {"": "classification"}
    # Format version 2 stored such rows under a task of their own.
    (file,) = (root / "a" / "alone").rglob("*.marker.json")
    marker = read_record(Folder.at(file.parent), file.name, Marker)
    marker.layout.tasks[""] = "multiple_choice"
    file.write_bytes(encode_record(marker))
    (file.parent / "metrics.json").unlink()
    done = cli("run", file.parent, "--metrics", "brier", "--json")
    assert json.loads(done.stdout)["metrics"]["brier"] == pytest.approx(expected["brier"])


def slices_of(root, column, metrics):
    done = cli("run", root, "--by", column, "--metrics", ",".join(metrics), "--json")
    return {one["value"]: one for one in json.loads(done.stdout)["slices"][column]}


def test_a_slice_of_ragged_choices_equals_its_samples_alone(root):
    counts = np.random.default_rng(0).choice([2, 3, 4], 40)
    logits, target = np.c_[LOGITS, WEIGHT], np.arange(40) % counts
    rows = [row[:count] for row, count in zip(logits, counts, strict=True)]
    evaluate(root / "all", {"logits": rows, "target": target, "count": counts})
    metrics = ["brier", "auroc", "average_precision", "kappa", "ece", "f1_per_class"]
    for count, found in slices_of(root / "all", "count", metrics).items():
        columns = {"logits": logits[counts == count, :count], "target": target[counts == count]}
        alone = evaluate(root / str(count), columns, metrics).metrics
        assert None not in alone.values()
        assert {k: v for k, v in found["metrics"].items() if k in alone or "/" in k} == (
            pytest.approx(alone)
        )


@pytest.mark.parametrize(("column", "lowest"), [("probs", 0), ("logits", -np.inf)])
def test_padding_wins_no_tie(root, column, lowest):
    columns = {column: [[1.0, lowest], [0.2, 0.3, 0.4, 0.1]], "target": [1, 1]}
    check_metrics(root, columns, {"accuracy@1": 0, "accuracy@2": 1})


def test_a_label_with_no_known_rows_is_left_out(root):
    target = np.where((np.arange(40) >= 20)[:, None] & (np.arange(3) == 1), np.nan, TAGS)
    known, logits = TAGS[20:, ::2], LOGITS[20:, ::2]
    expected = {
        "f1_macro": sk.f1_score(known, logits > 0, average="macro"),
        "precision_macro": sk.precision_score(known, logits > 0, average="macro"),
        "auroc": sk.roc_auc_score(known, logits),
        "average_precision": sk.average_precision_score(known, logits),
    }
    columns = {"logits": LOGITS[20:], "target": target[20:]}
    alone = check_metrics(root / "a", columns, expected, task="multilabel")
    assert alone.notes == dict.fromkeys(expected, "Leaves out each label with no known target: 1.")
    columns = {"logits": LOGITS, "target": target, "site": np.arange(40) // 20}
    evaluate(root / "b", columns, task="multilabel")
    found = slices_of(root / "b", "site", [*expected, "f1_per_class"])[1]
    assert alone.metrics.items() <= found["metrics"].items()
    assert alone.notes.items() <= found["notes"].items()
    assert found["notes"]["f1_per_class/1"] == "The label has no known target."
    shown = cli("run", root / "b", "--by", "site").stdout
    assert "note on 'site=1': Leaves out each label with no known target: 1." in shown


@pytest.mark.parametrize("output", [{"logits": LOGITS}, {"pred": LOGITS > 0}])
def test_a_multilabel_target_of_none_is_left_out(root, output):
    expected = {"f1_macro": sk.f1_score(TAGS[25:], LOGITS[25:] > 0, average="macro")}
    columns = {**output, "target": [None] * 25 + TAGS[25:].tolist()}
    check_metrics(root, columns, expected, task="multilabel")


def test_one_logit_with_a_one_hot_target(root):
    columns = {"logits": LOGITS[:, :1], "target": np.eye(2)[BINARY]}
    expected = {"log_loss": sk.log_loss(BINARY, expit(LOGITS[:, 0]))}
    check_metrics(root, columns, expected, task="classification")


@pytest.mark.parametrize(
    ("columns", "warning", "error"),
    [
        (
            {"logits": LOGITS, "target": np.eye(4)[TARGET]},
            "4 values a sample, but the scores are for 3",
            "has 4 values, but 'logits' scores 3 classes",
        ),
        ({"pred": PROBS, "target": TARGET}, "name the column `logits`", "name the column `logits`"),
        ({"pred": PROBS.tolist(), "target": TARGET}, "3 floats", "name the column `logits`"),
    ],
)
def test_a_form_that_the_first_log_warns_of(root, columns, warning, error):
    with pytest.warns(UserWarning, match=warning):
        assert error in evaluate(root, columns, task="classification").error


def test_what_ragged_scores_cannot_be(root):
    ragged = [[1.0, 2.0, 3.0], [1.0, 2.0]]
    error = evaluate(root / "a", {"logits": ragged, "target": [0, 2]}).error
    assert "id 1: column 'target' holds 2, which is past its last choice" in error
    columns = {"logits": ragged, "target": [[0, 1, 0], [0, 1]]}
    with pytest.raises(InputError, match="a score for every label"):
        evaluate(root / "b", columns, task="multilabel")
    assert "has 2 labels" in evaluate(root / "c", columns, task="multilabel", world_size=2).error


def test_class_names_as_labels(root):
    target, pred = NAMES[TARGET], NAMES[PRED]
    by_class = sk.f1_score(target, pred, average=None, sample_weight=WEIGHT)
    expected = label_references(target, pred, WEIGHT)
    metrics = [*expected, "f1_per_class", "per_class", "confusion_matrix"]
    expected |= {f"f1_per_class/{n}": f1 for n, f1 in zip(sorted(NAMES), by_class, strict=True)}
    columns = {"pred": pred, "target": target, "weight": WEIGHT}
    result = check_metrics(root, columns, expected, metrics=metrics, task="classification")
    assert result.tables["per_class"]["class"] == sorted(NAMES)
    matrix, order = sk.confusion_matrix(target, pred, sample_weight=WEIGHT), sorted(NAMES)
    for actual, predicted, count in zip(*result.tables["confusion_matrix"].values(), strict=True):
        assert count == pytest.approx(matrix[order.index(actual), order.index(predicted)])


def test_what_class_names_cannot_be(root):
    columns = {"pred": ["a", "b"], "target": ["a", None]}
    result = evaluate(root / "a", columns, task="classification", batch_size=1)
    assert "missing values at id 1" in result.notes["accuracy"]
    with pytest.raises(InputError, match="class names as pred and target, with no scores"):
        evaluate(root / "b", {"logits": LOGITS, "target": NAMES[TARGET]}, task="classification")


@pytest.mark.parametrize(
    ("first", "second", "task", "classes"),
    [
        ({"pred": NAMES[PRED]}, {"pred": NAMES[TARGET]}, "classification", set(NAMES)),
        ({"logits": LOGITS}, {"logits": 9 * ONE_HOT}, "classification", set("012")),
        ({"logits": LOGITS}, {"logits": 9 * (TAGS - 0.5)}, "multilabel", set("012")),
    ],
)
def test_the_report_and_compare(root, first, second, task, classes):
    target = NAMES[TARGET] if "pred" in first else (TAGS if task == "multilabel" else TARGET).copy()
    ignored = [] if "pred" in first else [*range(30, 40)]
    target[ignored] = -100
    for name, output in (("a", first), ("b", second)):
        evaluate(root / name, {**output, "target": target}, task=task)
    compared = json.loads(
        cli("compare", root / "a", root / "b", "--json", "--resamples", 20).stdout
    )
    assert {one["class"] for one in compared["changed_classes"]} == classes
    assert compared["metrics"]["accuracy"]["b"] == 1
    flips = round(compared["metrics"]["accuracy"]["difference"] * (len(target) - len(ignored)))
    assert flips > 0
    assert (compared["metrics"]["accuracy"]["interval"][0] > 0) == (flips >= 6)
    changed = {one["id"] for one in compared["changed_samples"]}
    assert changed
    assert changed.isdisjoint(ignored)
    cli("report", root / "a", "--output", root / "page.html")
    page = (root / "page.html").read_text().replace(": ", ":")
    assert "by each sample's own" in page
    (details,) = data_of(root / "page.html")["details"].values()
    assert details["worst"][0].get("valueless", {"total": 0})["total"] == len(ignored)
    assert ('"order":["ham"' in page) == ("pred" in first)


def test_one_hot_targets_and_labels_of_minus_1(root):
    expected = score_references(TARGET, PROBS, None)
    columns = {"logits": LOGITS, "target": ONE_HOT}
    result = evaluate(root / "a", columns, list(expected), task="classification")
    assert result.metrics == pytest.approx(expected)
    target, pred = np.where(TARGET, 1, -1), np.where(PRED, 1, -1)
    expected = ratios(target, pred, None, ["binary"])
    result = evaluate(root / "b", {"pred": pred, "target": target}, list(expected))
    assert (result.metrics, result.notes) == (pytest.approx(expected), {})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"logits": LOGITS, "target": 0.9 * ONE_HOT + 0.1 / 3}, "soft labels as their .argmax"),
        ({"logits": LOGITS, "target": TARGET + 1}, "Renumber labels that start at 1"),
        ({"logits": LOGITS[:, 0], "target": np.where(TARGET, 1, -1)}, "that are -1 and 1"),
        ({"probs": np.log(PROBS), "target": TARGET}, "log-probabilities of every class"),
        ({"probs": 100 * PROBS, "target": TARGET}, "Divide percentages by 100"),
        ({"pred": PROBS[:, 0], "target": TARGET}, "Log scores as `logits` or `probs`"),
    ],
)
def test_a_form_that_is_refused(root, columns, message):
    assert message in evaluate(root, columns, task="classification").error


BINARY, SHIFTED = np.minimum(TARGET, 1), np.roll(TOKENS, -1, axis=1)


SURE = expit(4 * LOGITS)
PADDED = np.c_[VALUES, np.where(BINARY, -VALUES, -100)]


@pytest.mark.parametrize(
    ("task", "columns", "spoilt", "kept", "message"),
    [
        (None, {"probs": expit(LOGITS)}, "log_loss ece brier", "accuracy auroc", "not sum to 1"),
        (None, {"logits": PROBS}, "log_loss ece auroc", "accuracy accuracy@2", "as `probs`"),
        (None, {"logits": 100 * PROBS}, "brier", "f1_macro", "or percentages"),
        (None, {"logits": SURE[:, 0], "target": BINARY}, "accuracy ece", "auroc", "as `probs`"),
        ("multilabel", {"logits": SURE, "target": TAGS}, "f1_micro", "auroc", "as `probs`"),
        ("tokens", {"pred": SHIFTED, "target": TOKENS}, "accuracy", "", "labels[:, 1:]"),
        ("tokens", {"logits": 5 * np.eye(50)[SHIFTED], "target": TOKENS}, "log_loss", "", "causal"),
        (None, {"pred": VALUES, "target": np.where(BINARY, VALUES, -100)}, "mae r2", "", "missing"),
        (None, {"pred": 0 * PADDED, "target": PADDED}, "mse rmse", "", "padding"),
    ],
)
def test_a_mistake_makes_what_it_spoils_null(root, task, columns, spoilt, kept, message):
    columns, spoilt, kept = {"target": TARGET, **columns}, spoilt.split(), kept.split()
    alone = check_metrics(root, columns, dict.fromkeys(spoilt), metrics=spoilt + kept, task=task)
    assert [name for name, value in alone.metrics.items() if value is not None] == kept
    assert [name for name, note in alone.notes.items() if message in note] == spoilt
    assert len(alone.notes) == len(spoilt)
    meant = evaluate(root / "meant", columns, [f"{spoilt[0]}(as_logged=true)", *spoilt], task=task)
    assert None not in meant.metrics.values()
    assert meant.notes == {}


def test_slices_and_resamples_go_by_the_whole_evaluation(root):
    site = np.arange(40) // 20
    for name, scores in (("probs", 2 * PROBS / 3), ("logits", LOGITS)):
        columns = {name: np.where(site[:, None], PROBS, scores), "target": TARGET, "site": site}
        evaluate(root / name, columns, "log_loss")
    spoilt, sound = (
        only_result(root / name, "log_loss", by="site", ci=True) for name in ("probs", "logits")
    )
    assert [one["metrics"] for one in spoilt.slices["site"]] == [{"log_loss": None}] * 2
    assert not spoilt.intervals.get("log_loss")
    loss = sk.log_loss(TARGET[20:], softmax(PROBS[20:], axis=1))
    assert sound.slices["site"][1]["metrics"] == {"log_loss": pytest.approx(loss)}


@pytest.mark.parametrize(
    ("task", "columns"),
    [
        (None, {"logits": np.log(PROBS)}),
        (None, {"probs": torch.tensor(PROBS).bfloat16()}),
        (None, {"logits": np.r_[WEIGHT[1:], -2], "target": BINARY}),
        (None, {"logits": 0.3 + WEIGHT / 5, "pred": BINARY, "target": BINARY}),
        (None, {"pred": -VALUES, "target": -VALUES.round(-1)}),
        (None, {"pred": PRED + 1, "target": TARGET + 1}),
        ("multilabel", {"probs": expit(LOGITS), "target": TAGS}),
        ("classification", {"pred": NAMES[PRED], "target": NAMES[TARGET]}),
        ("classification", {"pred": np.eye(3)[PRED], "target": ONE_HOT}),
        ("tokens", {"pred": TOKENS, "target": TOKENS}),
        (None, {"pred": VALUES[:, None] + WEIGHT[:, None], "target": VALUES}),
    ],
)
@pytest.mark.filterwarnings("error:Column")
def test_good_data_gets_no_note(root, task, columns):
    assert evaluate(root, {"target": TARGET, **columns}, task=task, world_size=3).notes == {}
