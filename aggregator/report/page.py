"""One HTML file with everything inside it: the styles, Vega-Lite, our script and the data."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec

from aggregator.analysis.breakdown import Breakdown
from aggregator.report.views import describe, key_of, summarise
from aggregator.settings import Execution, Settings
from writer.errors import InputError
from writer.format.result import Result

MAX_DETAILED = 12


def build_report(
    title: str,
    results: Sequence[Result],
    settings: Settings,
    execution: Execution,
    breakdown: Breakdown,
) -> str:
    """Renders every step's metrics, and the details of each run and name's latest result."""
    latest = {(one.run, one.name): one for one in results if one.has_numbers}
    details, refusals = {}, []
    for result in [*latest.values()][-MAX_DETAILED:]:
        details[key_of(result)], refused = describe(result, settings, execution, breakdown)
        refusals.append(refused)
    for by in breakdown.by:
        if refusals and all(by in refused for refused in refusals):
            raise InputError(refusals[-1][by])
    evaluations = [summarise(result) for result in results]
    return render({"title": title, "live": False, "evaluations": evaluations, "details": details})


def render(data: dict[str, Any]) -> str:
    # With no "<" in the data, nothing that was logged can end its script element.
    embedded = msgspec.json.encode(data).decode().replace("<", "\\u003c")
    scripts = _scripts()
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
        f"<style>{_static('page.css')}</style>"
        "</head><body><main><noscript>This page needs JavaScript.</noscript></main>"
        f'<script type="application/json" id="data">{embedded}</script>'
        + "".join(f"<script>{script}</script>" for script in scripts)
        + "</body></html>\n"
    )


@cache
def _scripts() -> tuple[str, str]:
    import vl_convert

    bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    library = re.sub(r"<(?=/script|!--)", lambda _: r"\x3c", bundle, flags=re.I)
    return library, "\n".join(map(_static, ("elements.js", "charts.js", "sections.js", "page.js")))


def _static(name: str) -> str:
    return (files("aggregator.report") / "static" / name).read_text("utf-8")
