"""Reads DuckDB's trees of a query, so that it cannot match `1.10` to `1.1` or `007` to `7`."""

from __future__ import annotations

import json
import re
from typing import Any

import duckdb

from writer.errors import InputError

_Node = dict[str, Any]
_NUMBER = re.compile(r"\w*INT(EGER)?|FLOAT|DOUBLE|DECIMAL")
# A cast that DuckDB adds has its operand's place in the query, which may be a cast to text.
_WRITTEN_CAST = re.compile(rb"(?is)(::|(try_)?cast\s*\()(?!.*(text|varchar|string)\W*$)")


def equal_names(database: duckdb.DuckDBPyConnection, sql: str) -> list[list[str]]:
    """Pairs the columns that a query tests for equality, and each alias with its column."""
    pairs = []
    for node in _nodes(database, "json_serialize_sql(?)", sql):
        pairs.append([node.get("alias", ""), _column_of(node)])
        if node.get("type") in ("COMPARE_EQUAL", "COMPARE_NOT_DISTINCT_FROM"):
            pairs.append([_column_of(node["left"]), _column_of(node["right"])])
    return [pair for pair in pairs if all(pair)]


def refuse_text_as_numbers(database: duckdb.DuckDBPyConnection, statement: str) -> None:
    """Raises `InputError` where DuckDB would turn text into numbers without being asked to."""
    for node in _nodes(database, "json_serialize_plan(?, optimize := false)", statement):
        if node.get("type") != "OPERATOR_CAST" or not _NUMBER.fullmatch(_type_of(node)):
            continue
        written = statement.encode()[node["query_location"] :][: node["query_location_length"]]
        if _type_of(node["children"][0]) == "VARCHAR" and not _WRITTEN_CAST.match(written):
            raise InputError(
                f"--query compares text with a number, in {written.decode() or 'a join'}, so 1.10 "
                "would match 1.1, and 007 would match 7. Compare it with text, or if those should "
                "match, cast it with ::double."
            )


def _nodes(database: duckdb.DuckDBPyConnection, serializer: str, sql: str) -> list[_Node]:
    """Lists a tree's nodes. A query that fails gives only its error, which running it reports."""
    found: list[_Node] = []

    def keep(node: _Node) -> _Node:
        found.append(node)
        return node

    try:
        ((tree,),) = database.execute(f"select {serializer}", [sql]).fetchall()
        json.loads(tree, object_hook=keep)
    except (duckdb.Error, RecursionError) as error:
        raise InputError(f"--query cannot be parsed: {error}") from None
    return found


def _type_of(node: _Node) -> str:
    """An expression's type. A literal has none."""
    return str(node.get("return_type", {}).get("id", ""))


def _column_of(node: _Node) -> str:
    if node.get("class") == "CAST":
        return _column_of(node["child"])
    return str(node["column_names"][-1]) if node.get("class") == "COLUMN_REF" else ""
