"""Joins the files of `static/` for a page that must be one file, with no build step.

A module may use `import { a, b } from "./file.js"`, and `export` before a declaration.
"""

from __future__ import annotations

import posixpath
import re
from functools import cache
from pathlib import Path

_STATIC = Path(__file__).parent / "static"
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "([^"]+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async function|function|const|class) (\w+))", re.MULTILINE)


@cache
def styles() -> str:
    files = sorted(_STATIC.rglob("*.css"), key=lambda file: (file.name != "page.css", file))
    return "\n".join(file.read_text("utf-8") for file in files)


@cache
def script_of(entry: str) -> str:
    """Returns `entry` after the modules that it imports, each in a scope of its own."""
    linked: dict[str, str] = {}

    def link(name: str) -> None:
        def link_import(match: re.Match[str]) -> str:
            other = posixpath.normpath(posixpath.join(posixpath.dirname(name), match[2]))
            if other not in linked:
                link(other)
            return f'const {match[1].replace(" as ", ": ")} = modules["{other}"];'

        source = _IMPORT.sub(link_import, (_STATIC / name).read_text("utf-8"))
        exported = ", ".join(found for _, found in _EXPORT.findall(source))
        body = _EXPORT.sub(r"\1", source)
        linked[name] = f'modules["{name}"] = (() => {{\n{body}return {{ {exported} }};\n}})();'

    link(entry)
    return "\n".join(['"use strict";', "const modules = {};", *linked.values()])
