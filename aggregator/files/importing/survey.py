"""Reads every record before anything is written, to check it and to find the layout."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aggregator.files.importing.chunk import Chunk, Source, as_list
from aggregator.files.importing.pieces import alters, has_floats, may_be_long, piece_of
from writer.errors import InputError
from writer.format import column_types
from writer.format.arrays import Array
from writer.format.column_types import INTEGERS, ColumnType, TypeConflict
from writer.format.columns import (
    DRAW,
    INDEX,
    PRED,
    TARGET,
    Role,
    head_of,
    join_name,
    leaf_of,
    role_of,
)
from writer.format.limits import MANY_KEYS
from writer.format.records import Layout
from writer.format.rows.layout import build_layout, count_classes, index_type
from writer.format.rows.pieces import Piece, Unsupported, join
from writer.format.tasks import DeclaredTask, resolve_tasks

_WRITERS_ADVICE = re.compile(r"task=(?:\{'(.*?)': \.\.\.\})? to Writer")


class Survey:
    """The types of all the records together, with each one's id and draw."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._types: dict[str, ColumnType] = {}
        self.sources: list[Source] = []
        self._starts: list[int] = []  # of each source's records, among all
        self._columns: list[set[str]] = []
        self.rows = self.bytes = 0
        self.mixed: dict[str, str] = {}  # the columns that are stored as text, and why
        self._not_binary: set[str] = set()
        self._long: list[str] = []  # the columns that may hold an integer beyond 2**53
        self._labels: set[str] = set()
        self._classes: dict[str, int] = {}
        self._ids: list[pa.Array] = []
        self._draws: list[Piece] = []
        self._without_draw: int | None = None
        for chunk in chunks:
            if not chunk.start:
                self.sources.append(chunk.source)
                self._starts.append(self.rows)
                self._columns.append(set())
            self._columns[-1].update(chunk.columns)
            self._add(chunk)
            self.rows += chunk.rows
            self.bytes += sum(column.nbytes for column in chunk.columns.values())

    def has(self, name: str, records: Array) -> Array:
        """Tells for each record whether its file has the column."""
        files = np.searchsorted(self._starts, records, "right") - 1
        return np.array([name in names for names in self._columns])[files]

    def place(self, record: int) -> str:
        at = int(np.searchsorted(self._starts, record, "right")) - 1
        return self.sources[at].place(record - self._starts[at])

    def layout(self, task: DeclaredTask) -> Layout:
        for name in [*self.mixed]:  # `pred` and `target` are compared, so both are text
            for other in (join_name(head_of(name), one) for one in (PRED, TARGET)):
                if leaf_of(name) in (PRED, TARGET) and self._holds_integers(other):
                    self.mixed[other] = f"Column {other!r} is stored as text, like {name!r}."
                    self._types[other] = "string"
        self._labels = {name for name in self._types if self._holds_labels(name, task)}
        columns = {name: kind for name, kind in self._types.items() if name != INDEX}
        columns |= dict.fromkeys(self._labels, "int")
        try:
            tasks = resolve_tasks(columns, task)
            return build_layout(index_type(self._types[INDEX]), columns, {}, self._classes, tasks)
        except InputError as error:
            raise _in_the_commands_words(error) from None

    def require_exact(self, chunks: Iterable[Chunk]) -> None:
        """Raises `InputError` at an integer that its column's type would round, as 2**53 + 1."""
        names = [one for one in self._long if has_floats(self._types[one]) or self.sources[1:]]
        for chunk, name in ((chunk, name) for chunk in (chunks if names else ()) for name in names):
            for row, value in enumerate(as_list(chunk.columns.get(name, pa.nulls(0)))):
                if alters(value, self._types[name]):
                    found = "an integer too long to share a type with its other numbers"
                    raise chunk.error(row, _explain(name, Unsupported(f"{found}. Save it as text")))

    def _holds_integers(self, name: str) -> bool:
        return column_types.is_leaf(self._types.get(name, "null"), INTEGERS)

    def _holds_labels(self, name: str, task: DeclaredTask) -> bool:
        """Tells labels saved as 1.0 and 0.0 from the values of a regression."""
        head = head_of(name)
        return (
            leaf_of(name) in (PRED, TARGET)
            and self._types[name] in ("float", "float64")
            and self._not_binary.isdisjoint(join_name(head, one) for one in (PRED, TARGET))
            and (task.get(head) if isinstance(task, Mapping) else task) in (None, "classification")
        )

    def index(self) -> pa.Array:
        try:
            return pa.concat_arrays(self._ids)
        except pa.ArrowException:
            raise InputError("The ids have over 2 GiB of text. Choose a shorter --id.") from None

    def draws(self) -> pa.Array | None:
        if DRAW not in self._types:
            return None
        if self._without_draw is not None:
            place = self.place(self._without_draw)
            raise InputError(f"{place}: this has no `draw`. Number every record's.")
        return join(self._draws, self._types[DRAW])

    def _add(self, chunk: Chunk) -> None:
        pieces = {name: self._add_column(chunk, name) for name in chunk.columns}
        self._ids.append(join([pieces[INDEX]], index_type(self._types[INDEX])))
        draws = chunk.columns.get(DRAW, pa.nulls(1))
        if not draws.null_count:
            self._draws.append(pieces[DRAW])
        elif self._without_draw is None:
            self._without_draw = self.rows + draws.is_null().index(True).as_py()

    def _add_column(self, chunk: Chunk, name: str) -> Piece:
        values, is_scored = chunk.columns[name], leaf_of(name) in (PRED, TARGET)
        try:
            piece = self._extend(name, self._piece(chunk, name, values))
        except (Unsupported, TypeConflict, InputError) as error:
            is_spare = name != INDEX and role_of(name) is Role.SPARE
            may_be_text = is_spare or (is_scored and "string" in str(error))
            if isinstance(error, TypeConflict) and may_be_text and name not in self.mixed:
                self.mixed[name] = f"Column {name!r} is stored as text: it mixes {error}."
                if is_spare or self._holds_integers(name):
                    self._types.pop(name, None)
                return self._add_column(chunk, name)
            # Slow, and only to find the line. No one line has too many keys.
            for row in range(0 if str(error) == MANY_KEYS else chunk.rows):
                try:
                    self._extend(name, self._piece(chunk, name, values[row : row + 1]))
                except (Unsupported, TypeConflict, InputError) as own:
                    if not (is_spare and isinstance(own, TypeConflict)):  # that would be text
                        raise chunk.error(row, _explain(name, own)) from None
            raise InputError(f"{chunk.source.path}: {_explain(name, error)}") from None
        if name not in (INDEX, *self._long) and may_be_long(values):
            self._long.append(name)
        if is_scored and not _is_binary(piece):
            self._not_binary.add(name)
        return piece

    def _piece(self, chunk: Chunk, name: str, values: pa.Array) -> Piece:
        if name in self.mixed and not pa.types.is_string(values.type):
            is_spare = role_of(name) is Role.SPARE
            return piece_of(name, [_as_text(one, is_spare) for one in as_list(values)])
        return piece_of(name, values, keep_types=chunk.source.lines is None)

    def stored_columns(self, chunk: Chunk, layout: Layout) -> dict[str, pa.Array]:
        """The chunk's columns in the layout's types. One that it lacks is null."""
        absent = pa.nulls(chunk.rows)
        return {
            name: join([self._piece(chunk, name, chunk.columns.get(name, absent))], kind)
            for name, kind in {INDEX: layout.index, **layout.columns}.items()
        }

    def _extend(self, name: str, piece: Piece) -> Piece:
        kind = _unify(name, self._types.get(name, piece.type), piece.type)
        self._classes = count_classes({name: piece}, self._classes, {})
        self._types[name] = kind
        return piece


