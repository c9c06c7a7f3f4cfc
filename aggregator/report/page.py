"""One HTML file with everything inside it: the styles, Vega-Lite, our script and the data."""

from __future__ import annotations

import base64
import hashlib
from typing import Any

import msgspec

from aggregator.report.assets import script_of, styles
from aggregator.report.chart_library import chart_library


def render(data: dict[str, Any], entry: str = "page.js") -> str:
    # With no "<" in the data, nothing that was logged can end its script element.
    embedded = msgspec.json.encode(data).decode().replace("<", "\\u003c")
    scripts = chart_library(), script_of(entry)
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
        f"<style>{styles()}</style>"
        "</head><body><main><noscript>This page needs JavaScript.</noscript></main>"
        f'<script type="application/json" id="data">{embedded}</script>'
        + "".join(f"<script>{script}</script>" for script in scripts)
        + "</body></html>\n"
    )
