"""The type of one sample's value in a column, as JSON, and when two types are one column's.

A type is a leaf's name, `{"list": type}` or `{"struct": {key: type}}`. A [B, T, C] float32 tensor
has the type `{"list": {"list": "float32"}}`.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import pyarrow as pa

from writer.format.columns import TARGET, leaf_of

ColumnType: TypeAlias = str | dict[str, Any]

# "int" and "float" are Python's numbers, which have no width of their own.
INTEGERS = {"int", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
FLOATS = {"float", "bfloat16", "float16", "float32", "float64"}
NUMBERS = INTEGERS | FLOATS | {"bool"}
_READ_AS = {"int": "int64", "float": "float64", "bfloat16": "float32", "float16": "float32"}

# Parquet has no empty struct, so a field of nulls with this name keeps `{}` apart from None.
NO_KEYS = "_"


class TypeConflict(ValueError):
    """Raised when two values cannot share a column."""


def nested(leaf: ColumnType, depth: int) -> ColumnType:
    return {"list": nested(leaf, depth - 1)} if depth else leaf


def unnest(column_type: ColumnType) -> tuple[ColumnType, int]:
    """What lies inside all the lists, and how many lists there are."""
    depth = 0
    while isinstance(column_type, dict) and "list" in column_type:
        column_type, depth = column_type["list"], depth + 1
    return column_type, depth


def fields_of(column_type: ColumnType) -> dict[str, ColumnType]:
    """A struct's fields. Any other type has none."""
    return column_type.get("struct", {}) if isinstance(column_type, dict) else {}


def is_undecided(column_type: ColumnType) -> bool:
    """Whether a column has held only None, empty lists or empty dicts, and so has no type yet."""
    return unnest(column_type)[0] in ("null", {"struct": {}})


def is_leaf(column_type: ColumnType, among: set[str]) -> bool:
    return isinstance(column_type, str) and column_type in among


def describe(column_type: ColumnType) -> str:
    """The type as a user thinks of a batch of it: `float32 [B, *]`."""
    leaf, depth = unnest(column_type)
    return f"{leaf if isinstance(leaf, str) else 'dict'} [B{', *' * depth}]"


def unify(first: ColumnType, second: ColumnType, *, in_dict: bool = False) -> ColumnType:
    """The one type that holds both. Raises `TypeConflict` if the type has really changed.

    None and empty lists fit anything. Python's ints and floats mix, since `0` often stands for
    `0.0`. Inside per-sample dicts, keys may come and go, and numbers may change width.
    """
    if first == second or second == "null":
        return first
    if first == "null":
        return second
    if isinstance(first, str) and isinstance(second, str):
        pair = {first, second}
        for family, widest in ((INTEGERS, "int"), (FLOATS, "float")):
            if pair <= family and (in_dict or widest in pair):
                return widest
        if pair == {"int", "float"} or (in_dict and pair <= INTEGERS | FLOATS):
            return "float"
    elif isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        if "list" in first:
            return {"list": unify(first["list"], second["list"], in_dict=in_dict)}
        return {"struct": _unify_fields(first["struct"], second["struct"])}
    raise TypeConflict(f"{describe(first)} and {describe(second)}")


def unify_column(name: str, first: ColumnType, second: ColumnType) -> ColumnType:
    """The one type that holds both, for a named column.

    Unlike in `unify`, a text's `target` may be one string here and several there.
    """
    if leaf_of(name) == TARGET and "string" in (first, second):
        several: ColumnType = {"list": "string"}
        if several in (first, second):
            return several
    return unify(first, second)


def _unify_fields(first: dict[str, Any], second: dict[str, Any]) -> dict[str, ColumnType]:
    fields = dict(first)
    for key, field_type in second.items():
        try:
            fields[key] = unify(fields.get(key, "null"), field_type, in_dict=True)
        except TypeConflict as conflict:
            raise TypeConflict(f"{conflict} under the key {key!r}") from None
    return fields


def to_arrow(column_type: ColumnType, *, stored: bool = False) -> pa.DataType:
    """The Arrow type in which such values are read, or stored. 16-bit floats widen, exactly."""
    if isinstance(column_type, str):
        return pa.type_for_alias(_READ_AS.get(column_type, column_type))
    if "list" in column_type:
        return pa.list_(to_arrow(column_type["list"], stored=stored))
    fields = [(key, to_arrow(field, stored=stored)) for key, field in column_type["struct"].items()]
    return pa.struct(fields or [(NO_KEYS, pa.null())]) if fields or stored else pa.null()
