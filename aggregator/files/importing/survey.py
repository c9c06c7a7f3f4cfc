"""Reads every record before anything is written, to check it and to find the layout."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from aggregator.files.importing.chunk import Chunk, Values, as_list
from writer.errors import InputError
from writer.format import arrays, column_types
from writer.format.column_types import NUMBERS, ColumnType, TypeConflict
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
from writer.format.rows.pieces import Lists, Piece, Scalars, Structs, Unsupported, join
from writer.format.rows.values import Copier, with_one_type
from writer.format.tasks import DeclaredTask, resolve_tasks

_COPIER = Copier()
_FLOAT_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}
_WRITERS_ADVICE = re.compile(r"task=(?:\{'(.*?)': \.\.\.\})? to Writer")


class Survey:
    """The types of all the records together, with each one's id and draw."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._types: dict[str, ColumnType] = {}
        self.columns_of: dict[Path, set[str]] = {}
        self.mixed: dict[str, str] = {}  # the columns that are stored as text, and why
        self._not_binary: set[str] = set()
        self._labels: set[str] = set()
        self._classes: dict[str, int] = {}
        self._ids: list[pa.Array] = []
        self._draws: list[Piece] = []
        self._without_draw: str | None = None
        for chunk in chunks:
            self._add(chunk)
        self.rows = sum(map(len, self._ids))

    def layout(self, task: DeclaredTask) -> Layout:
        self._labels = {name for name in self._types if self._holds_labels(name, task)}
        columns = {name: kind for name, kind in self._types.items() if name != INDEX}
        columns |= dict.fromkeys(self._labels, "int")
        try:
            tasks = resolve_tasks(columns, task)
            return build_layout(index_type(self._types[INDEX]), columns, {}, self._classes, tasks)
        except InputError as error:
            raise _in_the_commands_words(error) from None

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
        if self._without_draw:
            raise InputError(f"{self._without_draw}: this has no `draw`. Number every record's.")
        return join(self._draws, self._types[DRAW])

    def _add(self, chunk: Chunk) -> None:
        pieces = {}
        self.columns_of.setdefault(chunk.path, set()).update(chunk.columns)
        for name in chunk.columns:
            values = self._values(chunk, name)
            may_be_labels = leaf_of(name) in (PRED, TARGET) and name not in self._not_binary
            if may_be_labels and any(one not in (0, 1, None) for one in as_list(values)):
                self._not_binary.add(name)
            try:
                pieces[name] = self._extend(name, values)
            except (Unsupported, TypeConflict, InputError) as error:
                if (
                    isinstance(error, TypeConflict)
                    and name != INDEX
                    and role_of(name) is Role.SPARE
                ):
                    self.mixed[name] = f"Column {name!r} is stored as text: it mixes {error}."
                    self._types.pop(name, None)
                    self._add(chunk)
                    return
                # Slow, and only to find the line. No one line has too many keys.
                for row in range(0 if str(error) == MANY_KEYS else len(chunk)):
                    try:
                        self._extend(name, values[row : row + 1])
                    except (Unsupported, TypeConflict, InputError) as own:
                        raise chunk.error(row, _explain(name, own)) from None
                raise InputError(f"{chunk.path}: {_explain(name, error)}") from None
        self._ids.append(join([pieces[INDEX]], index_type(self._types[INDEX])))
        draws = as_list(chunk.columns.get(DRAW, [None]))
        if None not in draws:
            self._draws.append(pieces[DRAW])
        elif not self._without_draw:
            self._without_draw = chunk.place(draws.index(None))

    def _values(self, chunk: Chunk, name: str) -> Values:
        values = chunk.columns.get(name, [None] * len(chunk))
        if name in self._labels:
            return [one if one is None else int(one) for one in as_list(values)]
        if name not in self.mixed:
            return values
        return [
            one if isinstance(one, str | None) else json.dumps(one, default=str)
            for one in as_list(values)
        ]

    def stored_columns(self, chunk: Chunk, layout: Layout) -> dict[str, pa.Array]:
        """The chunk's columns in the layout's types. One that it lacks is null."""
        return {
            name: join([piece_of(name, self._values(chunk, name))], kind)
            for name, kind in {INDEX: layout.index, **layout.columns}.items()
        }

    def _extend(self, name: str, values: Values) -> Piece:
        piece = piece_of(name, values)
        kind = _unify(name, self._types.get(name, piece.type), piece.type)
        self._classes = count_classes({name: piece}, self._classes, {})
        self._types[name] = kind
        return piece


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


def piece_of(name: str, values: Values) -> Piece:
    """Copies a column as a Writer would. Parquet's numbers keep their width."""
    if name == INDEX:
        return _ids(as_list(values))
    if not isinstance(values, list):
        if (numbers := _numbers(values)) is not None:
            return numbers
        if pa.types.is_temporal(values.type):
            values = values.cast(pa.string())
    scored = leaf_of(name) in (PRED, TARGET)
    return _COPIER.values(
        with_one_type(name, as_list(values)), 0, in_dict=False, encode_masks=scored
    )


def _numbers(array: pa.Array) -> Piece | None:
    """Takes numbers, or lists of them, without making Python's objects of them."""
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        if pa.types.is_map(array.type) or (items := _numbers(array.flatten())) is None:
            return None
        lengths = arrays.to_numpy(array.value_lengths().fill_null(0))
        return Lists(items, lengths, arrays.to_numpy(array.is_null()) if array.null_count else None)
    leaf = _FLOAT_NAMES.get(str(array.type), str(array.type))
    return Scalars(array.cast(column_types.to_arrow(leaf)), leaf) if leaf in NUMBERS else None


def _ids(ids: Sequence[Any]) -> Piece:
    # Exported Parquet has a tuple id as a struct.
    ids = [[*one.values()] if isinstance(one, dict) and "0" in one else one for one in ids]
    if not (isinstance(ids[0], list | tuple) and ids[0]):
        return _plain_ids(ids)
    if not all(isinstance(one, list | tuple) and len(one) == len(ids[0]) for one in ids):
        raise TypeConflict
    parts = zip(*ids, strict=True)
    return Structs({str(at): _plain_ids(part) for at, part in enumerate(parts)}, len(ids))


def _plain_ids(ids: Sequence[Any]) -> Piece:
    for one in ids:
        if one is None or one == "":
            raise Unsupported("missing")
        if not (type(one) is str or (type(one) is int and -(2**63) <= one < 2**63)):
            raise Unsupported(f"{one!r:.60}")
    return _COPIER.values(ids, 0, in_dict=False)
