"""A writer commits only when its block ends well."""

import gc

import pytest

from tests.support.jobs import failure_of
from writer import Writer


def test_an_exception_does_not_commit(root):
    def job():
        with Writer(root, size=1) as writer:
            writer.log([0], x=[1.0])
            raise RuntimeError("CUDA out of memory")

    with pytest.raises(RuntimeError):
        job()
    assert not list(root.rglob("*.marker.json"))
    assert "RuntimeError: CUDA out of memory" in failure_of(root)


def test_a_forgotten_writer_does_not_commit(root):
    writer = Writer(root, size=1)
    writer.log([0], x=[1.0])
    with pytest.warns(UserWarning, match="never closed"):
        del writer
    gc.collect()
    assert "never closed" in failure_of(root)
