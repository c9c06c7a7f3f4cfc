"""Builds a card for each of some samples: a view for each head, then the other logged fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.definition import BadData, Context, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.tasks import profile_of
from aggregator.planning.plan import Setup, plan_metrics
from aggregator.report.samples.boxes import detection3d_view, detection_view
from aggregator.report.samples.images import as_image, photo_url, read_pixels
from aggregator.report.samples.maps import segmentation_view
from aggregator.report.samples.sample import Sample, View, abridge, exact, left_out
from aggregator.report.samples.sequences import tagging_view, text_view, tokens_view
from aggregator.report.samples.tables import (
    classification_view,
    multilabel_view,
    regression_view,
    retrieval_view,
)
from aggregator.settings import Settings
from aggregator.shards.shard_file import Columns
from writer.errors import InputError
from writer.format.arrays import Array, regular_array, to_numpy, unwrap
from writer.format.columns import (
    DRAW,
    INDEX,
    OUTPUTS,
    PRED,
    TARGET,
    Role,
    head_of,
    join_name,
    role_of,
)

_PAIR, _CLASSIFIED = (PRED, TARGET), (*OUTPUTS, TARGET)
# Each task's view, and the columns that it stands in for.
_VIEWS: dict[str, tuple[Callable[[Sample], View], tuple[str, ...]]] = {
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

_CHARACTERS = 50_000
_ITEMS, _NESTED_ITEMS = 24, 4


def render_samples(
    rescorer: Rescorer,
    settings: Settings,
    positions: Array,
    measure: str | None = None,
    values: Array | None = None,
) -> dict[str, Any]:
    """Builds what `sampleCards` draws. `values` are the samples' own, by `measure`."""
    # The target goes beside the prediction.
    first = (*OUTPUTS, TARGET)
    names = sorted(rescorer.layout.columns, key=lambda n: (*first, n).index(n))
    setup = settings.config.section(rescorer.result.name).setup
    contexts = {
        head: _context_of(rescorer, setup, head, measure)
        for head, task in rescorer.layout.tasks.items()
        if task in _VIEWS
    }
    singles = (
        {name: column.slice(row, 1) for name, column in chunk.items()}
        for chunk in (rescorer.read(names, positions) if len(positions) else ())
        for row in range(len(chunk[INDEX]))
    )
    groups = _groups(rescorer, positions)
    queries = _queries(rescorer, groups)
    own = [None] * len(positions) if values is None else values.tolist()
    ranks = rescorer.evaluation.ranks_of(rescorer.kept[positions]).tolist()
    rows = zip(rescorer.ids(positions), ranks, own, singles, groups, queries, strict=True)
    return {
        "measure": measure,
        "rows": [
            {
                "id": str(index),
                "rank": rank,
                "value": value,
                "draws": len(group) if DRAW in logged and not query else 1,
                **_card(logged, query, contexts),
            }
            for index, rank, value, logged, group, query in rows
        ],
    }


def _groups(rescorer: Rescorer, positions: Array) -> list[Array]:
    """For each position, those that are scored with it: its id's draws, or its query's rows."""
    groups = rescorer.groups(rescorer.everything)
    if groups is None:
        return list(positions[:, None])
    return [np.arange(groups.starts[at], groups.ends[at]) for at in groups.holding(positions)]


def _queries(rescorer: Rescorer, groups: list[Array]) -> Iterator[Columns]:
    """Reads each group's ranking, where a query has a row for each document."""
    layout = rescorer.layout
    names = [
        join_name(head, name)
        for head, task in layout.tasks.items()
        if profile_of(task).groups_by_query and join_name(head, "ids") not in layout.columns
        for name in ("scores", "relevance")
    ]
    whole: Columns = {}
    if names and groups:
        every = np.concatenate(groups)
        (whole,) = rescorer.read(names, every, len(every))
    start = 0
    for group in groups:
        yield {name: column.slice(start, len(group)) for name, column in whole.items()}
        start += len(group)


