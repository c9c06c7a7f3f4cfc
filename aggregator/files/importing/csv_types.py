"""Gives each CSV column one type, from all of its cells in all the files.

CSV declares no types. A column becomes numbers only if that loses nothing, and where the choice
could change a metric and the cells leave it open, the import stops.
"""

from __future__ import annotations

import ast
import dataclasses
import json
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from aggregator.files.importing.chunk import DECODER, Chunk, Source, as_json
from writer.errors import InputError
from writer.format.columns import INDEX, PRED, TARGET, Role, head_of, join_name, role_of, split_name
from writer.format.tasks import DeclaredTask


class Kind(Enum):
    """What one cell looks like."""

    INTEGER = auto()
    LONG_INTEGER = auto()  # a float cannot hold it
    FLOAT = auto()
    POWER = auto()  # 1e3, which may be a code
    COMMA = auto()  # 0,5 between semicolons
    GROUPED = auto()  # 1,234 between semicolons, which may be over a thousand
    BOOL = auto()
    STRINGS = auto()  # a list of them
    NESTED = auto()  # any other list, or a dict
    DOUBTFUL = auto()  # a number, a list or a missing value, in a form that is not read
    TEXT = auto()


_INTEGERS = {Kind.INTEGER, Kind.LONG_INTEGER}
_NUMBERS = {*_INTEGERS, Kind.FLOAT, Kind.POWER}
_NESTED = {Kind.STRINGS, Kind.NESTED}
# The first that matches is a cell's kind.
_FORMS = {
    Kind.INTEGER: r"0|-?[1-9]\d{0,14}",
    Kind.POWER: r"-?[1-9]\d*e\d+",
    Kind.FLOAT: r"-0|[-+]?(((0|[1-9]\d*)\.\d*|\.\d+)(e[-+]?\d+)?|\d+e[-+]\d+|nan|inf|infinity)",
    Kind.BOOL: "true|false",
    Kind.GROUPED: r"-?[1-9]\d{0,2},\d{3}",
    Kind.COMMA: r"-?(0|[1-9]\d*),\d+(e[-+]?\d+)?",
    None: r"-?\d+|[\[{].*|\(.*[^\d)].*",  # it takes Python to tell
    Kind.DOUBTFUL: "[-+\u2212('$€£]*\\s?\\d[\\d.,'\u2019\\s\xa0\u202f]*(e[-+]?\\d+)?[-)%$€£]?"
    "|n/?a|<na>|null|none|[-?.\u2013\u2014]+|\\\\n|#[a-z/0]+[!?]?"
    r"|(tensor|array|np\.\w+)\(.*\)",
    Kind.TEXT: ".*",
}
_STARTS_NUMBERS = re.compile(r"[\[(\s]+(?:[-+.\d]|np\.|nan)")
_SUMMARY = re.compile(r"\s*(?:(?:grand )?totals?|sum|mean|average):?\s*", re.IGNORECASE)
_PLAIN_NUMBERS = (
    "Write numbers as 1234.5 and lists as JSON, and leave the cell of a missing value empty."
)

Reader = Callable[[pa.Array], pa.Array]


class _Example(NamedTuple):
    source: Source
    record: int
    cell: str

    @property
    def place(self) -> str:
        return self.source.place(self.record)


_Kinds = dict[Kind, _Example]


