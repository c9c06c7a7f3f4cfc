"""`clean` keeps what a newer attempt hides but does not repeat, and works on a full disk."""

import errno
import warnings

import pytest

from aggregator import aggregate
from aggregator.results import publish
from tests.support.jobs import only_result, write_ranks
from tests.support.processes import cli


def write(root, attempt, size=4, **options):
    write_ranks(root, [[(range(size), {"x": [1.0] * size})]], size=size, attempt=attempt, **options)


def left(root):
    return {file.parent.name for file in root.rglob("*.marker.json")}


def test_an_evaluation_of_another_size_is_warned_of_and_the_original_kept(root):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        write(root, "first try")
        write(root, "validation")
    with pytest.warns(UserWarning, match="evaluation of 4 samples, and this one of 6") as caught:
        write(root, "test", size=6)
    assert "jobs.py" in caught[0].filename
    aggregate(root)
    assert "it is of 4 samples and not 6" in cli("clean", root, "--keep-last", "1").stdout
    assert left(root) == {"validation", "test"}


def test_putting_a_wrong_size_right_is_not_warned_of(root):
    write_ranks(root, [[([0], {"x": [1.0]})]], size=2)
    aggregate(root)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        write(root, "right", size=1)
    aggregate(root)
    cli("clean", root)
    assert left(root) == {"right"}


@pytest.mark.parametrize(("key", "is_another"), [("lr", True), ("start_time", False)])
def test_a_job_with_other_meta_is_another_job(root, monkeypatch, key, is_another):
    for job in "12":
        monkeypatch.setattr("writer.launch.opens._process", job)
        write(root, job, meta={key: int(job), "epoch": 3})
    assert ("meta.lr is 1 and not 2" in only_result(root).notes.get("attempt", "")) == is_another
    cli("clean", root)
    assert left(root) == ({"1", "2"} if is_another else {"2"})


def test_a_merged_file_that_did_not_fit_does_not_keep_the_samples(root, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(root, "a")
    monkeypatch.setattr(publish, "write_predictions", no_space)
    assert "No space left" in only_result(root).error
    cli("clean", root, "--keep-last", "0")
    assert not list(root.rglob("*.parquet"))
    assert only_result(root).metrics == {"mean:x": 1}
