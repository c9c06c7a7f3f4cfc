"""Builds one HTML file that holds the styles, Vega-Lite, our script and the data.

There is no build step. A module in `static/` may use `import { a, b } from "./file.js"`, and
`export` before a declaration.
"""

from __future__ import annotations

import base64
import hashlib
import posixpath
import re
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from aggregator.report.chart_library import chart_library

_STATIC = Path(__file__).parent / "static"
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "([^"]+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export ((?:async function|function|const|class) (\w+))", re.MULTILINE)


def render(data: dict[str, Any], entry: str = "page.js") -> str:
    # With no "<" in the data, nothing that was logged can end its script element.
    embedded = msgspec.json.encode(data).decode().replace("<", "\\u003c")
    scripts = chart_library(), _script_of(entry)
    hashes = (base64.b64encode(hashlib.sha256(one.encode()).digest()).decode() for one in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in hashes)
    # Vega compiles its expressions, which takes 'unsafe-eval'.
    policy = (
        f"default-src 'none'; script-src {allowed} 'unsafe-eval'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'"
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<link rel="icon" href="data:,"><title>Gatherless</title>'
        f"<style>{_styles()}</style>"
        "</head><body><main><noscript>This page needs JavaScript.</noscript></main>"
        f'<script type="application/json" id="data">{embedded}</script>'
        + "".join(f"<script>{script}</script>" for script in scripts)
        + "</body></html>\n"
    )


@cache
def _styles() -> str:
    files = sorted(_STATIC.rglob("*.css"), key=lambda file: (file.name != "page.css", file))
    return "\n".join(file.read_text("utf-8") for file in files)


@cache
def _script_of(entry: str) -> str:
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
