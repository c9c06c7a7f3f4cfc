"""`Writer.abort` ends an evaluation as an exception in the `with` block does."""

import pytest

from writer import EvaluationFailed, InputError, Writer
from writer.format import paths


def ranks_with(kind, root):
    return list(paths.ranks_with(kind, [path.name for path in root.rglob("*")]))


def test_an_aborted_writer_never_commits_and_gives_the_reason(tmp_path):
    with Writer(tmp_path, size=1) as writer:
        writer.log([0], pred=[1], target=[1])
        writer.abort(KeyError("labels"))
    assert (ranks_with("abort", tmp_path), ranks_with("marker", tmp_path)) == ([0], [])
    with pytest.raises(EvaluationFailed, match="KeyError: 'labels'"):
        writer.result(timeout=0)
    with pytest.raises(InputError, match="after the Writer was closed"):
        writer.log([0], pred=[1], target=[1])


def test_aborting_after_the_commit_changes_nothing(tmp_path):
    with Writer(tmp_path, size=1) as writer:
        writer.log([0], pred=[1], target=[1])
    writer.abort(KeyError("labels"))
    assert (ranks_with("abort", tmp_path), ranks_with("marker", tmp_path)) == ([], [0])
