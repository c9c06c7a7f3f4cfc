"""Reads every record before anything is written, to check it and to find the layout."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from aggregator.files.importing.chunk import Chunk, Values, as_list
from writer.errors import InputError
from writer.format import arrays, column_types
from writer.format.column_types import NUMBERS, ColumnType, TypeConflict
from writer.format.columns import DRAW, INDEX, PRED, TARGET, leaf_of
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
        self._classes: dict[str, int] = {}
        self._ids: list[pa.Array] = []
        self._draws: list[Piece] = []
        self._without_draw: str | None = None
        for chunk in chunks:
            self._add(chunk)
        self.rows = sum(map(len, self._ids))

    def layout(self, task: DeclaredTask) -> Layout:
        columns = {name: kind for name, kind in self._types.items() if name != INDEX}
        try:
            tasks = resolve_tasks(columns, task)
            return build_layout(index_type(self._types[INDEX]), columns, {}, self._classes, tasks)
        except InputError as error:
            raise _in_the_commands_words(error) from None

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
        for name, values in chunk.columns.items():
            try:
                pieces[name] = self._extend(name, values)
            except (Unsupported, TypeConflict, InputError) as error:
                for row in range(len(chunk)):  # slow, and only to find the line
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


def stored_columns(chunk: Chunk, layout: Layout) -> dict[str, pa.Array]:
    """The chunk's columns in the layout's types. One that it lacks is null."""
    return {
        name: join([piece_of(name, chunk.columns.get(name, [None] * len(chunk)))], kind)
        for name, kind in {INDEX: layout.index, **layout.columns}.items()
    }
