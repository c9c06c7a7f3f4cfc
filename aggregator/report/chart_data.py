"""The data of each task's own charts, thinned to a size that does not grow with the evaluation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.worst import score_classes
from aggregator.metrics.classification.class_counts import confusion_of
from aggregator.metrics.classification.curve import Curve
from aggregator.metrics.classification.ignoring import with_targets
from aggregator.metrics.classification.ranking import curves_of
from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.samples import Samples
from aggregator.metrics.tasks import profile_of
from aggregator.report.selection import cell_query
from writer.format.columns import join_name, leaf_of

_MATRIX_CLASSES = 20
_CURVE_CLASSES = 5
_CURVE_POINTS = 150
_BARS = 25
_DOTS = 1500

Chart = dict[str, Any]


def _distinct_names(labels: Sequence[Any], context: Context) -> list[str]:
    """Names the classes. Two that would have one name get their labels too."""
    names = [context.class_name(label) for label in labels]
    uses = Counter(names)
    pairs = zip(names, labels, strict=True)
    return [name if uses[name] == 1 else f"{name} (label {label})" for name, label in pairs]


def _confusion(samples: Samples, context: Context) -> Iterator[Chart]:
    counts = confusion_of(samples, context)
    shown = np.flatnonzero(counts.actual + counts.predicted)
    note = "Shade is the share of the row's samples."
    if len(shown) > _MATRIX_CLASSES:
        worst = np.argsort(-np.where(counts.rows != counts.columns, counts.cells, 0), kind="stable")
        pairs = np.column_stack([counts.rows[worst], counts.columns[worst]]).reshape(-1)
        note += f" These {_MATRIX_CLASSES} of {len(shown):,} classes have the largest confusions."
        shown = np.array(list(dict.fromkeys(pairs[:4000].tolist()))[:_MATRIX_CLASSES])
    names = dict(
        zip(shown.tolist(), _distinct_names(counts.labels[shown].tolist(), context), strict=True)
    )
    inside = np.isin(counts.rows, shown) & np.isin(counts.columns, shown)
    cells = zip(
        *(part[inside].tolist() for part in (counts.rows, counts.columns, counts.cells)),
        strict=True,
    )
    rows = [
        {
            "target": names[t],
            "pred": names[p],
            "count": n,
            "share": n / float(counts.actual[t]),
            "cell": cell_query(context.head, counts.labels.item(t), counts.labels.item(p)),
        }
        for t, p, n in cells
        if n
    ]
    yield {
        "kind": "confusion",
        "title": "Confusion matrix",
        "note": note,
        "rows": rows,
        "order": [*names.values()],
    }


def _curves(samples: Samples, context: Context) -> Iterator[Chart]:
    curves = {
        c: one
        for c, one in curves_of(samples, context).items()
        if one.negatives and len(one.thresholds)
    }
    worst = sorted(curves, key=lambda label: curves[label].average_precision())[:_CURVE_CLASSES]
    named = zip(_distinct_names(worst, context), worst, strict=True)
    rows = [{"class": name, **point} for name, c in named for point in _points(curves[c])]
    note = f"The {len(worst)} of {len(curves):,} classes with the lowest average precision."
    for kind, title in (("pr", "Precision and recall"), ("roc", "ROC")) if rows else ():
        yield {
            "kind": kind,
            "title": title,
            "note": note * (len(worst) < len(curves)),
            "rows": rows,
        }


def _points(curve: Curve) -> list[dict[str, float]]:
    found = np.cumsum(curve.positives[::-1])
    wrong = curve.false_positives()[::-1]
    shown = np.unique(np.linspace(0, len(found) - 1, _CURVE_POINTS).round().astype(int))
    columns = found / found[-1], found / (found + wrong), wrong / curve.negatives
    points = zip(*(column[shown].round(5).tolist() for column in columns), strict=True)
    return [
        dict(zip(("recall", "precision", "false_positive_rate"), one, strict=True))
        for one in points
    ]


def _calibration(samples: Samples, context: Context) -> Iterator[Chart]:
    (confidence, weight), (happened, _) = samples.items("confidence"), samples.items("happened")
    bins, weight = (
        np.minimum(confidence * 15, 14).astype(int),
        np.ones(len(confidence)) if weight is None else weight,
    )
    sums = zip(
        *(np.bincount(bins, part * weight).tolist() for part in (1, confidence, happened)),
        strict=True,
    )
    rows = [
        {"confidence": sure / n, "observed": right / n, "samples": n}
        for n, sure, right in sums
        if n
    ]
    yield {
        "kind": "calibration",
        "title": "Calibration",
        "note": "Below the diagonal is overconfident.",
        "rows": rows,
    }


def _residuals(samples: Samples, context: Context) -> Iterator[Chart]:
    if "pred" not in samples:
        return
    (pred, _), (target, _) = samples.items("pred"), samples.items("target")
    finite = np.flatnonzero(np.isfinite(pred - target))
    shown = np.random.default_rng(0).permutation(finite)[:_DOTS]
    pairs = zip(pred[shown].tolist(), target[shown].tolist(), strict=True)
    note = f"A random {len(shown):,} of {len(pred):,} values." * (len(shown) < len(pred))
    rows = [{"pred": p, "residual": p - t} for p, t in pairs]
    yield {"kind": "residuals", "title": "Residuals (pred - target)", "note": note, "rows": rows}


# Each kind of chart, and the metric whose statistics it is drawn from.
CHARTS: dict[str, tuple[str, Callable[[Samples, Context], Iterator[Chart]]]] = {
    "confusion": ("accuracy", _confusion),
    "curves": ("auroc", _curves),
    "calibration": ("ece", _calibration),
    "residuals": ("r2", _residuals),
}


def extras_for_charts(tasks: Mapping[str, str]) -> list[str]:
    return [
        join_name(head, CHARTS[kind][0])
        for head, task in tasks.items()
        for kind in profile_of(task).charts
    ]


def charts_of(rescorer: Rescorer) -> Iterator[Chart]:
    for head, task in rescorer.layout.tasks.items():
        charts = list(_per_class(rescorer, head))
        for name, make in (CHARTS[kind] for kind in profile_of(task).charts):
            found = rescorer.samples(planned) if (planned := rescorer.extra(head, name)) else None
            if planned and isinstance(found, Samples) and not found.mistake(name):
                with suppress(Undefined), np.errstate(all="ignore"):
                    charts += make(with_targets(found), planned.context)
        for chart in sorted(charts, key=lambda one: one["kind"] != "confusion"):
            yield {**chart, "title": f"{head}: {chart['title']}"} if head else chart


def _per_class(rescorer: Rescorer, head: str) -> Iterator[Chart]:
    measure, values = score_classes(rescorer, head)
    worst = sorted(values, key=values.__getitem__)[:_BARS]
    if worst:
        note = f"The lowest {len(worst)} of {len(values):,} classes." * (len(worst) < len(values))
        rows = [{"class": name, "value": values[name]} for name in worst]
        yield {"kind": "classes", "title": leaf_of(measure), "note": note, "rows": rows}
