"""Tells apart the functions that have no name, or one name, so that none takes another's verdicts.

Only code and constants count, since a client or a cache is not the same in the next process.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

from writer.format.records import crc32


def name_of(function: Any) -> str:
    """Gives the function's name, or for a lambda one made from its code and what it refers to."""
    if isinstance(function, functools.partial):
        return name_of(function.func)
    name = getattr(function, "__name__", type(function).__name__)
    if name != "<lambda>":
        return str(name)
    defaults = (function.__defaults__, _pairs(function.__kwdefaults__ or {}))
    used = tuple(map(function.__globals__.get, _names_in(function.__code__)))
    return f"lambda_{_checksum((function.__code__, defaults, used, *_enclosed(function)))}"


def checksum_of_arguments(function: Any) -> str:
    """Identifies what a `functools.partial` binds. It is empty for any other function."""
    if not isinstance(function, functools.partial):
        return ""
    return _checksum((function.args, _pairs(function.keywords)))


def origin_of(function: Any) -> str:
    """Gives `module#checksum`, where the checksum is of what a factory enclosed in the function.

    Either part is empty where it tells nothing: a script is also imported under its own name.
    """
    if isinstance(function, functools.partial):
        return origin_of(function.func)
    module = getattr(function, "__module__", None) or ""
    values = _enclosed(function) if isinstance(function, FunctionType) else ()
    enclosed = tuple(one for one in values if not callable(one))  # edited code is for `version`
    return f"{'' if module == '__main__' else module}#{_checksum(enclosed) if enclosed else ''}"


def are_known_to_differ(origin: str, other: str) -> bool:
    parts = zip(origin.split("#"), other.split("#"), strict=False)
    return any(ours and theirs and ours != theirs for ours, theirs in parts)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _enclosed(function: FunctionType) -> Iterator[Any]:
    """Yields the values that it encloses, less those that it sets itself, such as a counter."""
    code = function.__code__
    assigned = {one.argval for one in dis.get_instructions(code) if one.opname == "STORE_DEREF"}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            if name not in assigned:
                yield cell.cell_contents


def _pairs(keywords: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, keywords[name]) for name in sorted(keywords))


def _checksum(value: Any) -> str:
    return crc32(_spell(value).encode())


def _spell(value: Any) -> str:
    if isinstance(value, CodeType):
        return _spell((value.co_code, value.co_names, value.co_consts))
    if isinstance(value, FunctionType):
        return _spell(value.__code__ if value.__name__ == "<lambda>" else value.__name__)
    if isinstance(value, tuple | frozenset):
        parts = [_spell(one) for one in value]
        return f"({','.join(parts if isinstance(value, tuple) else sorted(parts))})"
    is_constant = value is None or isinstance(value, str | bytes | Number | PurePath | Enum)
    return ascii(value) if is_constant else "?"
