import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from aggregator import Scorer, aggregate
from aggregator.planning.requests import parse_requests
from aggregator.results.leading import best_step, contenders_of, leading_metric
from aggregator.results.methods import RecipeChange, method_of, recipe_changes
from aggregator.settings import Settings
from tests.support.jobs import write_ranks
from tests.support.processes import REPOSITORY
from writer.format.records import replace_record
from writer.format.result import read_published

TARGET = np.array([0, 1, 1, 0])
# Accuracy is best at the first, and log loss at the second.
PROBS = [[0.45, 0.55, 0.55, 0.45], [0.01, 0.99, 0.99, 0.6], [0.9, 0.1, 0.6, 0.4]]


def log_steps(root, probs=PROBS, first=0, head="", **options):
    for step, one in enumerate(probs, first):
        columns = {f"{head}probs": np.array(one), f"{head}target": TARGET, "x": np.array(one)}
        write_ranks(root, [[(np.arange(4), columns)]], size=4, step=step, **options)


def best(root, **settings):
    """Asks as `clean` does, which is told of no metric."""
    return best_step([contenders_of(one, Settings(**settings)) for one in aggregate(root)])


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        (None, (0, "accuracy")),
        (["log_loss", "accuracy"], (1, "log_loss")),
        (["std:x", "confusion_matrix", "mae", "log_loss", "accuracy"], (1, "log_loss")),
        ({"cost": "log_loss"}, (1, "cost")),
        (["f1_per_class", "log_loss"], (0, "f1_per_class/0")),
        (["std:x"], None),
    ],
)
def test_the_first_named_metric_with_a_direction_and_a_value_leads(root, named, expected):
    log_steps(root, metrics=named)
    assert best(root) == expected


def test_a_metric_leads_under_its_head(root):
    log_steps(root, [PROBS[0]] * 2, head="cat/", metrics=["log_loss"])
    assert [one.is_named for one in contenders_of(aggregate(root)[0], Settings())] == [True]
    assert best(root) == (0, "cat/log_loss")


def test_a_metric_that_never_changes_leads_only_if_no_other_was_named(tmp_path):
    always_right = [PROBS[0], [0.1, 0.9, 0.9, 0.1]]
    log_steps(tmp_path / "usual", always_right)
    log_steps(tmp_path / "named", always_right, metrics=["accuracy", "log_loss"])
    assert best(tmp_path / "usual") == (1, "log_loss")
    assert best(tmp_path / "named") == (1, "log_loss")
    log_steps(tmp_path / "alone", always_right, metrics=["accuracy"])
    assert best(tmp_path / "alone") == (0, "accuracy")


def test_a_smoke_test_is_never_best_and_makes_no_metric_move(root):
    log_steps(root, [[0.4, 0.6, 0.6, 0.6], [0.1, 0.9, 0.9, 0.6]])
    for step in (2, 3):
        columns = {"probs": np.array([0.01]), "target": TARGET[:1]}
        write_ranks(root, [[([0], columns)]], size=1, step=step)
    assert best(root) == (1, "log_loss")


@pytest.mark.parametrize(
    ("draws", "expected"), [({}, "mean:correct"), ({"draw": [0, 0]}, "pass@1")]
)
def test_a_correct_column_leads_the_usual_metrics(root, draws, expected):
    for step, (pred, correct) in enumerate(
        [(["4", "x"], [1, 0]), (["It is 4", "It is 5"], [1, 1])]
    ):
        columns = {"pred": pred, "target": ["4", "5"], "correct": correct, **draws}
        write_ranks(root, [[([0, 1], columns)]], size=2, step=step)
    assert best(root) == (1, expected)


def test_the_aggregators_metrics_are_stored_and_later_ones_only_follow(root):
    log_steps(root)
    aggregate(root, metrics=["log_loss"])
    assert aggregate(root, metrics=["accuracy"])[0].named == ["log_loss", "accuracy"]
    assert best(root) == (1, "log_loss")


