"""Gives an Arrow column the type and the form that a Writer would give its values."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from aggregator.files.importing.chunk import JSON, JSON_LIST, as_list
from writer.format import column_types
from writer.format.arrays import to_numpy
from writer.format.column_types import FLOATS, NUMBERS, ColumnType, TypeConflict, fields_of, unnest
from writer.format.columns import INDEX, PRED, TARGET, Role, leaf_of, role_of
from writer.format.rows.pieces import Dense, Lists, Piece, Scalars, Structs, Unsupported
from writer.format.rows.values import Copier, key_name, with_one_type

_COPIER = Copier()
_LEAVES = {"halffloat": "float16", "float": "float32", "double": "float64"}
_NO_WIDTH = {"int64": "int", "float64": "float"}


def piece_of(name: str, values: pa.Array | list[Any], *, keep_types: bool = False) -> Piece:
    """With `keep_types`, as for Parquet, numbers keep their width. Those in text have none."""
    if name == INDEX:
        return _ids(values)
    scored = leaf_of(name) in (PRED, TARGET)
    if isinstance(values, pa.Array):
        keys = values.type.names if pa.types.is_struct(values.type) else []
        if keys and role_of(name) is Role.RELEVANCE:  # each row has a null for the others' keys
            rows = as_list(values)
            values = [row and {k: one for k, one in row.items() if one is not None} for row in rows]
        elif values.type in (JSON, JSON_LIST) or pa.types.is_map(values.type) or "masks" in keys:
            values = as_list(values)
        else:
            return _from_arrow(values, keep_types)
    return _COPIER.values(with_one_type(name, values), 0, in_dict=False, encode_masks=scored)


def _from_arrow(array: pa.Array, keep_types: bool) -> Piece:
    kind = array.type
    leaf = _LEAVES.get(str(kind), str(kind))
    if array.null_count == len(array) and not (keep_types and leaf in NUMBERS):
        return Scalars(pa.nulls(len(array)), "null")
    if leaf in NUMBERS:
        leaf = leaf if keep_types else _NO_WIDTH.get(leaf, leaf)
        return Scalars(array.cast(column_types.to_arrow(leaf)), leaf)
    if leaf in ("string", "large_string") or pa.types.is_temporal(kind):
        return Scalars(array.cast(pa.string()), "string")
    if isinstance(kind, pa.FixedShapeTensorType):  # as Python's objects, its rows are flat
        if array.null_count:
            raise Unsupported("a tensor that is null")
        numbers = array.to_numpy_ndarray()
        return Dense(numbers.copy(), numbers.dtype.name)
    missing = to_numpy(array.is_null()) if array.null_count else None
    if pa.types.is_struct(kind):
        fields = zip(kind.names, array.flatten(), strict=True)
        pieces = {key_name(key): _from_arrow(one, keep_types) for key, one in fields}
        return Structs(pieces, len(array), missing)
    if hasattr(array, "value_lengths") and not pa.types.is_map(kind):
        lengths = to_numpy(array.value_lengths().fill_null(0))
        return Lists(_from_arrow(array.flatten(), keep_types), lengths, missing)
    return _COPIER.values(as_list(array), 0, in_dict=False)


def has_floats(kind: ColumnType) -> bool:
    leaf = unnest(kind)[0]
    return (
        leaf in FLOATS if isinstance(leaf, str) else any(map(has_floats, fields_of(leaf).values()))
    )


def may_be_long(values: pa.Array) -> bool:
    """Tells quickly whether there may be an integer that a float cannot hold."""
    if values.type == JSON:
        return bool(pc.match_substring_regex(values.storage, r"(^|[^.\d])\d{16}").true_count)
    if pa.types.is_struct(values.type):
        return any(map(may_be_long, values.flatten()))
    if hasattr(values, "values"):
        return may_be_long(values.values)
    if pa.types.is_integer(values.type):
        return any(abs(one or 0) > 2**53 for one in pc.min_max(values).as_py().values())
    return False


def alters(value: Any, kind: ColumnType) -> bool:
    """Tells whether there is an integer that `kind` does not hold exactly."""
    leaf = unnest(kind)[0]
    if isinstance(value, dict):
        return any(alters(value.get(key), field) for key, field in fields_of(leaf).items())
    if isinstance(value, list):
        return any(alters(one, leaf) for one in value)
    if not (isinstance(value, int) and isinstance(leaf, str)):
        return False
    return float(value) != value if leaf in FLOATS else leaf == "int" and value >= 2**63


def _ids(ids: pa.Array) -> Piece:
    if pa.types.is_large_string(ids.type):
        ids = ids.cast(pa.string())
    if pa.types.is_struct(ids.type) and "0" in ids.type.names:  # also as exported Parquet has it
        parts = ids.flatten()
    elif pa.types.is_primitive(ids.type) or pa.types.is_string(ids.type):
        return _plain_ids(ids)
    else:
        rows = as_list(ids)
        if not (isinstance(rows[0], list) and rows[0]):
            return _plain_ids(ids)
        if not all(isinstance(one, list) and len(one) == len(rows[0]) for one in rows):
            raise TypeConflict
        parts = zip(*rows, strict=True)
    return Structs({str(at): _plain_ids(part) for at, part in enumerate(parts)}, len(ids))


def _plain_ids(ids: Any) -> Piece:
    if isinstance(ids, pa.Array):
        if pa.types.is_signed_integer(ids.type) and not ids.null_count:
            return Scalars(ids.cast(pa.int64()), "int")
        if pa.types.is_string(ids.type) and pc.not_equal(ids, "").true_count == len(ids):
            return Scalars(ids, "string")
        ids = as_list(ids)
    for one in ids:
        if one is None or one == "":
            raise Unsupported("missing")
        if not (type(one) is str or (type(one) is int and -(2**63) <= one < 2**63)):
            raise Unsupported(f"{one!r:.60}")
    return _COPIER.values(ids, 0, in_dict=False)
