"""A spill folder that is full or missing gives a clear error, and nothing is ever left in it."""

import errno
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from aggregator.spilling.files import SpillFile
from tests.support import evaluations
from tests.support.jobs import only_result
from tests.support.processes import cli, eventually


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (found := tmp_path / "spill").mkdir()
    monkeypatch.setenv("TMPDIR", str(found))
    return found


def open_in(folder):
    """The files of the folder that this process holds, named or not."""
    found = []
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            found += [link] * os.readlink(link).startswith(str(folder))
    return found


def test_values_come_back_and_have_no_name(folder):
    file = SpillFile()
    values = [np.arange(400_000), np.zeros((0, 3)), np.arange(9)[::2], np.eye(3, dtype=bool)]
    pieces = [file.put({"value": value, "text": pa.array(["é", None])}) for value in values]
    for piece, value in zip(pieces, values, strict=True):
        loaded = piece.load()
        assert np.array_equal(loaded["value"], value)
        assert loaded["text"].to_pylist() == ["é", None]
    assert (list(folder.iterdir()), len(open_in(folder))) == ([], 1)


@pytest.mark.parametrize("share", [0, 0.3, 0.6, 0.99])
def test_a_full_folder(root, tmp_path, folder, monkeypatch, share):
    writes, write, room = [], os.pwrite, [float("inf")]

    def limited(*arguments):
        writes.append(None)
        if len(writes) > room[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    monkeypatch.setattr(os, "pwrite", limited)
    for one in (root, tmp_path / "roomy"):
        evaluations.log(one, evaluations.classification(), 400)
    expected = only_result(tmp_path / "roomy", memory="1KiB")
    eventually(lambda: not open_in(folder))
    room[0] = len(writes) * (1 + share)
    done = cli("run", root, "--memory", "1KiB")
    assert done.returncode == 1
    assert f"temporary folder {folder}: No space left on device" in done.stdout + done.stderr
    eventually(lambda: not open_in(folder))
    room[0] = float("inf")
    again = only_result(root, memory="1KiB")
    assert (again.metrics, len(again.to_pandas())) == (expected.metrics, 400)


def test_a_missing_folder_is_not_swapped_for_another(root, folder):
    evaluations.log(root, evaluations.regression(), 300)
    folder.rmdir()
    assert f"temporary folder {folder}: No such file" in only_result(root, memory="1KiB").error
