"""The families are imported as they are needed, and each name is found in its own."""

import subprocess
import sys

import pytest

from aggregator.metrics.registry import FAMILIES, all_metrics, metrics_named
from tests.support.jobs import evaluate

RUN = """
import sys
from aggregator.cli import app
app(["run", sys.argv[1], "--recompute", "-m", "accuracy,mean:x"], standalone_mode=False)
print(*sys.modules, file=sys.__stdout__)
"""


def test_no_family_hides_a_name_of_another():
    metrics = all_metrics()
    for name in {name for one in metrics for name in (one.name, one.group) if name}:
        assert metrics_named(name) == [one for one in metrics if name in (one.name, one.group)]


def test_each_task_is_listed_with_a_family():
    listed = {task for tasks in FAMILIES.values() for task in tasks}
    assert listed == {task for one in all_metrics() for task in one.tasks}


@pytest.mark.slow
@pytest.mark.fresh
def test_a_run_imports_no_large_family_that_it_does_not_use(root):
    evaluate(root, {"probs": [0.1, 0.7], "target": [0, 1], "x": [1.0, 2.0]}, "accuracy")
    shown = subprocess.check_output([sys.executable, "-c", RUN, root], text=True).split()
    loaded = {family for family in FAMILIES if f"aggregator.metrics.{family}" in shown}
    assert "classification" in loaded
    assert not loaded & {"coco", "nuscenes", "segmentation", "tagging", "text"}
