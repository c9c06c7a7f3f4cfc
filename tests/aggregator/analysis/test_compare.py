"""Each cause of "another number on four GPUs than on one" is planted, and must be named."""

import dataclasses

import numpy as np
import pytest
from scipy.stats import binomtest

from aggregator import Scorer, aggregate
from aggregator.analysis.better import Contest, fixed_and_broken
from aggregator.analysis.compare import compare as pair
from aggregator.analysis.intervals import Bootstrap
from aggregator.settings import IN_THREADS, Settings
from tests.support import evaluations
from tests.support.jobs import count_rows, only_result, take, write_ranks
from tests.support.processes import cli, json_lines
from tests.support.references import scipy_interval

COLUMNS = evaluations.classification()


@pytest.fixture
def compare(root):
    evaluations.log(root / "one", COLUMNS, 400, world_size=1)

    def against(columns, *flags, size=400):
        evaluations.log(root / "four", columns, size, world_size=4)
        done = cli("compare", root / "one", root / "four", "--json", "--resamples", "100", *flags)
        return done.returncode, *json_lines(done)

    return against


def test_identical(compare):
    status, found = compare(COLUMNS)
    assert (status, found["verdict"], found["findings"][0]) == (
        0,
        "identical",
        "Both cover the same 400 samples.",
    )
    assert found["metrics"]["auroc"]["difference"] == 0


def test_dropped_samples(compare):
    status, found = compare(take(COLUMNS, np.arange(384)), "--tolerance", "1", size=384)
    assert (status, found["verdict"], found["only_in_a"]) == (1, "different data", 16)
    assert "16 of A's 400 samples are not in B: ids 384, 385" in found["findings"][0]
    accuracy = found["metrics"]["accuracy"]
    assert (accuracy["difference"], accuracy["a"] != accuracy["b"]) == (0, True)


def test_different_targets(compare):
    target = np.where(np.arange(400) == 7, (COLUMNS["target"] + 1) % 5, COLUMNS["target"])
    status, found = compare({**COLUMNS, "target": target})
    assert (status, found["verdict"]) == (1, "different data")
    assert "The targets differ on 1 shared rows, in 'target': ids 7." in found["findings"]


def test_different_weights(compare, root):
    logits = COLUMNS["logits"].copy()
    logits[:, 3] -= 2
    logits[11, COLUMNS["target"][11]] -= 50
    status, found = compare({**COLUMNS, "logits": logits})
    assert (status, found["verdict"]) == (1, "same data, different predictions")
    assert any("different weights" in text for text in found["findings"])
    assert found["changed_classes"][0]["class"] == "3"
    right = [one.argmax(axis=1) == COLUMNS["target"] for one in (COLUMNS["logits"], logits)]
    assert [right[0][one["id"]] != right[1][one["id"]] for one in found["changed_samples"]] == [
        True
    ] * 10
    expected = scipy_interval(lambda a, b: b.mean() - a.mean(), *right, resamples=100)
    assert found["metrics"]["accuracy"]["interval"] == expected
    lines = cli("compare", root / "one", root / "four", "--resamples", "5").stdout.splitlines()
    assert (lines[5], lines[-1]) == (found["findings"][0], f"Verdict: {found['verdict']}")
    done = cli("compare", root / "one", root / "four", "--resamples", "5", "-m", "log_loss")
    assert "changed most\tmeasure\tA\tB\n11\tlog_loss" in done.stdout


@pytest.mark.parametrize(("flags", "expected"), [([], 1), (["--tolerance", "1e-3"], 0)])
@pytest.mark.sweep
def test_a_tolerance_lets_rounding_pass(compare, flags, expected):
    status, found = compare({**COLUMNS, "logits": COLUMNS["logits"] * np.float32(1 + 1e-6)}, *flags)
    assert (status, found["verdict"]) == (expected, "same data, different predictions")


