"""A marker that cannot be read just now says nothing of its attempt."""

import errno

import pytest

from aggregator.shards import markers
from tests.support.jobs import write_ranks
from tests.support.processes import cli
from writer.storage.buckets.limits import StoreUnavailable


@pytest.mark.parametrize(
    "error", [StoreUnavailable("403 ExpiredToken"), OSError(errno.EIO, "Input/output error")]
)
def test_clean_keeps_a_steps_only_numbers(root, monkeypatch, error):
    write_ranks(root, [[([0], {"x": [1]})]], size=1, attempt="good")
    cli("run", root)
    write_ranks(root, [[([5], {"x": [1]}), ([6], {"x": [1]})]], size=1, attempt="too-many")
    cli("run", root)
    before, read = set(root.rglob("good/*")), markers.read_record

    def refuse_the_good_one(folder, file, kind):
        if folder.name == "good":
            raise error
        return read(folder, file, kind)

    monkeypatch.setattr(markers, "read_record", refuse_the_good_one)
    cli("clean", root)
    assert "metrics.json" in {file.name for file in before}
    assert set(root.rglob("good/*")) == before
