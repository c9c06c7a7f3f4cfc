"""`--id` and `--rename`: which of a file's values become which columns."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.files.importing.chunk import JSON, JSON_LIST, Chunk, as_json, as_list
from writer.errors import InputError
from writer.format.arrays import field_of, to_numpy
from writer.format.columns import INDEX, PRED, TARGET, head_of, join_name
from writer.format.messages import some_of


class Naming:
    """Takes a chunk's id out as `index`, and renames or leaves out its other columns."""

    def __init__(self, ids: Sequence[str], renames: Sequence[str]) -> None:
        self._new: dict[str, str] = {}
        for text in renames:
            old, equals, new = text.rpartition("=")
            if not (old and equals) or old in self._new:
                raise InputError(
                    f"--rename takes OLD=NEW, or OLD= to leave a column out, and each OLD once, "
                    f"but got {text!r}."
                )
            self._new[old] = new
        self._ids = list(ids)
        self._unused = set(self._new)
        self._seen: dict[str, None] = {}

    def before_query(self, equal: list[list[str]]) -> Naming:
        """Names a query's input. A column that becomes the id, or must equal it, is read as one."""
        pairs = [{name.lower() for name in pair} for pair in [*equal, *self._new.items()]]
        ids = {one.lower(): one for one in self._ids}
        for name in (found := [*ids]):
            others = {other for pair in pairs if name in pair for other in pair} - {"", *ids}
            ids |= dict.fromkeys(others, ids[name])
            found += others
        return _QueryInput(ids)

    def name_of(self, column: str) -> str | None:
        """What a file's column becomes. The id, or a part of it, is `index/<name>`."""
        name = self._renamed(column)
        for one in (name, column):
            if one in self._ids:
                return join_name(INDEX, one.replace("/", "."))
        paths = (path for path in [*self._new, *self._ids] if path != column)
        return name or (column if any(_steps(path)[0] == column for path in paths) else None)

    def is_id(self, column: str) -> bool:
        return head_of(self.name_of(column) or "") == INDEX

    def texts(self, chunk: Chunk) -> Chunk:
        """The columns that hold text, under the names that `name_of` gives."""
        found = {self.name_of(old): _find(chunk, old) for old in [*chunk.columns, *self._new]}
        columns = {
            name: values
            for name, values in found.items()
            if name and values is not None and values.type in (pa.string(), pa.large_string())
        }
        return dataclasses.replace(chunk, columns=columns)

    def _renamed(self, column: str) -> str:
        is_known = column not in self._ids and column.lower() in (PRED, TARGET, *self._ids)
        return self._new.get(column, column.lower() if is_known else column)

    def require_id(self, chunk: Chunk) -> Chunk:
        """Raises `InputError` if the id can be nowhere in the chunk's columns."""
        known = {*chunk.columns, *map(self._renamed, chunk.columns), *self._new.values()}
        for one in self._ids:
            if one not in known and _steps(one)[0] not in known:
                raise self._no_id(chunk, one)
        return chunk

    def apply(self, chunk: Chunk) -> Chunk:
        self._seen.update(dict.fromkeys(chunk.columns))
        columns: dict[str, pa.Array] = {}
        for old in dict.fromkeys([*chunk.columns, *self._new]):
            name = self._renamed(old)
            if (values := _find(chunk, old)) is None:
                continue
            self._unused.discard(old)
            if not name and old not in chunk.columns:
                raise InputError(f"--rename {old}= can leave out only a whole column.")
            if name in columns:
                raise InputError(
                    f"{chunk.source.path} would have two columns named {name!r}. Rename the "
                    f"other too, or leave it out with --rename {name}=."
                )
            if name:
                columns[name] = values
        parts = [columns.pop(one) if one in columns else _find(chunk, one) for one in self._ids]
        for one, part in zip(self._ids, parts, strict=True):
            if part is None:
                raise self._no_id(chunk, one)
        if chunk.rows == 1 and not chunk.start and _are_whole_columns([*parts, *columns.values()]):
            raise InputError(
                f"{chunk.source.path} is one record of whole columns. Write a record for each "
                'sample, as pandas does with orient="records", or unnest them with --query.'
            )
        if INDEX in columns:
            raise InputError(
                f"{chunk.source.path} has a column `index`, which is the name that the id takes. "
                "Pass --id index, or --rename index=position."
            )
        keys = list(map(str, range(len(parts))))
        index = parts[0] if len(parts) == 1 else pa.StructArray.from_arrays(parts, keys)
        return dataclasses.replace(chunk, columns={INDEX: index, **columns})

    def require_all_used(self) -> None:
        if self._unused:
            raise InputError(
                f"--rename names {some_of(sorted(self._unused))}, which no record has. The "
                f"columns are {some_of(list(self._seen), shown=50)}."
            )

    def _no_id(self, chunk: Chunk, name: str) -> InputError:
        found = some_of([column[:60] for column in chunk.columns], shown=50) or "none"
        hint = " If the records lie within one of them, take them out with --query."
        return chunk.error(0, f"there is no {name!r} for --id. The columns are {found}.{hint}")


class _QueryInput(Naming):
    """Gives the columns that hold one id one name, and so one type. A file may have none."""

    def __init__(self, ids: dict[str, str]) -> None:
        super().__init__([], [])
        self._id_of = ids

    def name_of(self, column: str) -> str | None:
        if one := self._id_of.get(column.lower()):
            return join_name(INDEX, one.replace("/", "."))
        return super().name_of(column)


def _are_whole_columns(columns: list[pa.Array]) -> bool:
    if not (pa.types.is_nested(columns[0].type) or columns[0].type == JSON):  # the id's
        return False
    values = [as_list(one)[0] for one in columns]
    sizes = {len(one) if isinstance(one, list | dict) else 0 for one in values}
    return len(sizes) == 1 and sizes != {0}


def _steps(path: str) -> list[str]:
    return path.split("/" if "/" in path else ".")


def _find(chunk: Chunk, path: str) -> pa.Array | None:
    """A column, or what lies inside one at a path such as `choices/0/text`."""
    if path in chunk.columns:
        return chunk.columns[path]
    column, *steps = _steps(path)
    values = chunk.columns.get(column, pa.nulls(0))
    for step in steps:
        values = _step_into(values, step)
    return values if values.null_count < len(values) else None


def _step_into(values: pa.Array, step: str) -> pa.Array:
    if values.type in (JSON, JSON_LIST) or pa.types.is_map(values.type):
        return as_json(_inside(value, step) for value in as_list(values))
    if not (hasattr(values, "value_lengths") and step.removeprefix("-").isdecimal()):
        return field_of(values, step)
    lengths = to_numpy(values.value_lengths().fill_null(0)).astype(np.int64)
    at = int(step) + lengths * (int(step) < 0)
    is_absent = (at < 0) | (at >= lengths)
    return values.flatten().take(pa.array(lengths.cumsum() - lengths + at, mask=is_absent))


def _inside(value: Any, step: str) -> Any:
    if isinstance(value, list | tuple) and step.removeprefix("-").isdecimal():
        return value[int(step)] if -len(value) <= int(step) < len(value) else None
    return value.get(step) if isinstance(value, dict) else None