def test_an_edited_config_decides_what_leads_even_if_nothing_is_left_to_compute(root, tmp_path):
    log_steps(root)
    for name, step in [("log_loss", 1), ("accuracy", 0), ("log_loss", 1)]:
        (config := tmp_path / "config.toml").write_text(f'metrics = ["{name}"]')
        aggregate(root, config=config, metrics=["brier"])
        assert best(root) == (step, name)


def test_a_result_that_was_stored_without_names_keeps_the_jobs_choice(root):
    log_steps(root, metrics=["log_loss"])
    for folder in (one.folder for one in aggregate(root)):
        replace_record(folder, "metrics.json", replace(read_published(folder), named=[]))
    assert aggregate(root)[0].named == []
    assert best(root) == (1, "log_loss")
    assert aggregate(root, metrics=["accuracy"])[0].named == ["log_loss", "accuracy"]


def test_naming_a_usual_metric_that_is_already_computed_makes_it_lead(root):
    log_steps(root)
    assert best(root, metrics=parse_requests("log_loss")) == (1, "log_loss")


def test_the_commonest_choice_leads_several_runs(tmp_path):
    for run, named in {"a": "accuracy", "b": "log_loss", "c": "log_loss", "d": "ece"}.items():
        log_steps(tmp_path / run, PROBS[:1], metrics=named)
    runs = [[contenders_of(one, Settings())] for one in aggregate(tmp_path)]
    assert leading_metric(*runs) == "log_loss"


def test_a_scorer_leads_and_its_outdated_values_do_not_compete(tmp_path):
    old, new = tmp_path / "old/evals", tmp_path / "new/evals"
    log_steps(old)
    log_steps(new)
    lenient = Scorer(lambda sample: sample["x"] + 1, version="1", higher_is_better=True)
    strict = Scorer(lambda sample: sample["x"], version="2", higher_is_better=True)
    before = aggregate(old, metrics=[{"judge": lenient}, "accuracy"])
    after = aggregate(new, metrics=[{"judge": strict}, "accuracy"])
    assert recipe_changes(before) == recipe_changes(after) == []

    mixed = [before[0], *after[1:]]
    assert best_step([contenders_of(one, Settings()) for one in mixed]) == (1, "mean:judge")
    assert recipe_changes(mixed) == [RecipeChange(mixed[0].run, "eval", "mean:judge", [1])]


def test_other_options_under_one_name_are_another_recipe(root):
    for step, bins in enumerate([5, 5, 7, 5]):
        log_steps(root, PROBS[:1], step, metrics=[{"gap": f"ece(bins={bins})"}, "accuracy"])
    assert [one[2:] for one in recipe_changes(aggregate(root))] == [("gap", [2, 3])]


def test_an_object_that_is_given_again_is_no_change(root):
    log_steps(root)
    first, second = (aggregate(root, metrics={"error": lambda frame: 1.0}) for _ in range(2))
    assert first[0].signatures != second[0].signatures
    assert recipe_changes([first[0], second[1]]) == []


@pytest.mark.parametrize("task", ["text", "tokens"])
def test_a_result_with_only_signatures_differs_only_where_a_default_changed(tmp_path, task):
    shutil.copytree(REPOSITORY / "tests/stored/v1-tasks" / task, tmp_path / task)
    (old,), (new,) = aggregate(tmp_path), aggregate(tmp_path, recompute=True)
    assert old.recipes != new.recipes
    alike = [key for key in old.metrics if method_of(key, old) == method_of(key, new)]
    assert alike == (["chrf", "wer", "cer"] if task == "text" else [*old.metrics])


def test_a_scorer_still_leads_once_it_has_scored_again(root):
    log_steps(root)
    for version, higher, step in (("1", True, 1), ("2", True, 1), ("3", False, 0)):
        judge = Scorer(lambda sample: sample["x"], version=version, higher_is_better=higher)
        aggregate(root, metrics=[{"judge": judge}, "log_loss"])
        assert best(root) == (step, "mean:judge")
    aggregate(root, recompute=True)
    assert best(root) == (0, "mean:judge")