def test_trouble_is_neither_identical_nor_different(root):
    evaluations.log(root / "good", COLUMNS, 400)
    write_ranks(root / "bad", [[([0], {"x": [1]})]], size=2)
    for other, message in [
        ("bad", "Missing ids: 1"),
        ("absent", "no evaluation"),
        ("", "Which one"),
    ]:
        done = cli("compare", root / "good", root / other)
        assert (done.returncode, message in done.stderr) == (2, True)


def compare_columns(root, a, b, *flags, ids=None, **options):
    for name, columns in (("a", a), ("b", b)):
        evaluations.log(root / name, columns, count_rows(columns), ids, world_size=1, **options)
    done = cli("compare", root / "a", root / "b", "--json", "--resamples", "5", *flags)
    return done.returncode, *json_lines(done)


BOX = {"boxes": [[0.0, 0, 10, 10]], "labels": [1], "scores": [0.9]}
TWO_BOXES = {"boxes": [[0.0, 0, 10, 10], [50, 50, 60, 60]], "labels": [1, 1], "scores": [0.9, 0.1]}


@pytest.mark.parametrize(
    ("a", "b", "task", "verdict"),
    [
        ((BOX, BOX), (TWO_BOXES, BOX), "detection", "same data, different predictions"),
        (([1.0], [1.0]), ([1.0, 7], [1.0, 7]), "regression", "different data"),
        (([5], [5]), ([5, 9], [5, 9]), "tokens", "different data"),
        (([5], [5]), ([5, 3, 4], [5, -100, -100]), "tokens", "identical"),
    ],
)
def test_a_longer_row_differs_unless_it_is_padding(root, a, b, task, verdict):
    a, b = ({"pred": [pred], "target": [target]} for pred, target in (a, b))
    assert compare_columns(root, a, b, task=task)[1]["verdict"] == verdict


def test_null_metrics_are_not_within_a_tolerance(root):
    a = {"pred": np.array([1.0, np.nan]), "target": np.ones(2)}
    assert compare_columns(root, a, {**a, "pred": 100 * a["pred"]}, "--tolerance", "0.1")[0] == 1


def test_without_the_config_the_published_numbers_are_compared(root, tmp_path):
    (tmp_path / "truth.json").write_text(
        """{"images": [{"id": 0}], "categories": [{"id": 1}],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [0, 0, 10, 10]}]}"""
    )
    (config := tmp_path / "config.toml").write_text("ground_truth = 'truth.json'")
    a, b = (
        {"pred": [{**BOX, "boxes": [[x, 0, x + 10, 10]]}], "target": [{**BOX, "labels": [2]}]}
        for x in (0, 50)
    )
    compare_columns(root, a, b, "--config", config)
    done = cli("compare", root / "a", root / "b", "--json", "--tolerance", "0.01")
    found = json_lines(done)[0]["metrics"]["coco_ap"]
    assert (done.returncode, found["a"], found["b"]) == (1, pytest.approx(1), 0)


def test_other_options_from_a_config_are_not_subtracted(root, tmp_path):
    columns = {"probs": np.array([0.1, 0.4, 0.6, 0.9]), "target": np.array([0, 1, 1, 1])}
    (config := tmp_path / "config.toml").write_text("options = { threshold = 0.2 }")
    for side, flags in (("a", []), ("b", ["--config", config])):
        evaluations.log(root / side, columns, 4)
        assert cli("run", root / side, "-m", "accuracy", *flags).returncode == 0
    (found,) = json_lines(cli("compare", root / "a", root / "b", "--json"))
    assert found["metrics"]["accuracy"] == {"a": 0.75, "b": 1, "difference": None, "interval": None}
    assert "accuracy with threshold=0.2 in B" in found["not_compared"]["accuracy"]
    assert found["verdict"] == "identical"


