"""Finds the source of a function, and the variables that it reads."""

from __future__ import annotations
import __future__

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_MARKED_LINE = 1 << 24


class Step(NamedTuple):
    """An attribute, or an item. The `key` of an item is None unless the source spells it out."""

    key: str | None
    is_item: bool = False


class Use(NamedTuple):
    """A variable that is read, and what follows it. `text` is like `config.judge["prompt"]`."""

    name: str
    steps: tuple[Step, ...]
    text: str


class Source(NamedTuple):
    """A function's code. `text` leaves out its name, its comments and its layout."""

    text: str
    uses: list[Use]
    global_names: set[str]
    imports: list[ast.Import | ast.ImportFrom]


def source_of(function: FunctionType) -> Source | None:
    """Returns None if there is no source, or if the file no longer has the code that was loaded."""
    code = function.__code__
    for _ in range(2):
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        with suppress(SyntaxError, LookupError):
            return _find(code, text)
        linecache.checkcache(code.co_filename)  # its module may have been reloaded
    return None


def text_of(node: Any) -> str:
    """Writes out a syntax tree. Empty fields are left out, since each Python adds some."""
    if isinstance(node, list):
        return f"[{','.join(map(text_of, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (f"{k}={text_of(v)}" for k, v in ast.iter_fields(node) if v not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"


@lru_cache(maxsize=1024)
def _find(code: CodeType, text: str) -> Source:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they were given when it was loaded
        tree = ast.parse(text)
        candidates = [
            (node, statement)
            for statement in tree.body
            for node in ast.walk(statement)
            if isinstance(node, _Function) and getattr(node, "name", "<lambda>") == code.co_name
        ]
        candidates.sort(key=lambda one: abs(one[0].lineno - code.co_firstlineno))
        for node, statement in candidates:
            # A notebook compiles each statement alone, which gives other instructions.
            if any(_gives(code, node, one) for one in (tree, ast.Module([statement], []))):
                return _describe(code, node)
    raise LookupError(code.co_name)


def _gives(code: CodeType, node: _Function, module: ast.Module) -> bool:
    """Tells whether compiling the node gives the code that was loaded."""
    place = node.lineno, node.end_lineno
    if isinstance(node, ast.Lambda):  # one line may have several
        line = node.lineno = _MARKED_LINE
        node.end_lineno = line + 1
    else:
        line = min([node.lineno, *(one.lineno for one in node.decorator_list)])
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    compiled = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    node.lineno, node.end_lineno = place
    found = (one for one in _within(compiled) if one.co_firstlineno == line)
    return _without_lines(code) in map(_without_lines, found)


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _within(inner)


def _without_lines(code: CodeType) -> tuple[Any, ...]:
    constants = [_without_lines(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def _describe(code: CodeType, node: _Function) -> Source:
    body = node.body if isinstance(node.body, list) else [node.body]
    nodes = [one for statement in body for one in ast.walk(statement)]
    owners = {one.value for one in nodes if isinstance(one, ast.Attribute | ast.Subscript)}
    return Source(
        text_of([[one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)], body]),
        [use for one in nodes if one not in owners and (use := _use_at(one))],
        {
            one.argval
            for inner in _within(code)
            for one in dis.get_instructions(inner)
            if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")  # the latter in a class's body
        },
        [one for one in nodes if isinstance(one, ast.Import | ast.ImportFrom)],
    )


def _use_at(node: ast.AST) -> Use | None:
    if not isinstance(getattr(node, "ctx", None), ast.Load):
        return None
    whole, steps = node, list[Step]()
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            steps.insert(0, Step(node.attr))
        else:
            key = node.slice.value if isinstance(node.slice, ast.Constant) else None
            steps.insert(0, Step(key if isinstance(key, str) else None, is_item=True))
        node = node.value
    return Use(node.id, tuple(steps), ast.unparse(whole)) if isinstance(node, ast.Name) else None
