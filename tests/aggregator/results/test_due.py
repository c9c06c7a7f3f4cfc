"""A result never outlives what made it."""

import shutil

import numpy as np
import pytest

from aggregator import aggregate, history
from aggregator.results import process
from tests.support.jobs import only_result, write_ranks
from tests.support.processes import cli, json_lines
from writer.format.records import replace_record
from writer.format.result import read_published

BINARY = [[(range(4), {"probs": [0.2, 0.6, 0.7, 0.95], "target": [0, 1, 1, 1]})]]
MAPS = [[([0], {"target": np.array([[0, 2, 1, 2]]), "pred": np.array([[0, 0, 1, 1]])})]]


@pytest.mark.parametrize("named_again", ["accuracy", "brier"])
def test_an_option_that_is_taken_out_of_the_config_is_taken_back(root, tmp_path, named_again):
    write_ranks(root, BINARY, size=4)
    (config := tmp_path / "config.toml").write_text("options = { threshold = 0.9 }")
    assert only_result(root, "accuracy", config=config).metrics["accuracy"] == 0.5
    config.write_text("# options = { threshold = 0.9 }")
    assert only_result(root, named_again, config=config).metrics["accuracy"] == 1


@pytest.mark.slow
def test_report_with_a_config_gives_what_run_gives(root, tmp_path):
    (config := tmp_path / "config.toml").write_text(
        "metrics = ['iou_per_class']\noptions = { ignore = 2 }"
    )
    for command, flags in {"run": [], "report": ["-o", tmp_path / "report.html"]}.items():
        write_ranks(root / command, MAPS, size=1, task="segmentation")
        assert only_result(root / command).metrics["miou"] == 1 / 3
        assert cli(command, root / command, "--config", config, *flags).returncode == 0
    report, run = aggregate(root)
    assert report.metrics == run.metrics
    assert (run.metrics["miou"], run.metrics["iou_per_class/1"]) == (1, 1)


def falsify(result, **metrics):
    """As a release with a fault in a metric would have left it."""
    published = read_published(result.folder)
    published.metrics.update(metrics)
    replace_record(result.folder, "metrics.json", published)


def test_recompute_keeps_each_metrics_options(root, tmp_path):
    write_ranks(root, BINARY, size=4)
    (config := tmp_path / "config.toml").write_text("options = { threshold = 0.9 }")
    right = only_result(root, "accuracy,mcc", config=config)
    falsify(right, accuracy=9, mcc=9)
    assert only_result(root, "accuracy").metrics["accuracy"] == 9
    assert only_result(root, "accuracy", recompute=True).metrics == right.metrics
    falsify(right, mcc=9)
    (line,) = json_lines(cli("run", root, "--json", "-m", "accuracy", "--recompute", "--wait", "9"))
    assert line["metrics"] == right.metrics


def test_recompute_does_not_drop_what_only_the_config_knows(root, tmp_path):
    write_ranks(root, MAPS, size=1, task="segmentation", metrics="iou_per_class")
    (config := tmp_path / "config.toml").write_text("class_names = ['road', 'car', 'sky']")
    before = only_result(root, config=config)
    assert "name the config too" in only_result(root, recompute=True).error
    assert only_result(root) == before == only_result(root, config=config, recompute=True)


def test_history_writes_no_merged_file(root):
    write_ranks(root, BINARY, size=4)
    cli("run", root, "--no-predictions")
    write_ranks(root, BINARY, size=4, step=1)
    assert history(root)["accuracy"].tolist() == [1, 1]
    assert not list(root.rglob("predictions.parquet"))


@pytest.mark.parametrize("rerun", [False, True])
@pytest.mark.parametrize("moment", ["evaluate", "score_as_record", "publish"])
def test_a_root_that_is_deleted_during_scoring_gets_nothing(root, monkeypatch, moment, rerun):
    write_ranks(root, [[([0], {"x": [1.0]})]], size=1)
    step = getattr(process, moment)

    def after_deleting(*arguments, **options):
        monkeypatch.undo()
        shutil.rmtree(root)
        if rerun:
            write_ranks(root, [[([0], {"x": [2.0]})]], size=1)
        return step(*arguments, **options)

    monkeypatch.setattr(process, moment, after_deleting)
    result = only_result(root)
    assert (result.state, result.metrics) == ("waiting", {})
    assert (root.exists(), list(root.rglob("metrics.json"))) == (rerun, [])
    assert [one.metrics for one in aggregate(root)] == [{"mean:x": 2}] * rerun


@pytest.mark.parametrize("recompute", [False, True])
def test_a_metric_that_does_not_apply_is_not_stored(root, recompute):
    write_ranks(root, BINARY, size=4)
    before = only_result(root)
    asked = only_result(root, "mae,perplexity", recompute=recompute)
    assert asked.metrics == {**before.metrics, "mae": None, "perplexity": None}
    assert only_result(root).metrics == before.metrics
