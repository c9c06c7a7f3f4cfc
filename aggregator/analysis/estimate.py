"""Estimates an unfinished resumable evaluation's metrics, from a fair share of its samples.

Quick samples finish first, and are often the easy ones, so only the start of the random order is
used. Whole batches are resampled for the intervals, since neighbouring samples are often alike.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from aggregator.analysis.intervals import Bootstrap, Subset
from aggregator.analysis.rescore import Rescorer
from aggregator.directory.fair_share import Share, Sightings, fair_share, sight_workers
from aggregator.metrics.samples import Samples
from aggregator.planning.plan import Planned
from aggregator.results.partial import score_partial
from aggregator.results.status import Phase, Status
from aggregator.settings import Execution, Settings
from aggregator.verdicts.so_far import JudgedSoFar
from writer.format.arrays import Array
from writer.format.columns import INDEX
from writer.format.recipes import owner_of
from writer.format.resumable.order import Order, stored_orders

# With fewer, their spread is known too poorly for an interval to cover as often as it says.
FEWEST_BATCHES = 20
# If some value of `per=` is in fewer, there are probably values that have not come up at all.
_FEWEST_FOR_A_PART = 5
# Resampling millions of rows would take minutes, so `watch` stops once it has both of these.
_MOST_ROWS, _ENOUGH_BATCHES = 100_000, 100
_IS_CAPPED = "`aggregator run --allow-partial` uses more of them."
LACKS_VERDICTS = "The next batch has a sample with no verdict yet."
_AMONG_GAPS = "Samples among many missing ones are left out, since they are the quick ones."
_NOT_RANDOM = "These samples are not a random share, so there is no interval."
_NO_ESTIMATE = "A share of the samples does not estimate it."
_NO_SPREAD = "It is the same in every resample so far, so it has no interval yet."


@dataclass(frozen=True)
class FairPart:
    """An unfinished evaluation, and the share of its rows that an estimate may use."""

    rescorer: Rescorer
    share: Share
    remark: str = ""

    @property
    def samples(self) -> int:
        return self.rescorer.count_samples(self.share.rows)

    def describe(self) -> str:
        if not len(self.share.rows):
            return f"No batch at the start of the random order is ready. {self.remark}".strip()
        said = f"It is from {self.samples:,} samples at the start of the random order"
        if skipped := self.share.skipped:
            said += f", where {skipped:,} others in that stretch are missing"
        if (count := self.share.unit_count) < FEWEST_BATCHES:
            said += f". An interval needs {FEWEST_BATCHES} batches, and these are {count}"
        return f"{said}. {self.remark}".strip()

    def why_not(self, planned: Planned) -> str | None:
        """Says why the share gives no estimate of a metric, if it does not."""
        if not _can_be_estimated(planned):
            return _NO_ESTIMATE
        if planned.per and isinstance(self.rescorer.samples(planned), Samples):
            rows, parts = self.share.rows, self.rescorer.key_columns[planned.per]
            pairs = np.unique([parts.codes[rows], self.share.units.codes[rows]], axis=1)
            if np.bincount(pairs[0], minlength=parts.count).min() < _FEWEST_FOR_A_PART:
                return f"It needs each value of {planned.per!r} in {_FEWEST_FOR_A_PART} batches."
        return None


def early_look(
    status: Status, settings: Settings, execution: Execution, *, in_background: bool = False
) -> Status:
    """Does what `score_partial` does, but gives an estimate with intervals where it can."""
    partial, part = with_fair_part(status, settings, execution, in_background=in_background)
    try:
        return _estimated(partial, part, execution) if part else partial
    except Exception as failure:
        return _no_estimate(partial, str(failure))


def with_fair_part(
    status: Status, settings: Settings, execution: Execution, *, in_background: bool = False
) -> tuple[Status, FairPart | None]:
    """Scores the committed rows as `score_partial` does, and looks for a fair share of them.

    `in_background` keeps the share small enough to resample quickly, and calls no scorer: the
    daemon is calling them already, and a second call may cost money.
    """
    attempt, may_call = status.attempt, not in_background
    if not (settings.allow_partial and attempt.can_be_resumed) or attempt.superseded:
        return score_partial(status, settings, execution, may_call=may_call), None
    try:
        seen = sight_workers(attempt.folder)
    except OSError:  # then every claim counts as held
        seen = {}
    partial = score_partial(status, settings, execution, may_call=may_call)
    if partial.phase is not Phase.PARTIAL:
        return partial, None
    try:
        # There are several if launches cut their batches in different ways.
        if not (orders := [*stored_orders(attempt.folder)]):
            notes = {**partial.record.notes, "estimate": f"{_NOT_RANDOM} They have no order."}
            return partial.with_record(notes=notes), None
        rescorer = Rescorer(partial.result(), settings, execution, unfinished=partial.evaluation)
        parts = (_start_of(order, rescorer, seen, in_background) for order in orders)
        part = max(parts, key=lambda one: len(one.share.rows))
    except Exception as failure:  # such as too little memory to hold every row
        return _no_estimate(partial, str(failure)), None
    return (partial, part) if part.samples else (_no_estimate(partial, part.describe()), None)


def _no_estimate(partial: Status, why: str) -> Status:
    """Takes back the numbers of all the committed rows, which favour the quick samples."""
    nulls, said = dict.fromkeys(partial.record.metrics), partial.record.notes["partial"]
    notes = {"partial": said, **dict.fromkeys([*nulls, "estimate"], why)}
    return partial.with_record(metrics=nulls, tables={}, notes=notes)


def _start_of(order: Order, rescorer: Rescorer, seen: Sightings, is_capped: bool) -> FairPart:
    evaluation, at = rescorer.evaluation, order.positions_of(rescorer.keys[INDEX])
    share = fair_share(evaluation.folder, order, at, evaluation.draws or 1, seen)
    rows, stop, why = share.rows, order.count, ""
    if isinstance(evaluation, JudgedSoFar):  # a quick verdict must not be favoured either
        waiting = share.units.codes[rows[~evaluation.is_judged[rescorer.kept[rows]]]]
        stop, why = waiting.min(initial=stop), LACKS_VERDICTS * bool(len(waiting))
    if is_capped and len(rows) > _MOST_ROWS:
        enough = max(_ENOUGH_BATCHES, np.sort(share.units.codes[rows])[_MOST_ROWS])
        stop, why = (enough, _IS_CAPPED) if enough < stop else (stop, why)
    judged = rows[share.units.codes[rows] < stop]
    share = with_few_gaps(share._replace(rows=judged), order, at)
    return FairPart(
        rescorer, share, f"{_AMONG_GAPS * (len(share.rows) < len(judged))} {why}".strip()
    )


def with_few_gaps(share: Share, order: Order, at: Array) -> Share:
    """Keeps as much of a share as has too few gaps to move the estimate.

    What a worker had in hand when it stopped, or gave up on, is mostly slow. Among n batches, gaps
    in √n / 4 move a mean by a fraction of its standard error. Passing over the batches that follow
    a gap, done or not, favours none, so a stretch that is full of gaps counts as about one.
    """
    units, is_missing = order.numbers() // order.group, np.ones(len(order.ids), bool)
    is_missing[at[share.rows]] = False
    missing, of_rows = np.bincount(units, is_missing), share.units.codes[share.rows]
    has_gap, places = missing > 0, np.arange(len(missing))
    # A batch's sum varies as the root of its size, so a few missing samples are part of a gap.
    gaps = np.minimum(1, missing / np.sqrt(np.bincount(units)))
    last_gap = np.maximum.accumulate(np.where(has_gap, places, -np.inf))
    since_gap = places - np.append(-np.inf, last_gap[:-1])
    choices = []
    for passed_over in (0, 4, 16, 64, 256):
        counts = since_gap > passed_over
        is_fair = np.cumsum(counts * gaps) <= np.maximum(1, np.sqrt(np.cumsum(counts)) / 4)
        stop = places[is_fair].max() + 1
        choices.append(counts[of_rows] & (of_rows < stop))
    is_kept = max(choices, key=np.count_nonzero)
    skipped = missing[: of_rows[is_kept].max(initial=-1) + 1].sum()
    return Share(share.rows[is_kept], share.units, int(skipped))


def _estimated(partial: Status, part: FairPart, execution: Execution) -> Status:
    rescorer, share, record = part.rescorer, part.share, partial.record
    refused = {one.key: why for one in rescorer.numeric_metrics if (why := part.why_not(one))}
    metrics = [one for one in rescorer.metrics if one.key not in refused]
    scores, intervals = rescorer.score(metrics, share.rows), {}
    notes = {key: note for key, note in record.notes.items() if key not in scores.metrics}
    for key, value in record.metrics.items():
        if key not in scores.metrics and value is not None:  # such as a logged `Mean`
            notes[key] = refused.get(owner_of(key, refused) or key, _NO_ESTIMATE)
    if share.unit_count >= FEWEST_BATCHES:
        numeric = [one for one in metrics if not one.metric.is_table]
        subset = Subset(rescorer, numeric, share.rows, share.units)
        found, remarks = Bootstrap(on_progress=execution.on_progress).of_values(subset)
        intervals = {key: ends for key, ends in found.items() if not (ends and math.isclose(*ends))}
        notes |= remarks | {f"intervals:{key}": _NO_SPREAD for key in found if key not in intervals}
    return replace(partial, intervals=intervals).with_record(
        samples=part.samples,
        metrics={**dict.fromkeys(record.metrics), **scores.metrics},
        tables=scores.tables,
        notes={**notes, "estimate": part.describe(), **scores.notes},
    )


def _can_be_estimated(planned: Planned) -> bool:
    """A sum or a standard error cannot, nor a metric of groups, which may still lack rows."""
    is_of_groups = planned.pooling is not None and planned.pooling.group != INDEX
    is_error = "stderr:" in (planned.written or planned.key)
    return not (is_of_groups or is_error or planned.metric.name == "sum")
