"""Turns what `compute` returns into a value, named parts and a table."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from aggregator.custom.torch_objects.receivers import kind_of
from aggregator.metrics.definition import Context, Outcome, Undefined
from writer.format.arrays import Array
from writer.format.columns import join_name
from writer.format.result import Table

MAX_TABLE_ROWS = 100_000
_MAX_NUMBERED_PARTS = 1000

# By how the name of the class that defines `compute` ends.
_CURVES = {
    "RetrievalPrecisionRecallCurve": ("precision", "recall", "k"),
    "PrecisionRecallCurve": ("precision", "recall", "threshold"),
    "BinaryROC": ("fpr", "tpr", "threshold"),
    "MulticlassROC": ("fpr", "tpr", "threshold"),
    "MultilabelROC": ("fpr", "tpr", "threshold"),
}
_SECOND_OF_A_PAIR = {
    "RetrievalRecallAtFixedPrecision": "k",
    "AtFixedPrecision": "threshold",
    "AtFixedRecall": "threshold",
    "AtSensitivity": "threshold",
    "AtSpecificity": "threshold",
    "KendallRankCorrCoef": "p_value",
    "InceptionScore": "std",
    "KernelInceptionDistance": "std",
}
_AXES = {
    "MultilabelConfusionMatrix": ("class", "target", "pred"),
    "ConfusionMatrix": ("target", "pred"),
}
_COUNTS = ("tp", "fp", "tn", "fn", "support")
_MINUS_ONE_IS_NONE = {"MeanAveragePrecision", "MeanIoU"}


@dataclass
class Results:
    """Collects numbers and tables by their path, which is "" for the metric itself."""

    context: Context
    numbers: dict[str, float | Undefined] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)

    def outcome(self, notes: Sequence[str]) -> Outcome:
        """Joins what was added. Raises `Undefined` if the metric's own value is."""
        parts, note = dict(self.numbers), " ".join(dict.fromkeys(notes)) or None
        value = parts.pop("", None)
        if isinstance(value, Undefined):
            raise type(value)(" ".join(filter(None, [str(value), note])))
        return Outcome(value, parts, self._one_table(), note)

    def add(self, path: str, result: Any, metric: Any) -> None:
        """Adds what `metric` computed, or a piece of it."""
        name = kind_of(metric, "compute").name
        if isinstance(result, Undefined):
            self.numbers[path] = result
        elif columns := _by_ending(_CURVES, name):
            self._add_curves(path, result, columns)
        elif isinstance(result, Mapping):
            self._add_mapping(path, result, metric)
        elif isinstance(result, tuple) and result:
            names = getattr(result, "_fields", None) or ["", *map(str, range(1, len(result)))]
            if second := _by_ending(_SECOND_OF_A_PAIR, name):
                names = ["", second]
            for key, one in zip(names, result, strict=True):
                self.add(join_name(path, key) if key else path, one, metric)
        elif (array := _as_array(result)) is not None:
            self._add_array(path, array, metric)
        elif isinstance(result, list):
            self._add_mapping(path, dict(enumerate(result)), metric)
        else:
            self.numbers[path] = Undefined(f"It gave a {type(result).__name__}, not numbers.")

    def _add_mapping(self, path: str, result: Mapping[Any, Any], metric: Any) -> None:
        if kind_of(metric, "compute").name == "MeanAveragePrecision" and "classes" in result:
            result = self._by_detected_class(result, metric)
        members = _members(metric)
        for key, one in result.items():
            self.add(join_name(path, str(key)), one, members.get(key, metric))

    def _by_detected_class(self, result: Mapping[str, Any], metric: Any) -> dict[str, Any]:
        """Names the per-class values, which are in the order of `classes` and not by label."""
        names = [self.context.class_name(one) for one in result["classes"].reshape(-1).tolist()]
        found: dict[str, Any] = {}
        for key, values in result.items():
            if key.endswith("_per_class"):
                if metric.class_metrics:
                    found[key] = dict(zip(names, values.reshape(-1), strict=False))
            elif key.endswith("ious"):
                found[key] = Undefined("It is a matrix for each image and class, and is not kept.")
            elif key != "classes":
                found[key] = values
        return found

    def _add_array(self, path: str, array: Array, metric: Any) -> None:
        name, classes = kind_of(metric, "compute").name, self._classes(metric)
        if not array.ndim:
            self.numbers[path] = _as_number(float(array), name)
            return
        labels: list[Sequence[Any]] = [range(length) for length in array.shape]
        axes = _by_ending(_AXES, name) or [f"axis{axis}" for axis in range(array.ndim)]
        for_each_sample = _is_for_each_sample(metric) or not array.size
        if not for_each_sample and len(array) == len(classes):
            labels[0] = classes
        if name == "MulticlassConfusionMatrix":
            labels[1] = classes
        is_counts = name.endswith("StatScores")
        if is_counts:
            labels[-1] = _COUNTS
        is_few = labels[0] is classes or len(array) <= _MAX_NUMBERED_PARTS
        cells = np.argwhere(array) if name.endswith("ConfusionMatrix") else None
        if not for_each_sample and (is_counts or (array.ndim == 1 and is_few)):
            for cell in np.ndindex(array.shape):
                key = "/".join(str(labels[axis][at]) for axis, at in enumerate(cell))
                self.numbers[join_name(path, key)] = _as_number(float(array[cell]), name)
        elif self._fits(path, array.size if cells is None else len(cells)):
            places = np.indices(array.shape).reshape(array.ndim, -1) if cells is None else cells.T
            table = {
                axis: [names[at] for at in place.tolist()]
                for axis, names, place in zip(axes, labels, places, strict=True)
            }
            self.tables[path] = {**table, "value": _as_cells(array[tuple(places)])}

    def _add_curves(self, path: str, result: Sequence[Any], columns: Sequence[str]) -> None:
        """Lists the points of one curve, or of one for each class. Thresholds may be shared."""

        def is_one(values: Any) -> bool:
            return isinstance(values, torch.Tensor) and values.ndim == 1

        firsts = [result[0]] if is_one(result[0]) else result[0]
        if not self._fits(path, sum(map(len, firsts))):
            return
        table: Table = {} if is_one(result[0]) else {"class": []}
        for label, first in enumerate(firsts):
            table.get("class", []).extend([self.context.class_name(label)] * len(first))
            for column, values in zip(columns, result, strict=True):
                cells = _as_cells((values if is_one(values) else values[label]).numpy())
                table.setdefault(column, []).extend(cells + [None] * (len(first) - len(cells)))
        self.tables[path] = table

    def _classes(self, metric: Any) -> list[str]:
        """Names the classes of a per-class vector, if the metric gives one."""
        own = vars(metric)
        count = own.get("num_classes") or own.get("num_labels") or 0
        first = 0 if own.get("include_background", True) else 1
        return [self.context.class_name(label) for label in range(first, count)]

    def _fits(self, path: str, rows: int) -> bool:
        if rows > MAX_TABLE_ROWS:
            self.numbers[path] = Undefined(
                f"Its result would be a table of {rows:,} rows, and the limit is "
                f"{MAX_TABLE_ROWS:,}. Make the metric with a reduction, or a curve with "
                "thresholds=."
            )
        return rows <= MAX_TABLE_ROWS

    def _one_table(self) -> Table | None:
        """A metric has one table, so several are stacked and told apart by `part`."""
        if self.tables.keys() <= {""}:
            return self.tables.get("")
        columns = dict.fromkeys(["part", *(c for table in self.tables.values() for c in table)])
        stacked: Table = {column: [] for column in columns}
        for path, table in self.tables.items():
            rows = len(next(iter(table.values())))
            for column, cells in stacked.items():
                cells += table.get(column, [path if column == "part" else None] * rows)
        return stacked