@pytest.mark.slow
def test_an_edited_metric_has_no_say_in_the_verdict(root, tmp_path):
    for side, factor in (("a", "1"), ("b", "10")):
        (tmp_path / "own.py").write_text(f"def top(frame): return {factor} * frame['x'].max()")
        evaluations.log(root / side, {"x": np.ones(3)}, 3)
        cli("run", root / side, "-m", f"{tmp_path}/own.py:top(as=top)")
    (found,) = json_lines(cli("compare", root / "a", root / "b", "--json"))
    assert found["metrics"]["top"] == {"a": 1, "b": 10, "difference": None, "interval": None}
    assert (found["verdict"], "code=" in found["not_compared"]["top"]) == ("identical", True)


def test_a_scorer_that_wavers_is_not_blamed_on_the_model(root):
    for side, verdict in (("a", 0), ("b", 1)):
        evaluations.log(root / side, {"pred": ["x"], "target": ["x"]}, 1, world_size=1)
        aggregate(root / side, {"judge": Scorer(lambda _, v=verdict: v, version="1")})
    (found,) = json_lines(cli("compare", root / "a", root / "b", "--json", "--resamples", "5"))
    assert "different verdicts on equal rows" in str(found["findings"])
    assert "weights" not in str(found["findings"])


def test_a_spare_column_is_not_blamed_on_the_model(compare):
    _, found = compare({**COLUMNS, "site": COLUMNS["site"][::-1]})
    assert "in 'site'" in str(found["findings"])
    assert "weights" not in str(found["findings"])
    assert found["changed_samples"] == []
    assert (found["different_predictions"], found["verdict"] != "identical") == (0, True)
    assert found["different_spare"] == np.count_nonzero(COLUMNS["site"] != COLUMNS["site"][::-1])


def answers(wrong):
    pred = ["no" if at in wrong else "yes" for at in range(40)]
    return {"pred": pred, "target": ["yes"] * 40, "subject": ["law"] * 20 + ["math"] * 20}


def test_it_says_which_is_better_and_where(root):
    flags = "--by", "subject", "--resamples", "100", "-m", "exact_match"
    status, found = compare_columns(root, answers(range(12)), answers([0, 30]), *flags)
    assert (status, found["better"], found["fixed"], found["broken"]) == (1, "b", 11, 1)
    assert (found["fixed_ids"], found["broken_ids"]) == ([*range(1, 12)], [30])
    assert found["p_value"] == pytest.approx(binomtest(1, 12).pvalue)
    assert [
        (one["value"], one["a"], one["b"], one["better"], one["fixed"], one["broken"])
        for one in found["slices"]["subject"]
    ] == [("law", 0.4, 0.95, "b", 11, 0), ("math", 1, 0.95, None, 0, 1)]
    lines = cli("compare", root / "b", root / "a", *flags).stdout.splitlines()
    assert lines[0].startswith("A is better by exact_match: A 0.95, B 0.7.")
    assert lines[1] == "B fixed 1 of the samples: ids 30."
    done = cli("compare", root / "a", root / "a", "--by", "subjekt")
    assert (done.returncode, "Cannot slice by 'subjekt'" in done.stderr) == (2, True)


def test_samples_are_ranked_by_the_metric_that_is_looked_at(root):
    a = {**answers(range(20)), "correct": np.arange(40) >= 20}
    b = {**answers([]), "correct": np.arange(40) != 30}
    _, found = compare_columns(root, a, b, metrics="mean:correct,exact_match")
    changed = [(one["id"], one["measure"], one["b"]) for one in found["changed_samples"]]
    assert changed[:3] == [(0, "mean:correct", 1), (30, "mean:correct", 0), (1, "mean:correct", 1)]
    results = [only_result(root / side) for side in "ab"]
    paired = pair(*results, Settings(), IN_THREADS, Bootstrap(5), 0).paired
    for key, broken in (("mean:correct", [30]), ("exact_match", [])):
        contest = Contest.of(*paired, [key])
        assert [[*one] for one in fixed_and_broken(contest)] == [[*range(20)], broken]
    known = [dataclasses.replace(one, weights=one.path) for one in results]
    findings = pair(*known, Settings(), IN_THREADS, Bootstrap(5), 0).comparison.findings
    assert [one for one in findings if "weights" in one] == ["They evaluated different weights."]