class CsvTypes:
    """How to read each column, and `notes` on the choices that could surprise.

    `name_of` gives the name that a column will have, or None if it is left out. `texts` has the
    text columns of files in other formats, since ids and answers are compared with those.
    """

    def __init__(
        self,
        chunks: Iterable[Chunk],
        texts: Iterable[Chunk],
        name_of: Callable[[str], str | None],
        task: DeclaredTask,
    ) -> None:
        self._name_of, self._task = name_of, task
        self.notes: list[str] = []
        found: dict[str, _Kinds] = {}
        last_ids: dict[tuple[Source, str], _Example] = {}
        for chunk in chunks:
            for header, cells in chunk.columns.items():
                if name := name_of(header):
                    _add_kinds(found.setdefault(name, {}), chunk, cells)
                    if head_of(name) == INDEX:
                        last = _Example(chunk.source, chunk.start + chunk.rows - 1, str(cells[-1]))
                        last_ids[chunk.source, name] = last
        for chunk in texts:
            for name, cells in chunk.columns.items():
                row = cells.is_valid().index(True).as_py()
                if row >= 0 and (head_of(name) == INDEX or split_name(name)[1] in (PRED, TARGET)):
                    example = _Example(chunk.source, row, f'"{cells[row]}"'[:60])
                    found.setdefault(name, {}).setdefault(Kind.TEXT, example)
        for last in last_ids.values():
            if _SUMMARY.fullmatch(last.cell):
                raise InputError(
                    f"{last.place}: the last row's id is {last.cell!r}, as in a spreadsheet's "
                    "summary. Remove the row, or if it is a sample, move it up."
                )
        self._readers = {name: self._choose(name, found) for name in found}
        self._empty = {name for name, kinds in found.items() if not kinds}

    def apply(self, chunk: Chunk) -> Chunk:
        columns = dict(chunk.columns)
        for at, (header, cells) in enumerate(chunk.columns.items(), 1):
            name = self._name_of(header) or ""
            if name == f"column_{at}" and name in self._empty:  # a separator ends each line
                del columns[header]
            elif read := self._readers.get(name):
                trimmed = pc.utf8_trim_whitespace(cells)
                columns[header] = read(pc.if_else(pc.equal(trimmed, ""), None, trimmed))
        return dataclasses.replace(chunk, columns=columns)

    def _choose(self, name: str, found: Mapping[str, _Kinds]) -> Reader | None:
        """Returns the column's reader, or None if its cells stay as they were written."""
        kinds, (head, leaf) = found[name], split_name(name)
        if head == INDEX:
            return _reader(kinds) if kinds.keys() <= _INTEGERS or kinds.keys() <= _NESTED else None
        if leaf in (PRED, TARGET):
            pair = {one: found.get(join_name(head, one), {}) for one in (PRED, TARGET)}
            return self._choose_for_pair(head, pair)[leaf]
        is_spare = role_of(name) is Role.SPARE
        if read := _reader(kinds, trust_powers=not is_spare):
            return read
        if not is_spare:
            raise _refuse(name, kinds, _PLAIN_NUMBERS)
        if kinds.keys() - {Kind.TEXT}:
            self._note_text(name, kinds)
        return None

    def _choose_for_pair(self, head: str, pair: dict[str, _Kinds]) -> Mapping[str, Reader | None]:
        """`pred` and `target` are compared, so if one of them is text, both are."""
        task = self._task.get(head) if isinstance(self._task, Mapping) else self._task
        readers = {leaf: _reader(kinds, trust_powers=bool(task)) for leaf, kinds in pair.items()}
        are_references = {*pair[TARGET]} == {Kind.STRINGS} != {*pair[PRED]}
        as_text = {PRED: None, TARGET: _read_nested if are_references else None}
        unread = [leaf for leaf in pair if readers[leaf] is None]
        if task == "text":
            return as_text
        if task == "none" or not unread:
            return as_text if are_references and not task else readers
        seen = {*pair[PRED], *pair[TARGET]}
        # A stray word among fractions or lists is far likelier a failed sample than an answer.
        is_clear = (
            Kind.TEXT in seen
            and (
                Kind.TEXT in pair[TARGET]
                or not pair[TARGET].keys() & {Kind.FLOAT, Kind.COMMA, Kind.NESTED}
            )
            and (are_references or Kind.STRINGS not in pair[TARGET])
        )
        name, kinds = join_name(head, unread[0]), pair[unread[0]]
        if not (is_clear or are_references) or task not in (None, "classification"):
            fix = "To compare the cells as they are written, pass --task text."
            raise _refuse(name, kinds, f"{_PLAIN_NUMBERS} {fix}")
        if seen & _NUMBERS:
            self._note_text(name, kinds)
        return as_text

    def _note_text(self, name: str, kinds: _Kinds) -> None:
        odd = _culprit(kinds)
        note = f"Column {name!r} is read as text, since {odd.place} has {odd.cell!r}."
        self.notes += [note] * (note not in self.notes)


