"""Chooses each task's view, and the context in which it agrees with the metrics."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.definition import BadData, Context, Undefined
from aggregator.metrics.tasks import profile_of
from aggregator.planning.plan import Setup, plan_metrics
from aggregator.report.samples.boxes import detection_view
from aggregator.report.samples.from_above import detection3d_view
from aggregator.report.samples.labels import classification_view, multilabel_view
from aggregator.report.samples.maps import segmentation_view
from aggregator.report.samples.ranking import retrieval_view
from aggregator.report.samples.sample import Sample, View
from aggregator.report.samples.tags import tagging_view, tokens_view
from aggregator.report.samples.values import regression_view
from aggregator.report.samples.words import text_view
from writer.errors import InputError
from writer.format.columns import OUTPUTS, PRED, TARGET, join_name

_PAIR, _CLASSIFIED = (PRED, TARGET), (*OUTPUTS, TARGET)
# Each task's view, and the columns that it stands in for.
VIEWS: dict[str, tuple[Callable[[Sample], View], tuple[str, ...]]] = {
    "classification": (classification_view, _CLASSIFIED),
    "multilabel": (multilabel_view, _CLASSIFIED),
    "tokens": (tokens_view, _CLASSIFIED),
    "regression": (regression_view, _PAIR),
    "text": (text_view, _PAIR),
    "tagging": (tagging_view, _PAIR),
    "segmentation": (segmentation_view, _PAIR),
    "detection": (detection_view, _PAIR),
    "detection3d": (detection3d_view, _PAIR),
    "retrieval": (retrieval_view, ("ids", "scores", "relevance")),
}
_TAKE_A_FILE = ("detection", "detection3d")


def context_of(
    rescorer: Rescorer, setup: Setup, head: str, measure: str | None
) -> Context | Undefined:
    """Takes each option from the measure, or else from the first metric that has it."""
    task = rescorer.layout.tasks[head]
    recipes = filter(None, rescorer.result.recipes.values())
    if task in _TAKE_A_FILE and not setup.ground_truth and any(r.ground_truth for r in recipes):
        return Undefined("It was scored against a ground_truth file. Name the config again.")
    extras = (rescorer.extra(head, name) for name in profile_of(task).by_sample)
    usual = plan_metrics((), rescorer.layout, setup, {})
    planned = [
        one
        for one in (*rescorer.metrics, *filter(None, extras), *usual.metrics)
        if (one.context.head, one.context.task) == (head, task) and not one.metric.is_users
    ]
    if not planned:
        return next(iter(usual.inapplicable.values()), Undefined("No metric applies to it."))
    planned.sort(key=lambda one: one.key != measure)
    options = {k: v for one in reversed(planned) for k, v in one.context.options.items()}
    # A metric that pools rows may see fewer columns than were logged.
    widest = max((one.context for one in planned), key=lambda context: len(context.columns))
    return dataclasses.replace(widest, options=options)


def view_of(sample: Sample) -> View:
    """Draws the sample and adds the columns shown to `sample.used`, or else says why it cannot."""
    head = sample.context.head
    draw, columns = VIEWS[str(sample.context.task)]
    try:
        view = draw(sample)
    except Exception as error:  # one odd sample must not cost the reader the page
        sample.used.clear()
        is_worded = isinstance(error, Undefined | BadData | InputError)
        return undrawn(head, str(error) if is_worded else f"{type(error).__name__}: {error}")
    sample.used.update(join_name(head, name) for name in columns)
    return {**view, "head": head}


def undrawn(head: str, reason: str) -> View:
    return {"kind": "undrawn", "head": head, "note": f"Shown as text. {reason}"}
