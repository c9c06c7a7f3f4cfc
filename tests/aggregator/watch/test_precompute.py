"""Under `watch`, statistics are computed as shards land, and are used only if they still hold."""

import numpy as np
import pytest

from aggregator.pipeline import sorting
from aggregator.settings import Settings
from aggregator.watch.watcher import Watcher
from tests.support.jobs import evaluate
from tests.support.processes import eventually
from writer import Writer
from writer.storage.folder import Folder


@pytest.fixture
def watch_job(root, monkeypatch):
    """Returns the result, and the shards that were summarised only after the marker."""
    late, original = [], sorting.summarise_shard
    watcher = Watcher(Folder.at(root), Settings(predictions=False))

    def count(shard, *arguments):
        late.append(shard.listed.file[-14:-8])
        return original(shard, *arguments)

    def run(batches, meddle=lambda shards: None):
        monkeypatch.setattr(sorting, "summarise_shard", count)
        assert not list(watcher.scan())
        with Writer(root, size=len(batches), buffer_bytes=1) as writer:
            for number, columns in enumerate(batches[:-1]):
                writer.log([number], **columns)
            eventually(lambda: len(list(root.rglob("rank*.parquet"))) == len(batches) - 1)
            restore = meddle(sorted(root.rglob("rank*.parquet")))
            assert not list(watcher.scan())
            if restore:
                restore()
            writer.log([len(batches) - 1], **batches[-1])
        (result,) = watcher.scan()
        return result, list(late)

    return run


def test_only_the_last_shard_is_left(watch_job, tmp_path):
    logits, target = np.random.default_rng(0).normal(size=(6, 3)), np.arange(6) % 3
    result, late = watch_job([{"logits": logits[[n]], "target": target[[n]]} for n in range(6)])
    assert late == ["000005"]
    assert (
        result.metrics == evaluate(tmp_path / "cold", {"logits": logits, "target": target}).metrics
    )


def test_a_layout_that_widens_discards_the_head_start(watch_job):
    result, late = watch_job([{"x": [1]}, {"x": [2]}, {"x": [0.75]}])
    assert (result.metrics, len(late)) == ({"mean:x": 1.25}, 3)


def test_other_bytes_than_the_marker_lists_never_count(watch_job):
    def swap(shards):
        original = shards[0].read_bytes()
        shards[0].write_bytes(shards[1].read_bytes())
        return lambda: shards[0].write_bytes(original)

    result, late = watch_job([{"x": [1.0]}, {"x": [2.0]}, {"x": [6.0]}], swap)
    assert (result.metrics, sorted(late)) == ({"mean:x": 3}, ["000000", "000002"])