def _add_kinds(kinds: _Kinds, chunk: Chunk, cells: pa.Array) -> None:
    trimmed = pc.utf8_trim_whitespace(cells)
    left, firsts = trimmed.filter(pc.not_equal(trimmed, "")), dict[Kind, str]()
    for kind, form in _FORMS.items():
        if not len(left) or (kind in (Kind.GROUPED, Kind.COMMA) and chunk.source.separator != ";"):
            continue
        fits = pc.match_substring_regex(pc.ascii_lower(left), f"(?s)^(?:{form})$")
        for cell in left.filter(fits)[: 1 if kind else None].to_pylist():
            firsts.setdefault(kind or _kind_of(cell), cell)
        left = left.filter(pc.invert(fits))
    for kind, cell in firsts.items():
        if kind not in kinds:
            kinds[kind] = _Example(
                chunk.source, chunk.start + trimmed.index(cell).as_py(), cell[:60]
            )


def _kind_of(cell: str) -> Kind:
    if cell[0] not in "[{(":
        if not re.fullmatch(r"-?[1-9]\d{,18}", cell) or not -(2**63) <= int(cell) < 2**63:
            return Kind.TEXT
        return Kind.LONG_INTEGER if abs(int(cell)) > 2**53 else Kind.INTEGER
    if not isinstance(value := _parse_nested(cell), list | dict):
        return Kind.DOUBTFUL if _STARTS_NUMBERS.match(cell) else Kind.TEXT
    is_strings = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return Kind.STRINGS if is_strings else Kind.NESTED


def _parse_nested(cell: str) -> Any:
    """Reads JSON, or a list or dict as Python prints it. Returns None for anything else."""
    for parse in (DECODER.decode, _python_literal):
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _python_literal(cell: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(cell, mode="eval")
    for node in ast.walk(tree):
        keys = [ast.dump(key) for key in getattr(node, "keys", ()) if key]
        if len(set(keys)) < len(keys):
            raise ValueError("a key is given twice")
    return DECODER.decode(json.dumps(ast.literal_eval(tree)))  # fails at a set, or at `...`


def _reader(kinds: _Kinds, *, trust_powers: bool = False) -> Reader | None:
    """Returns the function that reads every one of these cells with no loss, if there is one."""
    if kinds.keys() <= _INTEGERS:
        return lambda cells: cells.cast(pa.int64())
    if kinds.keys() <= _NUMBERS - {Kind.LONG_INTEGER} and (trust_powers or Kind.FLOAT in kinds):
        return lambda cells: cells.cast(pa.float64())
    if Kind.COMMA in kinds and kinds.keys() <= {Kind.INTEGER, Kind.COMMA, Kind.GROUPED}:
        return lambda cells: pc.replace_substring(cells, ",", ".").cast(pa.float64())
    if kinds.keys() == {Kind.BOOL}:
        return lambda cells: cells.cast(pa.bool_())
    return _read_nested if kinds.keys() <= _NESTED else None


def _read_nested(cells: pa.Array) -> pa.Array:
    return as_json(cell and _parse_nested(cell) for cell in cells.to_pylist())


def _culprit(kinds: _Kinds) -> _Example:
    """The first cell of the kind that keeps the column from having another type."""
    odd = (Kind.TEXT, Kind.DOUBTFUL, Kind.GROUPED, Kind.COMMA, Kind.LONG_INTEGER, Kind.POWER)
    return kinds[next((kind for kind in odd if kind in kinds), list(kinds)[-1])]


def _refuse(name: str, kinds: _Kinds, fix: str) -> InputError:
    odd = _culprit(kinds)
    other = next((one for one in kinds.values() if one != odd), None)
    beside = f", beside {other.cell!r} ({other.place})" if other else ""
    return InputError(
        f"{odd.place}: column {name!r} has {odd.cell!r}{beside}, so its type is in doubt. {fix}"
    )
