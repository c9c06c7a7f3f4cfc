"""An exception from a user's code may quote a URL with a key, and results get sent around."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from aggregator import Metric, Scorer, Undefined, aggregate
from tests.support.jobs import write_ranks
from tests.support.processes import cli
from writer.format.records import replace_record
from writer.format.result import read_published

SAID = "403 for https://me:hunter2@judge.example/v1?key=hunter2 today"
KEPT = "403 for https://judge.example/v1 today"


def raising(kind):
    def call(*_):
        raise kind(SAID)

    return call


@pytest.fixture
def stored(root):
    write_ranks(root, [[(np.arange(4), {"x": np.arange(4.0)})]], size=4)
    return root / "eval/0/a/metrics.json"


@pytest.mark.parametrize(
    "metric",
    [
        raising(OSError),
        raising(Undefined),
        Metric("m", raising(ValueError), lambda *_: 1.0),
        Scorer(raising(OSError), version="1", retries=0),
    ],
)
def test_a_note_has_the_url_without_its_key(root, stored, metric):
    (result,) = aggregate(root, metrics={"judge": metric})
    assert KEPT in " ".join(result.notes.values())
    assert "hunter2" not in json.dumps(result.to_dict()) + stored.read_text()


@pytest.mark.slow
def test_a_report_leaves_out_a_key_that_a_stored_note_has(root, stored):
    folder = aggregate(root)[0].folder
    replace_record(folder, stored.name, replace(read_published(folder), notes={"mean:x": SAID}))
    report = root / "report.html"
    assert cli("report", root, "-o", report).returncode == 0
    assert ("hunter2" in report.read_text(), "judge.example" in report.read_text()) == (False, True)
