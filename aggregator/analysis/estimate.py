"""Estimates an unfinished resumable evaluation's metrics, from a fair share of its samples."""

from __future__ import annotations

from dataclasses import dataclass, replace

from aggregator.analysis.intervals import Bootstrap, Subset
from aggregator.analysis.rescore import Rescorer
from aggregator.directory.fair_share import Share, Sightings, fair_share, sight_workers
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


@dataclass(frozen=True)
class FairPart:
    """An unfinished evaluation, and the share of its rows that an estimate may use."""

    rescorer: Rescorer
    share: Share

    @property
    def samples(self) -> int:
        return self.rescorer.count_samples(self.share.rows)

    def describe(self) -> str:
        said = f"It is from {self.samples:,} samples at the start of the random order"
        if skipped := self.share.skipped:
            said += f", where {skipped:,} others in that stretch are missing"
        if (count := self.share.unit_count) < FEWEST_BATCHES:
            said += f". An interval needs {FEWEST_BATCHES} batches, and these are {count}"
        return f"{said}."


def early_look(status: Status, settings: Settings, execution: Execution) -> Status:
    """Does what `score_partial` does, but gives an estimate with intervals where it can."""
    partial, part = with_fair_part(status, settings, execution)
    try:
        return _estimated(partial, part, execution) if part else partial
    except Exception as failure:
        return _not_random(partial, str(failure))


def with_fair_part(
    status: Status, settings: Settings, execution: Execution
) -> tuple[Status, FairPart | None]:
    """Scores the committed rows as `score_partial` does, and looks for a fair share of them."""
    attempt = status.attempt
    if not (settings.allow_partial and attempt.can_be_resumed) or attempt.superseded:
        return score_partial(status, settings, execution), None
    try:
        seen = sight_workers(attempt.folder)
    except OSError:  # then every claim counts as held
        seen = {}
    partial = score_partial(status, settings, execution)
    if partial.phase is not Phase.PARTIAL:
        return partial, None
    try:
        rescorer = Rescorer(partial.result(), settings, execution, unfinished=partial.evaluation)
        if share := _largest_share(rescorer, seen):
            return partial, FairPart(rescorer, share)
        why = "Their order is not stored, or its first batch is not done."
    except Exception as failure:  # such as too little memory to hold every row
        why = str(failure)
    return _not_random(partial, why), None


def _not_random(partial: Status, why: str) -> Status:
    return partial.with_record(notes={**partial.record.notes, "estimate": f"{_NOT_RANDOM} {why}"})


def _largest_share(rescorer: Rescorer, seen: Sightings) -> Share | None:
    """There are several orders if launches cut their batches in different ways."""
    folder, draws = rescorer.evaluation.folder, rescorer.evaluation.draws or 1
    shares = [
        fair_share(folder, order, order.positions_of(rescorer.keys[INDEX]), draws, seen)
        for order in stored_orders(folder)
    ]
    return max((s for s in shares if len(s.rows)), key=lambda s: len(s.rows), default=None)


def _estimated(partial: Status, part: FairPart, execution: Execution) -> Status:
    rescorer, share, record = part.rescorer, part.share, partial.record
    scores = rescorer.score(rescorer.metrics, share.rows)
    notes = {key: note for key, note in record.notes.items() if key not in scores.metrics}
    notes |= {key: _OF_ALL_ROWS for key in record.metrics if key not in scores.metrics}
    if share.unit_count >= FEWEST_BATCHES:
        metrics = [*filter(can_be_estimated, rescorer.numeric_metrics)]
        subset = Subset(rescorer, metrics, share.rows, share.units)
        intervals, remarks = Bootstrap(on_progress=execution.on_progress).of_values(subset)
        partial = replace(partial, intervals=intervals)
        others = (one for one in rescorer.numeric_metrics if not can_be_estimated(one))
        notes |= remarks | {f"intervals:{one.key}": _NO_ESTIMATE for one in others}
    return partial.with_record(
        samples=part.samples,
        metrics={**record.metrics, **scores.metrics},
        tables=scores.tables,
        notes={**notes, "estimate": part.describe(), **scores.notes},
    )


def can_be_estimated(planned: Planned) -> bool:
    """A sum or a standard error cannot, nor a metric of groups, which may still lack rows."""
    is_of_groups = planned.pooling is not None and planned.pooling.group != INDEX
    is_error = "stderr:" in (planned.written or planned.key)
    return not (is_of_groups or is_error or planned.metric.name == "sum")
