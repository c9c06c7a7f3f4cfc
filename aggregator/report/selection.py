"""Chooses the samples that a page shows: the worst of all, of a confusion cell or of a slice."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.slices import group_rows
from aggregator.analysis.worst import (
    Order,
    SampleScores,
    extras_for,
    first_of,
    score_by_task,
    score_singly,
)
from aggregator.metrics.classification.class_counts import class_counts, number_names
from aggregator.metrics.classification.ignoring import ignored_among, with_targets
from aggregator.metrics.classification.labelled import has_named_classes
from aggregator.metrics.definition import Undefined
from aggregator.metrics.samples import Samples
from aggregator.metrics.tasks import profile_of
from aggregator.report.samples.cards import render_samples
from aggregator.report.samples.sample import sentences
from aggregator.results.directions import higher_is_better
from aggregator.settings import Execution, Settings
from writer.errors import InputError
from writer.format.arrays import Array, lengths_of, sum_by_row
from writer.format.columns import DRAW
from writer.format.messages import some_of, suggest
from writer.format.result import Result

_SHOWN = 20
_UNRANKED = "No metric ranks them, so these are the first."

_FORMS = ({"target", "pred"}, {"head", "target", "pred"}, {"by", "value"})


def worst_samples(rescorer: Rescorer, settings: Settings) -> dict[str, Any]:
    """Builds the worst of all samples or, if no metric ranks them, those with NaN."""
    scores = score_singly(rescorer, rescorer.everything)
    if scores is None:
        broken = rescorer.with_nan()
        note = f"Those with NaN or missing values: {len(broken):,}." if len(broken) else _UNRANKED
        positions = (broken if len(broken) else rescorer.everything)[:_SHOWN]
        return {"note": note, **render_samples(rescorer, settings, positions)}
    return _worst_of(rescorer, settings, scores)


def _worst_of(
    rescorer: Rescorer, settings: Settings, scores: SampleScores, *, fill: bool = False
) -> dict[str, Any]:
    """Builds the worst of those scored, which with no direction are the highest, as for a loss.

    If the reader may flip the measure, `other` is its other end. With `fill`, those with no value
    may follow.
    """
    metric, higher = scores.planned.metric, higher_is_better(scores.planned)
    found = _one_end(rescorer, settings, scores, highest=not higher, fill=fill)
    if metric.is_users or metric.higher_is_better is None:
        found["other"] = _one_end(rescorer, settings, scores, highest=bool(higher), fill=fill)
    return {**found, "higher_is_better": higher}


def _one_end(
    rescorer: Rescorer, settings: Settings, scores: SampleScores, *, highest: bool, fill: bool
) -> dict[str, Any]:
    order = first_of(rescorer, scores, _SHOWN, highest=highest)
    places, end = order.places, "highest" if highest else "lowest"
    if fill:
        places = np.concatenate([places, np.flatnonzero(np.isnan(scores.values))[:_SHOWN]])[:_SHOWN]
    positions, values = scores.positions[places], scores.values[places]
    among = f"a random {scores.scored:,} of" if scores.scored < scores.out_of else "all"
    unit = "draw" if DRAW in rescorer.keys and not scores.is_grouped else "sample"
    fate = "which come last" if fill else "which are left out"
    note = sentences(
        f"The {end} by each {unit}'s own {scores.measure}, among {among} {scores.out_of:,}.",
        _ties(order, scores.values[order.places], f"{unit}s"),
        *scores.remarks,
        f"It is undefined for {scores.undefined:,}, {fate}." if scores.undefined else "",
    )
    cards = render_samples(rescorer, settings, positions, scores.measure, values)
    return {"end": end, "note": note, **cards}


def _ties(order: Order, values: Array, units: str) -> str:
    shown = np.count_nonzero(values == values[-1]) if len(values) else 0
    if order.tied <= shown:
        first = f"Of equal values, those with the {order.ties_by} come first."
        return first if order.ties_by else ""
    some = "one" if shown == 1 else shown
    which = f"{some} with the {order.ties_by}" if order.ties_by else f"first {some} by id"
    return (
        f"{order.tied:,} {units} share the value {values[-1]:.6g}, and only the {which} "
        f"{'is' if shown == 1 else 'are'} shown."
    )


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
) -> dict[str, Any]:
    """Builds the worst samples of a cell or a slice.

    Raises `InputError` for a bad query, and `EvaluationFailed` if the samples cannot be read.
    """
    if set(query) not in _FORMS:
        raise InputError(
            "Ask for a confusion cell with head=, target= and pred=, or for a slice with by= and "
            f"value=. The query has {some_of(list(query)) if query else 'nothing'}."
        )
    rescorer = Rescorer(result, settings, execution, extras_for(result.tasks))
    if "by" in query:
        selected = _slice(rescorer, query["by"], query["value"])
    else:
        selected = _cell(rescorer, query.get("head", ""), query["target"], query["pred"])
    positions, head, scores = selected.positions, selected.head, None
    if len(positions):
        # A cell's samples are all right or all wrong, so the task's measure tells them apart.
        scores = (
            score_singly(rescorer, positions)
            if head is None
            else score_by_task(rescorer, positions, head)
        )
    if scores:
        found = _worst_of(rescorer, settings, scores, fill=True)
    else:
        found = render_samples(rescorer, settings, positions[:_SHOWN])
        found["note"] = _UNRANKED * (len(positions) > _SHOWN)
    matching = rescorer.count_samples(positions)
    draws = f", in {_count(len(positions), 'draw')}" if DRAW in rescorer.keys else ""
    counted = f"{_count(matching, 'sample')} match{'es' * (matching == 1)}{draws}."
    for end in filter(None, [found, found.get("other")]):
        end["note"] = sentences(counted, selected.remark, end["note"])
    return {**found, "title": selected.title, "matching": matching}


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