def _card(
    logged: Columns, query: Columns, contexts: Mapping[str, Context | Undefined]
) -> dict[str, Any]:
    pixels = {name: read_pixels(name, value) for name, value in logged.items() if name != INDEX}
    words = {
        name: [word or "" for word in value[0].as_py() or ()]
        for name, value in logged.items()
        if value.type == pa.list_(pa.string()) and role_of(name) is Role.SPARE
    }
    views, used = [], {INDEX}
    for head, context in contexts.items():
        if isinstance(context, Undefined):
            views.append(_undrawn(head, str(context)))
            continue
        # The head's own image comes before one that all heads share, and another head's never.
        images = [
            (name, found)
            for owner in (head, "")
            for name, found in pixels.items()
            if found is not None and head_of(name) == owner
        ]
        rows = Rows(query if join_name(head, "scores") in query else logged, head)
        sample = Sample(rows, context, images[0] if images else None, words)
        views.append(_view_of(sample))
        used |= sample.used
    fields = [_field_of(n, value, pixels[n]) for n, value in logged.items() if n not in used]
    return {"views": views, "fields": fields}


def _context_of(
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


def _view_of(sample: Sample) -> View:
    """Draws the sample and adds the columns shown to `sample.used`, or else says why it cannot."""
    head = sample.context.head
    draw, columns = _VIEWS[str(sample.context.task)]
    try:
        view = draw(sample)
    except Exception as error:  # one odd sample must not cost the reader the page
        sample.used.clear()
        is_worded = isinstance(error, Undefined | BadData | InputError)
        return _undrawn(head, str(error) if is_worded else f"{type(error).__name__}: {error}")
    sample.used.update(join_name(head, name) for name in columns)
    return {**view, "head": head}


def _undrawn(head: str, reason: str) -> View:
    return {"kind": "undrawn", "head": head, "note": f"Shown as text. {reason}"}


def _field_of(name: str, value: pa.Array, pixels: Array | None) -> dict[str, str]:
    """Shows one row's value as text, or as a thumbnail if it has `pixels`."""
    if pixels is not None and (image := as_image(pixels)):
        return {"name": name, "image": photo_url(image)}
    text, half = _as_text(value, top=True), _CHARACTERS // 2
    if len(text) > _CHARACTERS:
        text = f"{text[:half]}\n… {len(text) - _CHARACTERS:,} more characters …\n{text[-half:]}"
    return {"name": name, "text": text}


def _as_text(value: pa.Array, *, top: bool = False) -> str:
    kind = value.type
    if value.null_count:
        return "None"
    if pa.types.is_floating(kind):
        return exact(to_numpy(value)[0])
    if pa.types.is_binary(kind):
        return f"{len(value[0].as_py()):,} bytes"
    if pa.types.is_struct(kind):
        pairs = zip(kind.names, value.flatten(), strict=True)
        parts = [f"{key}: {_as_text(one)}" for key, one in pairs if not one.null_count]
        return "\n".join(parts) if top else f"{{{', '.join(parts)}}}"
    return _list_as_text(value) if pa.types.is_list(kind) else str(value[0].as_py())


def _list_as_text(value: pa.Array) -> str:
    items, array = unwrap(value)[0], regular_array(value)
    if array is not None and array.ndim > 2 and array.size > 2 * _ITEMS:
        nans = np.count_nonzero(np.isnan(array))
        return f"{array.dtype} {list(array.shape[1:])}{f', {nans:,} NaN' if nans else ''}"
    is_flat = array is not None and array.ndim == 2
    broken = np.isnan(array[0]) if array is not None and is_flat else np.zeros(len(items), bool)
    most = _NESTED_ITEMS if items.type.num_fields else _ITEMS
    parts = [
        left_out(broken[at], "NaN") if isinstance(at, slice) else _as_text(items.slice(at, 1))
        for at in abridge(broken, whole=most, around=1, most=most // 3)
    ]
    return f"[{', '.join(parts)}]"
