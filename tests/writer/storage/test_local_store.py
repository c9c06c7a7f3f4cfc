"""What the files need from a file system."""

import errno
import fcntl
import os
import runpy

import pytest

from tests.support.jobs import only_result, write_ranks
from tests.support.two_ranks import RIGHT_AND_WRONG
from writer import WriteError, Writer
from writer.storage import local_store


def test_nothing_depends_on_locks_or_hard_links(root, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    for module, name in ((fcntl, "flock"), (fcntl, "lockf"), (os, "lockf"), (os, "link")):
        monkeypatch.setattr(module, name, unsupported)
    write_ranks(root, RIGHT_AND_WRONG, size=2)
    assert only_result(root).metrics["accuracy"] == 0.5


def refusing(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    return refuse


def test_a_mount_that_cannot_rename_points_to_the_bucket(root, monkeypatch):
    monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    monkeypatch.setattr(os, "replace", refusing(errno.ENOSYS))
    with pytest.raises(WriteError, match=r"cannot rename.*s3://bucket/path"):
        Writer(root, size=1)


def test_resuming_is_refused_without_hard_links_before_any_file_is_written(root, monkeypatch):
    monkeypatch.setattr(os, "link", refusing(errno.ENOSYS))
    with pytest.raises(WriteError, match=r"no hard links.*s3://bucket/path") as refusal:
        Writer(root, size=1, resume="key")
    assert "run the job again" not in str(refusal.value)
    assert not [path for path in root.rglob("*") if path.is_file()]


def test_links_refused_as_on_macos(tmp_path, monkeypatch):
    monkeypatch.setattr(errno, "ENOTSUP", 45)  # there it differs from EOPNOTSUPP
    monkeypatch.setattr(os, "link", refusing(45))
    store = runpy.run_path(local_store.__file__)["LocalStore"]()
    store.create(str(tmp_path / "file"), b"data")
    assert (tmp_path / "file").read_bytes() == b"data"
