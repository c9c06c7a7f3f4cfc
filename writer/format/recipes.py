"""Records how a published value was made, so that it is computed again only when that changes."""

from __future__ import annotations

import math
import re
from collections.abc import Container
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

NOT_COMPUTED = "not computed"
_CHECKSUMS = ("class_names", "ground_truth", "code")
_BEFORE_VERSIONS = " | "
# A signature does not say which options were defaults. These are the ones that have changed since.
_FIRST_DEFAULTS = {"normalize": "True", "tokenizer": "default", "tokenize": "13a"}

SCORER_PREFIX = "scorer:"


class Recipe(Struct, frozen=True, kw_only=True):
    """The task and options of one metric, and checksums of the other things that it depends on."""

    task: str | None
    metric: str | None = None  # as it was written, where it is reported under another name
    options: dict[str, Any] = {}
    at_default: list[str] = []  # the names of the options that have their default value
    class_names: str | None = None
    ground_truth: str | None = None
    code: str | None = None
    versions: dict[str, str | None] = {}
    stopped: bool = False  # it hung or crashed, so the value is null
    # From a user's code or config, for each part of the metric. It does not affect the value.
    higher_is_better: dict[str, bool | None] = {}

    def same_method_as(self, other: Recipe) -> bool:
        """Tells whether both would give the same value.

        It ignores libraries' versions, and an option that only one has, if that is at its default.
        """
        return self._method(other) == other._method(self)

    def serves_for(self, wanted: Recipe) -> bool:
        """Tells whether a stored value can be kept. It can if only a default has changed."""
        defaults = {key: wanted.options[key] for key in wanted.at_default if key in self.at_default}
        return replace(self, options=self.options | defaults).same_method_as(wanted)

    def without_defaults(self) -> Recipe:
        """Keeps the options that were chosen, so that the others take today's defaults."""
        chosen = {key: one for key, one in self.options.items() if key not in self.at_default}
        return replace(self, options=chosen)

    def _method(self, other: Recipe) -> Recipe:
        # Options compare as text, because a signature does not tell "2014" from 2014.
        options = {
            key: str(value)
            for key, value in self.options.items()
            if key in other.options or key not in self.at_default
        }
        return replace(
            self, options=options, at_default=[], versions={}, stopped=False, higher_is_better={}
        )


def owner_of(key: str, names: Container[str]) -> str | None:
    """Finds the metric that a key is, or is a part of. The longest name wins."""
    while key and key not in names:
        key = key.rpartition("/")[0]
    return key or None


def signature_of(recipe: Recipe | None) -> str:
    """Writes a recipe as one line, for people."""
    if recipe is None or None in stamps_in(recipe).values():  # its verdicts have been replaced
        return NOT_COMPUTED
    checksums = [(name, getattr(recipe, name)) for name in _CHECKSUMS if getattr(recipe, name)]
    method = [("task", recipe.task), *sorted(recipe.options.items()), *checksums]
    method += [("metric", recipe.metric)] if recipe.metric else []
    halves = (method, recipe.versions.items())
    return _BEFORE_VERSIONS.join(" ".join(f"{k}={v}" for k, v in half) for half in halves)


def migrate_signature(signature: str) -> Recipe | None:
    """Recovers the recipe of a result that was stored with signatures alone."""
    if signature == NOT_COMPUTED:
        return None
    method, versions = (
        dict(part.partition("=")[::2] for part in re.split(r" (?=\w+=)", half) if part)
        for half in signature.partition(_BEFORE_VERSIONS)[::2]
    )
    return Recipe(
        task=_value_of(method.pop("task", "None")),
        class_names=method.pop("class_names", None),
        ground_truth=method.pop("ground_truth", None),
        code=method.pop("code", None),
        options={name: _value_of(text) for name, text in method.items()},
        at_default=[name for name, text in _FIRST_DEFAULTS.items() if method.get(name) == text],
        versions=dict(versions),
    )


def _value_of(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            if math.isfinite(value := number(text)) and str(value) == text:
                return value
    return {"None": None, "True": True, "False": False}.get(text, text)


def stamps_in(recipe: Recipe | None) -> dict[str, str | None]:
    """Identifies the verdicts that a metric was computed from."""
    versions = recipe.versions if recipe else {}
    return {key: stamp for key, stamp in versions.items() if key.startswith(SCORER_PREFIX)}
