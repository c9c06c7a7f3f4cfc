"""Filters and matches each sample's boxes, and keeps what the curves need."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from aggregator.metrics.definition import Context
from aggregator.metrics.flags import NO_ANSWER, is_meant
from aggregator.metrics.nuscenes.boxes import (
    Boxes,
    is_given,
    read_boxes,
    read_ego,
    read_predictions,
)
from aggregator.metrics.nuscenes.geometry import (
    contains,
    errors_between,
    ground_length,
    pairs_by_key,
)
from aggregator.metrics.nuscenes.ground_truth import COLUMNS, ground_truth_for
from aggregator.metrics.nuscenes.matching import class_in_sample, match
from aggregator.metrics.nuscenes.other_forms import rotation_mistakes
from aggregator.metrics.nuscenes.rules import CLASSES, CYCLES, ERRORS, ERRORS_AT, RANGE_METRES
from aggregator.metrics.rows import Rows
from aggregator.metrics.samples import HAS_NAN, Statistics
from writer.errors import InputError
from writer.format import arrays
from writer.format.arrays import Array

_RANGES = np.array(list(RANGE_METRES.values()))


def statistics(rows: Rows, context: Context) -> Statistics:
    sources = rows_by_column(rows, context)
    pred, target = read_predictions(rows), read_boxes(sources["target"], "target")
    racks = read_boxes(sources["bike_racks"], "bike_racks") if "bike_racks" in sources else None

    def count(owners: Array) -> Array:
        return np.bincount(owners, minlength=len(rows))

    has_nan = np.zeros(len(rows), bool)
    if sources["target"] is rows:
        has_nan |= ~is_given(rows.arrow("target"))
    for boxes in filter(None, (pred, target, racks)):
        has_nan[boxes.rows_with_nan()] = True

    ego = None
    if "ego_translation" in sources:
        ego = read_ego(sources["ego_translation"])
        has_nan |= np.isnan(ego).any(axis=1) & (sources["ego_translation"] is rows)
    pred_metres, target_metres = metres_from_ego(pred, target, ego, len(rows))
    unranged = count(pred.row[np.isnan(pred_metres)]) + count(target.row[np.isnan(target_metres)])
    logged_targets, mistakes = count(target.row), dict[str, Array]()
    for name, boxes in () if is_meant(context) else (("pred", pred), ("target", target)):
        mistakes.update(rotation_mistakes(boxes, name, len(rows)))
    pred = pred.take(scored_among(pred, pred_metres, racks))
    target = target.take(scored_among(target, target_metres, racks))

    matched = match(pred, target)
    hits = np.flatnonzero(matched[ERRORS_AT] >= 0)
    pairs = {"pred": pred.take(hits), "target": target.take(matched[ERRORS_AT, hits])}
    for name, boxes in pairs.items():  # the devkit, too, looks only at the sizes of matches
        for row in boxes.row[(boxes.size <= 0).any(axis=1)][:1]:
            rows.refuse(int(row), name, "has a matched box with a size that is not above 0.")
    errors = errors_between(*pairs.values())
    predictions = count(pred.row)
    targets = np.bincount(class_in_sample(target), minlength=len(rows) * len(CLASSES))
    cycles = sum(count(boxes.row[np.isin(boxes.label, CYCLES)]) for boxes in (pred, target))
    return {
        "score": _lists(pred.score, predictions),
        "label": _lists(pred.label, predictions),
        # Bit n says whether it matched at the nth distance.
        "matched": _lists(np.packbits(matched >= 0, axis=0, bitorder="little"), predictions),
        "errors": _lists(errors, count(pred.row[hits]) * len(ERRORS)),
        "targets": targets.reshape(len(rows), len(CLASSES)),
        "logged_targets": logged_targets,
        "unranged": unranged > 0,
        "needs_racks": (cycles > 0) & (racks is None),
        HAS_NAN: has_nan,
        NO_ANSWER: ~is_given(rows.arrow("pred")),
        **mistakes,
    }


def _lists(values: Array, counts: Array) -> pa.Array:
    return arrays.lists_of(arrays.from_numpy(values.ravel()), counts)


def rows_by_column(rows: Rows, context: Context) -> dict[str, Rows]:
    """Where to read each column that there is. A logged one comes before the file's."""
    sources = {}
    if context.ground_truth:
        truth = ground_truth_for(context)
        sources = dict.fromkeys(truth.columns, truth.rows_for(rows))
    sources.update({name: rows for name in COLUMNS if name in context.columns})
    if "target" not in sources:
        raise InputError("It needs a column target, or a ground_truth file named in --config.")
    return sources


def metres_from_ego(pred: Boxes, target: Boxes, ego: Array | None, samples: int) -> list[Array]:
    """Each box's distance from the ego vehicle, or NaN where that is unknown."""
    if ego is not None:
        return [ground_length(boxes.translation - ego[boxes.row]) for boxes in (pred, target)]
    # A box's own offset places the ego for the sample's other boxes. The devkit's default is 0.
    ego, own = np.full((samples, 3), np.nan), []
    for boxes in (pred, target):
        is_set = boxes.from_ego.any(axis=1) & ~np.isnan(boxes.from_ego).any(axis=1)
        own.append(np.where(is_set, ground_length(boxes.from_ego), np.nan))
        rows, first = np.unique(boxes.row[is_set], return_index=True)
        at = np.flatnonzero(is_set)[first]
        ego[rows] = boxes.translation[at] - boxes.from_ego[at]
    implied = metres_from_ego(pred, target, ego, samples)
    return [np.where(np.isnan(a), b, a) for a, b in zip(own, implied, strict=True)]


def scored_among(boxes: Boxes, metres: Array, racks: Boxes | None) -> Array:
    """The positions of the boxes that are in range, have points and are in no bike rack."""
    dropped = (metres >= _RANGES[boxes.label]) | boxes.has_no_points
    if racks is not None:
        cycles = np.flatnonzero(np.isin(boxes.label, CYCLES))
        cycle, rack = pairs_by_key(boxes.row[cycles], racks.row)
        parked = contains(racks.take(rack), boxes.translation[cycles[cycle]])
        dropped[cycles[cycle[parked]]] = True
    return np.flatnonzero(~dropped)
