"""Reads JSON objects with DuckDB, in types that come from every record.

DuckDB's own detection samples the file, and rewrites text that looks like a date or a UUID.
"""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
from duckdb.sqltypes import DuckDBPyType

from aggregator.files.importing import reading
from aggregator.files.importing.chunk import DECODER, JSON, JSON_LIST, Chunk, Source, chunks_of
from aggregator.files.importing.pieces import has_floats
from writer.errors import InputError
from writer.format.column_types import ColumnType, TypeConflict, fields_of, unify, unnest
from writer.format.limits import MAX_COLUMNS

_FILE = "$path, format = $form, hive_partitioning = false, maximum_object_size = $largest"
# DuckDB rounds a long integer that it takes for a float, and cuts a key at NUL. So a record that
# may have either comes along. A pattern that begins with one known character is much quicker.
_IN_DOUBT = " or ".join(rf"regexp_matches(json, '\{one}\s*-?\d{{16}}')" for one in ":,[")
_SHAPES = rf"""
    select json_structure(json), if({_IN_DOUBT} or contains(json, '\u0000'), json, null)
    from read_json_objects({_FILE})"""
_RECORDS = f"from read_json({_FILE}, records = true, columns = $columns)"
_LEAVES = {"NULL": "null", "BOOLEAN": "bool", "DOUBLE": "float", "VARCHAR": "string"}
_LEAVES |= dict.fromkeys(("HUGEINT", "UBIGINT", "BIGINT"), "int")
_SQL_TYPES = {kind: name for name, kind in _LEAVES.items()} | {"null": "VARCHAR"}
_MAX_FIELDS = 128  # more keys than this are likely data, and most would be null in each record
_BETWEEN_RECORDS = re.compile(r"[ \t\r\n,\[\]]*")


class JsonFile:
    """Reads the file once for its types, and then yields its records in those types."""

    def __init__(self, path: Path, is_id: Callable[[str], bool], *, is_array: bool) -> None:
        self._source = Source(path, partial(_first_lines, path))
        # DuckDB does not find an array that follows a byte order mark.
        self._scan = partial(reading.scan, path=path, form="array" if is_array else "auto")
        self._largest = 4 << 20  # DuckDB's buffers are twice as large
        self._types: dict[str, ColumnType] = {}
        self._untyped: set[str] = set()
        self._not_lists: set[str] = set()
        while True:
            try:
                self._find_types()
                break
            except (*reading.FAILURES, ValueError, RecursionError) as error:
                if "maximum_object_size" not in str(error) or self._largest >= 1 << 30:
                    raise self._explain(error) from None
                self._largest *= 4
        # An id of 1 beside one of 1.5 stays 1, so that the message names the right line.
        self._untyped.update(k for k, one in self._types.items() if is_id(k) and has_floats(one))
        reading.require_distinct([*self._types], f"The keys of {path}")

    def __iter__(self) -> Iterator[Chunk]:
        if not self._types:
            return
        as_json = {name: JSON if name in self._not_lists else JSON_LIST for name in self._untyped}
        columns = {name: "JSON" if one == JSON else "JSON[]" for name, one in as_json.items()}
        columns = {
            name: columns.get(name) or str(_sql_type(one)) for name, one in self._types.items()
        }
        batches = self._scan(_RECORDS, largest=self._largest, columns=columns)
        try:
            for chunk in chunks_of(self._source, batches):
                for name, kind in as_json.items():
                    chunk.columns[name] = chunk.columns[name].cast(kind)
                yield chunk
        except reading.FAILURES as error:
            raise self._explain(error) from None

    def _find_types(self) -> None:
        long: set[str] = set()
        for shapes, doubtful in self._scan(_SHAPES, largest=self._largest):
            for shape in map(json.loads, shapes.unique().to_pylist()):
                if not isinstance(fields := {} if shape == "JSON" else shape, dict):  # as `{}` is
                    raise ValueError("a record is not an object")
                for name, part in fields.items():
                    self._add(name, part)
            for text in doubtful.drop_null().to_pylist():
                for name, value in json.loads(text).items():
                    if "\0" in name:
                        raise InputError(f"{self._source.path} has the key {name!r}. Rename it.")
                    if _holds(value, 2**53):
                        (self._untyped if _holds(value, 2**63) else long).add(name)
            if len(self._types) > MAX_COLUMNS:
                raise InputError(
                    f"{self._source.path} has over {MAX_COLUMNS:,} different keys. Write one "
                    "object for each sample, with the same keys in each."
                )
        self._untyped.update(name for name in long if has_floats(self._types[name]))

    def _add(self, name: str, shape: Any) -> None:
        known = self._types.setdefault(name, "null")
        if shape != "NULL" and not isinstance(shape, list):
            self._not_lists.add(name)
        if name not in self._untyped:
            try:
                self._types[name] = kind = unify(known, _type_of(shape))
                _check_keys(kind)
            except TypeConflict:
                self._untyped.add(name)

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, InputError):
            return error
        deque(_first_lines(self._source.path), 0)  # raises at a bad record
        return InputError(
            f"{self._source.path} must have one object after another, or one array of them. "
            f"Perhaps a comma is missing, or the array is never closed: {reading.reason(error)}"
        )


