"""The job's own aggregator and any other publish their results without losing each other's."""

from dataclasses import replace

import msgspec
import pytest

from aggregator.directory.discovery import find_attempts
from aggregator.planning.requests import parse_requests
from aggregator.results.process import process_attempt
from aggregator.settings import Settings
from tests.support.jobs import only_result, write_ranks
from writer.format import paths
from writer.format.records import replace_record
from writer.format.result import read_published
from writer.storage.folder import Folder


def mine(frame):
    return 7


@pytest.fixture
def other(root):
    """The result of an aggregator that does not have the job's object."""
    write_ranks(root, [[([0], {"x": [1.0]})]], size=1, metrics=["<job>:mine#0a"])
    return only_result(root, ["mean:x"])


def score_as_job(root, metric):
    settings = replace(Settings(), job_objects=tuple(parse_requests([metric])))
    return process_attempt(find_attempts(Folder.at(root))[0], settings).result()


def store(result, record, **changes):
    replace_record(result.folder, paths.METRICS, msgspec.structs.replace(record, **changes))


def test_a_late_write_by_another_aggregator_loses_nothing(root, other):
    stale = read_published(other.folder)
    assert (other.metrics, other.left_to_job) == ({"mean:x": 1}, ["mine"])
    score_as_job(root, mine)
    store(other, stale)
    merged = only_result(root)
    assert (merged.metrics, merged.notes) == ({"mean:x": 1, "mine": 7}, {})
    store(other, stale, markers_digest="of a rerun")
    assert read_published(other.folder).metrics == {"mean:x": 1}


def test_the_job_stops_waiting_even_if_its_objects_add_nothing(root, other):
    assert score_as_job(root, "mean:x").left_to_job == []
    assert read_published(other.folder).left_to_job == []


def test_the_nulls_of_an_earlier_release_become_the_note(root, other):
    null = "<job>:mine"
    old = {"metrics": {"mean:x": 1, null: None}, "notes": {null: "The job holds this metric."}}
    store(other, read_published(other.folder), left_to_job=[], **old)
    opened = only_result(root)
    assert (opened.metrics, opened.notes) == (other.metrics, other.notes)
    assert "mine" in opened.notes["left_to_job"]
