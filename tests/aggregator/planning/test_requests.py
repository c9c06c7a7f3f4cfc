"""Mistakes in the names of metrics."""

import pytest

from aggregator.planning.requests import parse_built_in
from tests.support.jobs import failure_of, only_result, write_ranks


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acuracy", "Did you mean 'accuracy'"),
        ("f1", "Did you mean 'f1_macro'"),
        ("AUROC", "Did you mean 'auroc'"),
        ("maen:loss", "Did you mean 'mean:loss'"),
        ("ece(bin=3)", "Did you mean 'bins'"),
        ("ece(bins=0)", "an integer of at least 1"),
        ("ece(10)", "name=value"),
        ("accuracy@x", "an integer"),
        ("mse@5", "no option 'k'"),
    ],
)
def test_a_misspelt_metric(root, name, message):
    with pytest.raises(ValueError, match=message):
        only_result(root, [name])


def test_a_typo_in_the_writers_metrics_loses_nothing(root):
    write_ranks(root, [[([0], {"pred": [1], "target": [1]})]], size=1, metrics=["acuracy"])
    assert "Did you mean 'accuracy'" in failure_of(root)
    first, later = only_result(root, ["accuracy"]), only_result(root, ["accuracy"])
    assert first.metrics == later.metrics == {"accuracy": 1.0}
    assert ("Did you mean 'accuracy'" in first.notes["acuracy"], later.notes) == (True, {})


@pytest.mark.parametrize("typo", ["mean:los", "lable/accuracy"])
def test_a_name_that_matches_nothing_is_told_and_never_stored(root, typo):
    columns = {"label": {"pred": [1], "target": [1]}, "loss": [2.0]}
    write_ranks(root, [[([0], columns)]], size=1, metrics=["mean:loss"])
    for _ in ("scored", "already published"):
        told = only_result(root, [typo])
        assert told.metrics == {"mean:loss": 2, typo: None}
        assert "Did you mean" in told.notes[typo]
        assert f'"{typo}"' not in next(root.rglob("metrics.json")).read_text()
    later = only_result(root)
    assert (later.metrics, later.notes) == ({"mean:loss": 2}, {})


OTHER_QUANTITIES = """selectivity map50 f2 f2_macro top5 r_squared bleurt meteor mape
    msle rmsle ter auprc rouge3 rougeW coco_ap90 coco_ar log bertscore fid"""


@pytest.mark.parametrize("name", OTHER_QUANTITIES.split())
def test_no_other_quantity_is_suggested(name):
    with pytest.raises(ValueError, match=r"\. `aggregator metrics` lists them"):
        parse_built_in(name)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("iou", "iou_per_class"),
        ("blue", "bleu"),
        ("rogue", "rouge"),
        ("rouge-1", "rouge1"),
        ("macro_f1", "f1_macro"),
        ("logloss", "log_loss"),
        ("pearsonr", "pearson"),
    ],
)
def test_another_spelling_is_suggested(name, meant):
    with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
        parse_built_in(name)
