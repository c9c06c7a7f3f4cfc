"""Reduces the deduplicated, index-ordered statistics to each metric's value."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import numpy as np

from aggregator.metrics.definition import BadData, Outcome, Raised, Stopped, Undefined, Value
from aggregator.metrics.samples import Samples
from aggregator.parallel import Engine, map_in_turn
from aggregator.pipeline.grouping.per_value import average_over_values
from aggregator.planning.plan import Planned
from aggregator.settings import OnProgress, ignore_progress
from writer.errors import EvaluationFailed
from writer.format.messages import without_secrets
from writer.format.result import Table


@dataclass
class Scores:
    """Metrics' values as a result reports them. `raised` lists those to try again."""

    metrics: dict[str, float | None] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    signatures: dict[str, str] = field(default_factory=dict)
    raised: list[str] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)

    @staticmethod
    def of(values: Mapping[str, Value], notes: Mapping[str, str] | None = None) -> Scores:
        scores = Scores(notes=dict(notes or {}))
        for key, value in values.items():
            scores._record(key, value)
        # Every note comes through here, and may quote an exception from a user's code.
        scores.notes = {key: without_secrets(note) for key, note in scores.notes.items()}
        return scores

    def _record(self, key: str, value: Value) -> None:
        """Stores one value. An undefined or infinite one becomes null, with its reason."""
        if isinstance(value, Outcome):
            self._record_outcome(key, value)
        elif isinstance(value, Undefined):
            self.metrics[key], self.notes[key] = None, str(value)
            self.raised += [key] if isinstance(value, Raised) else []
            self.stopped += [key] if isinstance(value, Stopped) else []
        elif math.isfinite(value):
            self.metrics[key] = float(value)
        else:
            self._record(key, Undefined(f"The value is {value}. Look for infinite logged values."))

    def _record_outcome(self, key: str, outcome: Outcome) -> None:
        if outcome.value is not None:
            self._record(key, outcome.value)
        for part, value in outcome.parts.items():
            self._record(f"{key}/{part}", value)
        if outcome.note:
            self.notes.setdefault(key, outcome.note)
        if outcome.signature:
            self.signatures[key] = outcome.signature
        if outcome.table is not None:
            self.tables[key] = outcome.table


def reduce_all(
    plan: Sequence[Planned],
    samples_of: Callable[[Planned], Samples | Undefined],
    engine: Engine = map_in_turn,
    report: OnProgress = ignore_progress,
    whole_of: Callable[[Planned], Samples | Undefined] | None = None,
) -> dict[str, Value]:
    """Computes each metric. Those with the same statistics share one call of `samples_of`.

    If that gives a slice or a resample, `whole_of` gives the samples to judge mistakes by.
    """
    groups: dict[Hashable, list[Planned]] = {}
    for planned in plan:
        groups.setdefault(planned.samples_key, []).append(planned)

    def reduce_group(group: list[Planned]) -> dict[str, Value]:
        samples = samples_of(group[0])
        if isinstance(samples, Undefined):
            return dict.fromkeys((planned.key for planned in group), samples)
        whole = whole_of(group[0]) if whole_of else samples
        assert isinstance(whole, Samples)
        notes = samples.facts() if samples.is_whole else []
        if (pooling := group[0].pooling) and pooling.note:
            notes.append(pooling.note)
        return {
            one.key: whole.mistake(one.metric.name) or _with_notes(_reduce(one, samples), notes)
            for one in group
        }

    values: dict[str, Value] = {}
    built_in = [group for group in groups.values() if not group[0].metric.is_users]
    users = [group for group in groups.values() if group[0].metric.is_users]
    for found in chain(engine(reduce_group, built_in), map(reduce_group, users)):
        values.update(found)
        report("Computing metrics", len(values), len(plan))
    return {planned.key: values[planned.key] for planned in plan}


def _reduce(planned: Planned, samples: Samples) -> Value:
    """Computes one metric. If it raises it fails alone, but bad data fails the evaluation."""
    if samples.is_weighted and not planned.metric.weighted:
        return Undefined("This metric has no weighted form. Rename the `weight` column.")
    if planned.per is None:
        return _reduce_together(planned, samples)
    try:
        return average_over_values(planned, samples, partial(_reduce_together, planned))
    except Undefined as why:
        return why


def _reduce_together(planned: Planned, samples: Samples) -> Value:
    try:
        if samples.is_weighted and not samples.total_weight:
            raise Undefined("Every sample has weight 0.")
        with np.errstate(all="ignore"):
            value = planned.metric.reduce(samples, planned.context)
        return value if isinstance(value, Outcome) else float(value)
    except BadData as error:
        raise EvaluationFailed(f"{planned.key}: {error}") from None
    except EvaluationFailed:
        raise
    except Exception as error:
        return Undefined.from_error(error)


def _with_notes(value: Value, notes: Sequence[str]) -> Value:
    if not notes or isinstance(value, Undefined):
        return value
    outcome = value if isinstance(value, Outcome) else Outcome(value)
    return replace(outcome, note=" ".join(filter(None, [outcome.note, *notes])))
