"""Gives each root the id of its run in a service, and keeps it in the root."""

from __future__ import annotations

import secrets
from contextlib import suppress

from aggregator.shards.files import receipt_file
from aggregator.sinks.base import Sink, digest
from writer.format.records import Record, encode_record, read_record, replace_record
from writer.format.storage import Folder


class RunRecord(Record, frozen=True, kw_only=True):
    """What makes a run's id, together with the root's path, so that a copy has another run."""

    salt: str


class RunIds:
    """An id lasts as long as its root, or until the service says that its run is gone."""

    def __init__(self, sink: Sink, top: Folder) -> None:
        self._store = top.store
        self._file = receipt_file(sink.name, sink.address)
        self._unstored: dict[str, str] = {}

    def of(self, root: str) -> str:
        """Raises `OSError` or `EvaluationFailed` if the root's record cannot be read."""
        return digest(root + self._salt(root))

    def renew(self, root: str) -> None:
        salt = digest(self._salt(root))  # not random, so that two aggregators agree
        try:
            replace_record(Folder(root, self._store), self._file, RunRecord(salt=salt))
            self._unstored.pop(root, None)
        except OSError:
            self._unstored[root] = salt

    def _salt(self, root: str) -> str:
        if root in self._unstored:
            return self._unstored[root]
        folder = Folder(root, self._store)
        with suppress(FileNotFoundError):
            return read_record(folder, self._file, RunRecord).salt
        if not folder.list().folders:  # writing would bring a deleted root back
            return ""
        salt = secrets.token_hex(8)
        try:
            folder.create(self._file, encode_record(RunRecord(salt=salt)))
        except FileExistsError:
            return read_record(folder, self._file, RunRecord).salt
        except OSError:
            return ""  # the only one that a restart would find again
        return salt
