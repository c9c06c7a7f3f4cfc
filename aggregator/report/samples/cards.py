"""Builds a card for each of some samples: a view for each head, then the other logged fields."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.definition import Context, Undefined
from aggregator.metrics.rows import Rows
from aggregator.metrics.tasks import profile_of
from aggregator.report.samples.fields import field_of
from aggregator.report.samples.images import read_pixels
from aggregator.report.samples.sample import Sample
from aggregator.report.samples.views import VIEWS, context_of, undrawn, view_of
from aggregator.settings import Settings
from aggregator.shards.shard_file import Columns
from writer.format.arrays import Array
from writer.format.columns import DRAW, INDEX, OUTPUTS, TARGET, Role, head_of, join_name, role_of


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
        head: context_of(rescorer, setup, head, measure)
        for head, task in rescorer.layout.tasks.items()
        if task in VIEWS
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
            views.append(undrawn(head, str(context)))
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
        views.append(view_of(sample))
        used |= sample.used
    fields = [field_of(n, value, pixels[n]) for n, value in logged.items() if n not in used]
    return {"views": views, "fields": fields}
