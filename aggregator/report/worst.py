"""Chooses the worst samples."""

from __future__ import annotations

from typing import Any

import numpy as np

from aggregator.analysis.rescore import Rescorer
from aggregator.analysis.worst import score_singly
from aggregator.report.samples.cards import render_samples
from aggregator.settings import Settings

SHOWN = 20


def worst_samples(rescorer: Rescorer, settings: Settings) -> dict[str, Any]:
    scores = score_singly(rescorer, rescorer.everything)
    if scores is None and len(broken := rescorer.with_nan()):
        positions, note = broken[:SHOWN], f"Those with NaN or missing values: {len(broken):,}."
    elif scores is None:
        positions, note = (
            rescorer.everything[:SHOWN],
            "No metric ranks them, so these are the first.",
        )
    else:
        positions = np.argsort(-scores.badness, kind="stable")[:SHOWN]  # NaN sorts last
        positions = positions[~np.isnan(scores.values[positions])]
        among = f"a random {scores.scored:,} of" if scores.scored < scores.out_of else "all"
        note = f"By each sample's own {scores.measure}, among {among} {scores.out_of:,}."
        if undefined := scores.scored - np.count_nonzero(~np.isnan(scores.values)):
            note += f" It is undefined for {undefined:,}, which are left out."
    measure, values = (scores.measure, scores.values[positions]) if scores else (None, None)
    return {"note": note, **render_samples(rescorer, settings, positions, measure, values)}
