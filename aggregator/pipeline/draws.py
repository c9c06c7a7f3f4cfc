"""Checks that each id has its draws, and says where draws are scored as if they were samples."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from aggregator.metrics.groups import Groups
from aggregator.metrics.tasks import profile_of
from aggregator.pipeline.dedup import Selection
from aggregator.planning.plan import Planned
from writer.errors import EvaluationFailed
from writer.format.arrays import ids_at, take_rows, to_numpy
from writer.format.columns import DRAW, INDEX
from writer.format.messages import some_of


def check_draws(
    index: pa.Array, draw: pa.Array | None, selection: Selection, declared: int | None
) -> str | None:
    """Checks that each id has draws 0 to `declared - 1`. With none declared, warns of uneven ones.

    Raises `EvaluationFailed`.
    """
    if draw is None or not selection.samples:
        return None
    ids, numbers = take_rows(index, selection.kept), to_numpy(draw)[selection.kept]
    groups = Groups.of_equal(ids)
    if (
        declared is not None
        and (stray := np.flatnonzero((numbers < 0) | (numbers >= declared))).size
    ):
        raise EvaluationFailed(
            f"Id {ids_at(ids, stray[:1])[0]!r} has draw {numbers[stray[0]]}, but draws={declared} "
            f"was declared. Number each id's draws from 0 to {declared - 1}."
        )
    most = declared or int(groups.sizes.max())
    if not (short := np.flatnonzero(groups.sizes < most)).size:
        return None
    named = some_of(ids_at(ids, groups.starts[short[:8]]), len(short))
    if declared is None:
        return (
            f"The counts of draws differ: ids {named} have fewer than {most:,}, and some only "
            f"{groups.sizes.min():,}. If every id should have {most:,}, rows were lost and the "
            f"metrics may be biased. Pass draws={most} to Writer to rule that out."
        )
    had = set(numbers[groups.starts[short[0]] : groups.ends[short[0]]].tolist())
    lacking = [n for n in range(min(declared, len(had) + 8)) if n not in had]
    raise EvaluationFailed(
        f"Found {len(numbers):,} of the {declared * len(groups):,} draws that draws={declared} "
        f"declares. Ids {named} lack some: the first lacks "
        f"{some_of(lacking, declared - len(had))}. The likely cause is a loop that ends early."
    )


def explain_draws(plan: Sequence[Planned], selection: Selection) -> str | None:
    """Says that a task's metrics treat each draw as a sample, if some id has several."""
    # Retrieval's metrics say for themselves what they make of draws.
    by_row = [
        one
        for one in plan
        if one.context.task
        and not profile_of(one.context.task).groups_by_query
        and not (one.pooling or one.per in (INDEX, DRAW) or one.metric.name == "pass")
    ]
    if not by_row or len(selection.kept) == selection.samples:
        return None
    return (
        f"The {selection.samples:,} ids have {len(selection.kept):,} draws, and every metric but "
        "pass@k scores each draw as a sample of its own, unless it has a group=. If they are "
        "views, patches or shards of one sample, pool them, as in accuracy(group=index)."
    )
