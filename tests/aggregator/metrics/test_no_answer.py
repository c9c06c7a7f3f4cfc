"""A `pred` of None is a wrong answer, in every task that has one."""

import json

import jiwer
import numpy as np
import pandas as pd
import pytest
import sacrebleu
from sklearn import metrics as sk

from tests.aggregator.files.importing.files import save
from tests.support.jobs import evaluate, only_result
from tests.support.metric_harness import check_metrics
from tests.support.processes import cli
from tests.support.references import rouge_score

TARGET = np.array([0, 1, 2, 2, 1, 0, 2, 1, 0, 2])
PRED = [None, 1, 2, None, 0, 0, 2, None, 1, 2]


def assert_counted(result, names, count):
    said = f"No answer (None) counts as a wrong answer. This applies to {count} rows"
    assert [name for name in names if said not in result.notes[name]] == []


@pytest.mark.parametrize("task", ["text", "classification"])
@pytest.mark.parametrize("way", ["list", "series", ".json", ".jsonl", ".csv", ".parquet"])
def test_mmlu_pro(root, data, way, task):
    file = data / "harness/mmlu_pro_history.json"
    records, name = json.loads(file.read_text()), "exact_match" if task == "text" else "accuracy"
    if way.startswith("."):
        file = file if way == ".json" else save(root.parent / f"in{way}", records)
        flags = ["--id", "question_id", "--rename", "answer=target", "--task", task]
        assert cli("import", file, "--into", root, *flags).returncode == 0
        result = only_result(root)
    else:
        records.sort(key=lambda one: one["pred"] is not None)  # the first batch has no answer
        pred, target = ([one[key] for one in records] for key in ("pred", "answer"))
        pred = pd.Series(pred) if way == "series" else pred
        declared = {} if task == "text" else {"task": task}
        result = evaluate(root, {"pred": pred, "target": target}, batch_size=20, **declared)
    assert result.metrics[name] == 265 / 381
    assert None not in result.metrics.values()
    if way != ".csv":  # where None is an empty answer
        assert_counted(result, [name], "27 of 381")


def test_text(root):
    target = ["a cat sat on the mat", "a dog ran", ""]
    empty = {"pred": [target[0], "", ""], "target": target}
    expected = {
        **dict.fromkeys(["exact_match", "token_f1", "exact_match(normalize=true)"], 1 / 3),
        **rouge_score(empty),
        "squad_f1": 100 / 3,
        "wer": jiwer.wer(target, empty["pred"]),
        "bleu": sacrebleu.corpus_bleu(empty["pred"], [target]).score,
    }
    result = check_metrics(root, {"pred": [target[0], None, None], "target": target}, expected)
    assert_counted(result, expected, "2 of 3")


@pytest.mark.parametrize("form", ["numbers", "names", "beside scores"])
def test_classes(root, form):
    other, classes = [9 if one is None else one for one in PRED], {"labels": [0, 1, 2]}
    expected = {
        **dict.fromkeys(["accuracy", "f1_micro", "precision_micro"], 0.5),
        "f1_macro": sk.f1_score(TARGET, other, average="macro", **classes),
        "precision_weighted": sk.precision_score(TARGET, other, average="weighted", **classes),
        "balanced_accuracy": sk.recall_score(TARGET, other, average="macro", **classes),
        "mcc": sk.matthews_corrcoef(TARGET, other),
        "kappa": sk.cohen_kappa_score(TARGET, other),
        "specificity": np.mean([4 / 7, 4 / 7, 4 / 6]),
    }
    expected["f1_macro(per=site)"] = expected["f1_macro"]
    columns = {"pred": PRED, "target": TARGET.tolist()}
    if form == "names":
        columns = {k: [None if n is None else f"c{n}" for n in v] for k, v in columns.items()}
    columns |= {"logits": np.eye(3)[TARGET] * 9 - 2} if form == "beside scores" else {}
    names = [*expected, "confusion_matrix", "kappa(weights=linear)"]
    columns["site"] = ["a"] * 10
    result = check_metrics(root, columns, expected, metrics=names, task="classification")
    assert_counted(result, expected, "3 of 10")
    assert sum(result.tables["confusion_matrix"]["count"]) == 7
    assert "no distance" in result.notes["kappa(weights=linear)"]


BOX = {"boxes": [[0.0, 0.0, 50.0, 50.0]], "labels": [1]}
RANKING = {"ids": [[7, 8], None], "scores": [[2.0, 1.0], None]}


@pytest.mark.parametrize(
    ("task", "columns", "expected"),
    [
        (
            "classification",
            {"pred": [1, None], "target": [1, 0]},
            {"specificity": 0, "f1_binary": 1},
        ),
        ("classification", {"pred": [0, None], "target": [0, 0]}, {"specificity": 0.5}),
        ("multilabel", {"pred": [[1, 0], None], "target": [[1, 0], [0, 0]]}, {"accuracy": 0.5}),
        ("tagging", {"pred": [["B-X"], None], "target": [["B-X"]] * 2}, {"entity_recall": 0.5}),
        ("retrieval", {**RANKING, "relevance": [{7: 1}] * 2}, {"mrr": 0.5}),
        ("retrieval", {**RANKING, "relevance": [[1, 0], None]}, {"mrr": 0.5}),
        (
            "detection",
            {"pred": [{**BOX, "scores": [0.9]}, None], "target": [BOX] * 2},
            {"coco_ap": 51 / 101},
        ),
    ],
)
def test_other_tasks(root, task, columns, expected):
    result = check_metrics(root, columns, expected, task=task)
    assert_counted(result, expected, "1 of 2")


@pytest.mark.parametrize(("target", "name"), [(["A", "B"], "exact_match"), ([0, 1], "accuracy")])
def test_no_answer_at_all_scores_0(root, target, name):
    result = evaluate(root, {"pred": [None, None], "target": target})
    assert result.metrics[name] == 0
    assert_counted(result, [name], "2 of 2")


def test_an_id_with_several_draws_is_named_once(root):
    columns = {"pred": [None, None, None, "a"], "target": ["a"] * 4, "draw": [0, 1, 0, 1]}
    result = check_metrics(root, columns, {"exact_match": 0.25}, ids=np.array([0, 0, 1, 1]))
    assert "3 of 4 rows: ids 0, 1." in result.notes["exact_match"]