def test_a_lower_error_is_better(root):
    a = {"pred": np.arange(1.0, 11), "target": np.zeros(10)}
    _, found = compare_columns(root, a, {**a, "pred": a["pred"] / 2}, "-m", "mae", metrics="mse")
    assert (found["leading"], found["better"], found["fixed_ids"][0]) == ("mae", "b", 9)


def test_pooled_rows_are_fixed_once(root):
    a = {"probs": np.full(6, 0.2), "target": np.ones(6, int), "patient": [*"zzyyxx"]}
    b = {**a, "probs": np.array([0.2, 0.2, 0.2, 0.2, 0.9, 0.9])}
    _, found = compare_columns(root, a, b, "-m", "accuracy(group=patient)")
    assert (found["better"], found["fixed_ids"], found["broken"]) == (None, [4], 0)


def test_folders_of_tasks_are_paired_by_name(root):
    for step, name, wrong in [(1, "x", range(12)), (2, "x", []), (1, "y", []), (2, "y", [])]:
        evaluations.log(root, answers(wrong), 40, world_size=1, name=name, step=step)
    command = "compare", root, root, "--steps", "1", "2", "--resamples", "50"
    done = cli(*command, "--json")
    found = [(one["name"], one["better"], one["fixed"]) for one in json_lines(done)]
    assert (done.returncode, found) == (1, [("x", "b", 12), ("y", None, 0)])
    evaluations.log(root, answers([]), 40, world_size=1, name="z", step=2)
    done = cli(*command)
    assert done.stdout.splitlines()[1].startswith("y: A and B are not told apart")
    assert (done.stdout.count("B is better"), "weights" in done.stdout) == (1, False)
    assert (done.returncode, "Only B has 'z'." in done.stderr) == (2, True)


def test_a_query_changes_as_a_whole(root):
    pairs = [(query, doc) for query in "pq" for doc in "xy"]
    a = {"scores": [2.0, 1, 2, 1], "relevance": [1, 0, 1, 0]}
    _, found = compare_columns(root, a, {**a, "scores": [3.0, 1, 2, 5]}, ids=pairs)
    (changed,) = found["changed_samples"]
    assert (changed["id"][0], changed["a"], changed["b"]) == ("q", 1, 1 / np.log2(3))


def test_the_roots_can_be_left_untouched(root, tmp_path):
    columns = {"x": [1.0]}
    status, _ = compare_columns(root, columns, columns, "--results", tmp_path / "1", tmp_path / "2")
    assert (status, list(root.rglob("metrics.json"))) == (0, [])


def test_draws_are_averaged_before_a_sample_counts_as_fixed_or_broken(tmp_path):
    sides = {"a": [[1, 0, 0], [0, 0, 0], [1, 1, 0]], "b": [[0, 0, 1], [1, 1, 0], [0, 0, 1]]}
    for name, right in sides.items():
        columns = {"draw": np.tile(range(3), 3), "correct": np.ravel(right) > 0}
        batches = [[(np.repeat(range(3), 3), columns)]]
        write_ranks(tmp_path / name, batches, size=3, metrics=["mean:correct"])
    (found,) = json_lines(cli("compare", tmp_path / "a", tmp_path / "b", "--json"))
    assert (found["fixed_ids"], found["broken_ids"]) == ([1], [2])
    changes = [(one["id"], one["a"], one["b"]) for one in found["changed_samples"]]
    assert changes == [(1, 0, 2 / 3), (2, 2 / 3, 1 / 3)]


def test_an_unnamed_metric_that_is_0_on_both_sides_does_not_decide(tmp_path):
    for name, pred in {"a": "a dog", "b": "a cat sat"}.items():
        columns = {"pred": [pred] * 8, "target": ["a cat sat down"] * 8}
        write_ranks(tmp_path / name, [[(np.arange(8), columns)]], size=8)
    (found,) = json_lines(cli("compare", tmp_path / "a", tmp_path / "b", "--json"))
    assert (found["leading"], found["better"], found["fixed"]) == ("token_f1", "b", 8)
