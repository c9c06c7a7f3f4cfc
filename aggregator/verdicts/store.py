"""Keeps one version of one scorer's verdicts, in small files that are created as they come."""

from __future__ import annotations

import errno
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from aggregator.custom.scorers.calls import Answer
from aggregator.parallel import map_in_threads
from aggregator.shards.files import scorer_file, verdicts_prefix
from aggregator.shards.verdicts import Scored
from aggregator.verdicts.named import NamedScorer
from writer.format import paths
from writer.format.records import (
    AttemptRecord,
    DamagedRecord,
    Record,
    encode_record,
    read_if_valid,
    read_record,
)
from writer.storage.folder import Folder

# A file with fewer verdicts is small, and this many small files are joined.
_JOIN_AT = 256
_FILE_BYTES = 16 << 20
# It ends the name of the file that is there from a scorer's first verdict until it has its table.
_UNFINISHED = f"{'f' * 16}.json"
_ARGUMENTS = re.compile(r"\+[0-9a-f]{8}\Z")


class Verdict(Struct, frozen=True):
    """What a scorer returned for one row. The digest `row` covers the id and the draw too."""

    id: Any
    draw: Any
    row: str
    value: Answer


class Verdicts(Record, frozen=True, kw_only=True):
    """The content of one file. Only verdicts that a scorer may adopt have an `origin`."""

    scorer: str
    version: str
    verdicts: list[Verdict]
    origin: str | None = None


class VerdictStore:
    """Reads an attempt's verdicts, and adds to them. Every failure is an `OSError`.

    The step's other attempts lend theirs, since a rerun often logs the same rows. A `named` scorer
    also gets those that it adopts.
    """

    def __init__(
        self, attempt: Folder, scorer: str, version: str, named: NamedScorer | None
    ) -> None:
        self._attempt, self._folder = attempt, attempt / paths.VERDICTS
        self._scorer, self._version, self._named = scorer, version, named
        self._prefix, self._has_begun = verdicts_prefix(scorer, version), False
        own = self._read_all(attempt, version)
        self._small = {file: found for file, found in own.items() if len(found) < _JOIN_AT}
        self._own = _by_row(own)
        self._lent = self._adopted_in(attempt)
        self._borrowed: list[Verdict] = []
        for other in (attempt.parent / name for name in attempt.parent.list().folders):
            if other.name != attempt.name:
                with suppress(OSError):
                    self._lent |= _by_row(self._read_all(other, version))
                    self._lent = self._adopted_in(other) | self._lent

    def find(self, row: str) -> Verdict | None:
        if row not in self._own and row in self._lent:
            self._own[row] = self._lent[row]
            self._borrowed.append(self._lent[row])
        return self._own.get(row)

    def add(self, verdicts: Sequence[Verdict]) -> None:
        """Returns once they are durable."""
        if not self._has_begun:
            require_attempt(self._attempt)
            record = Verdicts(scorer=self._scorer, version=self._version, verdicts=[])
            with suppress(FileExistsError):
                self._folder.create(_unfinished_file(self._scorer), encode_record(record))
            self._has_begun = True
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
            with suppress(OSError):  # a role that may not delete only keeps more files
                list(map_in_threads(self._folder.delete, small))

    def _write(self, verdicts: Sequence[Verdict]) -> None:
        for part in _parts_of(verdicts):
            require_attempt(self._attempt)
            file = f"{self._prefix}{secrets.token_hex(8)}.json"
            record = Verdicts(scorer=self._scorer, version=self._version, verdicts=part)
            self._folder.create(file, encode_record(record))
            if len(part) < _JOIN_AT:
                self._small[file] = part

    def _adopted_in(self, attempt: Folder) -> dict[str, Verdict]:
        version = self._named and version_to_adopt(attempt, self._named)
        if not version or version == self._version:
            return {}
        return _by_row(self._read_all(attempt, version))

    def _read_all(self, attempt: Folder, version: str) -> dict[str, list[Verdict]]:
        prefix = verdicts_prefix(self._scorer, version)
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
            is_ours = (record.scorer, record.version) == (self._scorer, version)
            can_be_had = version == self._version or record.origin is not None
            return record.verdicts if is_ours and can_be_had else []

        while True:
            files = [f for f in folder.list().files if f.startswith(prefix)]
            files = [file for file in files if file not in found]
            contents = list(map_in_threads(read, files))
            found.update({file: one or [] for file, one in zip(files, contents, strict=True)})
            if None not in contents:  # or another aggregator has just joined some
                return found


def has_unfinished_scorer(attempt: Folder) -> bool:
    """Tells whether a scorer has stored verdicts since it last made its table."""
    return any(file.endswith(_UNFINISHED) for file in (attempt / paths.VERDICTS).list().files)


def mark_finished(attempt: Folder, scorer: str) -> None:
    with suppress(OSError):  # if it stays, `clean` only keeps the samples
        (attempt / paths.VERDICTS).delete(_unfinished_file(scorer))


def _unfinished_file(scorer: str) -> str:
    return verdicts_prefix(scorer, "") + _UNFINISHED


def _by_row(files: Mapping[str, Sequence[Verdict]]) -> dict[str, Verdict]:
    return {one.row: one for found in files.values() for one in found}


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


class Adoption(Record, frozen=True, kw_only=True):
    """The scorer's `version` has taken over the verdicts that are stored under `adopted`."""

    scorer: str
    version: str
    adopted: str


def version_to_adopt(attempt: Folder, scorer: NamedScorer) -> str | None:
    """Claims the verdicts with no digest of their code, and returns their stored version.

    The claim is created once, so an edit after it scores again. Returns None if there are no such
    verdicts, or another version claimed them first. Raises `OSError`.
    """
    folder = attempt / paths.VERDICTS
    file = f"{verdicts_prefix(scorer.name, f'+{scorer.bound}')}{'0' * 16}.json"
    if not (claim := read_if_valid(folder, file, Adoption)):
        stored = read_if_valid(attempt, scorer_file(scorer.name), Scored)
        latest = stored.version if stored and stored.origin is not None else None
        version = scorer.version if scorer.metric.is_pinned else latest or "1"
        if scorer.bound:
            version = f"{_ARGUMENTS.sub('', version)}+{scorer.bound}"
        prefix = verdicts_prefix(scorer.name, version)
        files = (one for one in folder.list().files if one.startswith(prefix))
        if not latest and not any(_has_origin(folder, one) for one in files):
            return None
        record = Adoption(scorer=scorer.name, version=scorer.version, adopted=version)
        with suppress(FileExistsError):
            folder.create(file, encode_record(record))
        claim = read_if_valid(folder, file, Adoption)
    return claim.adopted if claim and claim.version == scorer.version else None


def _has_origin(folder: Folder, file: str) -> bool:
    record = read_if_valid(folder, file, Verdicts)
    return record is not None and record.origin is not None