def directions_in(metric: Any, path: str = "") -> dict[str, bool | None]:
    """Collects `higher_is_better` from an object and its members, by the paths that `add` gives."""
    name = kind_of(metric, "compute").name
    if name == "ClasswiseWrapper":
        return directions_in(metric.metric, path)
    found: dict[str, bool | None] = {}
    if isinstance(own := getattr(metric, "higher_is_better", None), bool):
        found[path] = own
    if second := _by_ending(_SECOND_OF_A_PAIR, name):
        found[join_name(path, second)] = None
    for key, member in _members(metric).items():
        found |= directions_in(member, join_name(path, key))
    return found


def _members(metric: Any) -> dict[str, Any]:
    """Returns the metrics of a collection or a `MultitaskWrapper`, by their keys in its result."""
    name = kind_of(metric, "compute").name
    if name == "MultitaskWrapper":
        return dict(metric.items(flatten=False))
    return dict(metric.items(copy_state=False)) if name == "MetricCollection" else {}


def _by_ending(table: Mapping[str, Any], name: str) -> Any:
    return next((value for ending, value in table.items() if name.endswith(ending)), None)


def _is_for_each_sample(metric: Any) -> bool:
    own = vars(metric)
    return bool(
        own.get("multidim_average") == "samplewise"
        or (kind_of(metric).package and own.get("reduction", "") in (None, "none"))
        or own.get("return_sentence_level_score")
        or kind_of(metric, "compute").name in ("CatMetric", "BERTScore")
    )


def _as_array(result: Any) -> Array | None:
    if isinstance(result, torch.Tensor):
        result = result.detach()
        result = (result.double() if result.is_floating_point() else result).numpy()
    try:
        array = np.asarray(result)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _as_number(value: float, owner: str) -> float | Undefined:
    if not math.isfinite(value):
        return Undefined(f"It computed {value} from these samples.")
    if value == -1 and owner in _MINUS_ONE_IS_NONE:
        return Undefined("It computed -1, which stands for no object of this size or class.")
    return value


def _as_cells(values: Array) -> list[Any]:
    return [value if math.isfinite(value) else None for value in values.tolist()]
