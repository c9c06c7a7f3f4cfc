"""Slices and intervals."""

import json

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

from tests.support import evaluations
from tests.support.jobs import evaluate, only_result, take
from tests.support.processes import cli, json_lines
from tests.support.references import scipy_interval, wilson_interval
from tests.support.slow_mark import some_quick


@pytest.mark.parametrize(
    ("make", "by"),
    [
        (evaluations.classification, "site"),
        (evaluations.text, "language"),
        (evaluations.detection, "night"),
    ],
)
def test_a_slice_equals_an_evaluation_of_its_samples_alone(root, tmp_path, make, by):
    columns = make(size=120)
    evaluations.log(root, columns, 120)
    slices = only_result(root, by=by).slices[by]
    assert [one["value"] for one in slices] == sorted(set(np.asarray(columns[by]).tolist()))
    for number, one in enumerate(slices):
        rows = np.flatnonzero(np.asarray(columns[by]) == one["value"])
        alone = evaluate(tmp_path / str(number), take(columns, rows))
        assert (one["samples"], one["metrics"]) == (len(rows), alone.metrics)


def test_bins_and_keys_of_dicts(root):
    age = np.arange(100.0)
    age[0] = np.nan
    evaluate(
        root, {"age": age, "x": np.arange(100), "extra": [{"doc": "ab"[n % 2]} for n in range(100)]}
    )
    slices = only_result(root, "sum:x", by=["age:18,65", "age", "extra/doc"]).slices
    assert [(one["value"], one["samples"]) for one in slices["age:18,65"]] == [
        ("[-inf, 18)", 17),
        ("[18, 65)", 47),
        ("[65, inf)", 35),
        (None, 1),
    ]
    assert [one["samples"] for one in slices["age"]] == [20, 20, 19, 20, 20, 1]
    assert [one["metrics"]["sum:x"] for one in slices["extra/doc"]] == [2450, 2500]


def test_a_slice_of_a_coco_file(root, tmp_path):
    box = {"bbox": [0, 0, 10, 10], "area": 100, "category_id": 1}
    objects = [{**box, "id": n + 1, "image_id": n} for n in range(2)]
    truth = {
        "images": [{"id": 0}, {"id": 1}],
        "categories": [{"id": 1, "name": "a"}],
        "annotations": objects,
    }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (config := tmp_path / "config.toml").write_text("ground_truth = 'truth.json'")
    pred = [{"boxes": [[x, 0, x + 10, 10]], "labels": [1], "scores": [0.9]} for x in (0, 50)]
    evaluations.log(root, {"pred": pred, "night": [False, True]}, 2)
    slices = only_result(root, "coco_ap", config=config, by="night").slices["night"]
    assert [one["metrics"]["coco_ap"] for one in slices] == pytest.approx([1, 0])


@pytest.mark.parametrize("flag", ["--by", "--resample-by"])
def test_run_and_report_refuse_a_column_that_no_evaluation_has(root, flag):
    evaluations.log(root, {"loss": np.arange(4.0), "site": list("aabb")}, 4, metrics="mean:loss")
    for command in (["run"], ["report", "-o", root / "report.html"]):
        done = cli(*command, root, flag, "stie")
        assert done.returncode == 2
        assert "Did you mean 'site'?" in done.stderr


@pytest.mark.parametrize("metrics", some_quick([None, "accuracy"], quick=["accuracy"]))
def test_the_command_line(root, metrics):
    evaluations.log(root, evaluations.classification(), 400, metrics=metrics)
    wrong = cli("run", root, "--by", "stie")
    assert wrong.returncode == 2
    assert (
        "Did you mean 'site'? The columns with one number or string a sample are: target, site, age"
        in wrong.stderr
    )
    flags = ["-m", "accuracy,f1_macro", "--by", "site", "--ci", "--resamples", "50"]
    assert "site=south: samples=" in cli("run", root, *flags).stdout
    first, again, other = (
        json_lines(cli("run", root, "--json", *flags, "--seed", s))[0] for s in "112"
    )
    assert first["intervals"] == again["intervals"] != other["intervals"]
    for one in first["slices"]["site"]:
        low, high = one["intervals"]["accuracy"]
        assert low < one["metrics"]["accuracy"] < high


@pytest.mark.slow
def test_intervals_equal_scipys(root):
    columns = evaluations.classification(size=151, classes=3)
    evaluations.log(root, columns, 151)
    probs, target = softmax(columns["logits"].astype(float), axis=1), columns["target"]
    references = {
        "log_loss": lambda rows: -np.log(probs[rows, target[rows]]).mean(),
        "f1_macro": lambda rows: sk.f1_score(target[rows], probs[rows].argmax(1), average="macro"),
        "auroc": lambda rows: sk.roc_auc_score(target[rows], probs[rows], multi_class="ovr"),
    }
    (line,) = json_lines(
        cli("run", root, "--json", "--ci", "--resamples", "120", "-m", ",".join(references))
    )
    assert line["intervals"] == {
        name: scipy_interval(reference, np.arange(151), resamples=120)
        for name, reference in references.items()
    }


@pytest.mark.slow
def test_an_ids_draws_and_a_querys_documents_are_resampled_together(root):
    correct = np.random.default_rng(0).random((7, 3)) < 0.4
    columns = {"draw": np.tile(range(3), 7), "correct": correct.ravel()}
    evaluations.log(root / "draws", columns, 21, ids=np.repeat(range(7), 3).tolist())
    found = only_result(root / "draws", "pass@3", ci=True).intervals
    assert found == {"pass@3": wilson_interval(correct.any(axis=1).sum(), 7)}

    pairs = [(query, doc) for query in range(7) for doc in range(3)]
    columns = {"scores": np.tile([3.0, 2, 1], 7), "relevance": correct.ravel()}
    evaluations.log(root / "pairs", columns, 21, ids=pairs)
    found = only_result(root / "pairs", "precision@2", ci=True).intervals
    assert found == {"precision@2": scipy_interval(np.mean, correct[:, :2].mean(axis=1))}


def test_no_interval_where_a_resample_is_undefined(root):
    evaluate(root, {"probs": [0.1, 0.2, 0.9], "target": [0, 0, 1]}, "auroc")
    result = only_result(root, "auroc", ci=True)
    assert result.intervals == {"auroc": None}
    assert "auroc" in result.notes["intervals"]


def test_float_slices_follow_the_values_as_logged(root):
    heat = np.array([0.1, 0.7, 1.0, np.nan] * 5, np.float32)
    evaluate(root, {"heat": heat, "time": 1.7e9 + np.arange(20.0), "x": np.ones(20)})
    slices = only_result(root, "sum:x", by=["heat", "heat:0.7", "time"]).slices
    found = {by: {one["value"]: one["samples"] for one in slices[by]} for by in slices}
    assert found["heat"] == {0.1: 5, 0.7: 5, 1.0: 5, None: 5}
    assert found["heat:0.7"] == {"[-inf, 0.7)": 5, "[0.7, inf)": 10, None: 5}
    assert list(found["time"].values()) == [4] * 5
    with pytest.raises(ValueError, match="write the bins' edges"):
        only_result(root, by="heat:nan")