def _as_text(value: Any, is_spare: bool) -> Any:
    """In `pred` and `target` only an integer becomes text, since a float has many spellings."""
    changes = not isinstance(value, str | None) if is_spare else type(value) is int
    return json.dumps(value, default=str) if changes else value


def _is_binary(piece: Piece) -> bool:
    if not column_types.is_leaf(piece.type, column_types.NUMBERS):
        return piece.type == "null"
    return {*pc.unique(piece.to_arrow())[:5].to_pylist()} <= {0, 1, None}


def _unify(name: str, before: ColumnType, now: ColumnType) -> ColumnType:
    if name == INDEX and before != now:
        raise TypeConflict
    try:
        return column_types.unify_column(name, before, now)
    except TypeConflict:  # one file's numbers may be wider than another's
        return column_types.unify(before, now, in_dict=True)


def _explain(name: str, error: Exception) -> str:
    if name == INDEX:
        found = "has another type than the ids before it" if not error.args else f"is {error}"
        return (
            f"the id {found}. Ids must be all integers below 2**63, all strings, or all lists of "
            "those with one length."
        )
    leave_out = f"Or leave the column out, with --rename '{name}='."
    if isinstance(error, TypeConflict):
        found = re.sub(r" \[B((?:, \*)*)\]", lambda m: " lists" * m[1].count("*"), str(error))
        return f"column {name!r} now mixes {found}. Give every record the same type. {leave_out}"
    if isinstance(error, Unsupported):
        return f"column {name!r} holds {error}. {leave_out}"
    return str(error)


def _in_the_commands_words(error: InputError) -> InputError:
    text = _WRITERS_ADVICE.sub(lambda m: f"--task {m[1]}=TASK" if m[1] else "--task", str(error))
    return InputError(text.replace("task='", "--task '").replace("With this batch, the", "The"))
