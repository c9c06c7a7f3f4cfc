"""Reads a CSV file's cells as text, with whichever separator its header has."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TextIO

from aggregator.files.importing.chunk import CHUNK_BYTES, CHUNK_ROWS, Chunk
from aggregator.text_files import open_text
from writer.errors import InputError

_SEPARATORS = "\t;,|"  # a tie goes to the one that is least likely within a name
_DECLARED_SEPARATOR = re.compile(r"sep=(.)\s*", re.IGNORECASE)
_MAX_CELL_CHARACTERS = 1 << 28


def read_csv(path: Path) -> Iterator[Chunk]:
    with open_text(path, newline="") as text:
        found = _rows(path, text)
        header_line, header = next(found, (0, []))
        names = [cell.strip() or f"column_{at}" for at, cell in enumerate(header, 1)]
        for name in (name for name, count in Counter(names).items() if count > 1):
            raise InputError(
                f"{path}, line {header_line}: the header has {name!r} twice. Rename one of them."
            )
        rows: list[list[str]] = []
        lines: list[int] = []
        held = 0
        for line, row in found:
            if len(row) != len(names):
                raise InputError(
                    f"{path}, line {line}: this row has {len(row)} cells, but the header on line "
                    f"{header_line} has {len(names)}. The header must come first, a cell that "
                    "holds the separator needs quotes, and no row may be cut short."
                )
            if row[-1] == header[-1] and [row[0].lstrip("\ufeff"), *row[1:]] == header:
                continue  # files were joined
            rows.append(row)
            lines.append(line)
            held += len(row) + sum(map(len, row))
            if held >= CHUNK_BYTES or len(rows) >= CHUNK_ROWS:
                yield _by_column(path, lines, names, rows)
                rows, lines, held = [], [], 0
    if rows:
        yield _by_column(path, lines, names, rows)


def _by_column(path: Path, lines: list[int], names: list[str], rows: list[list[str]]) -> Chunk:
    columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    for at, name in enumerate(names, 1):
        if name == f"column_{at}" and not any(columns[name]):  # a separator ends each line
            del columns[name]
    return Chunk(path, lines, columns)


def _rows(path: Path, text: TextIO) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that holds something, with the line on which it begins."""
    skipped, separator, first = 0, None, ""
    for first in text:
        if declared := _DECLARED_SEPARATOR.fullmatch(first):
            separator = declared[1]
        elif first.strip(f"{_SEPARATORS} \r\n"):
            break
        skipped, first = skipped + 1, ""
    unquoted = re.sub(r'"[^"]*"', "", first)
    separator = separator or max(_SEPARATORS, key=unquoted.count)
    if separator not in unquoted:
        separator = ","
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    reader = csv.reader(
        chain([first], text),
        delimiter=separator,
        skipinitialspace=f"{separator} " in unquoted,
        strict=True,
    )
    line = skipped + 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: this row is not valid CSV ({error}). Either the file was cut "
            'short, or a quote within a quoted cell is not written as "".'
        ) from None