def _holds(value: Any, limit: int) -> bool:
    """Tells whether there is an integer beyond `limit`, or a key with NUL."""
    if isinstance(value, dict):
        return any("\0" in key or _holds(one, limit) for key, one in value.items())
    if isinstance(value, list):
        return any(_holds(one, limit) for one in value)
    return isinstance(value, int) and not -limit <= value < limit


def _type_of(shape: Any) -> ColumnType:
    if isinstance(shape, list):
        return {"list": _type_of(shape[0])}
    if isinstance(shape, dict):
        return {"struct": {key: _type_of(part) for key, part in shape.items()}}
    if shape not in _LEAVES:
        raise TypeConflict
    return _LEAVES[shape]


def _check_keys(kind: ColumnType) -> None:
    """Raises `TypeConflict` for dicts that DuckDB cannot hold. It ignores the case of a key."""
    fields = fields_of(unnest(kind)[0])
    if not len(fields) <= len({key.lower() for key in fields if key}) <= _MAX_FIELDS:
        raise TypeConflict
    for field in fields.values():
        _check_keys(field)


def _sql_type(kind: ColumnType) -> DuckDBPyType:
    if isinstance(kind, str):
        return DuckDBPyType(_SQL_TYPES[kind])
    if "list" in kind:
        return duckdb.list_type(_sql_type(kind["list"]))
    return duckdb.struct_type({key: _sql_type(one) for key, one in kind["struct"].items()})


def _first_lines(path: Path) -> Iterator[int]:
    """Yields the line on which each record begins. Raises `InputError` at a bad one."""
    lines, text, at, line = reading.text_lines(path), "", 0, 1
    while between := _BETWEEN_RECORDS.match(text, at):
        line, at = line + between[0].count("\n"), between.end()
        try:
            if text[at : at + 1] not in "{":
                found = text[at : at + 40].partition("\n")[0]
                raise ValueError(f"a record must be a JSON object, but this begins {found!r}")
            record, end = DECODER.raw_decode(text, at)
            for name, value in record.items():
                if re.search("[\ud800-\udfff]", repr(name) + json.dumps(value, ensure_ascii=False)):
                    raise ValueError(f"column {name!r} holds a string that is not valid Unicode")
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or not text[error.pos :].strip()
            # Doubling, so that a long record is parsed only a few times.
            if is_cut and (more := "".join(islice(lines, 1 + text.count("\n", at)))):
                text, at = text[at:] + more, 0
                continue
            if at == len(text):
                return
            near = text[max(at, error.pos - 30) : error.pos + 10]
            fault = f"this record is not valid JSON ({error.msg.removesuffix(' at')} near {near!r})"
            fault = "the file ends inside this record, so it was cut short" if is_cut else fault
            raise InputError(f"{path}, line {line}: {fault}. Correct the record.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: {error}. Correct the record.") from None
        yield line
        line, at = line + text.count("\n", at, end), end
