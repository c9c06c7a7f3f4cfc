"""Reads a CSV file's cells as text, with whichever separator its header has."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from aggregator.files.importing.chunk import CHUNK_BYTES, CHUNK_ROWS, Chunk
from aggregator.text_files import open_text
from writer.errors import InputError

_SEPARATORS = "\t;,|"  # a tie goes to the one that is least likely within a name
_DECLARED_SEPARATOR = re.compile(r"sep=(.)\s*", re.IGNORECASE)
_MAX_TITLE_LINES = 8
_QUOTED = re.compile(r'"[^"]*"')
_MAX_CELL_CHARACTERS = 1 << 28


def read_csv(path: Path) -> Iterator[Chunk]:
    with open_text(path, newline="") as text:
        skipped, separator, head = _find_header(text)
        found = _rows(path, chain(head, text), skipped, separator)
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
                yield _by_column(path, lines, names, rows, separator)
                rows, lines, held = [], [], 0
    if rows:
        yield _by_column(path, lines, names, rows, separator)


def _by_column(
    path: Path, lines: list[int], names: list[str], rows: list[list[str]], separator: str
) -> Chunk:
    columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    for at, name in enumerate(names, 1):
        if name == f"column_{at}" and not any(columns[name]):  # a separator ends each line
            del columns[name]
    return Chunk(path, lines, columns, separator=separator)


def _are_rows(cells: list[str]) -> bool:
    """Tells whether one row's lines could each be a row. Many TSV files have no quoting."""
    lines = re.split(r"[\r\n]+", "\t".join(cells))
    return all(line.count("\t") == len(cells) - 1 for line in lines)


def _find_header(text: TextIO) -> tuple[int, str, list[str]]:
    """Gives how many lines lie above the header, the separator, and the lines read since."""
    skipped, separator, head = 0, None, []
    for line in text:
        if declared := _DECLARED_SEPARATOR.fullmatch(line):
            separator = declared[1]
        elif line.strip(f"{_SEPARATORS} \r\n"):
            head = [line, *islice(text, _MAX_TITLE_LINES)]
            break
        skipped += 1
    separators = separator or _SEPARATORS
    unquoted = [_QUOTED.sub("x", line).rstrip(f"{separators} \r\n") for line in head] or [""]
    # A title is one cell, and the header has several.
    at = next((at for at, line in enumerate(unquoted) if {*line} & {*separators}), 0)
    separator = max(separators, key=unquoted[at].count)
    return skipped + at, separator if separator in unquoted[at] else ",", head[at:]


def _rows(
    path: Path, lines: Iterator[str], skipped: int, separator: str
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that holds something, with the line on which it begins."""
    first = next(lines, "")
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    reader = csv.reader(
        chain([first], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in _QUOTED.sub("", first),
        strict=True,
    )
    line = skipped + 1
    try:
        for row in reader:
            if separator == "\t" and skipped + reader.line_num > line and _are_rows(row):
                raise InputError(
                    f"{path}, line {line}: a quote opens here and closes on a later line, but each "
                    "of those lines is a whole row too. Save the file as JSONL, or quote its cells."
                )
            if any(map(str.strip, row)):
                yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: this row is not valid CSV ({error}). Either the file was cut "
            'short, or a quote within a quoted cell is not written as "".'
        ) from None
