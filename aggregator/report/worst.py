"""Chooses the worst samples, and says in words how."""

from __future__ import annotations

from typing import Any

import numpy as np

from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.sample_order import Order, first_of
from aggregator.analysis.worst import SampleScores, score_singly
from aggregator.report.samples.cards import render_samples
from aggregator.results.directions import higher_is_better
from aggregator.settings import Settings
from writer.format.arrays import Array
from writer.format.columns import DRAW

SHOWN = 20
UNRANKED = "No metric ranks them, so these are the first."


def worst_samples(rescorer: Rescorer, settings: Settings) -> dict[str, Any]:
    """Builds the worst of all samples or, if no metric ranks them, those with NaN."""
    scores = score_singly(rescorer, rescorer.everything)
    if scores is None:
        broken = rescorer.with_nan()
        note = f"Those with NaN or missing values: {len(broken):,}." if len(broken) else UNRANKED
        positions = (broken if len(broken) else rescorer.everything)[:SHOWN]
        return {"note": note, **render_samples(rescorer, settings, positions, None, None)}
    return worst_of(rescorer, settings, scores)


def worst_of(
    rescorer: Rescorer, settings: Settings, scores: SampleScores, *, fill: bool = False
) -> dict[str, Any]:
    """Builds the worst of those scored, which with no direction are the highest, as for a loss.

    If the reader may flip the measure, `other` is its other end. With `fill`, those with no value
    may follow.
    """
    metric, higher = scores.planned.metric, higher_is_better(scores.planned)
    found = _one_end(rescorer, settings, scores, highest=not higher, fill=fill)
    if metric.is_users or metric.higher_is_better is None:
        found["other"] = _one_end(rescorer, settings, scores, highest=bool(higher), fill=fill)
    return {**found, "higher_is_better": higher}


def _one_end(
    rescorer: Rescorer, settings: Settings, scores: SampleScores, *, highest: bool, fill: bool
) -> dict[str, Any]:
    order, end = (
        first_of(rescorer, scores, SHOWN, highest=highest),
        "highest" if highest else "lowest",
    )
    places = order.places
    if fill:
        places = np.concatenate([places, np.flatnonzero(np.isnan(scores.values))[:SHOWN]])[:SHOWN]
    positions, values = scores.positions[places], scores.values[places]
    among = f"a random {scores.scored:,} of" if scores.scored < scores.out_of else "all"
    unit = "draw" if DRAW in rescorer.keys and not scores.is_grouped else "sample"
    sentences = [
        f"The {end} by each {unit}'s own {scores.measure}, among {among} {scores.out_of:,}.",
        _ties(order, scores.values[order.places], f"{unit}s"),
        *scores.remarks,
    ]
    if scores.undefined:
        fate = "which come last" if fill else "which are left out"
        sentences.append(f"It is undefined for {scores.undefined:,}, {fate}.")
    return {
        "end": end,
        "note": " ".join(filter(None, sentences)),
        **render_samples(rescorer, settings, positions, scores.measure, values),
    }


def _ties(order: Order, values: Array, units: str) -> str:
    shown = np.count_nonzero(values == values[-1]) if len(values) else 0
    if order.tied <= shown:
        return f"Of equal values, those with the most {order.errors} come first." * bool(
            order.errors
        )
    some = "one" if shown == 1 else shown
    which = f"{some} with the most {order.errors}" if order.errors else f"first {some} by id"
    return (
        f"{order.tied:,} {units} share the value {values[-1]:.6g}, and only the {which} "
        f"{'is' if shown == 1 else 'are'} shown."
    )
