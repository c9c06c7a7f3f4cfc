"""Estimates an unfinished resumable evaluation's metrics, from a fair share of its samples."""

from __future__ import annotations

import dataclasses

import numpy as np

from aggregator.analysis.intervals import Bootstrap, Subset
from aggregator.analysis.rescore import Rescorer
from aggregator.directory.fair_share import Share, Sightings, fair_share, sight_workers
from aggregator.metrics.groups import Keys
from aggregator.planning.plan import Planned
from aggregator.results.partial import score_partial
from aggregator.results.status import Phase, Status
from aggregator.settings import Execution, Settings
from writer.format.columns import INDEX
from writer.format.resumable.order import stored_orders

# With fewer, their spread is known too poorly for an interval to cover as often as it says.
FEWEST_BATCHES = 20
_NOT_RANDOM = "These samples are not a random share, so there is no interval."
_OF_ALL_ROWS = "It is of all the committed rows, which are not a random share."
_NO_ESTIMATE = "It has no interval, since a share of the samples does not estimate it."
_DEPEND_ON_THE_COUNT = ("sum", "stderr")


def early_look(status: Status, settings: Settings, execution: Execution) -> Status:
    """Does what `score_partial` does, but gives an estimate with intervals where it can."""
    attempt = status.attempt
    if not (settings.allow_partial and attempt.can_be_resumed) or attempt.superseded:
        return score_partial(status, settings, execution)
    try:
        seen = sight_workers(attempt.folder)
    except OSError:  # then every claim counts as held
        seen = {}
    partial = score_partial(status, settings, execution)
    if partial.phase is not Phase.PARTIAL:
        return partial
    try:
        rescorer = Rescorer(partial.result(), settings, execution, unfinished=partial.evaluation)
        if share := _largest_share(rescorer, seen):
            return _estimated(partial, rescorer, share, execution)
        why = "Their order is not stored, or its first batch is not done."
    except Exception as failure:  # such as too little memory to hold every row
        why = str(failure)
    return partial.with_record(notes={**partial.record.notes, "estimate": f"{_NOT_RANDOM} {why}"})


def _largest_share(rescorer: Rescorer, seen: Sightings) -> Share | None:
    """There are several orders if launches cut their batches in different ways."""
    folder, draws = rescorer.evaluation.folder, rescorer.evaluation.draws or 1
    shares = [
        fair_share(folder, order, order.positions_of(rescorer.keys[INDEX]), draws, seen)
        for order in stored_orders(folder)
    ]
    return max((s for s in shares if len(s.rows)), key=lambda s: len(s.rows), default=None)


def _estimated(partial: Status, rescorer: Rescorer, share: Share, execution: Execution) -> Status:
    scores, record = rescorer.score(rescorer.metrics, share.rows), partial.record
    samples, (units, codes) = (
        rescorer.count_samples(share.rows),
        np.unique(share.units, False, True),
    )
    said = f"It is from {samples:,} samples at the start of the random order"
    said += f", where {share.skipped:,} more are missing and were skipped" * bool(share.skipped)
    notes = {key: note for key, note in record.notes.items() if key not in scores.metrics}
    notes |= {key: _OF_ALL_ROWS for key in record.metrics if key not in scores.metrics}
    if len(units) < FEWEST_BATCHES:
        said += f". An interval needs {FEWEST_BATCHES} batches, and these are {len(units)}"
    else:
        metrics = [one for one in rescorer.numeric_metrics if _can_be_estimated(one)]
        subset = Subset(rescorer, metrics, share.rows, Keys(codes, len(units)))
        intervals, remarks = Bootstrap(on_progress=execution.on_progress).of_values(subset)
        partial = dataclasses.replace(partial, intervals=intervals)
        others = (one for one in rescorer.numeric_metrics if not _can_be_estimated(one))
        notes |= remarks | {f"intervals:{one.key}": _NO_ESTIMATE for one in others}
    return partial.with_record(
        samples=samples,
        metrics={**record.metrics, **scores.metrics},
        tables=scores.tables,
        notes={**notes, "estimate": f"{said}.", **scores.notes},
    )


def _can_be_estimated(planned: Planned) -> bool:
    """A sum or a standard error cannot, nor a metric of groups, which may still lack rows."""
    is_of_groups = planned.pooling is not None and planned.pooling.group != INDEX
    return not is_of_groups and planned.metric.name not in _DEPEND_ON_THE_COUNT
