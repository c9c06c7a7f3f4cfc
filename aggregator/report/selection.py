"""The samples of one confusion cell or one slice, and the texts by which a page asks for them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.slices import group_rows
from aggregator.analysis.worst import extras_for, score_singly
from aggregator.metrics.classification.class_counts import class_counts, number_names
from aggregator.metrics.classification.ignoring import ignored_among, with_targets
from aggregator.metrics.classification.labelled import has_named_classes
from aggregator.metrics.definition import Undefined
from aggregator.metrics.samples import Samples
from aggregator.metrics.tasks import profile_of
from aggregator.report.samples.cards import render_samples
from aggregator.report.worst import SHOWN, UNRANKED, worst_of
from aggregator.settings import Execution, Settings
from writer.errors import InputError
from writer.format.arrays import Array, lengths_of, sum_by_row
from writer.format.columns import DRAW
from writer.format.messages import some_of, suggest
from writer.format.result import Result

_FORMS = ({"target", "pred"}, {"head", "target", "pred"}, {"by", "value"})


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
    positions = selected.positions
    if len(positions) and (scores := score_singly(rescorer, positions, selected.head)):
        found = worst_of(rescorer, settings, scores, fill=True)
    else:
        found = render_samples(rescorer, settings, positions[:SHOWN], None, None)
        found["note"] = UNRANKED * (len(positions) > SHOWN)
    matching = rescorer.count_samples(positions)
    draws = f", in {_count(len(positions), 'draw')}" if DRAW in rescorer.keys else ""
    counted = f"{_count(matching, 'sample')} match{'es' * (matching == 1)}{draws}."
    for end in filter(None, [found, found.get("other")]):
        end["note"] = " ".join(filter(None, [counted, selected.remark, end["note"]]))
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
