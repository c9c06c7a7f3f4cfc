"""Damaged shards, and markers that are damaged or disagree, never become a number."""

import shutil

import numpy as np
import pytest

from tests.support.jobs import failure_of, only_result, write_ranks
from tests.support.two_ranks import RANKS, flip
from writer import Writer


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "is missing"),
        (lambda d: d[:-1], "is short"),
        (flip, "altered"),
        (lambda d: d + b"x", "altered"),
    ],
)
def test_a_damaged_shard_fails_until_it_is_restored(root, attempt, damage, message):
    (shard,) = attempt.glob("rank-00001.*.parquet")
    data = shard.read_bytes()
    shard.write_bytes(damage(data)) if damage else shard.unlink()
    error = failure_of(root)
    assert f"{shard.name} of rank 1" in error
    assert message in error
    shard.write_bytes(data)
    assert only_result(root).metrics["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"size": 2', b'"size": 1', "checksum does not match"),
        (b"{", b"", "is damaged"),
        (
            b'"format": 3',
            b'"format": 4',
            "format version 4, and this release reads up to version 3",
        ),
    ],
)
def test_a_changed_marker(root, attempt, old, new, message):
    marker = attempt / "rank-00001.marker.json"
    marker.write_bytes(marker.read_bytes().replace(old, new))
    assert message in failure_of(root)


def test_a_marker_from_elsewhere(root, attempt):
    write_ranks(root, RANKS, size=2, step=1)
    for file in (root / "eval" / "1" / "a").glob("rank-00001.*"):
        shutil.copy(file, attempt)
    assert "does not belong there" in failure_of(attempt)


def test_files_that_no_marker_lists_are_ignored(root, attempt):
    (shard,) = attempt.glob("rank-00001.*.parquet")
    shutil.copy(shard, attempt / "rank-00001.abc.000001.parquet")
    for stray in (".DS_Store", "notes.txt", "rank-000001.marker.json"):
        (attempt / stray).write_text("stray")
    result = only_result(root)
    assert (result.samples, result.duplicates) == (2, 0)


@pytest.mark.parametrize(
    ("options", "columns", "message"),
    [
        ({"size": 3}, {}, "size=: rank 0 has 2 and rank 1 has 3"),
        ({"world_size": 3}, {}, "the world size: rank 0 has 2 and rank 1 has 3"),
        ({}, {"extra": [1]}, "the columns"),
        ({}, {"logits": np.zeros((1, 3))}, "the number of classes"),
        ({}, {"logits": np.zeros((1, 2), np.float32)}, "the type of column 'logits'"),
        ({"task": "none"}, {}, "the task"),
    ],
)
def test_ranks_that_disagree(root, options, columns, message):
    for rank, ((index, batch),) in enumerate(RANKS):
        arguments = {"size": 2, "world_size": 2, **(options if rank else {})}
        with Writer(root, rank=rank, attempt="a", **arguments) as writer:
            writer.log(index, **{**batch, **(columns if rank else {})})
    assert f"Ranks disagree on {message}" in failure_of(root)
