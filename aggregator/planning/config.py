"""The optional TOML file: metrics, their options, class names and ground truth, by evaluation.

metrics = ["accuracy"]          # at the top, for every evaluation

[evaluations.street]
metrics = ["miou"]
class_names = ["road", "car"]
options = { ignore = 255 }
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aggregator.custom.importing import Importer, import_metric
from aggregator.metrics.registry import all_metrics
from aggregator.planning.grouping import parse_grouping
from aggregator.planning.plan import Setup
from aggregator.planning.requests import Request, parse_option, parse_requests
from writer.errors import InputError
from writer.format.messages import suggest
from writer.format.metric_names import GROUPING_OPTIONS
from writer.storage.folder import PathLike

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = ("metrics", "options", "class_names", "ground_truth", "higher_is_better")


@dataclass(frozen=True)
class Section:
    """What the file says of one evaluation, or of all."""

    metrics: tuple[Request, ...] = ()
    setup: Setup = field(default_factory=Setup)


@dataclass(frozen=True)
class Config:
    """A whole config file."""

    for_all: Section = field(default_factory=Section)
    by_name: Mapping[str, Section] = field(default_factory=dict)
    # An empty file takes back what it once said, and no file at all does not.
    was_given: bool = False

    def section(self, name: str) -> Section:
        return self.by_name.get(name, self.for_all)


def load_config(location: PathLike | None, importer: Importer = import_metric) -> Config:
    """Reads a config file. Raises `InputError`, naming the file, the key and the fix."""
    if location is None:
        return Config()
    path = Path(os.path.expanduser(location)).absolute()
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. Save the file as UTF-8.") from None
    try:
        document = tomllib.loads(text)
        sections = _table(document.pop("evaluations", {}), "evaluations")
        for_all = _section(document, "", Section(), path.parent, importer)
        by_name = {
            name: _section(table, f"evaluations.{name}.", for_all, path.parent, importer)
            for name, table in sections.items()
        }
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_hint(text, str(error))}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Config(for_all, by_name, was_given=True)


def _hint(text: str, error: str) -> str:
    at = re.search(r"line (\d+)", error)
    line = text.split("\n")[int(at[1]) - 1] if at else ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return " Replace the curly quotes with straight ones."
    if line.startswith("```"):
        return " Remove the Markdown fence."
    if "\xa0" in line:
        return " Replace the non-breaking space with an ordinary one."
    return " In a path, write / for each backslash." if "\\" in line else ""


def _table(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{key} must be a table, such as [evaluations.val] or {{ ignore = 255 }}.")
    return value


def _section(value: Any, prefix: str, base: Section, folder: Path, importer: Importer) -> Section:
    table = _table(value, prefix.rstrip("."))
    for key, inner in table.items():
        if key not in _KEYS:
            valid = _KEYS if prefix else (*_KEYS, "evaluations")
            hint = suggest(key, valid)
            if not hint and isinstance(inner, dict):
                whole = f"{prefix.removeprefix('evaluations.')}{key}"
                hint = f' For an evaluation of that name, write [evaluations."{whole}"].'
            raise InputError(f"unknown key {prefix}{key}.{hint} The keys are {', '.join(valid)}.")
    ground_truth, class_names = base.setup.ground_truth, base.setup.class_names
    if "ground_truth" in table:
        ground_truth = _file(table["ground_truth"], f"{prefix}ground_truth", folder)
    if "class_names" in table:
        class_names = _class_names(table["class_names"], f"{prefix}class_names")
    options = _options(table.get("options", {}), f"{prefix}options")
    metrics = _metrics(table.get("metrics", []), f"{prefix}metrics", folder, importer)
    directions = _directions(table.get("higher_is_better", {}), f"{prefix}higher_is_better")
    setup = Setup(
        {**base.setup.options, **options},
        class_names,
        ground_truth,
        {**base.setup.higher_is_better, **directions},
    )
    # The section's own come first, so one of them leads. They replace those of the same name.
    names = {one.name or one.text for one in metrics}
    inherited = (one for one in base.metrics if (one.name or one.text) not in names)
    return Section((*metrics, *inherited), setup)


def _is_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(one, str) for one in value)


def _metrics(value: Any, key: str, folder: Path, importer: Importer) -> tuple[Request, ...]:
    listed = value if isinstance(value, list) else [value]
    texts = [text for one in listed for text in (one.values() if isinstance(one, dict) else [one])]
    if not _is_strings(texts):
        raise InputError(
            f'{key} must be a list of names, such as ["accuracy", "ece(bins=10)"], or a table '
            'from the name to report to the metric, such as { top5 = "accuracy@5" }.'
        )
    try:
        return parse_requests(value, folder, importer)
    except InputError as error:
        raise InputError(f"in {key}: {error}") from None


def _options(value: Any, key: str) -> dict[str, Any]:
    # `k` is part of a metric's name, and not a setting.
    known = {n: one for metric in all_metrics() for n, one in metric.options.items() if n != "k"}
    return {
        n: parse_grouping(key, n, str(one))
        if n in GROUPING_OPTIONS
        else parse_option(key, n, str(one), known)
        for n, one in _table(value, key).items()
    }


def _directions(value: Any, key: str) -> dict[str, bool]:
    if not (isinstance(value, dict) and all(isinstance(one, bool) for one in value.values())):
        raise InputError(
            f"{key} must be a table from a metric's or a column's name to true or false, such as "
            '{ stars = true, "mean:seconds" = false }.'
        )
    return value


def _file(value: Any, key: str, folder: Path) -> Path:
    if not isinstance(value, str):
        raise InputError(f"{key} must be a path, in quotes.")
    path = folder / os.path.expanduser(value)
    if not path.is_file():
        raise InputError(
            f"{key} names {path}, which is no file. A path starts at the config's folder."
        )
    return path


def _class_names(value: Any, key: str) -> dict[str | None, dict[int, str]]:
    """Reads class names by head. Those under None serve every head."""
    if isinstance(value, dict) and not any(isinstance(one, str) for one in value.values()):
        return {head: _names_by_label(one, f"{key}.{head}") for head, one in value.items()}
    return {None: _names_by_label(value, key)}


def _names_by_label(value: Any, key: str) -> dict[int, str]:
    if _is_strings(value):
        names = dict(enumerate(value))
    elif (
        isinstance(value, dict)
        and _is_strings([*value.values()])
        and all(map(str.isdecimal, value))
    ):
        names = {int(label): name for label, name in value.items()}
    else:
        raise InputError(f'{key} must be a list of names, or a table such as {{ 1 = "person" }}.')
    # ImageNet has two cranes, and each needs a key of its own in the result.
    first_with = {name: label for label, name in reversed(names.items())}
    return {n: name if first_with[name] == n else f"{name} ({n})" for n, name in names.items()}
