"""Reads a signature: the text that records how a published value was made."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import suppress

from aggregator.planning.requests import Request, UnknownMetric, parse_built_in, parse_option

NOT_COMPUTED = "not computed"
BEFORE_VERSIONS = " | "


def without_versions(signature: str) -> str:
    return signature.partition(BEFORE_VERSIONS)[0]


def options_in(*signatures: str) -> dict[str, str]:
    """The task and options, as text, that published metrics were computed with. The last wins."""
    parts = (part for one in signatures for part in without_versions(one).split())
    return dict(part.partition("=")[::2] for part in parts)


def requests_for(signatures: Mapping[str, str]) -> list[Request]:
    """The built-in metrics, with the options they were made with. A user's must be named anew."""
    requests = []
    for name, signature in signatures.items():
        with suppress(UnknownMetric):
            requests += [_with_options(one, options_in(signature)) for one in parse_built_in(name)]
    return requests


def _with_options(request: Request, written: Mapping[str, str]) -> Request:
    known = {key: one for metric in request.candidates for key, one in metric.options.items()}
    options = {
        key: None if text == "None" else parse_option(request.label, key, text, known)
        for key, text in written.items()
        if key in known and (text != "None" or known[key].default is None)
    }
    return dataclasses.replace(request, options={**options, **request.options})
