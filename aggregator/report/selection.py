"""Chooses the samples that a page shows: the worst of all, of a confusion cell or of a slice."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.slices import group_rows
from aggregator.analysis.worst import (
    SampleScores,
    extras_for,
    in_order,
    measures_for,
    score_by_task,
    score_singly,
    without_value,
)
from aggregator.metrics.classification.class_counts import class_counts, number_names
from aggregator.metrics.classification.ignoring import ignored_among, with_targets
from aggregator.metrics.classification.labelled import has_named_classes
from aggregator.metrics.definition import Undefined
from aggregator.metrics.samples import Samples
from aggregator.metrics.tasks import profile_of
from aggregator.report.listing import Listing, Rows
from aggregator.report.samples.sample import sentences
from aggregator.results.directions import higher_is_better
from aggregator.settings import Execution, Settings
from writer.errors import InputError
from writer.format.arrays import Array, lengths_of, sum_by_row
from writer.format.columns import DRAW
from writer.format.messages import some_of, suggest
from writer.format.recipes import owner_of
from writer.format.result import Result

_MOST_RANKINGS = 4
_UNRANKED = "No metric ranks them, so they are in the order of their ids."

_FORMS = (set[str](), {"target", "pred"}, {"head", "target", "pred"}, {"by", "value"})


def first_pages(rescorer: Rescorer, keys: Iterable[str]) -> list[dict[str, Any]]:
    """Builds the worst samples by the leading metric, and by a few of `keys` that are quick.

    Each page names the `metrics` that it is for.
    """
    pages: dict[tuple[str, ...], dict[str, Any]] = {}
    for key in (None, *keys):
        measures = measures_for(rescorer, owner := _owner(rescorer, key))
        ranking = tuple(dict.fromkeys(one.key for one in measures))
        is_quick = bool(measures and measures[0].metric.per_sample)
        if ranking not in pages and (not pages or (is_quick and len(pages) < _MOST_RANKINGS)):
            pages[ranking] = {**worst_samples(rescorer, owner).page(), "metrics": []}
        if key and ranking in pages:
            pages[ranking]["metrics"].append(key)
    return [*pages.values()]


def _owner(rescorer: Rescorer, key: str | None) -> str | None:
    return owner_of(key, {one.key for one in rescorer.numeric_metrics}) if key else None


def worst_samples(rescorer: Rescorer, key: str | None = None) -> Listing:
    """Lists all samples, worst first by `key`. If no metric ranks them, it lists those with NaN."""
    if scores := score_singly(rescorer, rescorer.everything, key):
        return _worst_of(rescorer, scores)
    broken = rescorer.with_nan()
    note = f"Those with NaN or missing values: {len(broken):,}." if len(broken) else _UNRANKED
    positions = broken if len(broken) else rescorer.everything
    return Listing([Rows(rescorer, positions)], said={"note": note})


def _worst_of(rescorer: Rescorer, scores: SampleScores) -> Listing:
    """Lists the worst first, which with no direction are the highest, as for a loss.

    If the reader may flip the measure, `other` is from its other end. `valueless` have no value.
    """

    def listing(places: Array, by: str | None, among: str, *notes: str, **said: Any) -> Listing:
        rows = Rows(rescorer, scores.positions[places], scores.values[places])
        first = f"{among} with the {by} come first." if by else ""
        return Listing([rows], scores.measure, {**said, "note": sentences(*notes, first)})

    def from_end(end: str) -> Listing:
        among = f"a random {scores.scored:,} of" if scores.scored < scores.out_of else "all"
        unit = "draw" if DRAW in rescorer.keys and not scores.is_grouped else "sample"
        note = f"The {end} by each {unit}'s own {scores.measure}, among {among} {scores.out_of:,}."
        order = in_order(rescorer, scores, highest=end == "highest")
        return listing(*order, "Of equal values, those", note, *scores.remarks, end=end)

    metric, higher = scores.planned.metric, higher_is_better(scores.planned)
    found = from_end("lowest" if higher else "highest")
    found.said["higher_is_better"] = higher
    if metric.is_users or metric.higher_is_better is None:
        found.others["other"] = from_end("highest" if higher else "lowest")
    places, by = without_value(rescorer, scores)
    if len(places):
        note = f"These have no {scores.measure} of their own."
        found.others["valueless"] = listing(places, by, "Those", note)
    return found


class _Selected(NamedTuple):
    title: str
    positions: Array
    head: str | None = None
    remark: str = ""


def cell_query(head: str, target: object, pred: object) -> dict[str, str]:
    """Names a confusion cell by its labels, since two classes may be shown under one name."""
    return {"head": head, "target": str(target), "pred": str(pred)}


def slice_texts(values: Sequence[Any]) -> list[str]:
    """Gives each slice of a column a text of its own, which JavaScript cannot round."""
    missing = "null"
    while missing in values:
        missing = f"({missing})"
    return [missing if v is None else v if isinstance(v, str) else json.dumps(v) for v in values]


def selected_samples(
    result: Result, settings: Settings, execution: Execution, query: Mapping[str, str]
) -> Listing:
    """Lists all samples, or those of a cell or a slice, worst first by the query's `metric`.

    Raises `InputError` for a bad query, and `EvaluationFailed` if the samples cannot be read.
    """
    if (form := set(query) - {"metric"}) not in _FORMS:
        raise InputError(
            "Ask for a confusion cell with head=, target= and pred=, or for a slice with by= and "
            f"value=. The query has {some_of(list(query))}."
        )
    rescorer = Rescorer(result, settings, execution, extras_for(result.tasks))
    key = _owner(rescorer, query.get("metric"))
    if not form:
        return worst_samples(rescorer, key)
    if "by" in query:
        selected = _slice(rescorer, query["by"], query["value"])
    else:
        selected = _cell(rescorer, query.get("head", ""), query["target"], query["pred"])
    positions, head, scores = selected.positions, selected.head, None
    if len(positions):
        # Another head's metric says nothing of a cell.
        heads = {one.context.head for one in rescorer.metrics if one.key == key}
        scores = (
            score_singly(rescorer, positions, key)
            if head is None or head in heads
            else score_by_task(rescorer, positions, head)
        )
    unranked = Listing([Rows(rescorer, positions)], said={"note": _UNRANKED * (len(positions) > 1)})
    found = _worst_of(rescorer, scores) if scores else unranked
    matching = rescorer.count_samples(positions)
    draws = f", in {_count(len(positions), 'draw')}" if DRAW in rescorer.keys else ""
    counted = f"{_count(matching, 'sample')} match{'es' * (matching == 1)}{draws}."
    for said in (one.said for one in (found, *found.others.values())):
        said["note"] = sentences(counted, selected.remark, said["note"])
    found.said |= {"title": selected.title, "matching": matching}
    return found


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _slice(rescorer: Rescorer, by: str, text: str) -> _Selected:
    groups = group_rows(rescorer, by)
    texts = slice_texts([value for value, _ in groups])
    if text not in texts:
        raise InputError(f"{by!r} has no slice {text!r}. Its values are {some_of(texts)}.")
    value, positions = groups[texts.index(text)]
    shown = "(none)" if value is None else text or "(empty)"
    return _Selected(f"Samples with {by} = {shown}", positions)


def _cell(rescorer: Rescorer, head: str, *texts: str) -> _Selected:
    tasks = rescorer.layout.tasks
    heads = [one for one in tasks if "confusion" in profile_of(tasks[one]).charts]
    if head not in heads or not (planned := rescorer.extra(head, "accuracy")):
        others = f"Those that have one are {some_of(heads)}." if heads else "No head has one."
        raise InputError(f"The head {head!r} has no confusion matrix. {others}")
    context = planned.context
    try:
        if isinstance(samples := rescorer.samples(planned), Undefined):
            raise samples
        labels = class_counts(with_targets(samples), context).labels.tolist()
    except Undefined as why:
        raise InputError(f"There is no confusion matrix. {why}") from None
    by_text = {str(label): label for label in labels}
    for text in (text for text in texts if text not in by_text):
        raise InputError(
            f"There is no label {text!r}.{suggest(text, by_text)} The labels are "
            f"{some_of(list(by_text))}."
        )
    target, pred = (by_text[text] for text in texts)
    # The statistics that the matrix was counted from, so that both always agree.
    hits = _hits(samples, target, pred, are_names=has_named_classes(context))
    if (ignored := ignored_among(samples)) is not None:
        hits = np.where(ignored, 0, hits)
    weighted = hits if samples.weight is None else hits * samples.weight
    remarks = []
    if context.task == "tokens":
        remarks.append(f"They have {_count(int(hits[weighted > 0].sum()), 'such token')}.")
    if samples.weight is not None:
        remarks.append(f"Their weight is {weighted.sum():,.6g} in all.")
    title = f"Target {context.class_name(target)}, predicted {context.class_name(pred)}"
    title = f"{head}: {title}" if head else title
    return _Selected(title, np.flatnonzero(weighted), head, " ".join(remarks))


def _hits(samples: Samples, target: Any, pred: Any, *, are_names: bool) -> Array:
    """Counts each sample's items that have this target and this prediction."""
    if are_names:
        names, targets, preds = number_names(samples)
        return np.asarray((names == target)[targets] & (names == pred)[preds], np.int64)
    hits = (samples.items("target")[0] == target) & (samples.items("pred")[0] == pred)
    if isinstance(samples["target"], np.ndarray):
        return np.asarray(hits, np.int64)
    return sum_by_row(hits, lengths_of(samples["target"]))
