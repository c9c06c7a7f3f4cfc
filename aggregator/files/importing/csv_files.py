"""Reads a CSV file's cells as text, with DuckDB.

The header alone gives the separator. DuckDB's own detection may skip rows to find one that fits.
"""

from __future__ import annotations

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow.compute as pc

from aggregator.files.importing import reading
from aggregator.files.importing.chunk import Chunk, Source, chunks_of
from writer.errors import InputError

_SEPARATORS = "\t;,|"  # a tie goes to the one that is least likely within a name
_QUOTED = re.compile(rf'(?<![^{_SEPARATORS} \r\n])"(?:[^"]|"")*"')
_HEAD_LINES = 32
_MAX_ROW_BYTES = 16 << 20
_FILLER = r"\s*(?:(?:[-=]{3,})\s*)*"  # a row of empty cells, or one that draws a line
# Many TSV files have no quoting, so a row whose lines could each be a row is in doubt.
_CELLS = r"""
    select * exclude (line), $separator = chr(9) and contains(line, chr(10)) and list_bool_and([
        len(string_split(one, chr(9))) = $count for one in regexp_split_to_array(line, '[\r\n]+')])
    from (
        select *, concat_ws(chr(9), *columns(*)) as line
        from read_csv(
            $path, auto_detect = false, header = true, skip = $skip, columns = $columns,
            delim = $separator, quote = '"', escape = '"', force_not_null = $names,
            max_line_size = $largest, buffer_size = $largest, hive_partitioning = false))
    where not regexp_full_match(line, $filler)
        and replace(ltrim(line, chr(65279)), chr(9) || ' ', chr(9)) != $header"""


class CsvFile:
    """Finds the header and the separator, and yields the rows with every cell as text."""

    def __init__(self, path: Path) -> None:
        head = list(islice(reading.text_lines(path), _HEAD_LINES))
        lines = re.split(r"\r\n?|\n", _QUOTED.sub("x", "".join(head)))
        bare = [line.strip(f"{_SEPARATORS} ") for line in lines]
        filled = [at for at, line in enumerate(bare) if line and not re.fullmatch("sep=.?", line)]
        # A title is one cell, and the header has several.
        self._skip = next((at for at in filled if {*bare[at]} & {*_SEPARATORS}), [*filled, 0][0])
        line = bare[self._skip] if filled else ""
        separator = max(_SEPARATORS, key=line.count) if {*line} & {*_SEPARATORS} else ","
        self._source = Source(path, self._first_lines, separator)
        self._is_spaced = f"{separator} " in line
        csv.field_size_limit(_MAX_ROW_BYTES)
        rows = csv.reader(head, delimiter=separator, skipinitialspace=self._is_spaced)
        deque(islice(rows, self._skip), 0)
        self._title_lines = rows.line_num
        self._header = next(rows, []) if filled else []
        self._names = [cell.strip() or f"column_{at}" for at, cell in enumerate(self._header, 1)]
        for name in (name for name, count in Counter(self._names).items() if count > 1):
            raise self._error(self._title_lines + 1, f"the header has {name!r} twice. Rename one.")

    def __iter__(self) -> Iterator[Chunk]:
        keys = [f"c{at}" for at in range(len(self._names))]
        batches = reading.scan(
            _CELLS,
            self._source.path,
            skip=self._skip,
            separator=self._source.separator,
            columns=dict.fromkeys(keys, "VARCHAR"),
            names=keys,
            count=len(keys),
            largest=_MAX_ROW_BYTES,
            filler=_FILLER,
            header="\t".join(cell.removeprefix(" ") for cell in self._header),
        )
        try:
            for chunk in chunks_of(self._source, batches if keys else []):
                *cells, in_doubt = chunk.columns.values()
                if in_doubt.true_count:
                    raise chunk.error(
                        in_doubt.index(True).as_py(),
                        "a quote opens here and closes on a later line, but each of those lines "
                        "is a whole row too. Save the file as JSONL, or quote its cells.",
                    )
                if self._is_spaced:
                    cells = [pc.utf8_ltrim(one, " ") for one in cells]
                columns = dict(zip(self._names, cells, strict=True))
                yield Chunk(self._source, chunk.start, chunk.rows, columns)
        except reading.FAILURES as error:
            deque(self._first_lines(), 0)  # raises at a bad row
            raise InputError(
                f"{self._source.path} is not valid CSV. If it mixes line ends (LF and CRLF), save "
                f"it with one kind. {reading.reason(error)}"
            ) from None

    def _first_lines(self) -> Iterator[int]:
        """Yields the line on which each record begins. Raises `InputError` at a bad one."""
        lines = islice(reading.text_lines(self._source.path), self._title_lines, None)
        reader = csv.reader(
            lines, delimiter=self._source.separator, strict=True, skipinitialspace=True
        )
        header, line = [cell.lstrip(" ") for cell in self._header], self._title_lines + 1
        try:
            for row in reader:
                if row and len(row) != len(header) and (len(row) < len(header) or row[-1]):
                    raise self._error(
                        line,
                        f"this row has {len(row)} cells, but the header on line "
                        f"{self._title_lines + 1} has {len(header)}. The header must come first, a "
                        "cell that holds the separator needs quotes, and no row may be cut short "
                        "or hold only a note or spaces.",
                    )
                if row != header and not re.fullmatch(_FILLER, "\t".join(row)):
                    yield line
                line = self._title_lines + reader.line_num + 1
        except csv.Error as error:
            raise self._error(
                line,
                f"this row is not valid CSV ({error}). Either the file was cut short, or a quote "
                'within a quoted cell is not written as "".',
            ) from None

    def _error(self, line: int, message: str) -> InputError:
        return InputError(f"{self._source.path}, line {line}: {message}")
