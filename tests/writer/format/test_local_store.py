"""What the files need from a file system."""

import errno
import fcntl
import os

from tests.support.jobs import only_result, write_ranks
from tests.support.two_ranks import RIGHT_AND_WRONG


def test_nothing_depends_on_locks_or_hard_links(root, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    for module, name in ((fcntl, "flock"), (fcntl, "lockf"), (os, "lockf"), (os, "link")):
        monkeypatch.setattr(module, name, unsupported)
    write_ranks(root, RIGHT_AND_WRONG, size=2)
    assert only_result(root).metrics["accuracy"] == 0.5
