"""Checks that each id has its draws, and says how many there are."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from aggregator.metrics.groups import Groups
from aggregator.pipeline.kept_rows import Counts, IdRange, KeptRows, SomeIds
from aggregator.planning.plan import Planned
from aggregator.shards.shard_file import Columns
from writer.errors import EvaluationFailed
from writer.format.arrays import ids_at, to_numpy
from writer.format.columns import DRAW, INDEX
from writer.format.messages import some_of


def unnumbered(bookkeeping: Columns) -> SomeIds:
    """Finds the rows whose draw is None."""
    if DRAW not in bookkeeping or not bookkeeping[DRAW].null_count:
        return SomeIds(0, [])
    return SomeIds.at(bookkeeping[INDEX], np.flatnonzero(to_numpy(bookkeeping[DRAW].is_null())))


def refuse_unnumbered(found: SomeIds) -> None:
    if found.total:
        raise EvaluationFailed(f"Column 'draw' is None at ids {found}. Number every row.")


def check_draws(rows: KeptRows, declared: int | None) -> str | None:
    """Checks that each id has draws 0 to `declared - 1`. With none declared, names uneven ones.

    Raises `EvaluationFailed`.
    """
    samples, kept, _ = rows.counts
    if not samples:
        return None
    sizes = [size for found in rows.each(partial(_extreme_sizes, declared)) for size in found]
    most = declared or max(sizes)
    if min(sizes) >= most:
        return None
    short = [one for one in rows.each(partial(_short_of, most)) if one]
    named = SomeIds.joined(ids for ids, _ in short)
    if declared is None:
        return (
            f"The counts of draws differ: ids {named} have fewer than {most:,}, and some only "
            f"{min(sizes):,}. A Writer with draws={most} requires them all."
        )
    had = short[0][1]
    lacking = [n for n in range(min(declared, len(had) + 8)) if n not in had]
    raise EvaluationFailed(
        f"Found {kept:,} of the {declared * samples:,} draws that draws={declared} "
        f"declares. Ids {named} lack some: the first lacks "
        f"{some_of(lacking, declared - len(had))}. The likely cause is a loop that ends early."
    )


def _extreme_sizes(declared: int | None, id_range: IdRange) -> list[int]:
    """Finds the fewest and the most draws of an id. Refuses a draw that was not declared."""
    ids, numbers = id_range.of_kept(INDEX), to_numpy(id_range.of_kept(DRAW))
    if declared and (stray := np.flatnonzero((numbers < 0) | (numbers >= declared))).size:
        raise EvaluationFailed(
            f"Id {ids_at(ids, stray[:1])[0]!r} has draw {numbers[stray[0]]}, but draws={declared} "
            f"was declared. Number each id's draws from 0 to {declared - 1}."
        )
    sizes = Groups.of_equal(ids).sizes
    return [int(sizes.min()), int(sizes.max())] if len(sizes) else []


def _short_of(most: int, id_range: IdRange) -> tuple[SomeIds, set[int]] | None:
    """Finds the ids with fewer draws, and the draws that the first of them has."""
    groups = Groups.of_equal(ids := id_range.of_kept(INDEX))
    if not (short := np.flatnonzero(groups.sizes < most)).size:
        return None
    had = id_range.of_kept(DRAW)[groups.starts[short[0]] : groups.ends[short[0]]]
    return SomeIds.at(ids, groups.starts[short]), set(had.to_pylist())


def explain_draws(plan: Sequence[Planned], counts: Counts) -> str | None:
    """Says that a task's metrics treat each draw as a sample, if some id has several."""
    by_row = [
        one
        for one in plan
        if one.context.task
        and not (one.pooling or one.per in (INDEX, DRAW) or one.metric.name in ("pass", "pass^"))
    ]
    if not by_row or counts.kept == counts.samples:
        return None
    return (
        f"The {counts.samples:,} ids have {counts.kept:,} draws. Every metric but pass@k and "
        "pass^k scores each draw as a sample, unless it pools them, as accuracy(group=index) does."
    )
