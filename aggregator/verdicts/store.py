"""Keeps one version of one scorer's verdicts, in small files that are created as they come."""

from __future__ import annotations

import errno
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from aggregator.parallel import map_in_threads
from aggregator.user_metrics.scorers.calls import Answer
from aggregator.verdicts.named import check_origin
from writer.format import paths
from writer.format.records import (
    AttemptRecord,
    DamagedRecord,
    Record,
    encode_record,
    read_if_valid,
    read_record,
)
from writer.format.storage import Folder

# A file with fewer verdicts is small, and this many small files are joined.
_JOIN_AT = 256
_FILE_BYTES = 16 << 20


class Verdict(Struct, frozen=True):
    """What a scorer returned for one row. The digest `row` covers the id and the draw too."""

    id: Any
    draw: Any
    row: str
    value: Answer


class Verdicts(Record, frozen=True, kw_only=True):
    """The content of one file."""

    scorer: str
    version: str
    verdicts: list[Verdict]
    origin: str = ""


class VerdictStore:
    """Reads an attempt's verdicts, and adds to them. Every failure is an `OSError`.

    The step's other attempts lend theirs, since a rerun often logs the same rows. Opening raises
    `Refused` if some verdicts have another `origin`.
    """

    def __init__(self, attempt: Folder, scorer: str, version: str, origin: str) -> None:
        self._attempt, self._folder = attempt, attempt / paths.VERDICTS
        self._scorer, self._version, self._origin = scorer, version, origin
        self._prefix = paths.verdicts_prefix(scorer, version)
        own = self._read_all(attempt)
        self._small = {file: found for file, found in own.items() if len(found) < _JOIN_AT}
        self._own = {one.row: one for found in own.values() for one in found}
        self._lent: dict[str, Verdict] = {}
        self._borrowed: list[Verdict] = []
        for name in attempt.parent.list().folders:
            with suppress(OSError):
                others = self._read_all(attempt.parent / name) if name != attempt.name else {}
                self._lent.update({one.row: one for found in others.values() for one in found})

    def find(self, row: str) -> Verdict | None:
        if row not in self._own and row in self._lent:
            self._own[row] = self._lent[row]
            self._borrowed.append(self._lent[row])
        return self._own.get(row)

    def add(self, verdicts: Sequence[Verdict]) -> None:
        """Returns once they are durable."""
        self._write(verdicts)
        self._own.update({one.row: one for one in verdicts})
        if len(self._small) >= _JOIN_AT:
            self.tidy()

    def tidy(self) -> None:
        """Joins the small files, and copies what was lent, since `clean` may remove its attempt."""
        if len(self._small) > 1 or self._borrowed:
            small, self._small = self._small, {}
            self._write([*self._borrowed, *(one for found in small.values() for one in found)])
            self._borrowed = []
            list(map_in_threads(self._folder.delete, small))

    def _write(self, verdicts: Sequence[Verdict]) -> None:
        for part in _parts_of(verdicts):
            require_attempt(self._attempt)
            file = f"{self._prefix}{secrets.token_hex(8)}.json"
            record = Verdicts(
                scorer=self._scorer, version=self._version, verdicts=part, origin=self._origin
            )
            self._folder.create(file, encode_record(record))
            if len(part) < _JOIN_AT:
                self._small[file] = part

    def _read_all(self, attempt: Folder) -> dict[str, list[Verdict]]:
        folder, found = attempt / paths.VERDICTS, dict[str, list[Verdict]]()

        def read(file: str) -> list[Verdict] | None:
            try:
                record = read_record(folder, file, Verdicts)
            except DamagedRecord:
                return []
            except FileNotFoundError:
                return None
            except OSError as error:
                if error.errno not in (errno.EFBIG, errno.EINVAL, errno.ELOOP):
                    raise  # it may be whole, and its calls were paid for
                return []
            if (record.scorer, record.version) != (self._scorer, self._version):
                return []
            check_origin(self._scorer, self._origin, record.origin)
            return record.verdicts

        while True:
            files = [f for f in folder.list().files if f.startswith(self._prefix)]
            files = [file for file in files if file not in found]
            contents = list(map_in_threads(read, files))
            found.update({file: one or [] for file, one in zip(files, contents, strict=True)})
            if None not in contents:  # or another aggregator has just joined some
                return found


def require_attempt(attempt: Folder) -> None:
    """Raises `OSError` where a write would bring a deleted folder back."""
    is_there = read_if_valid(attempt, paths.ATTEMPT, AttemptRecord)
    if not (is_there or paths.is_attempt(attempt.list().files)):
        raise FileNotFoundError(errno.ENOENT, "the attempt has been deleted", attempt.path)


def _parts_of(verdicts: Sequence[Verdict]) -> Iterator[list[Verdict]]:
    part, size = list[Verdict](), 0
    for verdict in verdicts:
        part.append(verdict)
        if (size := size + len(msgspec.json.encode(verdict))) > _FILE_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part
