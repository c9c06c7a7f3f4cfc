"""The ground-truth file: a JSON list with one object a sample, whose keys are the columns' names.

[{"sample_token": "a", "target": [...], "ego_translation": [x, y, z], "bike_racks": [...]}]
"""

from __future__ import annotations

import json
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import BadData, Context
from aggregator.metrics.nuscenes.boxes import USED_KEYS, read_boxes, read_ego
from aggregator.metrics.rows import Rows
from aggregator.text_files import read_text
from writer.errors import InputError
from writer.format.columns import INDEX
from writer.format.messages import some_of

COLUMNS = ("target", "ego_translation", "bike_racks")
_CANNOT_CONVERT = (pa.ArrowException, OverflowError, UnicodeError)
_loading = threading.Lock()  # shards are read in threads, and one of them should parse the file


@dataclass(frozen=True)
class GroundTruth:
    """The contents of a ground-truth file, as columns with a row for each sample."""

    path: Path
    row_of: Mapping[str, int]
    columns: Mapping[str, pa.Array]

    def rows_for(self, rows: Rows) -> Rows:
        """The file's columns for the logged samples, with None for one that it lacks."""
        tokens = map(str, rows.index.to_pylist())
        at = pa.array([self.row_of.get(token) for token in tokens], pa.int64())
        return Rows({INDEX: rows.index, **{n: c.take(at) for n, c in self.columns.items()}})

    def require_samples(self, ids: Sequence[Any]) -> None:
        logged = set(map(str, ids))
        differences = {
            "Missing": sorted(self.row_of.keys() - logged),
            "Unexpected": sorted(logged - self.row_of.keys()),
        }
        if listed := [f"{kind}: {some_of(some)}." for kind, some in differences.items() if some]:
            raise BadData(
                f"the logged sample tokens differ from those in {self.path}. {' '.join(listed)} "
                "Evaluate the split that the file was written for."
            )


def ground_truth_for(context: Context) -> GroundTruth:
    """Reads and checks the file's columns that were not logged.

    Raises `InputError`, naming the file and the sample.
    """
    path, names = context.ground_truth, tuple(n for n in COLUMNS if n not in context.columns)
    assert path
    with _loading:
        return _load(path, path.stat().st_mtime_ns if path.exists() else 0, names)


@lru_cache(maxsize=2)
def _load(path: Path, changed_at: int, names: tuple[str, ...]) -> GroundTruth:
    try:
        samples = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    try:
        tokens = _tokens(samples, needs_target="target" in names)
        columns = {
            name: _column(samples, name) for name in names if any(name in s for s in samples)
        }
        _check(Rows({INDEX: pa.array(tokens), **columns}), list(columns))
    except BadData as error:
        raise InputError(f"{path}: {error}") from None
    return GroundTruth(path, {token: row for row, token in enumerate(tokens)}, columns)


def _tokens(samples: Any, *, needs_target: bool) -> list[str]:
    form = 'such as {"sample_token": "a", "target": [boxes]}'
    if not isinstance(samples, list) or not samples:
        raise BadData(f"nuScenes ground truth must be a list with one object a sample, {form}.")
    for position, sample in enumerate(samples):
        if not (
            isinstance(sample, dict)
            and isinstance(sample.get("sample_token"), str | int)
            and (isinstance(sample.get("target"), list) or not needs_target)
        ):
            raise BadData(f"item {position} must be an object {form}.")
    tokens = [str(sample["sample_token"]) for sample in samples]
    if repeated := [token for token, count in Counter(tokens).items() if count > 1]:
        raise BadData(f"it has several items for {some_of(repeated)}. Keep one of each.")
    return tokens


def _used_part(sample: dict[str, Any], name: str) -> Any:
    """A sample's value for a column, without the keys of its boxes that no metric reads."""
    value = sample.get(name)
    if name not in USED_KEYS or not isinstance(value, list):
        return value
    keys = USED_KEYS[name]
    if sample.get("ego_translation") is not None:
        keys = tuple(key for key in keys if key != "ego_translation")
    boxes = [
        {k: box[k] for k in keys if k in box} if isinstance(box, dict) else box for box in value
    ]
    for box in boxes:
        if isinstance(box, dict) and isinstance(points := box.get("num_pts"), str):
            with suppress(ValueError):
                box["num_pts"] = int(points)  # as the devkit does
    return boxes


def _column(samples: list[dict[str, Any]], name: str) -> pa.Array:
    values = [_used_part(sample, name) for sample in samples]
    try:
        return pa.array(values)
    except _CANNOT_CONVERT as error:
        cause = error
    good, bad = 0, len(values)  # Arrow doesn't say where, so find the shortest start that fails
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            pa.array(values[:middle])
            good = middle
        except _CANNOT_CONVERT:
            bad = middle
    token = samples[good]["sample_token"]
    raise BadData(f"id {token!r}: a value in {name!r} differs in type from those before: {cause}.")


def _check(rows: Rows, names: Sequence[str]) -> None:
    for name in names:
        if name == "ego_translation":
            with_nan = np.isnan(read_ego(rows)).nonzero()[0]
        else:
            with_nan = read_boxes(rows, name).rows_with_nan()
        if len(with_nan):
            rows.refuse(int(with_nan[0]), name, "has a NaN or missing number.")
