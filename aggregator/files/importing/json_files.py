"""Reads JSON objects one after another: one a line, over several lines, or in an array."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from aggregator.files.importing.chunk import CHUNK_BYTES, CHUNK_ROWS, Chunk
from aggregator.text_files import open_text
from writer.errors import InputError
from writer.format.limits import MAX_COLUMNS

_READ_CHARACTERS = 1 << 20
_LONGEST_TOKEN = len(r"\ud83d\ude00")
# Joining files leaves their byte order marks between the records.
_SPACE = re.compile(r"[\s\ufeff]*")


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")
    return record


# Unlike faster parsers, it reads the NaN that Python writes, and shows repeated keys.
DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)


def read_json(path: Path) -> Iterator[Chunk]:
    records: list[dict[str, Any]] = []
    lines: list[int] = []
    held = 0
    with open_text(path) as text:
        for line, record, size in _Scanner(path, text).records():
            records.append(record)
            lines.append(line)
            if (held := held + size) >= CHUNK_BYTES or len(records) >= CHUNK_ROWS:
                yield _by_column(path, lines, records)
                records, lines, held = [], [], 0
    if records:
        yield _by_column(path, lines, records)


def _by_column(path: Path, lines: list[int], records: list[dict[str, Any]]) -> Chunk:
    keys = dict.fromkeys(chain.from_iterable(records))
    if len(keys) > MAX_COLUMNS:
        raise InputError(
            f"{path} has over {MAX_COLUMNS:,} different keys. Write one object for each sample, "
            "with the same keys in each."
        )
    return Chunk(path, lines, {key: [record.get(key) for record in records] for key in keys})


class _Scanner:
    """Moves through a text, and holds little more of it than one record."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self._path, self._stream = path, stream
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[tuple[int, dict[str, Any], int]]:
        """Yields each object's first line, the object, and its length in characters."""
        while self._peek():
            if not self._skip("["):
                yield self._record()
                continue
            while not self._skip("]"):
                if not self._peek():
                    raise self._error("the array is never closed, so the file was cut short.")
                yield self._record()
                if not self._skip(",") and self._peek() not in ("]", ""):
                    raise self._error("this is not valid JSON (a comma is missing).")

    def _record(self) -> tuple[int, dict[str, Any], int]:
        if self._peek() != "{":
            found = self._text[self._at : self._at + 40].partition("\n")[0]
            raise self._error(f"a record must be a JSON object, but this begins {found!r}.")
        while True:
            try:
                record, end = DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                at_end = error.msg.startswith("Unterminated") or (
                    len(self._text) - error.pos <= _LONGEST_TOKEN
                )
                if not (at_end and self._read_more()):
                    raise self._error(self._explain(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._error(f"{error}. Correct the record.") from None
        line, size = self._line, end - self._at
        self._move_to(end)
        return line, record, size

    def _explain(self, error: json.JSONDecodeError) -> str:
        if error.msg.startswith("Unterminated") or not self._text[error.pos :].strip():
            return "the file ends inside this record, so it was cut short. Finish or remove it."
        line = self._line + self._text.count("\n", self._at, error.pos)
        found = self._text[max(self._at, error.pos - 30) : error.pos + 10]
        return (
            f"this record is not valid JSON ({error.msg.removesuffix(' at')}, on line {line} near "
            f"{found!r}). Correct or remove it."
        )

    def _peek(self) -> str:
        """Passes any space, and gives the next character, or "" at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._move_to(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _skip(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        # Doubling, so that a long record is parsed only a few times.
        if more := self._stream.read(max(_READ_CHARACTERS, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _error(self, message: str) -> InputError:
        return InputError(f"{self._path}, line {self._line}: {message}")
