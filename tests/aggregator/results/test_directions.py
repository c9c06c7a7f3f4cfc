import shutil

import numpy as np
import pytest

from aggregator import Metric, Scorer, aggregate
from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.registry import all_metrics
from aggregator.planning.config import load_config
from aggregator.results.directions import directions_of, higher_is_better
from aggregator.settings import IN_THREADS, Settings
from tests.support.jobs import evaluate, only_result, write_ranks
from tests.support.processes import REPOSITORY
from writer import Mean

BINARY = {"probs": np.array([0.1, 0.8, 0.4, 0.6]), "target": np.array([0, 1, 1, 0])}
NUMBERS = np.array([1.0, 2.0, 3.0, 5.0])


def published(root, config=None):
    """Asks as a process does that was told of no metric."""
    return directions_of(only_result(root), Settings(config=load_config(config)))


def test_every_built_in_declares_a_direction():
    assert [one.name for one in all_metrics() if one.higher_is_better is None] == []
    assert {one.name for one in all_metrics() if one.higher_is_better is False} == {
        *("log_loss", "brier", "ece", "mse", "rmse", "mae", "wer", "cer", "perplexity"),
        *(f"nuscenes_a{error}e" for error in "tsova"),
    }


def test_parts_heads_groups_and_names_keep_their_metrics_direction(root):
    columns = {**BINARY, "age/pred": NUMBERS, "age/target": NUMBERS / 2, "site": np.arange(4) // 2}
    names = ["f1_per_class", "mae(per=site)", "sensitivity(specificity=0.5)"]
    evaluate(root, columns, [*names, {"error": "auroc", "reward": "brier"}])
    expected = {
        "f1_per_class/0": True,
        "f1_per_class/1": True,
        "age/mae(per=site)": False,
        "sensitivity(specificity=0.5)": True,
        "sensitivity(specificity=0.5)/threshold": None,
        "reward": False,
        "error": True,
    }
    assert expected.items() <= published(root).items()


def test_only_plain_words_of_a_column_decide(root):
    expected = {
        "mean:reward": True,
        "sum:isCorrect": True,
        "median:val_loss": False,
        "mean:loss": False,
        "mean:loss/scale": None,
        "mean:glossary": None,
        "mean:reward_loss": None,
        "mean:no_error": None,
        "std:reward": None,
    }
    columns = {key.partition(":")[2]: NUMBERS for key in expected} | {"loss/scale": Mean(2.0)}
    write_ranks(root, [[(np.arange(4), columns)]], size=4, metrics=list(expected))
    assert published(root) == expected


def test_what_users_code_declares_is_published(root):
    def spread(samples, context):
        return {"mean": 1.0, "cut": 2.0}

    def judge(sample):
        return {"stars": sample["x"], "loss": sample["x"], "seconds": sample["x"]}

    metrics = {
        "loss": Metric("m", lambda *_: {}, spread, higher_is_better={"": True, "cut": None}),
        "accuracy_gap": lambda frame: 1.0,
        "worst_error": lambda frame: 1.0,
        "judge": Scorer(judge, higher_is_better={"stars": False, "loss": True}),
    }
    evaluate(root, {"x": NUMBERS}, metrics)
    assert published(root) == {
        "loss/mean": True,
        "loss/cut": None,
        "accuracy_gap": None,
        "worst_error": False,
        "mean:x": None,
        "mean:stars": False,
        "mean:loss": True,
        "mean:seconds": None,
    }
    planned = Rescorer(only_result(root), Settings(), IN_THREADS).metrics
    assert {one.key: higher_is_better(one) for one in planned}["mean:loss"] is True


@pytest.mark.slow
def test_a_torchmetrics_object_says_for_itself(root):
    from torchmetrics import MetricCollection, classification

    members = {
        "a": classification.BinaryHammingDistance(),
        "b": classification.BinaryF1Score(),
        "c": classification.BinaryStatScores(),
    }
    evaluate(root, BINARY, {"all": MetricCollection(members)})
    found = published(root)
    assert (found["all/a"], found["all/b"], found["all/c/fp"]) == (False, True, None)


def test_the_config_comes_first_and_recomputes_nothing(root, tmp_path):
    (config := tmp_path / "c.toml").write_text('higher_is_better = { x = true, "sum:x" = false }')
    write_ranks(root, [[(np.arange(4), {"x": NUMBERS})]], size=4, metrics="mean:x,sum:x,std:x")
    expected = {"mean:x": True, "sum:x": False, "std:x": None}
    first = only_result(root, config=config)
    assert published(root) == expected

    stored = (file := root / "eval/0/a/metrics.json").stat()
    config.write_text("[evaluations.eval]\nhigher_is_better = { x = false }")
    assert only_result(root, config=config).signatures == first.signatures
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (stored.st_ino, stored.st_mtime_ns)
    assert published(root, config) == {**expected, "mean:x": False}


def test_a_result_that_was_stored_without_recipes_has_directions(tmp_path):
    stored = REPOSITORY / "tests/stored/v1-tasks/regression"
    shutil.copytree(stored, tmp_path / "regression")
    found = directions_of(aggregate(tmp_path)[0], Settings())
    assert (found["mae"], found["r2"]) == (False, True)


def test_anything_but_true_or_false_is_refused(tmp_path):
    (config := tmp_path / "c.toml").write_text('higher_is_better = { x = "max" }')
    with pytest.raises(ValueError, match=r"c.toml: higher_is_better must be a table from"):
        load_config(config)
    with pytest.raises(ValueError, match=r"must be True, False, None .* but is 'max'"):
        Scorer(len, higher_is_better="max")
    with pytest.raises(ValueError, match="but is 1"):
        Metric("m", len, len, higher_is_better=1)
