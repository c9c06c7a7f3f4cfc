"""Boolean statistics whose names are sentences about the samples that have them set.

    NORMALISED = Mistake("Every box lies within 0 to 1. Log pixels.", min_share=1)

    def statistics(rows, context):
        return {"area": areas, NORMALISED: largest_coordinates <= 1}

If an option declares that the data is meant so, `statistics` leaves the flag out.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from aggregator.metrics.definition import Context, Option
from writer.format.arrays import Array

# The option that says the data is meant as it is, and the words that end a `Mistake` to name it.
AS_LOGGED = {"as_logged": Option(bool, describes_data=True)}
OR_AS_LOGGED = "If it is meant so, give the metric the option as_logged=true."


def is_meant(context: Context) -> bool:
    return bool(context.options.get("as_logged"))


class Fact(str):
    """Becomes a note with the count and some ids. It must never excuse a value."""


class Mistake(str):
    """A conclusive sign of wrong input, and the fix. It makes the metrics that it spoils null.

    It holds if any sample has it, and at least `min_share` of the whole evaluation's do, so slices
    and resamples are judged alike. `spoils` names metrics, or is None for all that have it.
    """

    min_share: float
    spoils: Collection[str] | None

    def __new__(
        cls, text: str, min_share: float = 0.0, spoils: Collection[str] | None = None
    ) -> Mistake:
        mistake = super().__new__(cls, text)
        mistake.min_share, mistake.spoils = min_share, spoils
        return mistake


NO_ANSWER = Fact("No answer (None) counts as a wrong answer.")


def among(judged: Array, flags: Array) -> Array:
    """Makes a flag for which only the `judged` samples count towards `min_share`.

    An image with no boxes, for example, says nothing of their units. It gets -1.
    """
    return np.where(judged, flags, -1).astype(np.int8)
