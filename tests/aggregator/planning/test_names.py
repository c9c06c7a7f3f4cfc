"""`metrics=` as a mapping from the name to report to the metric."""

import numpy as np
import pytest

from tests.support.jobs import evaluate, failure_of, only_result, write_ranks
from tests.support.processes import cli
from writer import InputError, Mean

COLUMNS = {"probs": [0.1, 0.7, 0.8, 0.4], "target": [0, 0, 1, 1], "x": [1.0, 2.0, 3.0, 6.0]}


def test_a_writers_names_are_reported_and_analysed_by_a_later_run(root):
    names = {"val/top (1), 50%": "accuracy", "accuracy": "mean:x", "batch": "mean:loss"}
    write_ranks(root, [[(range(4), {**COLUMNS, "loss": Mean(2.5)})]], size=4, metrics=names)
    expected = {"val/top (1), 50%": 0.5, "accuracy": 3, "batch": 2.5, "mean:loss": 2.5}
    assert only_result(root).metrics == expected
    assert only_result(root, by="target").slices["target"][1]["metrics"]["accuracy"] == 4.5
    assert only_result(root, recompute=True).metrics == expected


def test_a_name_that_is_given_to_another_metric_gets_that_ones_value(root):
    assert evaluate(root, COLUMNS, {"main": "mean:x"}).metrics == {"main": 3}
    assert only_result(root, {"main": "sum:x"}).metrics == {"main": 12}
    assert only_result(root, {"main": "median:x"}, recompute=True).metrics == {"main": 2.5}
    assert only_result(root, {"main": "mae"}).metrics == {"main": None}


@pytest.mark.parametrize("mine", [lambda rows: 9, lambda rows: 1 / 0])
def test_a_users_metric_under_a_built_ins_name_is_never_replaced_by_it(root, mine):
    value = evaluate(root, COLUMNS, {"accuracy": mine}).metrics["accuracy"]
    later = only_result(root, "auroc", by="target")
    assert later.metrics["accuracy"] == value
    assert "accuracy" not in later.slices["target"][0]["metrics"]


def test_heads_and_families_go_under_the_name(root):
    heads = {f"{h}/{c}": np.array([v]) for h in "ab" for c, v in (("pred", 1.0), ("target", 3.0))}
    found = evaluate(root, heads, {"error": "mae", "one": "b/mse"}).metrics
    assert found == {"a/error": 2, "b/error": 2, "one": 4}
    assert only_result(root, {"det": "coco"}).metrics.keys() > {"det/coco_ap", "det/coco_ap50"}


def test_a_dict_beside_a_metric_holds_its_options(root):
    metrics = {
        "auroc": {"group": "patient", "per": None},
        "accuracy": {"threshold": 0.3},
        "mean:x": {},
    }
    columns = {**COLUMNS, "patient": list("aabb")}
    write_ranks(root, [[(range(4), columns)]], size=4, metrics=metrics)
    assert only_result(root).metrics == {"auroc": 1, "accuracy": 0.75, "mean:x": 3}


@pytest.mark.parametrize("value", [True, 0.5, None, "", {"threshold": [0.3]}])
def test_a_value_that_is_neither_a_metric_nor_options_is_refused(root, value):
    with pytest.raises(InputError, match=r"metrics=.* 'accuracy'"):
        write_ranks(root, [[(range(4), COLUMNS)]], size=4, metrics={"accuracy": value})


@pytest.mark.parametrize(
    "metrics",
    [
        "ece(bins=5, bins=10)",
        "accuracy@5(k=3)",
        "mean:x(per=a, per=b)",
        "rouge(as=a, as=b)",
        "own:metric(group=a, group=b)",
        [("auroc(group=a)", {"group": "b"})],
        {"ece(bins=5)": {"bins": 10}},
    ],
)
def test_an_option_that_is_given_twice_is_refused(root, metrics):
    with pytest.raises(InputError, match=r"gives the option \w+ twice"):
        only_result(root, metrics)


@pytest.mark.parametrize(
    "value", ["aurc(group=x)", "f1_marco", "accurcy@5", "balanced", "Top-1 accuracy (%)"]
)
def test_a_misspelt_metric_is_not_replaced_by_its_key(root, value):
    write_ranks(root, [[(range(4), COLUMNS)]], size=4, metrics={"accuracy": value})
    assert "Unknown metric" in failure_of(root)


def test_one_name_for_two_metrics_is_refused(root):
    with pytest.raises(InputError, match="one name 'both'"):
        only_result(root, {"both": "auroc,accuracy"})


@pytest.mark.slow
def test_a_built_in_comes_before_a_users_module_unless_the_file_is_named(
    root, tmp_path, monkeypatch
):
    evaluate(root, COLUMNS, "accuracy")
    (tmp_path / "median.py").write_text("def x(rows):\n    return len(rows)\n")
    monkeypatch.chdir(tmp_path)
    shown = cli("run", root, "-m", "median.py:x, median:x, median.py:x(per=target, as=mine)").stdout
    assert "median.py:x=4 median:x=2.5 mine=2" in shown


def test_computing_one_name_again_keeps_the_names_under_it(root):
    evaluate(root, COLUMNS, {"val": "mean:x", "val/each": "recall_per_class"})
    found = only_result(root, {"val": "sum:x"}).metrics
    assert found == {"val": 12, "val/each/0": 0.5, "val/each/1": 0.5}


@pytest.mark.parametrize("names", ["auroc(as=accuracy), accuracy", "mean:x(as=a), sum:x(as=a)"])
def test_two_metrics_that_would_be_reported_under_one_name_are_refused(root, names):
    with pytest.raises(InputError, match="would be reported as"):
        only_result(root, names)
